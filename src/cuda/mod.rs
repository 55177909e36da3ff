//! The CUDA driver: streams, events and devices.

mod binding;
mod context;
mod device;
mod device_spec;
mod driver;
mod event;
mod event_pool;
#[cfg(feature = "cupti")]
pub(crate) mod graph;
mod life;
pub(crate) mod process;
mod raw_event;
mod stream;
mod stream_pool;

pub use binding::BindGuard;
#[cfg(feature = "cupti")]
pub(crate) use binding::shown_handle;
pub(crate) use binding::{Binding, barriers, note_barrier};
pub(crate) use context::{Context, Relaxed};
pub use device::DeviceProperties;
pub use device_spec::DeviceSpec;
pub(crate) use driver::{DriverError, check_driver};
pub use event::{Event, EventOptions, IpcHandle};
pub(crate) use event_pool::{EventPool, Slot};
pub(crate) use life::{Alive, Life};
use raw_event::RawEvent;
pub use stream::Stream;
pub(crate) use stream::{Location, PrivateStream, WeakStream};
pub use stream_pool::Priority;

pub(crate) use crate::model::{Device, Identity};
