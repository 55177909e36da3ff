//! The builder's use of CUPTI, which feeds `gpu.span.kernel_time`: on for good, or in windows. The worker drives it.

use std::sync::Arc;

use super::estimator::{KernelEstimator, NodeActivity};
use super::lesson::{MeasuredStep, MeasuredSteps, WindowLesson};
use super::metric::MetricRecords;
use super::ratios::KernelEstimates;
use super::steps::WholeStep;
use super::tracer::{ATTACH_PATIENCE, KernelTracer, KernelTracingGuard};
use super::windows::{KernelWindows, window_cost_ns};
use crate::clock::{self, SECOND};
use crate::cupti::{self, CuptiPhase, Options};
use crate::model::{Batch, StreamTime};
use crate::shared::{PathId, Shared, WorkerPass};

/// A window whose work has not ended after this long is given up.
const LONGEST_DRAIN: u64 = 10 * SECOND;
/// How long after its end a window waits for the GPU times of its steps. It learns only from calls without them.
const LONGEST_WAIT_FOR_STEPS: u64 = SECOND;
/// While calls wait for a first window, windows may run this far ahead of the allowance, counted in windows.
const WINDOWS_AHEAD: u64 = 2;

pub(super) enum LiveKernelTime {
    Always { options: Options, guard: Option<KernelTracingGuard> },
    Sampled(Box<SampledKernelTime>),
}

pub(super) struct SampledKernelTime {
    options: Options,
    shared: Arc<Shared>,
    windows: KernelWindows,
    estimator: KernelEstimator,
    stage: WindowStage,
    /// The steps that events have measured since the present window opened.
    measured: MeasuredSteps,
    /// When CUPTI was asked for the present window, and how many records had come by then.
    asked_at: u64,
    records_before: u64,
    /// How long the last window makes the next one wait, and how much of that the version of CUPTI demands.
    interval_ns: u64,
    least_interval_ns: u64,
    error: f64,
}

#[derive(Debug)]
enum WindowStage {
    Waiting,
    Starting {
        guard: KernelTracingGuard,
    },
    Open {
        guard: KernelTracingGuard,
    },
    Draining {
        until_ns: u64,
    },
    /// CUPTI cannot be used. The status says why.
    Stopped,
}

impl LiveKernelTime {
    pub(super) fn new(options: &Options, shared: &Arc<Shared>) -> Self {
        // Only recordings have a use for memory.
        let options = options.clone().memory(false);
        if !options.sampled {
            return Self::Always { options, guard: None };
        }
        shared.allowance.set_aside_for_windows();
        Self::Sampled(Box::new(SampledKernelTime {
            options,
            shared: Arc::clone(shared),
            windows: KernelWindows::default(),
            estimator: KernelEstimator::default(),
            measured: MeasuredSteps::default(),
            stage: WindowStage::Waiting,
            asked_at: 0,
            records_before: 0,
            interval_ns: 0,
            least_interval_ns: 0,
            error: 0.0,
        }))
    }

    /// Begins and ends uses. It comes before the flush of the same pass.
    pub(super) fn switch(&mut self, tracer: &KernelTracer, pass: WorkerPass<'_>) {
        match self {
            Self::Always { options, guard } if pass.is_on => {
                if guard.is_none() {
                    tracer
                        .join()
                        .sums
                        .get_or_insert_with(|| MetricRecords::new(0, options.kernel_names, &tracer.spans));
                    *guard = tracer.begin(options).ok();
                }
            }
            Self::Always { guard, .. } => *guard = None,
            Self::Sampled(sampled) => sampled.switch(tracer, pass),
        }
    }

    /// Whether the worker should come back soon, so that a window is no longer than it has to be.
    pub(super) fn is_busy(&self) -> bool {
        matches!(self, Self::Sampled(sampled) if !matches!(sampled.stage, WindowStage::Waiting | WindowStage::Stopped))
    }

    /// `Handle::flush` promises that CUPTI has started when it returns.
    pub(super) fn wait_for_start(&self, tracer: &KernelTracer) {
        if matches!(self, Self::Always { guard: Some(guard), .. } if guard.age() < ATTACH_PATIENCE) {
            tracer.session.wait_until_attached(ATTACH_PATIENCE);
        }
    }

