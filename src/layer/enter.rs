//! The slow path of an enter: finds the entry's stream and path, and decides whether it is measured, timed or counted.

use std::sync::atomic::Ordering::Relaxed;

use tracing::span;

use super::Spans;
use super::counts::{Parent, RowId};
use super::fields;
use super::segments::{Boundary, Purpose, Timing};
use super::stack::{Frame, Kind, Scope, Stack};
use super::streams::StreamId;
use super::thread_stream::Room;
use crate::clock;
use crate::cuda::Binding;
use crate::model::{Fields, Untimed};
use crate::sampling::{Pause, Plan};
use crate::shared::{Enter, Event, Kept, PathKey, Phase, Place, Record, SiteId, TICK_NS, lock};

/// What the stream made of an enter.
struct Start {
    host_ns: u64,
    event: Option<Event>,
    /// `None` if the entry is timed.
    untimed: Option<Untimed>,
    /// Set if it is measured.
    plan: Option<Plan>,
}

impl Stack {
    #[inline(never)]
    pub(super) fn enter(&mut self, span: &span::Id, site: SiteId, spans: &impl Spans) {
        let time_before_tick = self.catch_up();
        let (binding, parent) = (Binding::current(), self.innermost());
        let stream = self.current_stream(binding);
        let place = match stream {
            Ok(stream) => Place::Bound(Some(self.streams[stream].shared.location.device)),
            Err(Untimed::Unbound) => Place::Unbound,
            Err(_) => Place::Bound(None),
        };
        let key = PathKey {
            parent: parent.and_then(|depth| self.frames[depth].children.path()),
            site,
            place,
            size: 0,
        };
        let (children, row, work) = self.rows(key, || spans.fields(span));

        let (is_step, phase, is_counted_step) = self.place_in_step(row, parent, stream);
        let (timing, kept) = (self.timing(phase), self.kept(phase));
        let now = if stream.is_ok() || kept.by_any() { clock::now() } else { self.about_now };
        let scope = Scope { binding, stream, untimed: stream.err().unwrap_or(Untimed::SampledOut), phase };
        let mut frame = Frame::new(span, Kind::Slow, children, scope, row, self.counts[row].path);
        (frame.stays_open, frame.is_recorded) = (self.counts[row].stays_open, timing == Timing::Recorded);
        self.counts[row].shared.entered_at.set(now);

        let boundary = stream.map(|stream| self.boundary(stream, timing, now, time_before_tick.is_some()));
        if let Some(outermost) = boundary.as_ref().ok().filter(|boundary| boundary.owner.is_none()) {
            self.streams[outermost.stream].work = work.unwrap_or(0.0) as f32;
        }
        let start = match &boundary {
            Ok(boundary) => self.start(&mut frame, boundary, is_step, time_before_tick),
            Err(reason) => Start { host_ns: now, event: None, untimed: Some(*reason), plan: None },
        };
        match start.untimed {
            Some(reason) => self.thread.untimed[reason as usize].add(1),
            None => self.thread.started.add(1),
        }
        if is_step && stream.is_ok() {
            self.thread.untimed_step.set(if start.untimed.is_some() { u64::from(frame.path) + 1 } else { 0 });
        }

        // A recording is told even of an entry that has no event.
        if start.event.is_some() || (kept.by_any() && self.can_send()) {
            self.send_enter(&mut frame, &start, is_step, timing, kept);
        } else if kept.by_any() {
            self.shared.lost.add(Untimed::Backlog);
        }
        let is_on_stream = frame.scope.stream.is_ok();
        self.push(frame);
        if let Ok(boundary) = &boundary {
            match start.plan {
                Some(plan) => self.measure(self.frames.len() - 1, plan, boundary),
                None if boundary.is_checkpoint && start.event.is_some() => self.measure_the_rest(boundary),
                None if !is_on_stream && boundary.owner.is_none() => self.streams.release(boundary.stream),
                None => {}
            }
        }
        if is_counted_step && phase == Some(Phase::Active) {
            self.shared.schedule.note_active_step();
        }
        self.finish_boundary(stream.ok().filter(|_| start.event.is_some()));
    }

    #[inline]
    fn current_stream(&mut self, binding: Option<Binding>) -> Result<StreamId, Untimed> {
        let stream = self.streams.current(binding, self.about_now)?;
        if !self.streams.is_lost(stream) {
            return Ok(stream);
        }
        if self.innermost_on(stream).is_none() {
            self.streams.release(stream);
        }
        self.streams.current(binding, self.about_now)
    }

