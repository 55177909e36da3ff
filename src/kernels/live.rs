//! The builder's use of CUPTI, which feeds `gpu.span.kernel_time`: on for good, or in windows. The worker drives it.

use super::metric::{KernelEstimator, KernelSums, KernelTimes};
use super::tracer::{ATTACH_PATIENCE, KernelTracer, KernelTracingGuard};
use super::windows::{KernelWindows, PathCalls};
use crate::clock::{self, SECOND};
use crate::cupti::{self, CuptiPhase, Options};
use crate::shared::WorkerPass;

/// A window whose work has not ended after this long is given up.
const LONGEST_DRAIN: u64 = 10 * SECOND;

#[derive(Debug)]
pub(super) enum LiveKernelTime {
    Always { options: Options, guard: Option<KernelTracingGuard> },
    Sampled(Box<SampledKernelTime>),
}

#[derive(Debug)]
pub(super) struct SampledKernelTime {
    options: Options,
    windows: KernelWindows,
    estimator: KernelEstimator,
    stage: WindowStage,
    /// When CUPTI was asked for the present window.
    asked_at: u64,
}

#[derive(Debug)]
enum WindowStage {
    Waiting,
    /// With the time at which records were first seen to be on.
    Starting {
        guard: KernelTracingGuard,
        on_at: Option<u64>,
    },
    Open {
        guard: KernelTracingGuard,
    },
    Draining {
        calls: PathCalls,
        until_ns: u64,
    },
    /// CUPTI cannot be used. The status says why.
    Stopped,
}

impl LiveKernelTime {
    pub(super) fn new(options: &Options, budget: f64) -> Self {
        // Only recordings have a use for memory.
        let options = options.clone().memory(false);
        if !options.sampled {
            return Self::Always { options, guard: None };
        }
        let (windows, estimator) = (KernelWindows::new(budget), KernelEstimator::default());
        Self::Sampled(Box::new(SampledKernelTime {
            options,
            windows,
            estimator,
            stage: WindowStage::Waiting,
            asked_at: 0,
        }))
    }

    /// Begins and ends uses. It comes before the flush of the same pass.
    pub(super) fn switch(&mut self, tracer: &KernelTracer, pass: WorkerPass<'_>) {
        match self {
            Self::Always { options, guard } if pass.is_on => {
                if guard.is_none() {
                    tracer.join().sums.get_or_insert_with(|| KernelSums::from(0, options.kernel_names));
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

    /// The kernel time since the last call. `is_checked` says that CUPTI has just been flushed and found sound.
    pub(super) fn take_times(
        &mut self,
        tracer: &KernelTracer,
        pass: WorkerPass<'_>,
        is_checked: bool,
    ) -> KernelTimes {
        match self {
            Self::Always { .. } if is_checked => {
                tracer.join().sums.as_mut().map(|sums| std::mem::take(&mut sums.times)).unwrap_or_default()
            }
            Self::Always { .. } => KernelTimes::default(),
            Self::Sampled(sampled) => sampled.take_times(tracer, pass, is_checked),
        }
    }

    /// For the status.
    pub(super) fn describe(&self) -> Option<String> {
        let Self::Sampled(sampled) = self else { return None };
        let SampledKernelTime { windows, estimator, stage, .. } = &**sampled;
        if matches!(stage, WindowStage::Stopped) {
            return None;
        }
        let mut text = format!("kernel time is sampled, in {} windows so far", windows.count);
        if windows.interval_ns > 0 {
            text += &format!(", about {:.1} s apart", windows.interval_ns as f64 / 1e9);
        }
        if estimator.missed_calls > 0 {
            let (missed, all) = (estimator.missed_calls, estimator.missed_calls + estimator.estimated_calls);
            text += &format!(", and lacks {missed} of {all} calls, whose paths no window had seen");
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
                self.asked_at = clock::now();
                // What recordings have spent is not the budget's to pay.
                tracer.session.take_spent_ns();
                tracer
                    .begin(&self.options)
                    .map_or(WindowStage::Stopped, |guard| WindowStage::Starting { guard, on_at: None })
            }
            WindowStage::Waiting => WindowStage::Waiting,
            WindowStage::Stopped if phase == CuptiPhase::Recording => WindowStage::Waiting,
            _ if !pass.is_on || matches!(phase, CuptiPhase::Unavailable(_)) => {
                self.windows.abandon();
                tracer.join().sums = None;
                WindowStage::Stopped
            }
            // Counts that were read before records came on would have calls without their kernels.
            WindowStage::Starting { guard, on_at: Some(on_at) } if now >= on_at => {
                tracer.join().sums = Some(KernelSums::from(now, self.options.kernel_names));
                self.windows.open(now);
                WindowStage::Open { guard }
            }
            WindowStage::Starting { guard, on_at } => WindowStage::Starting {
                guard,
                on_at: on_at.or_else(|| (phase == CuptiPhase::Recording).then(clock::now)),
            },
            WindowStage::Open { guard } => match self.windows.close_if_done(now) {
                Some(calls) => {
                    tracer.end_sums(now);
                    WindowStage::Draining { calls, until_ns: now }
                }
                None => WindowStage::Open { guard },
            },
            stage => stage,
        };
    }

    /// Attaching waits for the GPU, which could ruin a capture. A window in which nothing runs would be wasted.
    fn is_due(&self, pass: WorkerPass<'_>) -> bool {
        !pass.calls.is_empty()
            && self.windows.is_due(pass.counted_at, self.estimator.has_waiting_calls())
            && !cupti::is_capturing()
    }

    fn take_times(&mut self, tracer: &KernelTracer, pass: WorkerPass<'_>, is_checked: bool) -> KernelTimes {
        let mut times = KernelTimes::default();
        if matches!(self.stage, WindowStage::Stopped) {
            return times;
        }
        for &(path, calls) in pass.calls {
            self.estimator.estimate(path, calls, &mut times);
        }
        let WindowStage::Draining { calls, until_ns } = &self.stage else { return times };
        let now = clock::now();
        let has_ended = is_checked && tracer.join_until(*until_ns);
        let is_given_up = now.saturating_sub(*until_ns) > LONGEST_DRAIN;
        // The window is paid for once CUPTI has been detached, so that the price includes that.
        if (has_ended && tracer.session.phase() != CuptiPhase::Detaching) || is_given_up {
            if let Some(sums) = tracer.join().sums.take().filter(|sums| has_ended && !sums.lacks_records) {
                self.estimator.learn(calls, sums.times, &mut times);
            }
            let has_graphs = tracer.session.phase() == CuptiPhase::Idle;
            let spent_ns = tracer.session.take_spent_ns();
            let recorded_ns = until_ns.saturating_sub(self.asked_at).saturating_sub(spent_ns);
            self.windows.pay(now, recorded_ns, spent_ns, has_graphs);
            self.stage = WindowStage::Waiting;
        }
        times
    }
}