    /// Adds the kernel time since the last call. `is_checked` says that CUPTI has just been flushed and found sound.
    pub(super) fn add_times(
        &mut self,
        tracer: &KernelTracer,
        pass: WorkerPass<'_>,
        is_checked: bool,
        batch: &mut Batch,
    ) {
        match self {
            Self::Always { .. } if is_checked => {
                let work = tracer.join().sums.as_mut().map(MetricRecords::take_work).unwrap_or_default();
                pass.nodes.add_exact(&work, batch);
            }
            Self::Always { .. } => {}
            Self::Sampled(sampled) => sampled.add_times(tracer, pass, is_checked, batch),
        }
    }

    /// For the status.
    pub(super) fn describe(&self) -> Option<String> {
        let Self::Sampled(sampled) = self else { return None };
        let SampledKernelTime { windows, estimator, stage, interval_ns, error, .. } = &**sampled;
        if matches!(stage, WindowStage::Stopped) {
            return None;
        }
        let mut text = format!("kernel time is sampled, in {} windows so far", windows.count);
        if *interval_ns > 0 {
            text += &format!(
                ", about {:.1} s apart, and is within about {:.0}%",
                *interval_ns as f64 / 1e9,
                (100.0 * error).ceil()
            );
        }
        if estimator.missed_calls > 0 {
            let (missed, all) = (estimator.missed_calls, estimator.missed_calls + estimator.estimated_calls);
            text += &format!("; it lacks {missed} of {all} calls, whose paths no window had seen");
        }
        Some(text)
    }
}

impl SampledKernelTime {
    fn switch(&mut self, tracer: &KernelTracer, pass: WorkerPass<'_>) {
        let now = pass.counted_at;
        self.windows.add_calls(pass.calls);
        tracer.session.expect_more(pass.is_on);
        let phase = tracer.session.phase();
        self.stage = match std::mem::replace(&mut self.stage, WindowStage::Waiting) {
            WindowStage::Waiting | WindowStage::Stopped if !pass.is_on => WindowStage::Waiting,
            // An earlier attempt of a recording may have had another library, so the first window tries for itself.
            WindowStage::Waiting if matches!(phase, CuptiPhase::Unavailable(_)) && self.windows.count > 0 => {
                WindowStage::Stopped
            }
            WindowStage::Waiting if self.is_due(pass) && phase != CuptiPhase::Detaching => {
                (self.asked_at, self.records_before) = (clock::now(), tracer.counts().records());
                // What recordings have spent is not the budget's to pay.
                tracer.session.take_spent_ns();
                tracer
                    .begin(&self.options)
                    .map_or(WindowStage::Stopped, |guard| WindowStage::Starting { guard })
            }
            WindowStage::Waiting => WindowStage::Waiting,
            WindowStage::Stopped if phase == CuptiPhase::Recording => WindowStage::Waiting,
            _ if !pass.is_on || matches!(phase, CuptiPhase::Unavailable(_)) => {
                tracer.join().sums = None;
                WindowStage::Stopped
            }
            WindowStage::Starting { guard } if phase == CuptiPhase::Recording => {
                let start_ns = clock::now();
                tracer.join().sums =
                    Some(MetricRecords::new(start_ns, self.options.kernel_names, &tracer.spans));
                self.windows.open(start_ns);
                self.measured.clear();
                self.least_interval_ns = tracer
                    .session
                    .attachment()
                    .map_or(0, |attachment| clock::nanos(attachment.window_interval()));
                WindowStage::Open { guard }
            }
            WindowStage::Open { guard } => self.close_if_done(tracer, guard),
            stage => stage,
        };
        let is_open = matches!(self.stage, WindowStage::Open { .. });
        tracer.spans.window.set(if is_open { self.windows.signal(now) } else { 0 });
    }

    fn close_if_done(&mut self, tracer: &KernelTracer, guard: KernelTracingGuard) -> WindowStage {
        let mut join = tracer.join();
        let now = clock::now();
        if let Some(sums) = &mut join.sums
            && self.windows.close_if_done(
                &sums.pieces,
                self.estimator.lacks_steps(&sums.pieces, &self.measured),
                now,
            )
        {
            sums.during_ns = *sums.during_ns.start()..=now;
            drop(join);
            return WindowStage::Draining { until_ns: now };
        }
        WindowStage::Open { guard }
    }

