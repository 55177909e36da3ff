//! What one launching thread shows the worker: its counts, and where it is. Only that thread writes any of it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use super::{Path, PathId, Record};
use crate::cuda::{DriverError, process};
use crate::model::{Fields, Thread, Untimed};
use crate::text;

/// A number with one writer, which therefore needs no locked instruction.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The same for a fraction.
#[derive(Debug, Default)]
pub(crate) struct Sum(Counter);

impl Sum {
    #[inline]
    pub(crate) fn add(&self, amount: f64) {
        self.0.set((self.get() + amount).to_bits());
    }

    #[inline]
    pub(crate) fn get(&self) -> f64 {
        f64::from_bits(self.0.get())
    }
}

/// One thread's entries of one path.
pub(crate) struct PathCounts {
    /// Exits of entries that were not started on the GPU, and of those that were.
    pub(crate) untimed: Counter,
    pub(crate) timed: Counter,
    /// About when the path was last entered.
    pub(crate) entered_at: Counter,
    pub(crate) work: Sum,
    /// Segments in steps that were not measured, and the same, each times its step's work.
    pub(crate) skipped_segments: Counter,
    pub(crate) skipped_work: Sum,
    pub(crate) path: Arc<Path>,
    /// Those of the latest entry, if the span has a listed field. A hang report shows them.
    pub(crate) fields: Mutex<Fields>,
}

impl PathCounts {
    pub(crate) fn new(path: Arc<Path>) -> Self {
        let [untimed, timed, entered_at, skipped_segments] = Default::default();
        let (work, skipped_work, fields) = Default::default();
        Self { untimed, timed, entered_at, work, skipped_segments, skipped_work, path, fields }
    }
}

/// Things that a thread hands over now and then. Only it and the worker take this lock.
#[derive(Default)]
pub(crate) struct Inbox {
    pub(crate) ring: Option<rtrb::Consumer<Record>>,
    pub(crate) paths: Vec<Arc<PathCounts>>,
    pub(crate) error: Option<DriverError>,
}

/// Where a thread is. It changes at every span boundary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// How many span boundaries the thread has passed. It wraps.
    pub(crate) boundaries: u32,
    /// The innermost open entry's.
    pub(crate) path: Option<PathId>,
}

#[repr(align(128))] // Threads write their counters all the time, and must not share a cache line.
pub(crate) struct SharedThread {
    position: AtomicU64,
    /// Entries that were never started on the GPU. The worker counts those that fail later.
    pub(crate) untimed: [Counter; Untimed::ALL.len()],
    pub(crate) started: Counter,
    pub(crate) events: Counter,
    pub(crate) cost_ns: Counter,
    /// One more than the path of the latest step, if that was not timed. Otherwise zero.
    pub(crate) untimed_step: Counter,
    pub(crate) thread: Arc<Thread>,
    pub(crate) closed: AtomicBool,
    pub(crate) inbox: Mutex<Inbox>,
}

impl SharedThread {
    pub(super) fn for_this_thread() -> Self {
        let name = std::thread::current().name().map(text::bounded);
        Self {
            position: 0.into(),
            untimed: Default::default(),
            started: Counter::default(),
            events: Counter::default(),
            cost_ns: Counter::default(),
            untimed_step: Counter::default(),
            thread: Arc::new(Thread { id: process::thread_id(), name }),
            closed: false.into(),
            inbox: Mutex::default(),
        }
    }

    /// Call after counting a boundary: a worker that sees the new position then sees the counts too.
    #[inline]
    pub(crate) fn set_position(&self, Position { boundaries, path }: Position) {
        self.position.store(u64::from(boundaries) << 32 | path.map_or(0, |id| u64::from(id) + 1), Release);
    }

    pub(crate) fn position(&self) -> Position {
        let packed = self.position.load(Acquire);
        Position { boundaries: (packed >> 32) as u32, path: (packed as u32).checked_sub(1) }
    }
}
