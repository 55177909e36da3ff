//! The plain data that every other part passes around. It imports nothing else of this crate.

mod batch;
mod device;
mod entry;
mod fields;
mod incident;
mod memory;
mod problem;
mod step;
pub(crate) mod text;
mod tree;
mod untimed;
mod verdict;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use batch::StreamTime;
pub use batch::{Batch, Calls, KernelTime, Sample, Sink, SpanTime};
pub use device::Device;
pub(crate) use device::Identity;
pub use entry::Entry;
pub(crate) use entry::{EntryId, GpuTime, Lag, Site, Thread, Track};
pub use fields::Value;
pub(crate) use fields::{Fields, value_key};
pub use incident::{EntryStatus, Incident, IncidentKind, StreamStatus};
pub(crate) use memory::PoolSample;
pub use memory::{DeviceMemory, HolderKind, MemoryHolder, MemoryReport, MemoryTotals, SpanMemory};
pub use problem::Problem;
pub(crate) use step::StepSplit;
pub use step::{Step, StepSpan};
pub use tree::{CallPath, Node};
pub(crate) use tree::{NodeData, OTHER, PathData};
pub use untimed::Untimed;
pub(crate) use untimed::UntimedCounts;
pub use verdict::Verdict;
pub(crate) use verdict::{EMPTY_STREAM, Evidence, TimedInterval, VERDICT_SHARE};

/// Locks without passing on another thread's panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
