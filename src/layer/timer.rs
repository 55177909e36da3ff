//! Gives a span boundary on a stream its event, if anything wants one, and tells the worker what came before it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::outbox::Outbox;
use super::rows::{RowId, Rows};
use super::streams::{StreamId, Streams};
use super::thread_stream::QueueLimit;
use crate::clock::SECOND;
use crate::model::Untimed;
use crate::sampling::{Boundary, Decision, OUTSIDE, Pause, Planner, Purpose, SlotRange};
use crate::shared::{Counts, EventMark, Message, PathId, Shared, SharedThread};

/// One span boundary on a stream.
pub(super) struct Request<'a> {
    pub(super) stream: StreamId,
    pub(super) boundary: Boundary<'a>,
    pub(super) now: u64,
    /// The path of the segment that ends here, and the row of the one that begins.
    pub(super) last_path: PathId,
    pub(super) next_row: RowId,
    /// A recording wants the boundary timed, even if the stream's queue fills.
    pub(super) is_recorded: bool,
    /// Set at the exit of a timed entry: the number of its first event, and what sampling timed it for.
    pub(super) ends: Option<(u32, Option<Purpose>)>,
    /// Labels change here, so the worker needs the counts so far even if there is no event.
    pub(super) changes_labels: bool,
}

/// What a boundary got.
pub(super) struct Outcome {
    /// The low bits of the event's number, or why there is none.
    pub(super) event: Result<u32, Untimed>,
    /// The host's time at the event, which is earlier than the boundary's if the event is shared.
    pub(super) host_ns: u64,
    /// `None` if everything is being timed.
    pub(super) decision: Option<Decision>,
}

pub(super) struct Timer {
    pub(super) planner: Planner,
    pub(super) streams: Streams,
    pub(super) outbox: Outbox,
    shared: Arc<Shared>,
    thread: Arc<SharedThread>,
    /// The stream whose segments the planner has been counting.
    counting_on: Option<StreamId>,
    /// Until then, a stream's queue is taken to be too full to time everything.
    crowded_until: u64,
    /// How long the host has spent in the segment that ends at the next boundary, if that was long.
    pause_ns: Option<u64>,
}

impl Timer {
    pub(super) fn new(shared: &Arc<Shared>, thread: &Arc<SharedThread>, seed: u64) -> Self {
        let plan = shared.plan.try_lock().map(|plan| Arc::clone(&plan)).unwrap_or_default();
        Self {
            planner: Planner::new(plan, seed),
            streams: Streams::new(Arc::clone(shared), Arc::clone(thread)),
            outbox: Outbox::new(Arc::clone(shared), Arc::clone(thread)),
            shared: Arc::clone(shared),
            thread: Arc::clone(thread),
            counting_on: None,
            crowded_until: 0,
            pause_ns: None,
        }
    }

    /// Takes up the worker's latest plan. `pause_ns` is set if several ticks have passed since the last boundary.
    pub(super) fn on_tick(&mut self, pause_ns: Option<u64>) {
        self.pause_ns = pause_ns;
        if let Ok(plan) = self.shared.plan.try_lock() {
            self.planner.follow(&plan);
        }
    }

    /// Whether every boundary is timed, because the settings ask for that or the program has only just started.
    #[inline]
    pub(super) fn times_everything(&self, now: u64) -> bool {
        now >= self.crowded_until
            && (!self.shared.settings.samples() || self.shared.allowance.has_free_events())
    }

    /// Ends the stream's current segment, and begins the next.
    #[inline]
    pub(super) fn pass(&mut self, request: &Request<'_>, rows: &Rows) -> Outcome {
        let &Request { stream, now, next_row, .. } = request;
        self.count_on(Some(stream), rows);
        let is_displaced = self.streams[stream].take_turn(request.last_path != OUTSIDE);
        let mut decision = None;
        if !request.is_recorded && !self.times_everything(now) {
            let event_ns = self.streams.event_cost_ns(stream);
            decision = Some(self.planner.at_boundary(
                request.boundary,
                next_row,
                now,
                event_ns,
                &self.shared.allowance,
            ));
        }
        let pause_ns = self.pause_ns.take();
        // An event here keeps a pause, or another thread's work, out of the interval that follows.
        let should_cut = (pause_ns.is_some() || is_displaced) && !self.shared.allowance.is_overspent(now);
        let own_purpose = request.ends.and_then(|(_, purpose)| purpose);
        let purpose = decision
            .and_then(|decision| own_purpose.or(decision.event).or(should_cut.then_some(Purpose::Sample)));

        let mut outcome = Outcome { event: Err(Untimed::SampledOut), host_ns: now, decision };
        if decision.is_none() || purpose.is_some() || request.ends.is_some() {
            match self.record(request, pause_ns, rows) {
                Ok(mark) => {
                    (outcome.event, outcome.host_ns) =
                        (Ok(self.streams[stream].recorded() as u32), mark.host_ns);
                    if mark.slot.is_some() {
                        self.pay(request, purpose);
                    }
                }
                Err(reason) => outcome.event = Err(self.note_refusal(reason, now, decision.is_none())),
            }
        }
        if outcome.event.is_err()
            && request.changes_labels
            && self.outbox.has_room(self.planner.unsent_paths())
        {
            self.send_counts(stream, rows);
        }
        self.planner.pass_boundary(decision.unwrap_or_default(), next_row, outcome.event.is_ok());
        outcome
    }

