//! Turns the threads' messages and the poller's readings into batches, profiles and the status. It never calls the driver.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::activity::{self, ActivityView};
use super::collector::{Collected, Collector, CollectorOptions};
use super::flight::FlightRecorder;
use super::incidents::{self, ThreadWait, Watch};
use super::outputs::Outputs;
use super::poller::Poller;
use super::reader::{EntryTotals, ThreadReader, Timelines};
use super::results::Urgency;
use super::timeline::Timeline;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::cuda::DriverError;
use crate::model::{Batch, Incident, Problem, StreamStatus, Untimed, lock};
use crate::sampling::Spending;
use crate::shared::{
    FIRST_GUESS_AT_COST_NS, PathId, PathKey, Placement, RecordingMask, Shared, SharedStream, SharedThread,
};

/// Threads that have ended and whose counts the worker has yet to pass on, or that are alive.
const MAX_THREADS: usize = 64 * 1024;
const PLAN_EVERY: u64 = 100 * MILLISECOND;
/// How many more spans of a callsite may keep their fields after each plan: if it is that of a step, and otherwise.
const STEPS_WITH_FIELDS: u32 = 200;
const SPANS_WITH_FIELDS: u32 = 5;

pub(crate) struct Tracker {
    shared: Arc<Shared>,
    new_threads: Receiver<Arc<SharedThread>>,
    readers: Vec<ThreadReader>,
    timelines: Timelines,
    outputs: Outputs,
    watch: Watch,
    /// The counts of threads that have ended.
    retired: EntryTotals,
    /// The counts that were last reported to the sinks, with the unsampled time.
    reported: (EntryTotals, u64),
    /// The time and the counts at the last plan, and what an event cost before that.
    planned: (u64, EntryTotals, f64),
    split_error: f64,
    /// An observer reports kernel time, and CUPTI has not failed.
    pub(super) has_kernel_time: bool,
    last_error: Option<DriverError>,
}

/// Borrows only the fields that a view needs, so that the watch can change beside it.
macro_rules! view {
    ($tracker:ident, $now:expr) => {
        ActivityView {
            paths: $tracker.outputs.tree.paths(),
            readers: &$tracker.readers,
            settings: &$tracker.shared.settings,
            now: $now,
        }
    };
}

impl Tracker {
    pub(super) fn new(
        shared: Arc<Shared>,
        new_threads: Receiver<Arc<SharedThread>>,
        has_kernel_time: bool,
    ) -> Self {
        Self {
            watch: Watch::new(shared.settings.stall_timeout),
            outputs: Outputs::new(&shared, has_kernel_time),
            shared,
            new_threads,
            readers: Vec::new(),
            timelines: Timelines::new(),
            retired: EntryTotals::default(),
            reported: Default::default(),
            planned: (clock::now(), EntryTotals::default(), FIRST_GUESS_AT_COST_NS.into()),
            split_error: 0.0,
            has_kernel_time,
            last_error: None,
        }
    }

    /// Takes in what threads have sent and counted so far.
    pub(super) fn drain(&mut self) {
        let (room, now) = (MAX_THREADS - self.readers.len(), clock::now());
        self.outputs.now = now;
        self.readers.extend(self.new_threads.try_iter().take(room).map(ThreadReader::new));
        for reader in self.readers.iter_mut().filter(|reader| !reader.has_ended) {
            self.last_error = reader.drain(&mut self.timelines, &mut self.outputs, now).or(self.last_error);
        }
        self.shared.backlog.store(self.timelines.values().map(|timeline| timeline.ops.len()).sum(), Relaxed);
    }

    pub(super) fn hand_over_events(&mut self, poller: &mut Poller) {
        for timeline in self.timelines.values_mut().filter(|timeline| !timeline.new_events.is_empty()) {
            poller.stream(&timeline.stream).waiting.extend(timeline.new_events.drain(..));
        }
    }

