//! The driver: what the shared library exports, and the state behind it.
//!
//! A call goes from `abi` through `dispatch`, which counts it, locks the driver's `state` and charges its cost, to a
//! method in the module of its subject. The copy of this code in the rlib is never run; the harness reaches the loaded
//! one through `control`.

mod abi;
mod account;
mod activity;
mod capture;
mod codes;
mod context;
pub mod control;
pub mod costs;
pub mod counters;
pub mod cupti;
pub mod device;
mod dispatch;
mod entry;
mod environment;
mod event;
pub mod graph;
mod ipc;
pub mod logs;
mod memo;
mod memory;
mod module;
mod pool;
mod state;
mod stream;
pub mod symbols;
pub mod table;
mod timeline;
mod work;
