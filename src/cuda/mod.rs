//! The CUDA driver: streams, events and devices.

mod binding;
mod context;
mod device;
mod device_spec;
mod driver;
mod event;
#[cfg(feature = "cupti")]
pub(crate) mod graph;
pub(crate) mod process;
mod raw_event;
mod stream;
mod stream_pool;

pub use binding::BindGuard;
pub(crate) use binding::{Binding, barriers, note_barrier};
pub(crate) use context::{Context, Relaxed};
pub use device::DeviceProperties;
pub use device_spec::DeviceSpec;
pub(crate) use driver::{DriverError, check_driver};
pub use event::{Event, EventOptions, IpcHandle};
pub(crate) use raw_event::RawEvent;
pub use stream::Stream;
pub(crate) use stream::{Location, PrivateStream};
pub use stream_pool::Priority;

pub(crate) use crate::model::{Device, Identity};
