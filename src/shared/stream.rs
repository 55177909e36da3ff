//! One thread's use of one stream. Its events are numbered from 1, and finish in that order.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::cuda::{DriverError, EventPool, StreamLocation, WeakStream};

/// What all threads and layers that use one stream must agree on.
///
/// Indexing by stream id needs no lock. Two streams that share a place share their limit on events, which is safe.
static STREAMS: [CommonState; 4096] =
    [const { CommonState { queued: AtomicU32::new(0), last_user: AtomicU64::new(0) } }; 4096];

#[derive(Debug)]
struct CommonState {
    /// Our events that may still be in the driver's queue.
    queued: AtomicU32,
    /// The stream's id in the high half, and in the low half the thread that last passed a span boundary on it.
    last_user: AtomicU64,
}

/// Tells a thread whether another one has passed a span boundary on the same stream since it did.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    last_user: &'static AtomicU64,
    own: u64,
}

impl Turn {
    /// The turn of a thread with no stream, which nobody can take from it.
    pub(crate) fn uncontested() -> Self {
        static NOBODY: AtomicU64 = AtomicU64::new(0);
        Self { last_user: &NOBODY, own: 0 }
    }

    #[inline(always)]
    pub(crate) fn is_held(self) -> bool {
        self.last_user.load(Relaxed) == self.own
    }

    /// Takes the turn, and says whether another thread had it.
    #[inline]
    pub(crate) fn take(self) -> bool {
        !self.is_held() && self.last_user.swap(self.own, Relaxed) >> 32 == self.own >> 32
    }
}

/// What an event costs the host, until that has been measured.
pub(crate) const FIRST_GUESS_AT_COST_NS: u32 = 1000;

#[derive(Debug)]
pub(crate) struct SharedStream {
    /// A number that no other `SharedStream` has.
    pub(crate) key: u64,
    pub(crate) location: StreamLocation,
    pub(crate) pool: EventPool,
    pub(crate) weak: Option<WeakStream>,
    /// What one event costs the launching thread, as that measures it.
    pub(crate) host_cost_ns: AtomicU32,
    /// What one event costs the stream, as the worker measures it.
    pub(crate) stream_cost_ns: AtomicU32,
    /// The thread has found the stream being captured into a graph.
    pub(crate) has_captured: AtomicBool,
    /// What killed the context.
    pub(crate) failure: OnceLock<DriverError>,
    /// How many events the GPU is known to have reached.
    finished: AtomicU64,
    /// How many events the worker no longer needs, so that they can be recorded again.
    released: AtomicU64,
    /// How many events were recorded, stored on closing.
    recorded: AtomicU64,
    closed: AtomicBool,
}

impl SharedStream {
    pub(crate) fn new(location: StreamLocation, weak: Option<WeakStream>) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        Self {
            key: NEXT_KEY.fetch_add(1, Relaxed),
            location,
            pool: EventPool::new(location.context),
            weak,
            host_cost_ns: FIRST_GUESS_AT_COST_NS.into(),
            stream_cost_ns: 0.into(),
            has_captured: false.into(),
            failure: OnceLock::new(),
            finished: 0.into(),
            released: 0.into(),
            recorded: 0.into(),
            closed: false.into(),
        }
    }

    #[inline]
    fn common(&self) -> &'static CommonState {
        // Ids are consecutive, and the factor puts neighbours on different cache lines.
        &STREAMS[(self.location.stream_id as usize).wrapping_mul(17) % STREAMS.len()]
    }

    pub(crate) fn turn(&self, thread_id: u64) -> Turn {
        // One is added so that no stream's value is that of an unused place.
        let own = (self.location.stream_id + 1) << 32 | thread_id & u64::from(u32::MAX);
        Turn { last_user: &self.common().last_user, own }
    }

    /// Our events that may still be in the driver's queue for this stream.
    #[inline]
    pub(crate) fn queued(&self) -> u32 {
        self.common().queued.load(Relaxed)
    }

    #[inline]
    pub(crate) fn note_recorded(&self) {
        self.common().queued.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    /// Either side may learn of progress first. Whichever moves the count frees the room, exactly once.
    pub(crate) fn note_finished(&self, events: u64) {
        let before = self.finished.fetch_max(events, Relaxed);
        self.common().queued.fetch_sub(events.saturating_sub(before) as u32, Relaxed);
    }

    #[inline]
    pub(crate) fn released(&self) -> u64 {
        self.released.load(Acquire)
    }

    pub(crate) fn release(&self, events: u64) {
        self.released.store(events, Release);
    }

    /// The thread will send nothing more about this stream.
    pub(crate) fn close(&self, recorded: u64) {
        self.recorded.store(recorded, Relaxed);
        self.closed.store(true, Release);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }
}

impl Drop for SharedStream {
    fn drop(&mut self) {
        // Nobody will see the remaining events finish.
        self.note_finished(self.recorded.load(Relaxed));
    }
}
