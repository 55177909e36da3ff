//! The hot path: what runs on the program's own threads. Only the debug mode `synchronize` ever waits for the GPU.
//!
//! A span boundary takes one of two paths through its thread's [`SpanStack`](span_stack::SpanStack). The *counted* path
//! adds to a few counters, and reads no clock. The *general* path handles all else: it asks the planner whether the
//! boundary gets an event, records that, and tells the worker.

mod costs;
mod counted_path;
mod cuda_layer;
mod frames;
mod last_event;
mod late_labels;
mod outbox;
mod roles;
mod rows;
mod span_fields;
mod span_stack;
mod streams;
mod thread_stream;
mod timer;

pub use cuda_layer::CudaLayer;
pub(crate) use cuda_layer::send_own_counts;