    /// What the entry's children are found by, the entry's own row, and its work. They depend on its listed fields.
    #[inline]
    fn rows(&mut self, key: PathKey, read_fields: impl FnOnce() -> Fields) -> (Parent, RowId, Option<f64>) {
        let mut row = self.counts.find(key, &self.shared, &self.thread);
        let (has_work, has_attributes) =
            (self.counts[row].path().has_work, self.counts[row].path().has_attributes);
        if !has_work && !has_attributes {
            self.counts[row].refresh();
            return (Parent::new(Some(self.counts[row].path), key.place), row, None);
        }
        let fields = read_fields();
        let work = fields::work(&fields, &self.shared.settings);
        if let Some(work) = work {
            let size = (work as u64).checked_ilog(4).map_or(0, |size| size as u8 + 1);
            row = self.counts.find(PathKey { size, ..key }, &self.shared, &self.thread);
        }
        let children = Parent::new(Some(self.counts[row].path), key.place);
        if has_attributes {
            row = self.counts.with_values(row, &fields, &self.shared, &self.thread);
        }
        *lock(&self.counts[row].shared.fields) = fields;
        (children, row, work)
    }

    /// Whether the entry is a step, its phase in the running schedule, and whether it has just used up a step of that.
    #[inline]
    fn place_in_step(
        &self,
        row: RowId,
        parent: Option<usize>,
        stream: Result<StreamId, Untimed>,
    ) -> (bool, Option<Phase>, bool) {
        let (shared, schedule) = (&self.shared, &self.shared.schedule);
        let (parent, is_named) =
            (parent.map(|depth| &self.frames[depth]), self.counts[row].path().is_named_step);
        let is_outermost = |parent: &Frame| {
            let outer = &self.counts[parent.row];
            // A loop that was running before a recording began is not in it, so the recording's steps are its children.
            let is_loop = parent.stays_open && outer.shared.timed.get() + outer.shared.untimed.get() == 0;
            let is_left_out = !parent.is_recorded && parent.scope.phase.is_none();
            // The first bound entry inside an unbound one is outermost as far as the GPU can tell.
            (stream.is_ok() && parent.scope.stream == Err(Untimed::Unbound))
                || (is_loop && is_left_out && (shared.is_recording() || schedule.is_running()))
        };
        let is_step =
            if shared.settings.steps.is_empty() { parent.is_none_or(is_outermost) } else { is_named };
        if !schedule.is_running() {
            return (is_step, None, false);
        }
        // A server's other threads would use a schedule up with their polls.
        if is_step && (is_named || stream != Err(Untimed::Unbound) || !shared.is_bound.load(Relaxed)) {
            return (is_step, Some(schedule.next_step()), true);
        }
        (is_step, parent.and_then(|parent| parent.scope.phase), false)
    }

    #[inline]
    fn kept(&self, phase: Option<Phase>) -> Kept {
        let schedule = &self.shared.schedule;
        let is_dropped = phase == Some(Phase::Active) && schedule.is_full.load(Relaxed);
        if is_dropped {
            schedule.dropped.fetch_add(1, Relaxed);
        }
        Kept {
            by_unscheduled: self.shared.is_recording(),
            by_schedule: phase == Some(Phase::Active) && !is_dropped,
        }
    }

    /// How to measure the entry, if it is to be.
    #[inline]
    fn plan(&mut self, frame: &Frame, boundary: &Boundary, is_step: bool) -> Option<Plan> {
        if boundary.timing != Timing::Sampled {
            return (is_step || boundary.measured.is_none()).then(|| Plan::starting(boundary.now));
        }
        let row = &mut self.counts[frame.row];
        let is_candidate = is_step
            || boundary.owner.is_none_or(|depth| self.frames[depth].stays_open)
            || row.path().is_long.load(Relaxed);
        let event_ns = self.streams.event_cost_ns(boundary.stream);
        is_candidate
            .then(|| row.sampler.choose(boundary.now, event_ns, &self.shared.limiter, &mut self.rng))?
    }

