//! What the slow paths of enter and exit share: ending a segment, windows, and telling the worker.
//!
//! Every segment on a stream is either timed, by events at both its ends, or counted. Counts go to the innermost
//! measured entry on the stream or, if there is none, to the steps that were skipped.

use std::sync::atomic::Ordering::Relaxed;

use super::counts::RowId;
use super::stack::{Kind, Stack};
use super::streams::{Recorded, StreamId};
use super::thread_stream::Room;
use crate::clock::{self, SECOND};
use crate::model::{EntryId, Untimed};
use crate::sampling::{BLOCK, Plan, Window};
use crate::shared::{Enter, Event, Kept, Measure, Phase, Record, TICK_NS};

/// An entry that has been open this long has its children measured on their own.
pub(super) const STAYS_OPEN_NS: u64 = 3 * TICK_NS;

/// An open entry whose length is being measured.
pub(super) struct Measured {
    pub(super) id: EntryId,
    pub(super) stream: StreamId,
    pub(super) row: RowId,
    pub(super) plan: Plan,
    /// The thread's count of boundaries before the first segment.
    pub(super) began_at: u32,
    /// The block of its latest segment, and whether that is being timed.
    pub(super) block: Option<u32>,
    pub(super) is_in_window: bool,
}

/// Whether entries are sampled or all timed and, if all, why.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timing {
    Sampled,
    /// The program has only just started.
    Free,
    /// The settings ask for it.
    Unlimited,
    /// A recording asks for it, even if the stream's queue fills.
    Recorded,
}

/// One span boundary on a stream, while the slow path handles it.
pub(super) struct Boundary {
    pub(super) stream: StreamId,
    pub(super) now: u64,
    pub(super) timing: Timing,
    /// The depth of the entry that owns the segment that ends here.
    pub(super) owner: Option<usize>,
    /// The place in `measured` of the entry that the segment is part of.
    pub(super) measured: Option<usize>,
    /// The stream's entries have been open for long, and should report what they have so far.
    pub(super) is_checkpoint: bool,
    /// The segment is in a window, and needs only an event here to be timed.
    pub(super) ends_window_segment: bool,
    block: u16,
}

/// What an event is for, which says what it is charged to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    End,
    Window,
}

impl Stack {
    /// Takes in what happened since the last slow boundary. Gives the time before, if the epoch has changed.
    #[inline]
    pub(super) fn catch_up(&mut self) -> Option<u64> {
        if let Some(stream) = self.counting_on.filter(|_| self.boundaries != self.uncounted_boundary) {
            self.streams[stream].is_after_event = false;
        }
        let epoch = self.shared.epoch();
        (std::mem::replace(&mut self.epoch, epoch) != epoch)
            .then(|| std::mem::replace(&mut self.about_now, clock::now()))
    }

    /// The one place that says whether everything is timed.
    #[inline]
    pub(super) fn timing(&self, phase: Option<Phase>) -> Timing {
        let (shared, schedule) = (&self.shared, &self.shared.schedule);
        let is_scheduled = phase.is_some_and(|phase| phase != Phase::Wait) && schedule.is_running();
        if shared.is_recording() || (is_scheduled && !schedule.is_full.load(Relaxed)) {
            Timing::Recorded
        } else if self.about_now < self.crowded_until {
            Timing::Sampled
        } else if !shared.settings.samples() {
            Timing::Unlimited
        } else if shared.limiter.has_free_events() {
            Timing::Free
        } else {
            Timing::Sampled
        }
    }

    #[inline]
    pub(super) fn boundary(
        &mut self,
        stream: StreamId,
        timing: Timing,
        now: u64,
        has_ticked: bool,
    ) -> Boundary {
        self.count_on(Some(stream));
        let owner = self.innermost_on(stream);
        let measured = self.measured.iter().rposition(|measured| measured.stream == stream);
        if owner.is_none() {
            self.streams[stream].checkpoint_at = now;
        }
        let entry = measured.map(|index| &self.measured[index]);
        let block = entry.and_then(|entry| entry.block).unwrap_or(0) as u16;
        let ends_window_segment =
            entry.is_some_and(|it| it.is_in_window) && self.streams[stream].is_after_event;
        let is_checkpoint = has_ticked && self.is_time_for_checkpoint(stream, now);
        Boundary { stream, now, timing, owner, measured, is_checkpoint, ends_window_segment, block }
    }