    /// Attaching waits for the GPU, which could ruin a capture. A window in which nothing runs would be wasted.
    fn is_due(&self, pass: WorkerPass<'_>) -> bool {
        let may_run_ahead = self.least_interval_ns == 0 && self.estimator.has_waiting_calls();
        let ahead_ns = if may_run_ahead { WINDOWS_AHEAD * self.interval_ns } else { 0 };
        !pass.calls.is_empty()
            && self.shared.allowance.window_debt_ns(pass.counted_at) <= ahead_ns
            && (self.windows.count < 2 || pass.counted_at >= self.asked_at + self.least_interval_ns)
            && !cupti::is_capturing()
    }

    fn add_times(
        &mut self,
        tracer: &KernelTracer,
        pass: WorkerPass<'_>,
        is_checked: bool,
        batch: &mut Batch,
    ) {
        let host_times = tracer.spans.take_host_times();
        batch.kernel_error = None;
        if matches!(self.stage, WindowStage::Stopped) {
            return;
        }
        let mut estimates = KernelEstimates::new();
        for calls in batch.calls.iter().chain(&batch.unbound_calls) {
            self.estimator.estimate(&calls.node, NodeActivity::of_calls(calls.count), &mut estimates);
        }
        for time in &batch.times {
            self.estimator.estimate(&time.node, NodeActivity::of_time(time.time), &mut estimates);
        }
        if !host_times.is_empty() {
            let moments: Vec<_> =
                host_times.iter().map(|(thread, time)| (*thread, time.at_ns, time.path)).collect();
            for (node, (_, time)) in pass.nodes.nodes_at(&moments).iter().zip(&host_times) {
                let time = StreamTime { ns: time.ns as f64, ..StreamTime::default() };
                self.estimator.estimate(node, NodeActivity::of_time(time), &mut estimates);
            }
        }
        for step in &batch.steps {
            let was_queued =
                step.spans().iter().map(|span| 2.0 * span.queued_ns - span.ns).sum::<f64>() > 0.0;
            self.estimator.note_step(was_queued);
            if matches!(self.stage, WindowStage::Open { .. } | WindowStage::Draining { .. }) {
                let paths = step.spans().iter().map(|span| (span.path.id() as PathId, span.ns)).collect();
                self.measured.insert(step.entry.id, MeasuredStep { paths, was_queued });
            }
        }
        if let WindowStage::Draining { until_ns } = self.stage {
            self.finish_if_drained(tracer, until_ns, is_checked, &mut estimates);
        }
        pass.nodes.add_estimates(estimates, batch);
        self.error = self.estimator.error(batch.split_error);
        batch.kernel_error = Some(self.error);
    }

    fn finish_if_drained(
        &mut self,
        tracer: &KernelTracer,
        until_ns: u64,
        is_checked: bool,
        estimates: &mut KernelEstimates,
    ) {
        let now = clock::now();
        let waited_ns = now.saturating_sub(until_ns);
        let has_ended = is_checked && tracer.join_until(until_ns);
        // The window is paid for once CUPTI has been detached, so that the price includes that.
        let is_ready = has_ended
            && tracer.session.phase() != CuptiPhase::Detaching
            && (waited_ns > LONGEST_WAIT_FOR_STEPS || self.has_all_steps(tracer));
        if !is_ready && waited_ns <= LONGEST_DRAIN {
            return;
        }
        let sums = tracer.join().sums.take();
        if let Some(sums) = sums.filter(|sums| has_ended && !sums.lacks_records) {
            let pieces = sums.pieces.into_iter().map(|(piece, _)| piece).collect();
            self.estimator.learn(WindowLesson::of_both_kinds(pieces, &sums.work, &self.measured), estimates);
        }
        self.measured = MeasuredSteps::default();
        let has_graphs = tracer.session.phase() == CuptiPhase::Idle;
        let (spent_ns, records) =
            (tracer.session.take_spent_ns(), tracer.counts().records() - self.records_before);
        let recorded_ns = until_ns.saturating_sub(self.asked_at).saturating_sub(spent_ns);
        let cost_ns = window_cost_ns(recorded_ns, records, spent_ns, has_graphs);
        self.interval_ns = self.shared.allowance.pay_for_window(cost_ns, now).max(self.least_interval_ns);
        self.stage = WindowStage::Waiting;
    }

    fn has_all_steps(&self, tracer: &KernelTracer) -> bool {
        tracer.join().sums.iter().flat_map(|sums| &sums.pieces).all(|(piece, _)| match piece.step {
            Some(WholeStep::Timed(id)) => self.measured.contains_key(&id),
            _ => true,
        })
    }
}
