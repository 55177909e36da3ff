//! Everything that is known on the host, from enter to sample. It never calls the driver.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::Receiver;

use super::activity;
use super::incidents::Watch;
use super::ledger::Ledger;
use super::outputs::{Exited, Outputs};
use super::paths::Paths;
use super::reader::{Opened, Reader, Totals};
use super::replay::{Op, Replay};
use super::timeline::Timelines;
use crate::clock;
use crate::cuda::DriverError;
use crate::link::{Boundary, Enter, Exit, LaneKey, Record, Shared, ThreadLink, lock};
use crate::profile::{Entry, Fields, Untimed};
use crate::sink::{Batch, Collector, CollectorId, FlightRecorder};
use crate::{Incident, StreamStatus};

/// Boundaries that may wait for the GPU, over all streams. Beyond this, threads stop timing.
const MAX_WAITING: usize = 64 * 1024;
/// Threads that have ended and whose counts the worker has yet to pass on, or that are alive.
const MAX_THREADS: usize = 64 * 1024;

pub(crate) struct Tracker {
    shared: Arc<Shared>,
    new_threads: Receiver<Arc<ThreadLink>>,
    readers: Vec<Reader>,
    entries: Entries,
    ledger: Ledger,
    watch: Watch,
    /// The counts of threads that have ended.
    retired: Totals,
    /// The counts that the sinks have been told.
    told: Totals,
    last_error: Option<DriverError>,
}

/// The entries on their way from a thread's ring to the outputs.
#[derive(Default)]
struct Entries {
    paths: Paths,
    lanes: BTreeMap<LaneKey, Replay>,
    outputs: Outputs,
}

impl Entries {
    fn enter(&mut self, reader: &mut Reader, enter: Enter) {
        let Enter { id, metadata, host_ns, boundary, role, kept } = enter;
        let outer = reader.open.last();
        let lane = boundary.as_ref().map_err(|reason| *reason).map(|boundary| match boundary {
            Boundary::Shared(key) => *key,
            Boundary::Fresh(mark) => {
                let new = || Replay::new(Arc::clone(&mark.lane), reader.thread.id);
                self.lanes.entry(mark.lane.key).or_insert_with(new).link.key
            }
        });
        let entry = Opened {
            id,
            parent: outer.map(|outer| outer.id),
            step: if role.is_step { Some(id) } else { outer.and_then(|outer| outer.step) },
            path: self.paths.child(outer.map(|outer| outer.path), metadata),
            host_ns,
            role,
            kept,
            lane,
        };
        reader.open.push(entry);
        if let (Ok(boundary), Some(lane)) = (boundary, lane.ok().and_then(|key| self.lanes.get_mut(&key))) {
            let mark = lane.number(boundary);
            lane.ops.push_back(Op::Enter { mark, entry });
            if let Some(flight) = self.outputs.flight.as_mut().filter(|_| role.is_step) {
                flight.begin(id);
            }
        }
    }

    fn exit(&mut self, reader: &mut Reader, Exit { id, host_ns, boundary, fields }: Exit) {
        let Some(depth) = reader.open.iter().rposition(|opened| opened.id == id) else { return };
        let opened = reader.open.remove(depth);
        let entry = Entry {
            id,
            parent: opened.parent,
            is_step: opened.role.is_step,
            site: Arc::clone(self.paths.site(opened.path)),
            thread: Arc::clone(&reader.thread),
            fields,
            host_start_ns: opened.host_ns,
            host_ns: host_ns.saturating_sub(opened.host_ns),
            gpu: Err(opened.lane.err().unwrap_or(Untimed::Pending)),
        };
        let entry = Exited { entry, kept: opened.kept, step: opened.step };
        match opened.lane.map(|key| self.lanes.get_mut(&key)) {
            Ok(Some(lane)) => {
                let mark = boundary.map(|boundary| lane.number(boundary));
                lane.ops.push_back(Op::Exit { mark, entry });
            }
            Ok(None) => self.outputs.fail(entry, Untimed::ContextLost),
            Err(_) => self.outputs.keep(&entry, None),
        }
    }
}

impl Tracker {
    pub(super) fn new(shared: Arc<Shared>, new_threads: Receiver<Arc<ThreadLink>>) -> Self {
        let mut entries = Entries::default();
        entries.outputs.flight = shared.settings.flight_recorder.map(FlightRecorder::new);
        Self {
            watch: Watch::new(shared.settings.stall_timeout),
            shared,
            new_threads,
            readers: Vec::new(),
            entries,
            ledger: Ledger::default(),
            retired: Totals::default(),
            told: Totals::default(),
            last_error: None,
        }
    }

