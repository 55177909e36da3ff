//! One thread's events on one stream. Outside a recording they never fill the stream's queue, which would block the host.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::{self, MILLISECOND};
use crate::cuda::{self, ContextGuard, DriverError, EventPool, EventSlot, Stream, StreamKey};
use crate::model::Untimed;
use crate::sampling::StepGaps;
use crate::shared::{Company, Placement, SharedStream, Turn};

/// The events that a thread keeps for one stream outside a recording.
const USUAL_POOL: u32 = 4096;
/// How long the legacy stream gets no events after a capture was seen beside it. A record there ruins a capture that
/// begins at the same moment, and programs capture their graphs one after another.
const LEGACY_PAUSE: u64 = 100 * MILLISECOND;

/// How many of our events may be unfinished on the stream, a new one included.
///
/// The driver blocks the host at about 1,020 queued commands. These leave 600 to the program.
#[derive(Clone, Copy)]
pub(super) struct QueueLimit {
    queue: u32,
    /// How many events the thread may have for the stream in all.
    pool: u32,
}

impl QueueLimit {
    pub(super) const USUAL: Self = Self::of(false, false);

    /// Exits have a higher limit instead of reserved room, which a guard that is dropped on another thread would keep.
    #[inline(always)]
    pub(super) const fn of(is_timed_exit: bool, is_recorded: bool) -> Self {
        match (is_timed_exit, is_recorded) {
            (false, false) => Self { queue: 410, pool: USUAL_POOL },
            (true, false) => Self { queue: 512, pool: EventPool::CAPACITY as u32 },
            (false, true) => Self { queue: u32::MAX, pool: 32 * 1024 },
            (true, true) => Self { queue: u32::MAX, pool: EventPool::CAPACITY as u32 },
        }
    }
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

/// The slots of a stream's pool, as a circle in the order of their last records.
#[derive(Default)]
struct SlotCircle {
    slots: Vec<EventSlot>,
    /// The place of the oldest record. Its event is free once the worker has released it.
    oldest: usize,
    /// How many events were ever recorded, which is also the number of the last, and how many of them are known to be free.
    recorded: u64,
    released: u64,
}

impl SlotCircle {
    #[inline(always)]
    fn has_free_slot(&self) -> bool {
        self.recorded - self.released < self.slots.len() as u64
    }

    /// Asks the worker which events are free, and makes a new one if none is.
    #[cold]
    fn make_free_slot(
        &mut self,
        shared: &SharedStream,
        limit: QueueLimit,
        guard: &ContextGuard,
    ) -> Result<(), EventFailure> {
        self.released = shared.released();
        if self.has_free_slot() {
            return Ok(());
        }
        if self.slots.len() >= limit.pool as usize {
            return Err(EventFailure::Untimed(Untimed::Backlog));
        }
        let new = self.slots.len() as EventSlot;
        shared.pool.create(new, guard)?;
        self.slots.insert(self.oldest, new);
        Ok(())
    }

    /// Call once the oldest slot has been recorded anew.
    #[inline(always)]
    fn advance(&mut self) {
        self.oldest = if self.oldest + 1 == self.slots.len() { 0 } else { self.oldest + 1 };
        self.recorded += 1;
    }
}

pub(super) struct ThreadStream {
    shared: Arc<SharedStream>,
    /// Held while entries are open, so that their exits find the stream alive and in the same context.
    pub(super) stream: Option<Stream>,
    /// The number of the placement that entries on the stream have.
    pub(super) place: u16,
    /// Until then, a capture that was seen beside the legacy stream counts as still going on.
    paused_until: u64,
    circle: SlotCircle,
    turn: Turn,
    /// These three are about the interval that is under way.
    company: Company,
    pub(super) gaps: StepGaps,
    pub(super) own_work_ns: u64,
    /// Recognises the stream when it is bound again.
    pub(super) key: Option<StreamKey>,
    /// The thread's count of binds when this stream was last bound, to find the one that was bound longest ago.
    pub(super) bound_at: u64,
}

impl ThreadStream {
    pub(super) fn new(shared: SharedStream, key: Option<StreamKey>, thread_id: u64) -> Self {
        Self {
            turn: shared.turn(thread_id),
            place: Placement::Bound(Some(shared.location.device)).number(),
            shared: Arc::new(shared),
            stream: None,
            key,
            paused_until: 0,
            circle: SlotCircle::default(),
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
        self.circle.recorded
    }

    #[inline]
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
        self.circle.slots.len() > 2 * USUAL_POOL as usize
    }

