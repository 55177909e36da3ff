//! Follows one thread's messages about one stream at the GPU's pace, and works out their times.
//!
//! Each event ends an interval. The interval's length goes to the estimator, which splits it among the segments in it,
//! and to the innermost timed entry. So times add up, whatever the nesting or the order of exits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::entries::{EnteredEntry, ExitedEntry};
use super::labels::{Labels, is_same_scope, label_keys};
use super::outputs::{Measurement, Outputs};
use super::poller::Reading;
use super::position::StreamPosition;
use super::results::{Amount, Urgency};
use crate::clock::SECOND;
use crate::cuda::EventSlot;
use crate::model::{
    Evidence, GpuTime, StepSpan, StepSplit, StreamTime, Thread, TimedInterval, Track, Untimed,
};
use crate::sampling::{LabelKeys, OUTSIDE, Pause, SlotRange, Stretch};
use crate::shared::{Company, EventMark, PathId, SharedStream};

/// Intervals that have waited this long for the end of their step are reported without it.
const LONGEST_WAIT: u64 = SECOND;

/// What the thread sent, waiting for the GPU to get there.
pub(super) enum TimelineOp {
    Segments(PathId, SlotRange, Labels),
    Event(EventMark),
    Enter(EnteredEntry),
    Exit(ExitedEntry),
}

/// A timed entry that the GPU is in.
pub(super) struct RunningEntry {
    pub(super) entry: EnteredEntry,
    start: StreamPosition,
    self_ns: u64,
    /// Some entries inside this one were not timed, so its self time is an estimate.
    is_partial: bool,
    failure: Option<Untimed>,
    step: Option<Box<RunningStep>>,
}

/// What is added up for an entry that has a split of its own.
struct RunningStep {
    evidence_at_start: Evidence,
    idle_before_ns: Option<u64>,
    spans: HashMap<PathId, StepSpan>,
    is_disturbed: bool,
}

/// What the estimator hands back with each part of a stretch.
struct PartTag {
    labels: Labels,
    /// The host was ahead of the GPU for most of the part's interval.
    was_queued: bool,
}

pub(super) struct Timeline {
    pub(super) stream: Arc<SharedStream>,
    pub(super) thread: Arc<Thread>,
    pub(super) track: Arc<Track>,
    pub(super) ops: VecDeque<TimelineOp>,
    /// Events that the poller has yet to take.
    pub(super) new_events: Vec<EventSlot>,
    /// The exits in `ops`.
    pub(super) pending: u64,
    pub(super) running: Vec<RunningEntry>,
    pub(super) position: StreamPosition,
    pub(super) evidence: Evidence,
    stretch: Stretch<PartTag>,
    /// By how much the stretch's time in spans behind queued work exceeds its other time in spans.
    queued_excess_ns: i64,
    /// The last interval with a length ran behind queued work. One that gets none, as with a shared event, is like it.
    was_queued: bool,
    split_at: u64,
    estimated_ahead_ns: f64,
    /// Where the last measured step ended, and how many segments have begun since.
    last_step: Option<(u64, u32)>,
    /// The path of the last entry to finish, and when it did.
    pub(super) last_finished: Option<(PathId, u64)>,
    /// When the worker last saw an event finish, and since when it has seen one unfinished.
    pub(super) moved_at: u64,
    pub(super) stuck_since: Option<u64>,
    pub(super) is_stall_reported: bool,
}

impl Timeline {
    pub(super) fn new(stream: Arc<SharedStream>, thread: Arc<Thread>) -> Self {
        let device = stream.location.device;
        let track = Arc::new(Track {
            stream_id: stream.location.stream_id,
            device_index: device.device.index(),
            device_name: device.name.clone(),
            device_id: device.uuid.clone(),
        });
        Self {
            stream,
            thread,
            track,
            ops: VecDeque::new(),
            new_events: Vec::new(),
            pending: 0,
            running: Vec::new(),
            position: StreamPosition::default(),
            evidence: Evidence::default(),
            stretch: Stretch::default(),
            queued_excess_ns: 0,
            was_queued: false,
            split_at: 0,
            estimated_ahead_ns: 0.0,
            last_step: None,
            last_finished: None,
            moved_at: 0,
            stuck_since: None,
            is_stall_reported: false,
        }
    }

