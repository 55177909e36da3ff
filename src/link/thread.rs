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
    /// Indexed by the slots that [`ThreadLink::begin_step`] names.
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
    /// The latest step's slot in the low 14 bits, then its two flags, then the millisecond at which it was entered.
    step: AtomicU64,
}

const IS_OPEN: u64 = 1 << 14;
const IS_TIMED: u64 = 1 << 15;

/// The latest step of a thread, timed or not.
#[derive(Clone, Copy)]
pub(crate) struct LatestStep {
    pub(crate) metadata: &'static Metadata<'static>,
    /// By the coarse clock.
    pub(crate) entered_at: u64,
    pub(crate) is_open: bool,
    pub(crate) is_timed: bool,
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
            step: 0.into(),
        }
    }

    /// Shows which step the thread is in, even one that sampling skips, so that a hang in it has a name.
    #[inline]
    pub(crate) fn begin_step(&self, slot: u16, coarse_now: u64, is_timed: bool) {
        let flags = if is_timed { IS_OPEN | IS_TIMED } else { IS_OPEN };
        self.step.store((coarse_now / MILLISECOND) << 16 | flags | u64::from(slot), Relaxed);
    }

    #[inline]
    pub(crate) fn end_step(&self) {
        self.step.store(self.step.load(Relaxed) & !IS_OPEN, Relaxed);
    }

    pub(crate) fn latest_step(&self) -> Option<LatestStep> {
        let packed = Some(self.step.load(Relaxed)).filter(|&packed| packed != 0)?;
        Some(LatestStep {
            metadata: lock(&self.inbox).step_sites.get((packed % IS_OPEN) as usize)?,
            entered_at: (packed >> 16) * MILLISECOND,
            is_open: packed & IS_OPEN != 0,
            is_timed: packed & IS_TIMED != 0,
        })
    }

    pub(crate) fn open_step(&self) -> Option<LatestStep> {
        self.latest_step().filter(|step| step.is_open)
    }
}