    /// Whether work was launched lately that no event follows, so that no event would show it to have faulted.
    pub(super) fn has_untimed_work(&self, now: u64) -> bool {
        let is_untimed =
            |reader: &ThreadReader| reader.shared.untimed_step.get() > 0 || reader.position.path.is_some();
        self.readers.iter().any(|reader| now < reader.moved_at + SECOND && is_untimed(reader))
    }

    /// The streams of threads that have just been silent in a loop for the timeout. Only the driver can say whether such
    /// a thread waits for requests or for a kernel. Streams that other threads use say nothing of that.
    pub(super) fn take_silent_loops(&mut self, now: u64) -> Vec<Arc<SharedStream>> {
        let mut streams = Vec::new();
        for index in 0..self.readers.len() {
            let reader = &self.readers[index];
            if reader.position.path.is_none() || !self.watch.is_silent(reader, &self.timelines, now) {
                continue;
            }
            let wait = incidents::wait_of(reader, view!(self, now));
            for timeline in incidents::streams_of(reader, &self.timelines) {
                if wait == ThreadWait::InLoop && self.watch.is_only_user(timeline, &self.timelines, now) {
                    streams.push(Arc::clone(&timeline.stream));
                }
            }
            self.readers[index].is_position_judged = wait != ThreadWait::InStep;
        }
        streams
    }

    /// The streams that have shown no sign of work for a while, and that the driver should be asked about now.
    pub(super) fn suspected_streams(&mut self, now: u64) -> Vec<Arc<SharedStream>> {
        let mut streams = Vec::new();
        for timeline in self.timelines.values().filter(|timeline| now < timeline.moved_at + SECOND) {
            if !self.outputs.checks.of(timeline.track.key(), now).wants_question(true, true, now) {
                continue;
            }
            let Some(reader) = self.readers.iter().find(|it| Arc::ptr_eq(&it.thread, &timeline.thread))
            else {
                continue;
            };
            let is_in_step = incidents::wait_of(reader, view!(self, now)) == ThreadWait::InStep;
            if self.outputs.checks.of(timeline.track.key(), now).wants_question(
                is_in_step,
                reader.moved_at >= now,
                now,
            ) {
                streams.push(Arc::clone(&timeline.stream));
            }
        }
        streams
    }

    pub(super) fn note_answer(&mut self, stream: &SharedStream, is_busy: bool) {
        let (location, now) = (&stream.location, self.outputs.now);
        self.outputs
            .checks
            .of((location.device.device.index(), location.stream_id), now)
            .add_answer(is_busy, now);
    }

    /// Applies what the poller read, and fills the batch. Gives the exit time of the oldest entry still pending.
    pub(super) fn advance(
        &mut self,
        poller: &mut Poller,
        busy_loops: &[u64],
        urgency: Urgency,
        batch: &mut Batch,
    ) -> Option<u64> {
        // Streams that were closed before the next drain will get nothing more after it.
        let closed = self.timelines.values().filter(|timeline| timeline.stream.is_closed());
        let closed: Vec<_> = closed.map(|timeline| Arc::clone(&timeline.stream)).collect();
        self.drain();
        self.hand_over_events(poller);
        self.last_error = poller.error.take().or(self.last_error);
        let now = self.outputs.now;

        // Faults are reported first, since going on removes the unfinished entries that the report lists.
        self.watch.find_faults(&self.timelines, view!(self, now), &mut batch.incidents);
        for timeline in self.timelines.values_mut() {
            let polled = poller.stream(&timeline.stream);
            if !polled.readings.is_empty() {
                (timeline.moved_at, timeline.stuck_since, timeline.is_stall_reported) = (now, None, false);
            }
            let is_dead = self.watch.has_seen_failure(timeline);
            timeline.stuck_since =
                if polled.is_behind && !is_dead { timeline.stuck_since.or(Some(now)) } else { None };
            if is_dead || timeline.stream.failure.get().is_none() {
                timeline.advance(polled.readings.drain(..), urgency, &mut self.outputs);
            }
            if is_dead {
                timeline.fail(&mut self.outputs);
            }
        }
        let stalled =
            self.watch.find_stalls(&self.timelines, busy_loops, view!(self, now), &mut batch.incidents);
        for timeline in self.timelines.values_mut() {
            timeline.is_stall_reported |= stalled.streams.contains(&timeline.stream.key);
        }
        for (index, problem) in stalled.threads {
            (self.readers[index].is_position_judged, self.readers[index].stall) = (true, Some(problem));
        }
        for stream in closed {
            if self.timelines.get(&stream.key).is_some_and(|timeline| timeline.ops.is_empty()) {
                self.timelines
                    .remove(&stream.key)
                    .into_iter()
                    .for_each(|mut timeline| timeline.estimate_open_interval(&mut self.outputs));
                poller.retire(&stream);
            }
        }
        self.fill(batch, urgency, now);
        self.timelines
            .values()
            .filter_map(|timeline| timeline.exited().next())
            .map(|exited| exited.exit.host_ns)
            .min()
    }