    #[inline]
    pub(super) fn push(&mut self, op: TimelineOp) {
        match &op {
            TimelineOp::Event(mark) => self.new_events.extend(mark.slot),
            TimelineOp::Exit(_) => self.pending += 1,
            _ => {}
        }
        self.ops.push_back(op);
    }

    /// The entries that have exited on the host, oldest first.
    pub(super) fn exited(&self) -> impl Iterator<Item = &ExitedEntry> {
        self.ops.iter().filter_map(|op| if let TimelineOp::Exit(exited) = op { Some(exited) } else { None })
    }

    /// Goes on as far as the readings do.
    pub(super) fn advance(
        &mut self,
        mut readings: impl Iterator<Item = Reading>,
        urgency: Urgency,
        outputs: &mut Outputs,
    ) {
        while let Some(op) = self.ops.pop_front() {
            match op {
                TimelineOp::Segments(path, slots, labels) => {
                    self.last_step =
                        self.last_step.map(|(ns, segments)| (ns, segments.saturating_add(slots.count())));
                    self.stretch.add(path, slots, PartTag { labels, was_queued: self.was_queued });
                }
                TimelineOp::Event(EventMark { slot: None, .. }) => {
                    self.stretch.end_interval(Some(0.0), None, false)
                }
                TimelineOp::Event(mark) => match readings.next() {
                    Some(reading) => self.reach(mark, reading, outputs),
                    None => {
                        self.ops.push_front(op);
                        break;
                    }
                },
                TimelineOp::Enter(entry) => self.enter(entry, outputs),
                TimelineOp::Exit(exited) => self.exit(exited, outputs),
            }
        }
        if urgency == Urgency::Flushing && self.ops.is_empty() {
            self.estimate_open_interval(outputs);
        }
        if urgency != Urgency::Usual || outputs.now > self.split_at + LONGEST_WAIT {
            self.split(outputs);
        }
        // A burst leaves a queue that is seldom needed again.
        if self.ops.capacity() > 4096 && self.ops.len() < self.ops.capacity() / 16 {
            self.ops.shrink_to(self.ops.capacity() / 2);
        }
    }

    /// Reports segments that have no event after them, as at the end of a thread. If an event does come, the length of
    /// its interval is reduced by what was reported. On a shared stream, other threads may have counted that time.
    pub(super) fn estimate_open_interval(&mut self, outputs: &mut Outputs) {
        if self.stream.failure.get().is_none()
            && self.stretch.open_parts().iter().any(|part| part.key != OUTSIDE)
            && !outputs.checks.of(self.track.key(), outputs.now).is_shared(outputs.now)
        {
            self.split(outputs);
            self.stretch.end_interval(None, None, false);
            self.estimated_ahead_ns += self.split(outputs);
        }
    }

    /// Gives up on every entry that has exited, since the context is dead.
    pub(super) fn fail(&mut self, outputs: &mut Outputs) {
        self.split(outputs);
        self.running.clear();
        self.pending = 0;
        for op in self.ops.drain(..) {
            if let TimelineOp::Exit(exited) = op {
                outputs.give_up(exited, &self.thread, Untimed::ContextLost);
            }
        }
    }