    #[cold]
    fn is_time_for_checkpoint(&mut self, stream: StreamId, now: u64) -> bool {
        let elapsed = now.saturating_sub(self.streams[stream].checkpoint_at);
        let interval = self.shared.limiter.ends.interval(self.streams.event_cost_ns(stream), now);
        if elapsed < TICK_NS || (elapsed as f64) < interval {
            return false;
        }
        self.streams[stream].checkpoint_at = now;
        for frame in self.frames.iter_mut().filter(|frame| frame.scope.stream == Ok(stream)) {
            let row = &mut self.counts[frame.row];
            // A fast path must not lead back to an entry that stays open.
            frame.kind = Kind::Slow;
            // `entered_at` can be a tick early.
            if now.saturating_sub(row.shared.entered_at.get()) >= STAYS_OPEN_NS + TICK_NS {
                (frame.stays_open, row.stays_open, row.is_plain) = (true, true, false);
            }
        }
        true
    }

    /// Whether the segment that begins at this boundary is in a window of the measured entry at `index`.
    #[inline]
    pub(super) fn is_in_window(&mut self, index: usize, boundary: &Boundary) -> bool {
        let entry = &mut self.measured[index];
        let block = self.boundaries.wrapping_sub(entry.began_at) / BLOCK;
        if entry.block.replace(block) != Some(block) {
            self.measured[index].is_in_window =
                boundary.timing == Timing::Sampled && self.begins_window(index, block, boundary);
        }
        self.measured[index].is_in_window
    }

    fn begins_window(&mut self, index: usize, block: u32, &Boundary { stream, now, .. }: &Boundary) -> bool {
        let (entry, event_ns) = (&mut self.measured[index], self.streams.event_cost_ns(stream));
        let Some(window) = entry.plan.window(block, now, event_ns, &self.shared.limiter, &mut self.rng)
        else {
            return false;
        };
        let sampler = &mut self.counts[entry.row].sampler;
        let room = if window == Window::Due { Room::WINDOW } else { Room::EXTRA_WINDOW };
        let has_room = self.streams.has_room(stream, sampler.window_events(), room);
        if has_room && window == Window::Due {
            sampler.note_due_window();
        }
        has_room
    }

    /// Records the boundary's event and pays for it. There must be room in the ring to tell the worker.
    #[inline(always)]
    pub(super) fn record(
        &mut self,
        boundary: &Boundary,
        purpose: Purpose,
        room: Room,
        own_start: u64,
    ) -> Result<Recorded, Untimed> {
        let &Boundary { stream, now, timing, .. } = boundary;
        let recorded = self.streams.event(stream, room, now, own_start);
        match recorded {
            Ok(Recorded { slot: Some(_), .. }) => self.pay(stream, now, timing, purpose),
            Ok(_) => {}
            Err(reason) => {
                if let Some(index) = boundary.measured.filter(|_| purpose == Purpose::Window) {
                    self.measured[index].is_in_window = false;
                }
                // Timing everything would go on taking the first entries that fit, and never see the others.
                if reason == Untimed::QueueFull && timing != Timing::Sampled {
                    self.crowded_until = now + SECOND;
                    self.shared.limiter.end_free_events();
                }
            }
        }
        recorded
    }

    #[inline(always)]
    pub(super) fn pay(&mut self, stream: StreamId, now: u64, timing: Timing, purpose: Purpose) {
        let (cost_ns, limiter) = (self.streams.event_cost_ns(stream), &self.shared.limiter);
        self.thread.events.add(1);
        self.thread.cost_ns.add(cost_ns as u64);
        match timing {
            Timing::Sampled => {
                limiter.events.spend(cost_ns, now);
                if purpose == Purpose::End {
                    limiter.ends.spend(cost_ns, now);
                    self.streams[stream].note_outside_window();
                }
            }
            Timing::Free => limiter.use_free_event(),
            Timing::Unlimited => {}
            Timing::Recorded => {
                if self.streams[stream].recorded.is_multiple_of(64)
                    && !self.streams.has_room(stream, 0, Room::ANY_STEP)
                {
                    self.shared.crowded_queues.fetch_add(1, Relaxed);
                }
            }
        }
    }

    /// Ends the stream's current segment, and describes it for the worker if the boundary has an event.
    /// `sends_counts` is for a boundary at which the measured entry changes.
    #[inline(always)]
    pub(super) fn end_segment(
        &mut self,
        boundary: &Boundary,
        recorded: Result<Recorded, Untimed>,
        sends_counts: bool,
    ) -> Result<Event, Untimed> {
        let stream = &mut self.streams[boundary.stream];
        let was_after_event = std::mem::replace(&mut stream.is_after_event, recorded.is_ok());
        let is_timed = was_after_event && recorded.is_ok() && boundary.measured.is_some();
        if let Some(owner) = boundary.owner.filter(|_| !is_timed) {
            self.frames[owner].segments += 1;
        }
        if sends_counts || boundary.is_checkpoint {
            self.send_counts(boundary.stream);
        }
        recorded.map(|Recorded { slot, took_ns, .. }| Event {
            slot,
            block: is_timed.then_some(boundary.block),
            took_ns,
            is_checkpoint: boundary.is_checkpoint,
            lacks_counts: std::mem::take(&mut self.streams[boundary.stream].lacks_counts),
        })
    }

