//! Where calls, times and entries go once they are known: to the next batch, the recordings and the flight recorder.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::collector::Collector;
use super::entries::ExitedEntry;
use super::flight::FlightRecorder;
use super::label_history::LabelHistory;
use super::labels::Labels;
use super::results::{Amount, Results, Urgency};
use super::stream_check::{StreamChecks, StreamState};
use super::tree::CallTree;
use crate::model::{Batch, Entry, GpuTime, StepSplit, Thread, Untimed, UntimedCounts, Verdict};
use crate::sampling::{Estimator, PlanMaker};
use crate::shared::{Path, PathId, Shared, SiteId};

/// What a timeline knows of a timed entry, beyond what users see of it.
pub(super) struct Measurement {
    /// The entry's total time, less the cost of events.
    pub(super) net_ns: u64,
    pub(super) verdict: Option<Verdict>,
    pub(super) split: Option<StepSplit>,
}

pub(super) struct Outputs {
    pub(super) shared: Arc<Shared>,
    /// The time at which the worker's present pass began.
    pub(super) now: u64,
    pub(super) tree: CallTree,
    pub(super) estimator: Estimator,
    pub(super) plan_maker: PlanMaker,
    pub(super) checks: StreamChecks,
    pub(super) results: Results,
    pub(super) collectors: Vec<Collector>,
    pub(super) flight: Option<FlightRecorder>,
    /// The entries that got a GPU time, and those that started on the GPU and got none.
    pub(super) timed: u64,
    pub(super) failed: UntimedCounts,
    /// The callsites of the steps that were measured since the last plan.
    pub(super) step_sites: HashSet<SiteId>,
    /// This pass's calls, on threads with no stream too, for kernel time to be estimated from.
    pub(super) calls_by_path: HashMap<PathId, u64>,
    /// Set if the layer reports kernel time.
    pub(super) label_history: Option<LabelHistory>,
}

impl Outputs {
    pub(super) fn new(shared: &Arc<Shared>, has_kernel_time: bool) -> Self {
        Self {
            shared: Arc::clone(shared),
            now: 0,
            tree: CallTree::new(Arc::clone(shared)),
            estimator: Estimator::default(),
            plan_maker: PlanMaker::default(),
            checks: StreamChecks::default(),
            results: Results::default(),
            collectors: Vec::new(),
            flight: shared.settings.flight_recorder.map(FlightRecorder::new),
            timed: 0,
            failed: UntimedCounts::default(),
            step_sites: HashSet::default(),
            calls_by_path: HashMap::default(),
            label_history: has_kernel_time.then(LabelHistory::default),
        }
    }

    #[inline]
    pub(super) fn add_calls(&mut self, path: &Path, labels: &Labels, count: u64, work: f64) {
        *self.calls_by_path.entry(path.id).or_default() += count;
        if path.key.place.is_bound() {
            self.plan_maker.count_calls(path.id, path.name_id, count);
            self.results.add(
                path.id,
                labels,
                None,
                Amount::Calls { count, work: path.has_work.then_some(work) },
            );
        } else if self.label_history.is_some() {
            // A thread with no stream does not send its counts when its labels change, so their labels are not known.
            self.results.add(path.id, &None, None, Amount::Calls { count, work: None });
        }
    }

    #[inline]
    pub(super) fn finish(
        &mut self,
        exited: ExitedEntry,
        thread: &Arc<Thread>,
        gpu: GpuTime,
        measured: Measurement,
    ) {
        let (enter, labels, stream) = (&exited.entered.enter, &exited.entered.labels, gpu.track.key());
        if self.checks.state(stream, self.now) == StreamState::Empty {
            return self.give_up(exited, thread, Untimed::WrongStream);
        }
        let total_ns = gpu.total_ns;
        let entry = exited.to_entry(&self.tree.path(enter.path).public.0.site, thread, Ok(gpu));
        self.timed += 1;
        self.keep(&exited, &entry, measured.split.is_some());
        if let Some(mut split) = measured.split {
            self.step_sites.insert(self.tree.path(enter.path).key.site);
            split.work = self.shared.settings.work(&entry.fields);
            let entry = Entry { fields: self.shared.settings.public_fields(&entry.fields), ..entry.clone() };
            self.results.add(enter.path, labels, Some(stream), Amount::Step(Box::new((entry, split))));
        }
        // A path whose entries are measured as steps would outweigh the other paths in its name's histogram.
        let has_own_histogram = enter.is_step || self.tree.is_only_path_of_name(enter.path);
        let typical_ns = match enter.decision {
            Some(it) if it.is_singled_out || !(it.is_drawn || has_own_histogram) => None,
            Some(_) => Some(measured.net_ns),
            None => Some(total_ns),
        };
        self.results.add(
            enter.path,
            labels,
            Some(stream),
            Amount::Sample { entry, typical_ns, verdict: measured.verdict },
        );
    }

    /// For an entry that gets no time. `reason` counts only if the entry was started on the GPU.
    pub(super) fn give_up(&mut self, exited: ExitedEntry, thread: &Arc<Thread>, reason: Untimed) {
        let enter = &exited.entered.enter;
        self.failed.add(reason, exited.entered.is_timed().into());
        if exited.entered.is_timed() || !enter.kept_by.is_empty() {
            let gpu = Err(enter.untimed.unwrap_or(reason));
            let entry = exited.to_entry(&self.tree.path(enter.path).public.0.site, thread, gpu);
            self.keep(&exited, &entry, false);
        }
    }

    /// Gives an entry to the recordings that want it.
    #[inline]
    fn keep(&mut self, exited: &ExitedEntry, entry: &Entry, has_split: bool) {
        let settings = &self.shared.settings;
        for collector in &mut self.collectors {
            if collector.wants_exited(&exited.entered.enter, exited.exit.host_ns) {
                collector.push(entry, settings);
                if collector.is_full() {
                    self.shared.recordings.mark_full(collector.recording());
                }
            }
        }
        if let Some((flight, step)) = self.flight.as_mut().zip(exited.entered.step) {
            flight.push(
                step,
                Entry { fields: settings.public_fields(&entry.fields), ..entry.clone() },
                has_split,
                self.now,
            );
        }
    }

    /// Moves the results that are ready into the batch.
    pub(super) fn release(&mut self, batch: &mut Batch, urgency: Urgency) {
        let withheld = self.results.release(batch, &mut self.tree, &self.checks, urgency, self.now);
        if let Some(flight) = &mut self.flight {
            flight.judge(&batch.steps, self.now);
        }
        self.timed -= withheld;
        self.failed.add(Untimed::WrongStream, withheld);
    }

    /// Releases results, and completes the batch. Call it once in each pass.
    pub(super) fn fill(&mut self, batch: &mut Batch, urgency: Urgency) {
        self.release(batch, urgency);
        if let Some(history) = &mut self.label_history {
            history.forget_old(self.now);
        }
        batch.unattributed_ns = self.checks.take_unattributed_ns(self.now);
        self.checks.note_times(batch.times.iter().map(|it| it.time.ns).sum(), batch.unattributed_ns as f64);
    }
}