    /// Whether both the stream's queue and the pool are known to have room for another event.
    #[inline]
    pub(super) fn has_room(&self, limit: QueueLimit) -> bool {
        self.fits(limit) && (self.circle.has_free_slot() || self.circle.slots.len() < limit.pool as usize)
    }

    /// Whether the stream's queue has room for another event.
    #[inline]
    fn fits(&self, limit: QueueLimit) -> bool {
        self.shared.queued() < limit.queue
    }

    /// Whether more events are unfinished on the stream than the layer allows itself outside a recording.
    pub(super) fn is_crowded(&self) -> bool {
        let Some(stream) = self.stream.as_ref().filter(|_| !self.fits(QueueLimit::USUAL)) else {
            return false;
        };
        let Ok(guard) = stream.hold(&self.shared.location.context) else { return false };
        self.make_room(QueueLimit::USUAL, &guard).is_err()
    }

    /// Asks the GPU how far it is, so that a slow worker is not mistaken for a full queue.
    #[cold]
    fn make_room(&self, limit: QueueLimit, guard: &ContextGuard) -> Result<(), EventFailure> {
        let SlotCircle { slots, oldest, recorded, .. } = &self.circle;
        let unfinished = ((recorded - self.shared.finished()) as usize).min(slots.len());
        let slot = |index| slots[(oldest + slots.len() - unfinished + index) % slots.len()];
        let _relaxed = cuda::Relaxed::enter();
        let finished = self.shared.pool.count_finished(unfinished, slot, guard)?;
        self.shared.note_finished(recorded - (unfinished - finished) as u64);
        if self.fits(limit) { Ok(()) } else { Err(EventFailure::Untimed(Untimed::QueueFull)) }
    }

    /// Records the oldest free event, or a new one, unless the context is dead or the event would join a graph capture.
    #[inline(always)]
    pub(super) fn record(&mut self, limit: QueueLimit, now: u64) -> Result<EventSlot, EventFailure> {
        let (Some(stream), None) = (&self.stream, self.shared.failure.get()) else {
            return Err(EventFailure::Untimed(Untimed::ContextLost));
        };
        let guard = stream.hold(&self.shared.location.context)?;
        let is_ready = now >= self.paused_until && self.fits(limit) && self.circle.has_free_slot();
        if !is_ready {
            if stream.is_capturing()? {
                return Err(note_capture(&self.shared, stream, &mut self.paused_until));
            }
            if now < self.paused_until {
                return Err(EventFailure::Untimed(Untimed::Capturing));
            }
            if !self.fits(limit) {
                self.make_room(limit, &guard)?;
            }
            self.circle.make_free_slot(&self.shared, limit, &guard)?;
        }
        let slot = self.circle.slots[self.circle.oldest];
        if !self.shared.pool.record(slot, stream, &guard)? {
            // The event stays free, so nobody queries it.
            return Err(note_capture(&self.shared, stream, &mut self.paused_until));
        }
        self.circle.advance();
        self.shared.note_recorded();
        Ok(slot)
    }

    /// What an event costs where it costs most.
    #[inline]
    pub(super) fn event_cost_ns(&self, host_cost_ns: u64) -> u64 {
        host_cost_ns.max(self.shared.stream_cost_ns.load(Relaxed).into())
    }
}

#[cold]
fn note_capture(shared: &SharedStream, stream: &Stream, paused_until: &mut u64) -> EventFailure {
    shared.has_captured.store(true, Relaxed);
    if stream.is_legacy() {
        *paused_until = clock::now() + LEGACY_PAUSE;
    }
    EventFailure::Untimed(Untimed::Capturing)
}

impl Drop for ThreadStream {
    fn drop(&mut self) {
        self.shared.close(self.circle.recorded);
    }
}
