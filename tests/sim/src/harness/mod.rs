//! What tests call. It reaches a driver only through cudarc and the loaded library's control table.

pub mod drivers;
pub mod event;
pub mod gpu;
pub mod graph;
pub mod library;
pub mod recorded_graph;
pub mod replay;
pub mod session;
pub mod subprocess;
pub mod workload;
