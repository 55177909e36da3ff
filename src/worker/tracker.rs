//! Turns the threads' records and the poller's readings into batches, profiles and the status. It never calls the driver.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::activity::{self, View};
use super::collector::{Collected, Collector, CollectorId};
use super::flight::FlightRecorder;
use super::incidents::{self, Wait, Watch};
use super::outputs::Outputs;
use super::poller::Poller;
use super::reader::{Reader, Timelines, Totals};
use super::sums::Sums;
use super::timeline::Timeline;
use crate::clock::{self, SECOND};
use crate::cuda::DriverError;
use crate::model::{Batch, Calls, Fields, Incident, Series, StreamStatus, Untimed, UntimedCounts};
use crate::shared::{Shared, SharedStream, SharedThread, lock};

/// Threads that have ended and whose counts the worker has yet to pass on, or that are alive.
const MAX_THREADS: usize = 64 * 1024;

pub(crate) struct Tracker {
    shared: Arc<Shared>,
    new_threads: Receiver<Arc<SharedThread>>,
    readers: Vec<Reader>,
    timelines: Timelines,
    outputs: Outputs,
    watch: Watch,
    /// The counts of threads that have ended.
    retired: Totals,
    /// The counts that were last reported to the sinks.
    reported: Totals,
    last_error: Option<DriverError>,
}

/// Borrows only the fields that a view needs, so that the watch can change beside it.
macro_rules! view {
    ($tracker:ident, $now:expr) => {
        View {
            paths: &$tracker.outputs.paths,
            readers: &$tracker.readers,
            settings: &$tracker.shared.settings,
            now: $now,
        }
    };
}

impl Tracker {
    pub(super) fn new(shared: Arc<Shared>, new_threads: Receiver<Arc<SharedThread>>) -> Self {
        let outputs = Outputs {
            paths: Vec::new(),
            sums: Sums::new(clock::now()),
            collectors: Vec::new(),
            flight: shared.settings.flight_recorder.map(FlightRecorder::new),
            timed: 0,
            failed: UntimedCounts::default(),
            #[cfg(feature = "cupti")]
            calls_by_path: Vec::new(),
        };
        Self {
            watch: Watch::new(shared.settings.stall_timeout),
            shared,
            new_threads,
            readers: Vec::new(),
            timelines: Timelines::new(),
            outputs,
            retired: Totals::default(),
            reported: Totals::default(),
            last_error: None,
        }
    }

    /// Takes in what threads have sent so far.
    pub(super) fn drain(&mut self) {
        let (room, now) = (MAX_THREADS - self.readers.len(), clock::now());
        self.readers.extend(self.new_threads.try_iter().take(room).map(Reader::new));
        for reader in self.readers.iter_mut().filter(|reader| !reader.has_ended) {
            let error = reader.drain(&self.shared, &mut self.timelines, &mut self.outputs, now);
            self.last_error = error.or(self.last_error);
        }
        self.shared.backlog.store(self.timelines.values().map(|timeline| timeline.ops.len()).sum(), Relaxed);
    }

    /// Reads the threads' counters, and then takes in what was sent before that. So a pass has the calls and the
    /// times of the same entries, however long it takes. A partly timed sample's self time is their ratio.
    pub(super) fn count_and_drain(&mut self, batch: &mut Batch) {
        for reader in &mut self.readers {
            reader.collect_counts(&mut self.outputs, &mut batch.calls);
        }
        self.drain();
    }

    pub(super) fn hand_over_events(&mut self, poller: &mut Poller) {
        for timeline in self.timelines.values_mut().filter(|timeline| !timeline.new_events.is_empty()) {
            poller.stream(&timeline.stream).waiting.extend(timeline.new_events.drain(..));
        }
    }