    fn fill(&mut self, batch: &mut Batch, urgency: Urgency, now: u64) {
        for reader in self.readers.extract_if(.., |reader| reader.has_ended) {
            self.retired.add_thread(&reader.shared);
        }
        for (site, count) in std::mem::take(&mut *lock(&self.shared.refused_calls)) {
            let key = PathKey { parent: None, site, place: Placement::Bound(None) };
            self.outputs.add_calls(&self.shared.paths.find(&self.shared.sites, key), &None, count, 0.0);
        }
        self.outputs.fill(batch, urgency);
        let (totals, unsampled_ns) = (self.totals(), self.outputs.estimator.unsampled_ns() as u64);
        if now >= self.planned.0 + PLAN_EVERY {
            self.plan(totals, now);
        }
        let (before, unsampled_before_ns) = std::mem::replace(&mut self.reported, (totals, unsampled_ns));
        batch.untimed = totals.untimed.since(&before.untimed);
        batch.cost_ns = totals.cost_ns - before.cost_ns;
        batch.unsampled_ns = unsampled_ns - unsampled_before_ns;
        batch.split_error = self.split_error;
        batch.pending = self.pending();
        batch.oldest_pending = self.oldest_pending(now);
        batch.problems = self.problems();
    }

    /// Gives the launching threads a new plan, if they have done anything since the last one.
    fn plan(&mut self, totals: EntryTotals, now: u64) {
        let (planned_at, before, mut event_ns) = self.planned;
        let waking_ns = (totals.waking_ns - before.waking_ns) as f64;
        if totals.events > before.events {
            let usual_ns = (totals.cost_ns - before.cost_ns) as f64 - waking_ns;
            // The counters are read one after another, so the difference can be a little off.
            event_ns = (usual_ns / (totals.events - before.events) as f64).max(event_ns / 2.0);
        }
        self.planned = (now, totals, event_ns);
        // Fields cost time too, so a program that works in bursts may not save up for them in its pauses.
        if totals.entered == before.entered {
            return;
        }
        let outputs = &mut self.outputs;
        self.shared
            .sites
            .ids()
            .for_each(|site| self.shared.sites.renew_field_allowance(site, SPANS_WITH_FIELDS));
        for site in outputs.step_sites.drain() {
            self.shared.sites.renew_field_allowance(site, STEPS_WITH_FIELDS);
        }

        let spending = Spending {
            elapsed_ns: (now - planned_at) as f64,
            other_ns: (totals.other_cost_ns - before.other_cost_ns) as f64,
            step_events: (totals.step_events - before.step_events) as f64 + waking_ns / event_ns,
            event_ns,
            now,
            was_crowded: self.shared.was_crowded.swap(false, Relaxed),
        };
        let plan =
            Arc::new(outputs.plan_maker.make(&mut outputs.estimator, spending, &self.shared.allowance));
        // The old plan is freed once the lock has been released.
        let _old = std::mem::replace(&mut *lock(&self.shared.plan), plan);
        self.split_error = outputs.estimator.error();
    }

