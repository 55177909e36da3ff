//! Gives a span boundary on a stream its event, if anything wants one, and tells the worker what came before it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::costs::Costs;
use super::last_event::LastEvent;
use super::outbox::Outbox;
use super::rows::{RowId, Rows};
use super::streams::{StreamId, Streams};
use super::thread_stream::QueueLimit;
use crate::clock::{self, SECOND};
use crate::model::Untimed;
use crate::sampling::{Boundary, Decision, OUTSIDE, Planner, Purpose, SlotRange};
use crate::shared::{Counts, EventMark, Message, PathId, Shared, SharedThread};

/// One span boundary on a stream.
pub(super) struct Request {
    pub(super) stream: StreamId,
    /// The thread's count of boundaries before this one, and the time.
    pub(super) number: u32,
    pub(super) now: u64,
    /// The path of the segment that ends here, and the row of the one that begins.
    pub(super) last_path: PathId,
    pub(super) next_row: RowId,
    /// A recording wants the boundary timed, even if the stream's queue fills.
    pub(super) is_recorded: bool,
    /// Labels change here, so the worker needs the counts so far even if there is no event.
    pub(super) changes_labels: bool,
    /// Set at the exit of a timed entry: the number of its enter, and what sampling timed it for.
    pub(super) ends: Option<(u32, Option<Purpose>)>,
}

/// What a boundary got.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    /// Why the boundary has no event. `None` if it has one.
    pub(super) untimed: Option<Untimed>,
    /// `None` if everything is being timed.
    pub(super) decision: Option<Decision>,
}

pub(super) struct Timer {
    pub(super) planner: Planner,
    pub(super) streams: Streams,
    pub(super) outbox: Outbox,
    pub(super) costs: Costs,
    last_event: LastEvent,
    shared: Arc<Shared>,
    thread: Arc<SharedThread>,
    /// The stream whose segments the planner has been counting.
    counting_on: Option<StreamId>,
    /// Until then, a stream's queue is taken to be too full to time everything.
    crowded_until: u64,
    /// How long the host has spent in the segment that ends at the next boundary, if that was long. Otherwise zero.
    pause_ns: u64,
    /// Copies of two settings, which saves each boundary a cache line.
    samples: bool,
    shares_events: bool,
}

impl Timer {
    pub(super) fn new(shared: &Arc<Shared>, thread: &Arc<SharedThread>, seed: u64) -> Self {
        let plan = shared.plan.try_lock().map(|plan| Arc::clone(&plan)).unwrap_or_default();
        Self {
            planner: Planner::new(plan, seed),
            streams: Streams::new(Arc::clone(shared), Arc::clone(thread)),
            outbox: Outbox::new(Arc::clone(shared), Arc::clone(thread)),
            costs: Costs::new(),
            last_event: LastEvent::default(),
            shared: Arc::clone(shared),
            thread: Arc::clone(thread),
            counting_on: None,
            crowded_until: 0,
            pause_ns: 0,
            samples: shared.settings.samples(),
            shares_events: shared.settings.share_events,
        }
    }

    /// Takes up the worker's latest plan. `pause_ns` is zero unless several ticks have passed since the last boundary.
    pub(super) fn on_tick(&mut self, pause_ns: u64) {
        self.pause_ns = pause_ns;
        if let Ok(plan) = self.shared.plan.try_lock() {
            self.planner.follow(&plan);
        }
    }

    /// Whether every boundary is timed, because the settings ask for that or the program has only just started.
    #[inline]
    pub(super) fn times_everything(&self, now: u64) -> bool {
        now >= self.crowded_until && (!self.samples || self.shared.allowance.has_free_events())
    }

    /// Why an entry on a stream has no time if nothing has chosen it.
    #[inline]
    pub(super) fn reason_for_counting(&self) -> Untimed {
        if self.samples { Untimed::SampledOut } else { Untimed::QueueFull }
    }

    /// The host's time at a boundary that has just been passed. That of a shared event is earlier than `now`.
    #[inline(always)]
    pub(super) fn host_ns(&self, outcome: Outcome, now: u64) -> u64 {
        if outcome.untimed.is_none() { self.last_event.host_ns } else { now }
    }