    /// Takes in what threads have sent so far.
    pub(super) fn drain(&mut self) {
        let room = MAX_THREADS - self.readers.len();
        self.readers.extend(self.new_threads.try_iter().take(room).map(Reader::new));
        for reader in self.readers.iter_mut().filter(|reader| !reader.ended) {
            // Read first: whatever a thread sent before it ended is then in the ring.
            reader.ended = reader.link.closed.load(Acquire);
            let mut inbox = lock(&reader.link.inbox);
            let mut ring = reader.ring.take().or_else(|| inbox.ring.take());
            self.last_error = inbox.error.take().or(self.last_error);
            drop(inbox);

            let records = ring.as_mut().and_then(|ring| ring.read_chunk(ring.slots()).ok());
            for record in records.into_iter().flatten() {
                match record {
                    Record::Enter(enter) => self.entries.enter(reader, enter),
                    Record::Exit(exit) => self.entries.exit(reader, exit),
                }
            }
            if !reader.ended {
                reader.ring = ring;
                continue;
            }
            while let Some(&Opened { id, .. }) = reader.open.last() {
                let boundary = Err(Untimed::NeverExited);
                self.entries
                    .exit(reader, Exit { id, host_ns: clock::now(), boundary, fields: Fields::default() });
            }
        }
        let waiting: usize = self.entries.lanes.values().map(|lane| lane.ops.len()).sum();
        self.shared.saturated.store(waiting > MAX_WAITING, Relaxed);
    }

    pub(super) fn hand_over_marks(&mut self, timelines: &mut Timelines) {
        for lane in self.entries.lanes.values_mut().filter(|lane| !lane.new_marks.is_empty()) {
            timelines.lane(&lane.link).waiting.extend(lane.new_marks.drain(..));
        }
    }

    /// Whether work was launched lately that no mark follows, so that no mark would show it to have faulted.
    pub(super) fn has_unmarked_work(&self, now: u64) -> bool {
        let mut steps = self.readers.iter().filter_map(|reader| reader.link.latest_step());
        steps.any(|step| !step.is_timed && now < step.entered_at + clock::SECOND)
    }

    /// Applies what the timelines read, and fills the batch. Gives the exit time of the oldest entry still pending.
    pub(super) fn advance(&mut self, timelines: &mut Timelines, batch: &mut Batch, now: u64) -> Option<u64> {
        // Lanes that were closed before the last drain will get nothing more.
        let closed = self.entries.lanes.values().filter(|lane| lane.link.closed.load(Acquire));
        let closed: Vec<_> = closed.map(|lane| lane.link.key).collect();
        self.drain();
        self.hand_over_marks(timelines);
        self.last_error = timelines.error.take().or(self.last_error);

        let Entries { paths, lanes, outputs } = &mut self.entries;
        // Before the replay, which forgets the suspects.
        self.watch.find_faults(lanes, &self.readers, paths, now, &mut batch.incidents);
        for lane in lanes.values_mut() {
            let readings = &mut timelines.lane(&lane.link).readings;
            if !readings.is_empty() {
                (lane.progress_at, lane.stall_reported) = (now, false);
            }
            let is_dead = self.watch.has_seen_failure(lane);
            if is_dead || lane.link.failure.get().is_none() {
                lane.play(readings.drain(..), paths, &mut self.ledger, outputs);
            }
            if is_dead {
                lane.fail(outputs);
            }
        }
        self.watch.find_stalls(lanes, &mut self.readers, paths, now, &mut batch.incidents);
        for key in closed {
            if lanes.get(&key).is_some_and(|lane| lane.ops.is_empty()) {
                lanes.remove(&key);
                timelines.retire(key);
            }
        }

        self.fill(batch, now);
        let oldest = self.entries.lanes.values().filter_map(|lane| lane.pending().next());
        oldest.map(|exited| exited.entry.host_start_ns + exited.entry.host_ns).min()
    }