    /// Whether work was launched lately that no event follows, so that no event would show it to have faulted.
    pub(super) fn has_untimed_work(&self, now: u64) -> bool {
        let is_untimed =
            |reader: &Reader| reader.shared.untimed_step.get() > 0 || reader.position.path.is_some();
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
            let users = |id| self.timelines.values().filter(|it| it.stream.location.stream_id == id).count();
            let own = incidents::streams_of(reader, &self.timelines).map(|timeline| &timeline.stream);
            streams
                .extend(own.filter(|it| wait == Wait::InLoop && users(it.location.stream_id) == 1).cloned());
            self.readers[index].is_position_judged = wait != Wait::InStep;
        }
        streams
    }

    /// Applies what the poller read, and fills the batch. Gives the exit time of the oldest entry still pending.
    pub(super) fn advance(
        &mut self,
        poller: &mut Poller,
        busy_streams: &[u64],
        batch: &mut Batch,
    ) -> Option<u64> {
        // Streams that were closed before the next drain will get nothing more after it.
        let closed = self.timelines.values().filter(|timeline| timeline.stream.is_closed());
        let closed: Vec<_> = closed.map(|timeline| Arc::clone(&timeline.stream)).collect();
        self.drain();
        self.hand_over_events(poller);
        self.last_error = poller.error.take().or(self.last_error);
        let now = clock::now();

        // Report faults first: going on removes the unfinished entries that the report lists.
        self.watch.find_faults(&self.timelines, view!(self, now), &mut batch.incidents);
        for timeline in self.timelines.values_mut() {
            let polled = poller.stream(&timeline.stream);
            if !polled.readings.is_empty() {
                (timeline.moved_at, timeline.stuck_since, timeline.is_stall_reported) = (now, None, false);
            }
            let is_dead = self.watch.has_seen_failure(timeline);
            timeline.stuck_since =
                timeline.stuck_since.or(Some(now)).filter(|_| polled.is_behind && !is_dead);
            if is_dead || timeline.stream.failure.get().is_none() {
                timeline.advance(polled.readings.drain(..), &mut self.outputs);
            }
            if is_dead {
                timeline.fail(&mut self.outputs);
            }
        }
        let stalled =
            self.watch.find_stalls(&self.timelines, busy_streams, view!(self, now), &mut batch.incidents);
        for timeline in self.timelines.values_mut() {
            timeline.is_stall_reported |= stalled.streams.contains(&timeline.stream.key);
        }
        for index in stalled.threads {
            self.readers[index].is_position_judged = true;
        }
        for stream in closed {
            if self.timelines.get(&stream.key).is_some_and(|timeline| timeline.ops.is_empty()) {
                self.timelines.remove(&stream.key);
                poller.retire(&stream);
            }
        }

        self.update_recording();
        self.fill(batch, now);
        self.timelines
            .values()
            .filter_map(|timeline| timeline.exited().next())
            .map(|exited| exited.host_ns)
            .min()
    }

    fn fill(&mut self, batch: &mut Batch, now: u64) {
        self.readers.retain_mut(|reader| {
            if reader.has_ended {
                reader.collect_counts(&mut self.outputs, &mut batch.calls);
                self.retired.add_thread(&reader.shared);
            }
            !reader.has_ended
        });
        for (site, count) in std::mem::take(&mut *lock(&self.shared.refused_calls)) {
            let series =
                Series { site: self.shared.sites.get(site).site, device: None, fields: Fields::default() };
            batch.calls.push(Calls { series, count, work: None });
        }
        self.outputs.sums.fill(batch, &self.outputs.paths, now);
        let totals = self.totals();
        batch.untimed = totals.untimed.since(&self.reported.untimed);
        batch.cost_ns = totals.cost_ns - self.reported.cost_ns;
        self.reported = totals;
        batch.pending = self.pending();
        batch.oldest_pending = self.oldest_pending(now);
    }

    pub(crate) fn totals(&self) -> Totals {
        let refused = self.shared.refused.read();
        let mut totals = Totals {
            timed: self.outputs.timed,
            entered: self.retired.entered + refused.total(),
            ..self.retired
        };
        for (reason, count) in self.outputs.failed.iter().chain(refused.iter()) {
            totals.untimed.add(reason, count);
        }
        for reader in &self.readers {
            totals.add_thread(&reader.shared);
        }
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
        let is_blocked = |it: &&Reader| {
            it.moved_at + SECOND < now && incidents::wait_of(it, view!(self, now)) == Wait::InStep
        };
        let threads = self.readers.iter().filter(is_blocked).map(|reader| reader.moved_at);
        clock::between(events.chain(threads).min().unwrap_or(now), now)
    }

    pub(crate) fn streams(&self, now: u64) -> Vec<StreamStatus> {
        let view = view!(self, now);
        let timed = self.timelines.values().map(|timeline| view.of_stream(timeline));
        timed.chain(self.readers.iter().filter_map(|reader| view.of_open_spans(reader))).collect()
    }

    /// Whether no bound stream shows any sign of a kernel, after enough events to tell.
    pub(crate) fn seem_streams_empty(&self) -> bool {
        let evidence = || self.timelines.values().map(|timeline| &timeline.evidence);
        evidence().any(|it| it.seems_empty()) && !evidence().any(|it| it.shows_work())
    }

    /// The share of recent time that may be under the wrong span, and all the time that was split with no sample.
    pub(crate) fn split_quality(&self) -> (f64, Duration) {
        (self.outputs.sums.split_error(), Duration::from_nanos(self.outputs.sums.unsampled_ns()))
    }

    pub(crate) fn last_error(&self) -> Option<DriverError> {
        self.last_error
    }

    pub(crate) fn last_incident(&self) -> Option<Incident> {
        self.watch.last.clone()
    }

    pub(crate) fn flight_recorder(&self) -> Option<&FlightRecorder> {
        self.outputs.flight.as_ref()
    }

    pub(crate) fn start_collecting(&mut self, id: CollectorId, is_scheduled: bool) {
        let (limit, entered) = (self.shared.settings.recording_limit, self.totals().entered);
        self.outputs.collectors.push(Collector::new(id, is_scheduled, clock::now(), entered, limit));
        self.update_recording();
    }

    /// Leaves out the entries that exit from now on.
    pub(crate) fn stop_collecting(&mut self, id: CollectorId) {
        let (open, entered) = (self.open_for(id), self.entered_for(id));
        if let Some(collector) = self.outputs.collectors.iter_mut().find(|collector| collector.id == id) {
            collector.stop(clock::now(), open, entered);
        }
        self.update_recording();
    }

    /// Tells launching threads whether anything wants their entries. A recording that is full does not.
    fn update_recording(&self) {
        let running = || self.outputs.collectors.iter().filter(|collector| collector.is_running());
        self.shared.set_recording(running().any(|collector| !collector.is_scheduled && !collector.is_full()));
        if running().any(|collector| collector.is_scheduled && collector.is_full()) {
            self.shared.schedule.is_full.store(true, Relaxed);
        }
    }

    fn collector(&self, id: CollectorId) -> Option<&Collector> {
        self.outputs.collectors.iter().find(|collector| collector.id == id)
    }

    /// The count that a full recording's losses are worked out from.
    fn entered_for(&self, id: CollectorId) -> u64 {
        match self.collector(id) {
            Some(collector) if collector.is_scheduled => self.shared.schedule.dropped.load(Relaxed),
            _ => self.totals().entered,
        }
    }

    /// Whether the recording is still waiting for the GPU to finish an entry.
    pub(crate) fn is_waiting_for(&self, id: CollectorId) -> bool {
        let mut exited = self.timelines.values().flat_map(Timeline::exited);
        self.collector(id)
            .is_some_and(|it| exited.any(|e| it.wants_exited(e.entry.kept, e.entry.host_ns, e.host_ns)))
    }

    #[cfg(feature = "cupti")]
    pub(super) fn take_calls_by_path(&mut self) -> Vec<(crate::shared::PathId, u64)> {
        std::mem::take(&mut self.outputs.calls_by_path)
    }

    /// Whether no entry of the scheduled recording is open.
    #[cfg(feature = "cupti")]
    pub(super) fn has_whole_schedule(&self) -> bool {
        self.outputs
            .collectors
            .iter()
            .any(|collector| collector.is_scheduled && self.open_for(collector.id) == 0)
    }

    /// How many entries that the recording wants have not exited.
    pub(crate) fn open_for(&self, id: CollectorId) -> u64 {
        let open = self.readers.iter().flat_map(|reader| &reader.open);
        self.collector(id)
            .map_or(0, |it| open.filter(|(entry, _)| it.wants(entry.kept, entry.host_ns)).count() as u64)
    }

    /// What the recording has so far, with the entries that the GPU has not finished as pending.
    pub(crate) fn snapshot(&self, id: CollectorId) -> Option<Collected> {
        Some(self.complete(self.collector(id)?.clone()))
    }

    /// The same, and the recording keeps nothing more.
    pub(crate) fn take_collected(&mut self, id: CollectorId) -> Option<Collected> {
        self.stop_collecting(id);
        let index = self.outputs.collectors.iter().position(|collector| collector.id == id)?;
        let collector = self.outputs.collectors.swap_remove(index);
        Some(self.complete(collector))
    }

    fn complete(&self, mut collector: Collector) -> Collected {
        collector.stop(u64::MAX - 1, self.open_for(collector.id), self.entered_for(collector.id));
        for timeline in self.timelines.values() {
            for exited in timeline.exited() {
                if collector.wants_exited(exited.entry.kept, exited.entry.host_ns, exited.host_ns) {
                    let reason = exited.entry.untimed.unwrap_or(Untimed::Pending);
                    collector.push(&self.outputs.entry(exited.clone(), &timeline.thread, Err(reason)));
                }
            }
        }
        collector.finish()
    }
}