    /// What is wrong now, apart from the worker's own failures.
    pub(crate) fn problems(&self) -> Vec<Problem> {
        let (untimed, checks) = (self.totals().untimed, &self.outputs.checks);
        let has_no_stream = |reason| !self.shared.is_bound.load(Relaxed) && untimed.get(reason) > 0;
        let has_stall = |problem| self.readers.iter().any(|reader| reader.stall == Some(problem));
        let is_stuck = self.timelines.values().any(|it| it.is_stall_reported && it.stuck_since.is_some());
        let conditions = [
            (Problem::WrongStream, checks.is_any_empty()),
            (Problem::SharedStream, checks.is_much_unattributed()),
            // Kernel time needs no stream.
            (Problem::Unbound, has_no_stream(Untimed::Unbound) && !self.has_kernel_time),
            (Problem::NoContext, has_no_stream(Untimed::NoContext)),
            (Problem::NoDriver, has_no_stream(Untimed::NoDriver)),
            (Problem::GpuStalled, is_stuck || has_stall(Problem::GpuStalled)),
            (Problem::StepBlocked, has_stall(Problem::StepBlocked)),
            (Problem::LabelLimit, self.outputs.tree.has_reached_limit()),
            (Problem::PathLimit, self.shared.paths.is_full.load(Relaxed)),
        ];
        conditions.into_iter().filter(|&(_, holds)| holds).map(|(problem, _)| problem).collect()
    }

    pub(crate) fn totals(&self) -> EntryTotals {
        let refused = self.shared.refused.read();
        let mut totals = EntryTotals {
            timed: self.outputs.timed,
            entered: self.retired.entered + refused.total(),
            ..self.retired
        };
        for (reason, count) in self.outputs.failed.iter().chain(refused.iter()) {
            totals.untimed.add(reason, count);
        }
        self.readers.iter().for_each(|reader| totals.add_thread(&reader.shared));
        totals
    }

    /// Entries that have exited on the host and not yet on the GPU.
    pub(crate) fn pending(&self) -> u64 {
        self.timelines.values().map(|timeline| timeline.pending).sum()
    }

    /// Timed entries that have not exited on the host.
    pub(crate) fn open(&self) -> u64 {
        self.readers.iter().flat_map(|reader| &reader.open).filter(|(entry, _)| entry.is_timed()).count()
            as u64
    }

    fn oldest_pending(&self, now: u64) -> Duration {
        let events = self.timelines.values().filter_map(activity::oldest_unfinished_event);
        let is_blocked = |it: &&ThreadReader| {
            it.moved_at + SECOND < now && incidents::wait_of(it, view!(self, now)) == ThreadWait::InStep
        };
        let threads = self.readers.iter().filter(is_blocked).map(|reader| reader.moved_at);
        clock::between(events.chain(threads).min().unwrap_or(now), now)
    }

    pub(crate) fn streams(&self, now: u64) -> Vec<StreamStatus> {
        let view = view!(self, now);
        let timed = self.timelines.values().map(|timeline| view.of_stream(timeline));
        timed.chain(self.readers.iter().filter_map(|reader| view.of_open_spans(reader))).collect()
    }

    /// Whether no bound stream shows any sign of a kernel, although none has been proved empty.
    pub(crate) fn seem_streams_empty(&self) -> bool {
        let (checks, evidence) =
            (&self.outputs.checks, || self.timelines.values().map(|timeline| &timeline.evidence));
        !checks.is_any_empty()
            && !checks.is_any_working()
            && evidence().any(|it| it.seems_empty())
            && !evidence().any(|it| it.shows_work())
    }

    /// The share of recent time that may be under the wrong span, and all the time that was split with no sample.
    pub(crate) fn split_quality(&self) -> (f64, Duration) {
        (self.split_error, Duration::from_nanos(self.reported.1))
    }