    /// Moves on to a new event, and gives the time since the last one to its owners.
    #[inline]
    fn reach(&mut self, mark: EventMark, reading: Reading, outputs: &mut Outputs) {
        let (before, parts) = (self.position, self.stretch.open_parts());
        let is_in_span = !self.running.is_empty() || parts.iter().any(|part| part.key != OUTSIDE);
        let costs =
            [&self.stream.host_cost_ns, &self.stream.stream_cost_ns].map(|ns| ns.load(Relaxed).into());
        self.position = before.next(reading, &mark, is_in_span, costs);
        let reported_ns = std::mem::take(&mut self.estimated_ahead_ns);
        let elapsed_ns = match reading.elapsed_ns {
            Ok(ns) => ns,
            Err(reason) => {
                self.running.iter_mut().for_each(|running| running.failure = Some(reason));
                return self.stretch.end_interval(None, None, false);
            }
        };
        let (ns, lag_ns) = (self.position.ns - before.ns, self.position.lag_ns);
        outputs.plan_maker.note_lag(if self.position.error_ns.is_some() { lag_ns } else { 0 });
        if mark.company == Company::TookTurns {
            // The last short steps of this thread's turn had no event after them, so their usual times stand in.
            return self.stretch.end_interval(None, None, false);
        }
        let is_disturbed = mark.company == Company::Disturbed;
        if is_in_span {
            let check = outputs.checks.of(self.track.key(), outputs.now);
            check.add_interval(before.ns, self.position.ns, self.position.late_ns, is_disturbed, outputs.now);
        }
        if is_disturbed {
            self.running
                .iter_mut()
                .filter_map(|running| running.step.as_mut())
                .for_each(|step| step.is_disturbed = true);
            return self.stretch.drop_open_parts();
        }
        if let Some(error_ns) = self.position.error_ns
            && is_in_span
        {
            let is_timed = matches!(parts, [only] if only.slots.count() == 1);
            self.evidence.add(TimedInterval { ns, lag_ns, error_ns, is_timed });
        }
        // An interval that ends with a wait for the GPU has no lag at its end, so the lag at its start counts too.
        let host_pause = Pause { key: mark.pause_path, ns: mark.pause_ns as f64 };
        let waiting_ns = if mark.pause_ns > 0 {
            outputs.estimator.note_pause(host_pause, parts, elapsed_ns) as u64
        } else {
            0
        };
        let was_queued = waiting_ns > ns / 2
            || [&before, &self.position].iter().any(|end| end.has_backlog && end.lag_ns >= ns / 2);
        parts.iter_mut().for_each(|part| part.tag.was_queued = was_queued);
        self.was_queued = was_queued;
        if is_in_span {
            self.queued_excess_ns += if was_queued { ns as i64 } else { -(ns as i64) };
        }
        if let Some(innermost) = self.running.last_mut() {
            let (enter, mut share) = (&innermost.entry.enter, 1.0);
            // A step's own time comes from its split. In a recording, an untimed child's time is its parent's.
            let is_partial = enter.kept_by.is_empty() && parts.iter().any(|part| part.key != enter.path);
            innermost.is_partial |= is_partial;
            if is_partial && innermost.step.is_none() {
                let (mut own_ns, mut all_ns) = (0.0, 1.0);
                for part in parts.iter() {
                    let usual_ns = outputs.estimator.usual_ns(part.key, part.slots);
                    own_ns += if part.key == enter.path { usual_ns } else { 0.0 };
                    all_ns += usual_ns;
                }
                share = own_ns / all_ns;
            }
            innermost.self_ns += (share * ns as f64) as u64;
        }
        // A host that pauses while the GPU is still behind has not kept the GPU waiting.
        let host_ns = self.position.host_ns.saturating_sub(before.host_ns);
        let pause_ns = mark.pause_ns.saturating_sub(waiting_ns).min(host_ns.saturating_sub(before.lag_ns));
        let pause = (lag_ns < pause_ns / 4 || mark.is_pause_between_steps)
            .then_some(Pause { key: mark.pause_path, ns: pause_ns as f64 });
        self.stretch.end_interval(
            Some(elapsed_ns - (self.position.cost_ns - before.cost_ns) - reported_ns),
            pause,
            mark.is_extra,
        );
        if self.stretch.is_full() {
            self.split(outputs);
        }
    }

