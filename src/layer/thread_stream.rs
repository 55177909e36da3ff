//! One thread's events on one stream. Outside a recording they never fill the stream's queue, which would block the host.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::{self, MILLISECOND};
use crate::cuda::{self, DriverError, EventPool, EventSlot, Stream, StreamKey};
use crate::model::Untimed;
use crate::sampling::StepGaps;
use crate::shared::{Company, SharedStream, Turn};

/// The events that a thread keeps for one stream outside a recording.
const USUAL_POOL: usize = 4096;
/// How long the legacy stream gets no events after a capture was seen beside it. A record there ruins a capture that
/// begins at the same moment, and programs capture their graphs one after another.
const LEGACY_PAUSE: u64 = 100 * MILLISECOND;

/// How many of our events may be unfinished on the stream, a new one included.
///
/// The driver blocks the host at about 1,020 queued commands. These leave 600 to the program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct QueueLimit {
    queue: u32,
    /// How many events the thread may have for the stream in all.
    pool: usize,
}

impl QueueLimit {
    pub(super) const USUAL: Self = Self { queue: 410, pool: USUAL_POOL };
    /// Exits have a higher limit instead of reserved room, which a guard that is dropped on another thread would keep.
    pub(super) const EXIT: Self = Self { queue: 512, pool: EventPool::CAPACITY };
    pub(super) const RECORDED: Self = Self { queue: u32::MAX, pool: 32 * 1024 };
    pub(super) const RECORDED_EXIT: Self = Self { queue: u32::MAX, pool: EventPool::CAPACITY };
}

pub(super) enum EventFailure {
    Untimed(Untimed),
    Driver(DriverError),
}

impl From<DriverError> for EventFailure {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

pub(super) struct ThreadStream {
    shared: Arc<SharedStream>,
    /// Held while entries are open, so that their exits find the stream alive and in the same context.
    pub(super) stream: Option<Stream>,
    /// Recognises the stream when it is bound again.
    pub(super) key: Option<StreamKey>,
    /// Until then, a capture that was seen beside the legacy stream counts as still going on.
    paused_until: u64,
    /// The pool's slots, in the order of their last records. The oldest is free once the worker has released it.
    slots: VecDeque<EventSlot>,
    released: u64,
    /// How many events were ever recorded, which is also the number of the last.
    recorded: u64,
    turn: Turn,
    /// These three are about the interval that is under way.
    company: Company,
    pub(super) gaps: StepGaps,
    pub(super) own_work_ns: u64,
    /// The thread's count of binds when this stream was last bound, to find the one that was bound longest ago.
    pub(super) bound_at: u64,
}

impl ThreadStream {
    pub(super) fn new(shared: SharedStream, key: Option<StreamKey>, thread_id: u64) -> Self {
        Self {
            turn: shared.turn(thread_id),
            shared: Arc::new(shared),
            stream: None,
            key,
            paused_until: 0,
            slots: VecDeque::new(),
            released: 0,
            recorded: 0,
            company: Company::Alone,
            gaps: StepGaps::default(),
            own_work_ns: 0,
            bound_at: 0,
        }
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<SharedStream> {
        &self.shared
    }

    #[inline]
    pub(super) fn recorded(&self) -> u64 {
        self.recorded
    }

    pub(super) fn turn(&self) -> Turn {
        self.turn
    }

    /// Says whether another thread has passed a span boundary on the stream since this one last did.
    #[inline]
    pub(super) fn take_turn(&mut self, is_in_span: bool) -> bool {
        let is_displaced = self.turn.take();
        if is_displaced {
            self.company = self.company.max(if is_in_span { Company::Disturbed } else { Company::TookTurns });
        }
        is_displaced
    }

    pub(super) fn note_disturbance(&mut self) {
        self.company = Company::Disturbed;
    }

    /// Call after an event. Says what other threads did in the interval that it ends.
    #[inline]
    pub(super) fn take_company(&mut self) -> Company {
        // Another thread may have come in between the boundary and the record. The next boundary then finds that too.
        let company = std::mem::replace(&mut self.company, Company::Alone);
        if self.turn.is_held() { company } else { Company::Disturbed }
    }

    /// Whether a recording has left it with more events than it needs.
    pub(super) fn is_oversized(&self) -> bool {
        self.slots.len() > 2 * USUAL_POOL
    }

    /// Makes sure that the context is alive, and that an event would not join a graph capture.
    #[inline]
    pub(super) fn check(&mut self, now: u64) -> Result<(), EventFailure> {
        let (Some(stream), None) = (&self.stream, self.shared.failure.get()) else {
            return Err(EventFailure::Untimed(Untimed::ContextLost));
        };
        stream.check(&self.shared.location.context)?;
        if stream.is_capturing()? {
            return Err(self.note_capture());
        }
        if now < self.paused_until { Err(EventFailure::Untimed(Untimed::Capturing)) } else { Ok(()) }
    }

    #[cold]
    fn note_capture(&mut self) -> EventFailure {
        self.shared.has_captured.store(true, Relaxed);
        if self.stream.as_ref().is_some_and(Stream::is_legacy) {
            self.paused_until = clock::now() + LEGACY_PAUSE;
        }
        EventFailure::Untimed(Untimed::Capturing)
    }

    /// Whether the stream's queue has room for another event.
    #[inline]
    pub(super) fn fits(&self, limit: QueueLimit) -> bool {
        self.shared.queued() < limit.queue
    }

    /// Asks the GPU how far it is, so that a slow worker is not mistaken for a full queue.
    #[cold]
    pub(super) fn check_progress(&mut self) -> Result<(), DriverError> {
        let Some(stream) = &self.stream else { return Ok(()) };
        let guard = stream.hold(&self.shared.location.context)?;
        let unfinished = ((self.recorded - self.shared.finished()) as usize).min(self.slots.len());
        let first = self.slots.len() - unfinished;
        let _relaxed = cuda::Relaxed::enter();
        let finished =
            self.shared.pool.count_finished(unfinished, |index| self.slots[first + index], &guard)?;
        self.shared.note_finished(self.recorded - (unfinished - finished) as u64);
        Ok(())
    }

    /// Records the oldest free event, or a new one. Call [`Self::check`] first.
    #[inline(always)]
    pub(super) fn record(&mut self, limit: QueueLimit) -> Result<EventSlot, EventFailure> {
        let stream = self.stream.as_ref().ok_or(EventFailure::Untimed(Untimed::Unbound))?;
        let guard = stream.hold(&self.shared.location.context)?;
        let oldest = self.recorded + 1 - self.slots.len() as u64;
        if oldest > self.released {
            self.released = self.shared.released();
        }
        if self.slots.is_empty() || oldest > self.released {
            if self.slots.len() >= limit.pool {
                return Err(EventFailure::Untimed(Untimed::Backlog));
            }
            let new = self.slots.len() as EventSlot;
            self.shared.pool.create(new, &guard)?;
            self.slots.push_front(new);
        }
        let slot = self.slots[0];
        if !self.shared.pool.record(slot, stream, &guard)? {
            // The event stays free, so nobody queries it.
            return Err(self.note_capture());
        }
        self.slots.pop_front();
        self.slots.push_back(slot);
        self.recorded += 1;
        self.shared.note_recorded();
        Ok(slot)
    }

    /// What an event costs where it costs most.
    #[inline]
    pub(super) fn event_cost_ns(&self, host_cost_ns: f64) -> f64 {
        host_cost_ns.max(self.shared.stream_cost_ns.load(Relaxed).into())
    }
}

impl Drop for ThreadStream {
    fn drop(&mut self) {
        self.shared.close(self.recorded);
    }
}