    /// Ends the stream's current segment, and begins the next.
    #[inline(always)]
    pub(super) fn pass(&mut self, request: &Request, boundary: &Boundary, rows: &Rows) -> Outcome {
        self.count_on(Some(request.stream), rows);
        let is_displaced = self.streams[request.stream].take_turn(request.last_path != OUTSIDE);
        let (decision, purpose) = match request.is_recorded || self.times_everything(request.now) {
            true => (None, None),
            false => self.ask_planner(request, boundary, is_displaced),
        };
        let mut untimed = Some(Untimed::SampledOut);
        if decision.is_none() || purpose.is_some() || request.ends.is_some() {
            untimed = self.give_event(request, rows).err();
            match untimed {
                None if self.last_event.is_new() => self.pay(request, boundary, purpose),
                Some(Untimed::QueueFull) => self.note_full_queue(request.now, decision.is_none()),
                _ => {}
            }
        }
        if untimed.is_some() && request.changes_labels {
            self.try_send_counts(request.stream, rows);
        }
        self.pause_ns = 0;
        self.planner.pass_boundary(decision.unwrap_or_default(), request.next_row, untimed.is_none());
        Outcome { untimed, decision }
    }

    /// Gives the planner's decision, and what the boundary's event is for if it should have one.
    #[inline(never)]
    fn ask_planner(
        &mut self,
        &Request { stream, now, next_row, ends, .. }: &Request,
        boundary: &Boundary,
        is_displaced: bool,
    ) -> (Option<Decision>, Option<Purpose>) {
        let (allowance, event_ns) =
            (&self.shared.allowance, self.streams[stream].event_cost_ns(self.costs.event_ns()));
        let decision = self.planner.at_boundary(boundary, next_row, now, event_ns as f64, allowance);
        // An event here keeps a pause, or another thread's work, out of the interval that follows.
        let should_cut = (self.pause_ns > 0 || is_displaced) && !allowance.is_overspent(now);
        let own_purpose = ends.and_then(|(_, purpose)| purpose);
        (Some(decision), own_purpose.or(decision.event).or(should_cut.then_some(Purpose::Sample)))
    }

    /// Gives the boundary an event, shared or new, and sends it after the counts of the interval that it ends.
    #[inline(never)]
    fn give_event(&mut self, request: &Request, rows: &Rows) -> Result<(), Untimed> {
        let (&Request { stream, number, now, ends, .. }, paths) = (request, self.planner.unsent_paths());
        let has_room =
            if ends.is_some() { self.outbox.has_room_at_exit(paths) } else { self.outbox.has_room(paths) };
        if !has_room {
            return Err(Untimed::Backlog);
        }
        let (own, limit) = (&mut self.streams[stream], QueueLimit::of(ends.is_some(), request.is_recorded));
        let (key, entered_at) = (own.shared().key, ends.map(|(entered_at, _)| entered_at));
        let (mut slot, mut took_ns, mut own_work_ns) = (None, 0, 0);
        // An enter that shares an event still needs room for one, since its exit will record one.
        if !(self.shares_events && own.has_room(limit) && self.last_event.share(key, number, now, entered_at))
        {
            slot = match own.record(limit, now) {
                Ok(slot) => Some(slot),
                Err(failure) => return Err(self.streams.fail_in(stream, failure)),
            };
            self.last_event = LastEvent::new(key, number, now, clock::now());
            took_ns = self.last_event.left_at.saturating_sub(now).try_into().unwrap_or(u32::MAX);
            own_work_ns = std::mem::take(&mut own.own_work_ns).try_into().unwrap_or(u32::MAX);
        }
        self.outbox.select(own.shared());
        self.planner.take_counts(|row, slots| self.outbox.send(counts_message(row, slots, rows)));

        let (gaps_path, gaps_ns) = own.gaps.take();
        let is_pause_between_steps = gaps_ns > self.pause_ns;
        self.outbox.send(Message::Event(EventMark {
            slot,
            host_ns: self.last_event.host_ns,
            took_ns,
            own_work_ns,
            pause_ns: gaps_ns.max(self.pause_ns),
            pause_path: if is_pause_between_steps { gaps_path } else { request.last_path },
            is_pause_between_steps: is_pause_between_steps || (gaps_ns > 0 && gaps_path == request.last_path),
            is_extra: self.planner.is_timing_extra() || self.pause_ns > 0,
            company: own.take_company(),
        }));
        Ok(())
    }

