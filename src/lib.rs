//! GPU times for `tracing` spans.
#![warn(missing_docs)]
#![deny(unsafe_code)]
#![allow(dead_code, unused)]

#[cfg(feature = "buffers")]
pub mod buffers;
#[allow(unsafe_code)]
mod cuda;
mod error;
#[allow(unsafe_code)]
pub mod nvtx;
pub mod profile;
mod text;
pub mod throughput;

pub use cuda::{BindGuard, Device, DeviceProperties, Event, EventOptions, IpcHandle, Priority, Stream};
pub use error::{Error, ErrorKind, Result};
pub use profile::{Entry, Profile, Untimed, Value};