    /// The rows hold the counts of one stream at a time.
    #[inline]
    fn count_on(&mut self, stream: Option<StreamId>) {
        match std::mem::replace(&mut self.counting_on, stream) {
            before if before == stream => {}
            Some(before) => self.send_counts(before),
            None => self.counts.take_segments(|_, _| ()),
        }
    }

    pub(super) fn send_counts(&mut self, stream: StreamId) {
        for frame in
            self.frames.iter_mut().filter(|frame| frame.scope.stream == Ok(stream) && frame.segments > 0)
        {
            self.counts.add_segments(frame.row, std::mem::take(&mut frame.segments));
        }
        if self.counts.counted() == 0 {
            return;
        }
        let own = &mut self.streams[stream];
        let is_measured = self.measured.iter().any(|measured| measured.stream == stream);
        // The room that the caller has made sure of, for the open entries that it is about to send, must remain.
        let records = self.counts.counted() + 4 * self.frames.len() + 8;
        if is_measured && self.outbox.has_room(records, &self.thread) {
            self.counts.take_segments(|row, count| {
                self.outbox.send(Record::Segments { path: row.path, count }, Some(&own.shared), &self.shared);
            });
        } else {
            own.lacks_counts |= is_measured;
            self.counts.take_segments(|row, count| {
                row.shared.skipped_work.add(f64::from(count) * f64::from(own.work));
                row.shared.skipped_segments.add(count.into());
            });
        }
    }

    /// Whether the ring has room for a new entry, and for the open ones that the worker does not know of.
    #[inline]
    pub(super) fn can_send(&mut self) -> bool {
        let unsent = self.frames.iter().rev().take_while(|frame| frame.id.is_none()).count();
        self.outbox.has_room(4 * unsent + 8, &self.thread)
    }

    /// Tells the worker of the open entries that it does not know of. They are the innermost ones.
    #[inline]
    pub(super) fn send_open_entries(&mut self) {
        let first = self.frames.iter().rposition(|frame| frame.id.is_some()).map_or(0, |sent| sent + 1);
        for frame in self.frames[first..].iter_mut().filter(|frame| frame.is_live()) {
            let enter = Enter {
                id: *frame.id.insert(self.outbox.next_id()),
                path: frame.path,
                host_ns: self.counts[frame.row].shared.entered_at.get(),
                event: None,
                untimed: Some(frame.scope.untimed),
                is_on_stream: frame.scope.stream.is_ok(),
                is_step: false,
                is_sample: false,
                kept: Kept::default(),
            };
            frame.kind = Kind::Slow;
            let stream = frame.scope.stream.ok().map(|stream| &self.streams[stream].shared);
            self.outbox.send(Record::Enter(enter), stream, &self.shared);
        }
    }

    /// Starts to measure the entry at `depth`, from the event that has just been sent.
    pub(super) fn measure(&mut self, depth: usize, plan: Plan, boundary: &Boundary) {
        let (frame, stream) = (&self.frames[depth], boundary.stream);
        let Some(id) = frame.id else { return };
        let is_sampled = matches!(boundary.timing, Timing::Sampled | Timing::Free);
        let measure =
            Record::Measure(Measure { id, weight: plan.weight, work: self.streams[stream].work, is_sampled });
        self.outbox.send(measure, Some(&self.streams[stream].shared), &self.shared);
        let (row, began_at) = (frame.row, self.boundaries);
        self.measured.push(Measured { id, stream, row, plan, began_at, block: None, is_in_window: false });
        self.is_in_window(self.measured.len() - 1, boundary);
    }

    /// After a checkpoint's event: a step that was taken for a short one has gone on, so the rest of it is measured.
    #[cold]
    pub(super) fn measure_the_rest(&mut self, boundary: &Boundary) {
        let outermost = self.frames.iter().position(|frame| frame.scope.stream == Ok(boundary.stream));
        if let Some(depth) =
            outermost.filter(|_| !self.measured.iter().any(|it| it.stream == boundary.stream))
        {
            self.measure(depth, Plan::starting(boundary.now), boundary);
        }
    }

    /// Call last of all in the slow path.
    #[inline]
    pub(super) fn finish_boundary(&mut self, had_event_on: Option<StreamId>) {
        let top = self.innermost().map(|depth| &self.frames[depth]);
        let (path, scope) = (top.map(|top| top.path), top.map(|top| top.scope));
        self.count_on(scope.and_then(|scope| scope.stream.ok()));
        self.pass_boundary(path);
        self.uncounted_boundary = self.boundaries;
        self.open_fast_path();
        if let Some(stream) = had_event_on.filter(|_| self.shared.settings.synchronize) {
            self.streams.synchronize(stream);
        }
    }
}