    /// `purpose` is `None` for an event that sampling did not ask for.
    #[inline(always)]
    fn pay(&mut self, request: &Request, boundary: &Boundary, purpose: Option<Purpose>) {
        let (own, allowance) = (&self.streams[request.stream], &self.shared.allowance);
        let mut cost_ns = own.event_cost_ns(self.costs.event_ns());
        if let Boundary::StepEnter { .. } = boundary {
            cost_ns += self.costs.waking_ns();
            self.thread.waking_ns.add(self.costs.waking_ns());
        }
        self.thread.events.add(1);
        self.thread.cost_ns.add(cost_ns);
        if let Some(purpose) = purpose {
            self.planner.pay(purpose, cost_ns as f64, request.now, allowance);
            self.thread.step_events.add(u64::from(purpose == Purpose::Step));
        } else if request.is_recorded {
            if own.recorded().is_multiple_of(64) && own.is_crowded() {
                self.shared.crowded_queues.fetch_add(1, Relaxed);
            }
        } else if self.samples && allowance.has_free_events() {
            allowance.use_free_event();
        }
    }

    #[cold]
    fn note_full_queue(&mut self, now: u64, is_timing_everything: bool) {
        self.shared.was_crowded.store(true, Relaxed);
        // Timing everything would go on taking the first entries that fit, and never see the others.
        if is_timing_everything {
            self.crowded_until = now + SECOND;
            self.shared.allowance.end_free_events();
        }
    }

    /// Call last of all at a boundary on a stream, to measure it. It began at `now`, and `observers_ns` of it is time that
    /// observers have accounted for themselves.
    #[inline(always)]
    pub(super) fn end_boundary(
        &mut self,
        stream: StreamId,
        outcome: Outcome,
        begins_step: bool,
        now: u64,
        observers_ns: u64,
    ) {
        let left_at = clock::now();
        let took_ns = left_at.saturating_sub(now + observers_ns);
        if outcome.untimed.is_some() {
            return self.costs.note_general_boundary(took_ns);
        }
        let own = &mut self.streams[stream];
        own.own_work_ns += left_at.saturating_sub(std::mem::replace(&mut self.last_event.left_at, left_at));
        if !self.last_event.is_new() {
            return self.costs.note_general_boundary(took_ns);
        }
        if begins_step {
            self.costs.note_first_event_of_step(took_ns, own.event_cost_ns(self.costs.event_ns()));
        } else {
            self.costs.note_event(took_ns);
        }
        // The cost is seldom stored, since the worker reads that cache line too.
        if own.recorded() < 64 || own.recorded().is_multiple_of(64) {
            own.shared().host_cost_ns.store(self.costs.event_ns() as u32, Relaxed);
        }
    }

    /// Makes the planner count the segments of `stream`. It holds those of one stream at a time.
    #[inline(always)]
    pub(super) fn count_on(&mut self, stream: Option<StreamId>, rows: &Rows) {
        if stream != self.counting_on {
            self.change_stream(stream, rows);
        }
    }

    /// Hands over what the planner has counted on the stream before.
    #[cold]
    fn change_stream(&mut self, stream: Option<StreamId>, rows: &Rows) {
        if let Some(before) = std::mem::replace(&mut self.counting_on, stream)
            && !self.try_send_counts(before, rows)
        {
            self.planner.take_counts(|_, _| ());
            self.streams[before].note_disturbance();
        }
    }

    /// Says whether the ring had room.
    #[inline(never)]
    fn try_send_counts(&mut self, stream: StreamId, rows: &Rows) -> bool {
        let has_room = self.outbox.has_room(self.planner.unsent_paths());
        if has_room {
            self.outbox.select(self.streams[stream].shared());
            self.planner.take_counts(|row, slots| self.outbox.send(counts_message(row, slots, rows)));
        }
        has_room
    }

    /// Call at the exit of an entry that has no stream, so that its call and those inside it get the right labels.
    #[inline(never)]
    pub(super) fn send_without_stream(&mut self, row: RowId, is_sent: bool, rows: &Rows) {
        if is_sent {
            self.count_on(None, rows);
        }
        if rows[row].path_key().place.is_bound() && self.outbox.has_room(1) {
            self.outbox.send(counts_message(row, SlotRange::default(), rows));
        }
    }
}

#[inline(always)]
fn counts_message(row: RowId, slots: SlotRange, rows: &Rows) -> Message {
    let counts = &rows[row].counts;
    Message::Counts(Counts { row, slots, calls: counts.calls.get(), work: counts.work.get() })
}