    /// Gives the boundary an event, if anything needs one.
    #[inline]
    fn start(
        &mut self,
        frame: &mut Frame,
        boundary: &Boundary,
        is_step: bool,
        time_before_tick: Option<u64>,
    ) -> Start {
        let is_sampled = boundary.timing == Timing::Sampled;
        let mut reason = match boundary.owner {
            _ if !self.shared.settings.samples() => Untimed::QueueFull,
            Some(depth) => self.frames[depth].scope.untimed,
            None => Untimed::SampledOut,
        };
        let mut plan = self.plan(frame, boundary, is_step);
        let is_outer = is_step || boundary.owner.is_none();
        // An inner entry that finds no room can still be timed by a window.
        if is_sampled && !is_outer {
            plan = plan.filter(|_| self.streams.has_room(boundary.stream, 2, Room::INSIDE_STEP));
        }
        let is_in_window = boundary.measured.is_some_and(|index| self.is_in_window(index, boundary));
        let is_timed = plan.is_some() || is_in_window || !is_sampled;

        let mut recorded = Err(reason);
        if is_timed || boundary.ends_window_segment || boundary.is_checkpoint {
            let is_end = plan.is_some() || boundary.is_checkpoint;
            let (purpose, room) = match boundary.timing {
                Timing::Recorded => (Purpose::End, Room::RECORDING),
                Timing::Sampled if is_end => (Purpose::End, Room::STEP),
                _ if is_end => (Purpose::End, Room::ANY_STEP),
                _ => (Purpose::Window, Room::WINDOW),
            };
            recorded = match self.can_send() && !self.shared.is_saturated() {
                true => self.record(boundary, purpose, room, 0),
                false => Err(Untimed::Backlog),
            };
        }
        if let Err(failure) = recorded {
            if let Some(refused) = plan.take().filter(|_| is_sampled) {
                self.counts[frame.row].sampler.refuse(&refused);
            }
            reason = if is_timed { failure } else { reason };
            if !matches!(reason, Untimed::SampledOut | Untimed::QueueFull | Untimed::Backlog) {
                // Nothing in it can be timed or estimated. Its time stays in its parent's current segment.
                frame.scope = Scope { stream: Err(reason), untimed: reason, ..frame.scope };
                return Start { host_ns: boundary.now, event: None, untimed: Some(reason), plan };
            }
        }
        let is_timed = is_timed && recorded.is_ok();
        // Inside a measured entry, only sampling keeps entries from being timed.
        frame.scope.untimed =
            if plan.is_some() && self.shared.settings.samples() { Untimed::SampledOut } else { reason };
        if is_timed {
            frame.start = self.streams[boundary.stream].recorded;
        }
        let event = self.end_segment(boundary, recorded, plan.is_some()).ok();
        if let Some(before) = time_before_tick.filter(|_| event.is_some_and(|event| event.block.is_none())) {
            self.send_pause(boundary, before);
        }
        let host_ns = recorded.map_or(boundary.now, |recorded| recorded.host_ns);
        Start { host_ns, event, untimed: (!is_timed).then_some(reason), plan }
    }

    /// If several ticks have passed with no boundary, a loop was waiting for the work that begins here.
    #[cold]
    fn send_pause(&mut self, boundary: &Boundary, time_before_tick: u64) {
        let ns = boundary.now.saturating_sub(time_before_tick);
        let Some(owner) = boundary.owner.map(|depth| &self.frames[depth]) else { return };
        if owner.stays_open && ns > 2 * TICK_NS {
            let pause = Record::Pause(Pause { key: owner.path, ns: ns as f64 });
            self.outbox.send(pause, Some(&self.streams[boundary.stream].shared), &self.shared);
        }
    }

    #[inline]
    fn send_enter(&mut self, frame: &mut Frame, start: &Start, is_step: bool, timing: Timing, kept: Kept) {
        if start.event.is_none() {
            self.streams.end_sharing();
        }
        self.send_open_entries();
        let enter = Enter {
            id: *frame.id.insert(self.outbox.next_id()),
            path: frame.path,
            host_ns: start.host_ns,
            event: start.event,
            untimed: start.untimed,
            is_on_stream: frame.scope.stream.is_ok(),
            is_step,
            is_sample: timing == Timing::Sampled,
            kept,
        };
        let stream = frame.scope.stream.ok().map(|stream| &self.streams[stream].shared);
        self.outbox.send(Record::Enter(enter), stream, &self.shared);
    }
}