    /// Has the estimator split the intervals so far, and gives the times to their paths and to the open steps. Gives
    /// the sum of those times.
    fn split(&mut self, outputs: &mut Outputs) -> f64 {
        let mut sum_ns = 0.0;
        self.split_at = outputs.now;
        if self.stretch.is_empty() {
            return sum_ns;
        }
        // A span takes the host's time in a host-bound step and its kernels' time in a GPU-bound one, and the two have
        // nothing to do with each other. So the kind of step counts as one more label.
        let was_queued = match std::mem::take(&mut self.queued_excess_ns) {
            0 => self.was_queued,
            excess_ns => excess_ns > 0,
        };
        let kind = LabelKeys::of(was_queued.into());
        let (attributes, mut last) = (&outputs.shared.settings.attributes, (None, kind));
        outputs.estimator.split(&mut self.stretch, |PartTag { labels, .. }| {
            if !is_same_scope(&last.0, labels) {
                last = (labels.clone(), label_keys(kind, labels, attributes));
            }
            last.1
        });
        for part in self.stretch.take_parts().filter(|part| part.key != OUTSIDE) {
            let time = StreamTime::new(part.ns, part.slots.count().into(), part.tag.was_queued);
            outputs.results.add(part.key, &part.tag.labels, Some(self.track.key()), Amount::Time(time));
            sum_ns += part.ns;
            for step in self.running.iter_mut().filter_map(|running| running.step.as_mut()) {
                let new = || StepSpan {
                    path: outputs.tree.path(part.key).public.clone(),
                    ns: 0.0,
                    error_ns: 0.0,
                    queued_ns: 0.0,
                };
                let span = step.spans.entry(part.key).or_insert_with(new);
                span.ns += part.ns;
                span.error_ns += part.variance.sqrt().max(part.guessed_ns);
                span.queued_ns += time.queued_ns;
            }
        }
        sum_ns
    }

    #[inline]
    fn enter(&mut self, entry: EnteredEntry, outputs: &mut Outputs) {
        let mut step = None;
        if entry.enter.is_split {
            self.split(outputs);
            let last_step = self.last_step.take().filter(|&(_, segments)| segments <= 1);
            let idle_before_ns = last_step.map(|(end_ns, _)| self.position.ns - end_ns);
            let (evidence_at_start, spans) = (self.evidence, HashMap::default());
            step =
                Some(Box::new(RunningStep { evidence_at_start, idle_before_ns, spans, is_disturbed: false }));
        }
        self.running.push(RunningEntry {
            entry,
            start: self.position,
            self_ns: 0,
            is_partial: false,
            failure: None,
            step,
        });
    }

    #[inline]
    fn exit(&mut self, exited: ExitedEntry, outputs: &mut Outputs) {
        self.pending -= 1;
        let enter = &exited.entered.enter;
        let Some(depth) = self.running.iter().rposition(|running| running.entry.enter.id == enter.id) else {
            return outputs.give_up(exited, &self.thread, Untimed::ContextLost);
        };
        if enter.is_split {
            self.split(outputs);
        }
        let RunningEntry { start, mut self_ns, is_partial, failure, step, .. } = self.running.remove(depth);
        if let Some(reason) = exited.exit.untimed.or(failure) {
            // The entry's time is its parent's, like that of any other untimed child.
            if let Some(outer) = self.running[..depth].last_mut() {
                outer.self_ns += self_ns;
            }
            return outputs.give_up(exited, &self.thread, reason);
        }
        let end = &self.position;
        let total_ns = end.ns - start.ns;
        let net_ns = (total_ns as f64 - (end.cost_ns - start.cost_ns)).max(0.0) as u64;
        let (mut verdict, mut split) = (None, None);
        if let Some(step) = step {
            self.last_step = Some((end.ns, 0));
            if is_partial {
                self_ns = step.spans.get(&enter.path).map_or(0, |own| own.ns as u64).min(total_ns);
            }
            verdict = self.evidence.judge(&step.evidence_at_start, &self.evidence);
            if !step.is_disturbed {
                let (idle_before_ns, spans) = (step.idle_before_ns, step.spans.into_values().collect());
                split = Some(StepSplit { ns: net_ns, idle_before_ns, work: None, verdict, spans });
            }
        }
        let (track, start_ns) = (Arc::clone(&self.track), start.ns.max(enter.host_ns));
        let gpu = GpuTime { track, start_ns, total_ns, self_ns, lag: end.lag_since(&start) };
        let measurement = Measurement { net_ns, verdict: verdict.filter(|_| enter.is_step), split };
        self.last_finished = Some((enter.path, end.ns));
        outputs.finish(exited, &self.thread, gpu, measurement);
    }
}