    #[inline]
    fn record(
        &mut self,
        request: &Request<'_>,
        pause_ns: Option<u64>,
        rows: &Rows,
    ) -> Result<EventMark, Untimed> {
        let paths = self.planner.unsent_paths();
        let (has_room, limit) = match (request.ends, request.is_recorded) {
            (Some(_), true) => (self.outbox.has_room_at_exit(paths), QueueLimit::RECORDED_EXIT),
            (Some(_), false) => (self.outbox.has_room_at_exit(paths), QueueLimit::EXIT),
            (None, true) => (self.outbox.has_room(paths), QueueLimit::RECORDED),
            (None, false) => (self.outbox.has_room(paths), QueueLimit::USUAL),
        };
        if !has_room {
            return Err(Untimed::Backlog);
        }
        let first_event = request.ends.map(|(first_event, _)| first_event);
        let recorded = self.streams.event(request.stream, limit, request.now, first_event)?;
        self.send_counts(request.stream, rows);
        let between_steps = self.streams[request.stream].gaps.take();
        let in_last_segment = pause_ns.map(|ns| Pause { key: request.last_path, ns: ns as f64 });
        let pause =
            [between_steps, in_last_segment].into_iter().flatten().max_by(|a, b| a.ns.total_cmp(&b.ns));
        let mark = EventMark {
            slot: recorded.slot,
            host_ns: recorded.host_ns,
            took_ns: recorded.took_ns,
            own_work_ns: recorded.own_work_ns,
            pause_ns: pause.map_or(0.0, |pause| pause.ns as f32),
            pause_path: pause.map_or(OUTSIDE, |pause| pause.key),
            is_pause_between_steps: pause.map(|pause| pause.key) == between_steps.map(|pause| pause.key)
                && pause.is_some(),
            is_extra: self.planner.is_timing_extra() || pause_ns.is_some(),
            company: self.streams[request.stream].take_company(),
        };
        self.outbox.send(Message::Event(mark));
        Ok(mark)
    }

    /// `purpose` is `None` for an event that sampling did not ask for.
    #[inline]
    fn pay(&mut self, request: &Request<'_>, purpose: Option<Purpose>) {
        let (mut cost_ns, allowance) = (self.streams.event_cost_ns(request.stream), &self.shared.allowance);
        if let Boundary::StepEnter { waking_ns, .. } = request.boundary {
            cost_ns += waking_ns;
            self.thread.waking_ns.add(waking_ns as u64);
        }
        self.thread.events.add(1);
        self.thread.cost_ns.add(cost_ns as u64);
        if let Some(purpose) = purpose {
            self.planner.pay(purpose, cost_ns, request.now, allowance);
            self.thread.step_events.add(u64::from(purpose == Purpose::Step));
        } else if request.is_recorded {
            if self.streams[request.stream].recorded().is_multiple_of(64)
                && self.streams.is_crowded(request.stream)
            {
                self.shared.crowded_queues.fetch_add(1, Relaxed);
            }
        } else if allowance.has_free_events() {
            allowance.use_free_event();
        }
    }

    #[cold]
    fn note_refusal(&mut self, reason: Untimed, now: u64, is_timing_everything: bool) -> Untimed {
        if reason == Untimed::QueueFull {
            self.shared.was_crowded.store(true, Relaxed);
            // Timing everything would go on taking the first entries that fit, and never see the others.
            if is_timing_everything {
                self.crowded_until = now + SECOND;
                self.shared.allowance.end_free_events();
            }
        }
        reason
    }

    /// Makes the planner count the segments of `stream`. It holds those of one stream at a time.
    #[inline(always)]
    pub(super) fn count_on(&mut self, stream: Option<StreamId>, rows: &Rows) {
        if stream != self.counting_on
            && let Some(before) = std::mem::replace(&mut self.counting_on, stream)
        {
            self.leave(before, rows);
        }
    }

    /// Hands over what the planner has counted on a stream.
    fn leave(&mut self, before: StreamId, rows: &Rows) {
        if self.outbox.has_room(self.planner.unsent_paths()) {
            self.send_counts(before, rows);
        } else {
            self.planner.take_counts(|_, _| ());
            self.streams[before].note_disturbance();
        }
    }

    /// Call at the exit of an entry that has no stream, so that its call and those inside it get the right labels.
    pub(super) fn send_without_stream(&mut self, row: RowId, is_sent: bool, rows: &Rows) {
        if is_sent {
            self.count_on(None, rows);
        }
        if rows[row].path().key.place.is_bound() && self.outbox.has_room(1) {
            self.outbox.send(counts_message(row, SlotRange::default(), rows));
        }
    }

    /// The ring must have room.
    #[inline(always)]
    fn send_counts(&mut self, stream: StreamId, rows: &Rows) {
        self.outbox.select(self.streams[stream].shared());
        self.planner.take_counts(|row, slots| self.outbox.send(counts_message(row, slots, rows)));
    }
}

#[inline]
fn counts_message(row: RowId, slots: SlotRange, rows: &Rows) -> Message {
    let counts = &rows[row].counts;
    Message::Counts(Counts { row, slots, calls: counts.calls.get(), work: counts.work.get() })
}
