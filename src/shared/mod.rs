//! All that passes between launching threads and the worker. Neither side knows more of the other.
//!
//! A launching thread takes a lock here only for a new callsite or call path, or for an entry that it refuses. The worker
//! holds none of these locks for more than a lookup.

mod layer_state;
mod message;
#[cfg_attr(not(all(feature = "cupti", feature = "otel-spans")), allow(dead_code))]
mod observer;
mod paths;
mod recordings;
mod schedule;
mod sites;
mod stream;
mod thread;

pub(crate) use self::layer_state::{Shared, TICK_NS};
pub(crate) use self::message::{Company, Counts, Enter, EventMark, Exit, Message};
pub(crate) use self::observer::{
    Attention, KernelNodes, KernelPart, LaunchedWork, ObservedBoundary, ObservedStream, Observer,
    OpenEntries, OpenEntry, WorkerPass,
};
pub(crate) use self::paths::{Path, PathId, PathKey, Placement};
pub(crate) use self::recordings::{Interest, RecordingMask, Recordings};
pub use self::schedule::Schedule;
pub(crate) use self::sites::SiteId;
pub(crate) use self::stream::{FIRST_GUESS_AT_COST_NS, SharedStream, Turn};
pub(crate) use self::thread::{PathCounts, SharedThread, ThreadPosition};
pub(crate) use crate::model::lock;
