//! What one launching thread shows the worker.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use tracing::Metadata;

use super::{Record, lock};
use crate::clock::MILLISECOND;
use crate::cuda::{DriverError, Identity, process};
use crate::profile::{Fields, Thread, Untimed};
use crate::text;

/// A counter with one writer, which so needs no locked instruction.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Counts one thread's entries of one span, on one device, with one set of attribute values.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// `None` for the thread's catch-all.
    pub(crate) metadata: Option<&'static Metadata<'static>>,
    pub(crate) device: Option<&'static Identity>,
    pub(crate) fields: Fields,
    pub(crate) calls: Counter,
}

/// Things that a thread hands over now and then. Only it and the worker take this lock.
#[derive(Debug, Default)]
pub(crate) struct Inbox {
    pub(crate) ring: Option<rtrb::Consumer<Record>>,
    pub(crate) tallies: Vec<Arc<Tally>>,
    /// Indexed by the slots that [`ThreadLink::open_step`] names.
    pub(crate) step_sites: Vec<&'static Metadata<'static>>,
    pub(crate) error: Option<DriverError>,
}

#[derive(Debug)]
#[repr(align(128))] // Threads write their counters all the time, and must not share a cache line.
pub(crate) struct ThreadLink {
    pub(crate) thread: Arc<Thread>,
    pub(crate) entered: Counter,
    /// Entries that were never started on the GPU. The worker counts those that fail later.
    pub(crate) untimed: [Counter; Untimed::ALL.len()],
    pub(crate) events: Counter,
    pub(crate) cost_ns: Counter,
    pub(crate) closed: AtomicBool,
    pub(crate) inbox: Mutex<Inbox>,
    /// The step's slot in the low 16 bits, and above them the millisecond at which it was entered.
    open_step: AtomicU64,
}

impl ThreadLink {
    pub(super) fn for_this_thread() -> Self {
        let name = std::thread::current().name().map(text::bounded);
        Self {
            thread: Arc::new(Thread { id: process::thread_id(), name }),
            entered: Counter::default(),
            untimed: Default::default(),
            events: Counter::default(),
            cost_ns: Counter::default(),
            closed: false.into(),
            inbox: Mutex::default(),
            open_step: 0.into(),
        }
    }

    /// Shows which step the thread is in, even one that sampling skips, so that a hang in it has a name.
    #[inline]
    pub(crate) fn begin_step(&self, slot: u16, coarse_now: u64) {
        self.open_step.store((coarse_now / MILLISECOND) << 16 | u64::from(slot), Relaxed);
    }

    #[inline]
    pub(crate) fn end_step(&self) {
        self.open_step.store(0, Relaxed);
    }

    /// The step that the thread is in, and about when it was entered.
    pub(crate) fn open_step(&self) -> Option<(&'static Metadata<'static>, u64)> {
        let packed = Some(self.open_step.load(Relaxed)).filter(|&packed| packed != 0)?;
        let metadata = *lock(&self.inbox).step_sites.get(usize::from(packed as u16))?;
        Some((metadata, (packed >> 16) * MILLISECOND))
    }
}
