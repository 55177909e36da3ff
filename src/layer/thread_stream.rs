//! One thread's events on one stream. Outside a recording they never fill the stream's queue, which would block the host.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::{self, MILLISECOND};
use crate::cuda::{self, DriverError, EventPool, EventSlot, Stream, StreamKey};
use crate::model::Untimed;
use crate::shared::SharedStream;

/// The events that a thread keeps for one stream outside a recording.
const USUAL_POOL: usize = 4096;
/// How long the legacy stream gets no events after a capture was seen beside it. A record there ruins a capture that
/// begins at the same moment, and programs capture their graphs one after another.
const LEGACY_PAUSE: u64 = 100 * MILLISECOND;

/// How many of our events may be unfinished on the stream, a new one included.
///
/// The driver blocks the host at about 1,020 queued commands. These leave 600 to the program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Room {
    queue: u32,
    /// The same without this thread's events inside windows, so that frequent steps cannot crowd windows out.
    outside_windows: u32,
    pool: usize,
}

impl Room {
    pub(super) const STEP: Self = Self { queue: 410, outside_windows: 240, pool: USUAL_POOL };
    /// Leaves room for steps, which matter most.
    pub(super) const INSIDE_STEP: Self = Self { queue: 280, outside_windows: 160, ..Self::STEP };
    pub(super) const WINDOW: Self = Self { queue: 384, outside_windows: u32::MAX, ..Self::STEP };
    /// Leaves room for the window that is due.
    pub(super) const EXTRA_WINDOW: Self = Self { queue: 256, ..Self::WINDOW };
    /// When everything is timed, there are no windows to leave room for.
    pub(super) const ANY_STEP: Self = Self { outside_windows: u32::MAX, ..Self::STEP };
    /// Nothing is reserved for exits, since a guard that is dropped on another thread would keep its room for ever.
    pub(super) const EXIT: Self = Self { queue: 512, outside_windows: u32::MAX, pool: EventPool::CAPACITY };
    pub(super) const RECORDING: Self = Self { queue: u32::MAX, outside_windows: u32::MAX, pool: 32 * 1024 };
    pub(super) const RECORDING_EXIT: Self = Self { pool: EventPool::CAPACITY, ..Self::RECORDING };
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
    pub(super) shared: Arc<SharedStream>,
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
    pub(super) recorded: u64,
    /// The numbers of the events outside windows that are not known to have finished.
    outside_windows: VecDeque<u64>,
    /// Whether the last span boundary on the stream had an event, so that the segment after it can be timed.
    pub(super) is_after_event: bool,
    pub(super) lacks_counts: bool,
    /// When the outermost entry began or last had a checkpoint.
    pub(super) checkpoint_at: u64,
    /// That entry's work field, or zero.
    pub(super) work: f32,
    /// The stream's turn among the thread's, to find the one that was bound longest ago.
    pub(super) bound_in_turn: u64,
}

impl ThreadStream {
    pub(super) fn new(shared: SharedStream, key: Option<StreamKey>) -> Self {
        Self {
            shared: Arc::new(shared),
            stream: None,
            key,
            paused_until: 0,
            slots: VecDeque::new(),
            released: 0,
            recorded: 0,
            outside_windows: VecDeque::with_capacity(Room::EXIT.queue as usize),
            is_after_event: false,
            lacks_counts: false,
            checkpoint_at: 0,
            work: 0.0,
            bound_in_turn: 0,
        }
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
        if self.stream.as_ref().is_some_and(Stream::is_legacy) {
            self.paused_until = clock::now() + LEGACY_PAUSE;
        }
        EventFailure::Untimed(Untimed::Capturing)
    }

    #[inline]
    pub(super) fn fits(&mut self, events: u32, room: Room) -> bool {
        if room.outside_windows != u32::MAX {
            self.forget_finished();
        }
        self.shared.queued() + events <= room.queue
            && self.outside_windows.len() < room.outside_windows as usize
    }

    fn forget_finished(&mut self) {
        let finished = self.shared.finished();
        while self.outside_windows.front().is_some_and(|&number| number <= finished) {
            self.outside_windows.pop_front();
        }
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
    pub(super) fn record(&mut self, room: Room) -> Result<EventSlot, EventFailure> {
        let stream = self.stream.as_ref().ok_or(EventFailure::Untimed(Untimed::Unbound))?;
        let guard = stream.hold(&self.shared.location.context)?;
        let oldest = self.recorded + 1 - self.slots.len() as u64;
        if oldest > self.released {
            self.released = self.shared.released();
        }
        if self.slots.is_empty() || oldest > self.released {
            if self.slots.len() >= room.pool {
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

    /// Says that the last event is not part of a window.
    pub(super) fn note_outside_window(&mut self) {
        self.forget_finished();
        self.outside_windows.push_back(self.recorded);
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
