//! A lane is one thread's use of one stream. Its events, called marks, finish in the order they were recorded.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use crate::cuda::{DriverError, Location, RawEvent};

/// Unfinished and promised marks on each stream, over all threads and layers.
///
/// Indexing by stream id needs no lock. Two streams that share a slot share their limit, which is safe.
static QUEUED: [AtomicU32; 4096] = [const { AtomicU32::new(0) }; 4096];

/// What a mark costs the host, until that has been measured.
pub(crate) const FIRST_GUESS_AT_COST_NS: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LaneKey(u64);

#[derive(Debug)]
pub(crate) struct LaneLink {
    pub(crate) key: LaneKey,
    pub(crate) location: Location,
    /// What one mark costs the launching thread, as that measures it.
    pub(crate) host_cost_ns: AtomicU32,
    /// What one mark costs the stream, as the worker measures it.
    pub(crate) stream_cost_ns: AtomicU32,
    /// The thread will record no more marks.
    pub(crate) closed: AtomicBool,
    /// What killed the context.
    pub(crate) failure: OnceLock<DriverError>,
    /// How many marks the GPU is known to have reached.
    finished: AtomicU64,
    /// How many marks were recorded, stored when the lane closes.
    recorded: AtomicU64,
}

impl LaneLink {
    pub(crate) fn new(location: Location) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        Self {
            key: LaneKey(NEXT_KEY.fetch_add(1, Relaxed)),
            location,
            host_cost_ns: FIRST_GUESS_AT_COST_NS.into(),
            stream_cost_ns: 0.into(),
            closed: false.into(),
            failure: OnceLock::new(),
            finished: 0.into(),
            recorded: 0.into(),
        }
    }

    fn queued(&self) -> &'static AtomicU32 {
        // Ids are consecutive; the factor puts neighbours on different cache lines.
        &QUEUED[(self.location.stream_id as usize).wrapping_mul(17) % QUEUED.len()]
    }

    /// Promises room for an entry's two marks, unless the stream would then hold more than `limit`.
    #[inline]
    pub(crate) fn reserve_pair(&self, limit: u32) -> bool {
        self.queued().fetch_update(Relaxed, Relaxed, |n| n.checked_add(2).filter(|&n| n <= limit)).is_ok()
    }

    /// Gives back room that was promised and not used.
    #[inline]
    pub(crate) fn release(&self, marks: u32) {
        self.queued().fetch_sub(marks, Relaxed);
    }

    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    /// Either side may learn of progress first. Whichever moves the count frees the room, exactly once.
    pub(crate) fn note_finished(&self, marks: u64) {
        let before = self.finished.fetch_max(marks, Relaxed);
        self.release(marks.saturating_sub(before) as u32);
    }

    pub(crate) fn close(&self, recorded: u64) {
        self.recorded.store(recorded, Relaxed);
        self.closed.store(true, std::sync::atomic::Ordering::Release);
    }
}

impl Drop for LaneLink {
    fn drop(&mut self) {
        // Nobody will see the remaining marks finish.
        self.note_finished(self.recorded.load(Relaxed));
    }
}

/// A pooled event. Its thread may record it again once the worker has let go of it.
#[derive(Debug)]
pub(crate) struct Mark {
    pub(crate) event: RawEvent,
    pub(crate) lane: Arc<LaneLink>,
    /// When its record returned. Lag counts from then, so that a thread that lost its core in the call shows none.
    pub(crate) recorded_at: AtomicU64,
}

impl Drop for Mark {
    fn drop(&mut self) {
        if self.lane.failure.get().is_some() {
            self.event.abandon();
        }
    }
}