    pub(crate) fn last_error(&self) -> Option<DriverError> {
        self.last_error
    }

    /// The spans that a thread has open, with their listed fields. `path` is the innermost.
    pub(crate) fn open_spans(&self, thread_id: u64, path: PathId) -> Option<StreamStatus> {
        let reader = self.readers.iter().rfind(|reader| reader.thread.id == thread_id)?;
        Some(view!(self, clock::now()).of_thread(reader, path))
    }

    /// Keeps an incident that another thread has found, for the status.
    pub(crate) fn note_incident(&mut self, incident: Incident) {
        self.watch.last = Some(incident);
    }

    pub(crate) fn last_incident(&self) -> Option<Incident> {
        self.watch.last.clone()
    }

    pub(crate) fn flight_recorder(&self) -> Option<&FlightRecorder> {
        self.outputs.flight.as_ref()
    }

    pub(super) fn outputs(&mut self) -> &mut Outputs {
        &mut self.outputs
    }

    pub(super) fn take_calls_by_path(&mut self) -> Vec<(PathId, u64)> {
        self.outputs.calls_by_path.drain().collect()
    }

    /// Starts a recording, unless all slots are taken.
    pub(crate) fn start_recording(&mut self, options: CollectorOptions) -> Option<RecordingMask> {
        let started_at = clock::now();
        let recording = self.shared.recordings.start(options.schedule, options.keeps_text)?;
        self.outputs.collectors.push(Collector::new(recording, options, started_at));
        self.shared.advance_epoch();
        Some(recording)
    }

    /// Leaves out the entries that exit from now on.
    pub(crate) fn stop_recording(&mut self, recording: RecordingMask) {
        self.shared.recordings.stop(recording);
        self.shared.advance_epoch();
        if let Some(index) = self.collector_index(recording) {
            let open = self.open_for(&self.outputs.collectors[index]);
            self.outputs.collectors[index].stop(clock::now(), open);
        }
    }

    fn collector_index(&self, recording: RecordingMask) -> Option<usize> {
        self.outputs.collectors.iter().position(|collector| collector.recording() == recording)
    }

    fn open_for(&self, collector: &Collector) -> u64 {
        self.readers
            .iter()
            .flat_map(|reader| &reader.open)
            .filter(|(entry, _)| collector.wants(&entry.enter))
            .count() as u64
    }

    /// Whether the recording is still waiting for the GPU to finish an entry.
    pub(crate) fn is_waiting_for(&self, recording: RecordingMask) -> bool {
        let Some(collector) = self.collector_index(recording).map(|index| &self.outputs.collectors[index])
        else {
            return false;
        };
        self.timelines
            .values()
            .flat_map(Timeline::exited)
            .any(|it| collector.wants_exited(&it.entered.enter, it.exit.host_ns))
    }

    /// What the recording has so far, with the entries that the GPU has not finished as pending. If `is_last`, the
    /// recording keeps nothing more, and its slot is freed.
    pub(crate) fn collected(&mut self, recording: RecordingMask, is_last: bool) -> Option<Collected> {
        let index = self.collector_index(recording)?;
        let (collector, mut pending) = (&self.outputs.collectors[index], Vec::new());
        for timeline in self.timelines.values() {
            for exited in
                timeline.exited().filter(|it| collector.wants_exited(&it.entered.enter, it.exit.host_ns))
            {
                let site = &self.outputs.tree.paths()[exited.entered.enter.path as usize].public.0.site;
                pending.push(exited.to_entry(site, &timeline.thread, Err(Untimed::Pending)));
            }
        }
        let open = self.open_for(collector);
        let mut collected =
            self.outputs.collectors[index].collected(is_last, pending, open, &self.shared.settings);
        collected.over_limit += self.shared.recordings.dropped(recording);
        if is_last {
            self.outputs.collectors.swap_remove(index);
            self.shared.recordings.free(recording);
        }
        Some(collected)
    }
}
