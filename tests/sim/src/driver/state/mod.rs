//! The data that the driver keeps. The calls that work on it are in the modules beside this one.

pub mod activity;
pub mod capture;
pub mod command;
pub mod context;
pub mod driver;
pub mod event;
pub mod ipc;
pub mod memory;
pub mod module;
pub mod stream;
pub mod threads;
