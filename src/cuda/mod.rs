//! The CUDA driver: streams, events and devices.

mod barriers;
mod binding;
mod context;
mod context_id;
mod device;
mod device_spec;
mod driver;
mod event;
mod event_pool;
#[cfg(feature = "cupti")]
pub(crate) mod graph;
mod memory;
mod primary;
mod private_stream;
#[cfg(feature = "cupti")]
pub(crate) mod probe;
pub(crate) mod process;
mod raw_event;
mod stream;
mod stream_ids;
mod stream_pool;
#[cfg(feature = "cli")]
mod test_device;
mod weak_stream;

pub(crate) use barriers::{barriers, note_barrier};
pub use binding::BindGuard;
pub(crate) use binding::Binding;
#[cfg(feature = "cupti")]
pub(crate) use binding::shown_handle;
pub(crate) use context::{Context, Relaxed};
pub(crate) use context_id::{ContextGuard, ContextId};
pub use device::DeviceProperties;
pub use device_spec::DeviceSpec;
pub(crate) use driver::{DriverError, check_driver};
pub use event::{Event, EventOptions, IpcHandle};
pub(crate) use event_pool::{EventPool, EventSlot};
pub(crate) use memory::{PoolUse, listen_to_errors, read_totals};
pub(crate) use private_stream::PrivateStream;
pub use stream::Stream;
pub(crate) use stream::{StreamKey, StreamLocation};
pub use stream_pool::Priority;
#[cfg(feature = "cli")]
pub(crate) use test_device::TestDevice;
pub(crate) use weak_stream::{ContextOwners, WeakStream, query_bound_stream};

pub(crate) use crate::model::{Device, Identity};
