//! Which kernels, copies and memory each span caused, from CUPTI.
//!
//! ```
//! use tracing_cuda::cupti::Options;
//!
//! let (layer, gpu) = tracing_cuda::builder().build();
//! let recording = gpu.record_kernels(Options::new().memory(true));
//! // Run the model here.
//! println!("{}", recording.finish());
//! ```
//!
//! If CUPTI cannot be used, everything else goes on, and the status and the profile's footer say why.
//!
//! # Graphs that are captured while CUPTI is off
//!
//! Only the capturing thread may read its graph, and while CUPTI is off the driver does not say which thread that is.
//! The layer then waits up to 100 ms to see every other thread asleep, and otherwise leaves the graph unread.
//!
//! # Older versions of CUPTI
//!
//! NVIDIA's release notes list these faults:
//!
//! | Before CUDA | Fault | What the layer does |
//! | --- | --- | --- |
//! | 13.0 Update 1 | Switching off can deadlock, and a flush can crash | It flushes less often, and leaves five minutes between windows after the first two |
//! | 13.1 Update 1 | After a restart, a graph's kernels can go to the wrong replay | It warns if that can have happened |
//! | 13.4 Update 1 | CPU use grows while CUPTI stays on | It says so in the status |

// This module only talks to libcupti: a `CuptiSession` attaches it, and passes driver calls and decoded records to a
// `CuptiListener`. What they mean for spans is in `kernels`.
mod abi;
mod api;
mod attachment;
mod buffers;
mod call;
mod callbacks;
mod claim;
mod hazards;
mod locate;
mod options;
mod record;
mod session;
mod submissions;
mod version;

pub(crate) use attachment::Attachment;
pub(crate) use call::{CallKind, DriverCall};
pub(crate) use callbacks::CuptiListener;
pub(crate) use hazards::{
    capturing_stream, has_begun_capture, is_capturing, note_capture, saw_capture_begin_on,
};
pub(crate) use locate::is_libtorch_loaded;
pub use options::CuptiOptions as Options;
pub(crate) use record::{ActivityRecord, WorkRecord, hash_symbol};
pub(crate) use session::{CuptiPhase, CuptiSession, RecordsGuard};
