//! What one launching thread shows the worker: its counts, and where it is. Only that thread writes any of it.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use super::message::Message;
use super::paths::{Path, PathId};
use crate::cuda::{DriverError, process};
use crate::model::{Thread, Untimed, text};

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
        self.0.store(value, Release);
    }

    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Acquire)
    }
}

/// A [`Counter`] for amounts with fractions.
#[derive(Debug, Default)]
pub(crate) struct FloatCounter(Counter);

impl FloatCounter {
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
    /// The entries that have exited, and the sum of their work field.
    pub(crate) calls: Counter,
    pub(crate) work: FloatCounter,
    /// About when the path was last entered.
    pub(crate) entered_at: Counter,
    pub(crate) path: Arc<Path>,
}

impl PathCounts {
    pub(crate) fn new(path: Arc<Path>) -> Self {
        Self {
            calls: Counter::default(),
            work: FloatCounter::default(),
            entered_at: Counter::default(),
            path,
        }
    }
}

/// Things that a thread hands over now and then. Only it and the worker take this lock.
#[derive(Default)]
pub(crate) struct Handover {
    pub(crate) ring: Option<rtrb::Consumer<Message>>,
    pub(crate) paths: Vec<Arc<PathCounts>>,
    pub(crate) error: Option<DriverError>,
}

/// Where a thread is. It changes at every span boundary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ThreadPosition {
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
    /// The events, those of them that were for the ends of sampled steps, and what they all cost.
    pub(crate) events: Counter,
    pub(crate) step_events: Counter,
    pub(crate) cost_ns: Counter,
    /// The part of that cost by which the first events of steps were dearer than others.
    pub(crate) waking_ns: Counter,
    /// What the thread has spent on the layer apart from events.
    pub(crate) other_cost_ns: Counter,
    /// One more than the path of the latest step, if that was not timed. Otherwise zero.
    pub(crate) untimed_step: Counter,
    pub(crate) thread: Arc<Thread>,
    pub(crate) closed: AtomicBool,
    pub(crate) handover: Mutex<Handover>,
}

impl SharedThread {
    pub(super) fn for_this_thread() -> Self {
        let name = std::thread::current().name().map(text::bounded);
        Self {
            position: 0.into(),
            untimed: Default::default(),
            started: Counter::default(),
            events: Counter::default(),
            step_events: Counter::default(),
            cost_ns: Counter::default(),
            waking_ns: Counter::default(),
            other_cost_ns: Counter::default(),
            untimed_step: Counter::default(),
            thread: Arc::new(Thread { id: process::thread_id(), name }),
            closed: false.into(),
            handover: Mutex::default(),
        }
    }

    /// Call after counting a boundary: a worker that sees the new position then sees the counts too.
    #[inline]
    pub(crate) fn set_position(&self, ThreadPosition { boundaries, path }: ThreadPosition) {
        self.position.store(u64::from(boundaries) << 32 | path.map_or(0, |id| u64::from(id) + 1), Release);
    }

    pub(crate) fn position(&self) -> ThreadPosition {
        let packed = self.position.load(Acquire);
        ThreadPosition { boundaries: (packed >> 32) as u32, path: (packed as u32).checked_sub(1) }
    }
}