    fn fill(&mut self, batch: &mut Batch, now: u64) {
        std::mem::swap(&mut batch.samples, &mut self.entries.outputs.samples);
        for sample in batch.samples.iter().filter(|sample| sample.weight > 0.0) {
            let Entry { site, fields, .. } = sample.entry.clone();
            let device = sample.entry.timed().map(|gpu| crate::Device::new(gpu.track.device_index));
            let device = device.and_then(|device| crate::model::Identity::of(device).ok());
            let work = self.shared.settings.work_field.as_ref().and_then(|name| fields.get(name)?.as_f64());
            let series = crate::model::Series { site, device, fields };
            let work = work.map(|work| Some(work * sample.weight));
            batch.calls.extend(work.map(|work| crate::Calls { series: series.clone(), count: 0, work }));
            batch.times.push(crate::SpanTime { series, ns: sample.scaled_ns });
        }
        self.readers.retain_mut(|reader| {
            reader.collect_calls(&mut self.entries.paths, &mut batch.calls);
            if reader.ended {
                self.retired.add_thread(&reader.link);
            }
            !reader.ended
        });
        let totals = self.totals();
        batch.untimed = totals.untimed.since(&self.told.untimed);
        batch.cost_ns = totals.cost_ns - self.told.cost_ns;
        self.told = totals;
        batch.pending = self.pending();
        batch.oldest_pending = self.oldest_pending(now);
    }

    pub(crate) fn totals(&self) -> Totals {
        let Outputs { timed, failed, .. } = &self.entries.outputs;
        let refused = self.shared.refused.read();
        let mut totals =
            Totals { timed: *timed, entered: self.retired.entered + refused.total(), ..self.retired };
        failed.iter().chain(refused.iter()).for_each(|(reason, count)| totals.untimed.add(reason, count));
        self.readers.iter().for_each(|reader| totals.add_thread(&reader.link));
        totals
    }

    fn exited(&self) -> impl Iterator<Item = &Exited> {
        self.entries.lanes.values().flat_map(Replay::pending)
    }

    /// Entries that have exited on the host and not yet on the GPU.
    pub(crate) fn pending(&self) -> u64 {
        self.exited().count() as u64
    }

    /// Timed entries that have not exited on the host.
    pub(crate) fn open(&self) -> u64 {
        self.readers.iter().flat_map(|reader| &reader.open).filter(|opened| opened.lane.is_ok()).count()
            as u64
    }

    pub(crate) fn oldest_pending(&self, now: u64) -> std::time::Duration {
        let marks = self.entries.lanes.values().filter_map(activity::oldest_unfinished_mark);
        let steps = self.readers.iter().filter_map(|reader| Some(reader.link.open_step()?.entered_at));
        clock::between(marks.chain(steps).min().unwrap_or(now), now)
    }

    pub(crate) fn streams(&self, now: u64) -> Vec<StreamStatus> {
        let Entries { paths, lanes, .. } = &self.entries;
        let timed = lanes.values().map(|lane| activity::of_lane(lane, paths, now));
        let untimed = |reader: &Reader| activity::of_untimed_step(reader, reader.link.open_step()?, now);
        timed.chain(self.readers.iter().filter_map(untimed)).collect()
    }

    pub(crate) fn last_error(&self) -> Option<DriverError> {
        self.last_error
    }

    pub(crate) fn last_incident(&self) -> Option<Incident> {
        self.watch.last.clone()
    }

    pub(crate) fn flight_recorder(&self) -> Option<&FlightRecorder> {
        self.entries.outputs.flight.as_ref()
    }

    pub(crate) fn collectors(&mut self) -> &mut Vec<Collector> {
        &mut self.entries.outputs.collectors
    }

    pub(crate) fn collector(&self, id: CollectorId) -> Option<&Collector> {
        self.entries.outputs.collectors.iter().find(|collector| collector.id == id)
    }

    /// The entries that `collector` is still waiting for the GPU to finish.
    pub(crate) fn pending_for(&self, collector: &Collector) -> impl Iterator<Item = &Entry> {
        let wanted = self.exited().filter(|exited| collector.wants_exited(exited.kept, &exited.entry));
        wanted.map(|exited| &exited.entry)
    }

    #[cfg(feature = "cupti")]
    pub(crate) fn has_whole_schedule(&mut self) -> bool {
        let id =
            self.collectors().iter().find(|collector| collector.is_scheduled).map(|collector| collector.id);
        id.and_then(|id| self.collector(id)).is_some_and(|collector| self.open_for(collector) == 0)
    }

    /// How many entries that `collector` wants have not exited.
    pub(crate) fn open_for(&self, collector: &Collector) -> u64 {
        let open = self.readers.iter().flat_map(|reader| &reader.open);
        open.filter(|opened| collector.wants(opened.kept, opened.host_ns)).count() as u64
    }
}
