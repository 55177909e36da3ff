//! The builder's use of CUPTI, which feeds `gpu.span.kernel_time`: on for good, or in windows. The worker drives it.

use super::metric::{Estimator, Sums, Times};
use super::windows::{Calls, Windows};
use super::{ATTACH_PATIENCE, Kernels, Use};
use crate::clock::{self, SECOND};
use crate::cupti::{self, Options, Phase};
use crate::shared::PathId;

/// A window whose work has not ended after this long is given up.
const LONGEST_DRAIN: u64 = 10 * SECOND;

/// What the worker knows on one of its passes.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub(crate) is_on: bool,
    /// Somebody waits for the worker.
    pub(crate) is_hurried: bool,
    /// The exact calls of each path since the last pass, and when they were read.
    pub(crate) calls: &'a [(PathId, u64)],
    pub(crate) counted_at: u64,
}

#[derive(Debug)]
pub(super) enum Live {
    Always { options: Options, used: Option<Use> },
    Sampled(Box<Sampled>),
}

#[derive(Debug)]
pub(super) struct Sampled {
    options: Options,
    windows: Windows,
    estimator: Estimator,
    stage: Stage,
    /// When CUPTI was asked for the present window.
    asked_at: u64,
}

#[derive(Debug)]
enum Stage {
    Waiting,
    /// With the time at which records were first seen to be on.
    Starting {
        used: Use,
        on_at: Option<u64>,
    },
    Open {
        used: Use,
    },
    Draining {
        calls: Calls,
        until_ns: u64,
    },
    /// CUPTI cannot be used. The status says why.
    Stopped,
}

impl Live {
    pub(super) fn new(options: &Options, budget: f64) -> Self {
        // Only recordings have a use for memory.
        let options = options.clone().memory(false);
        if !options.sampled {
            return Self::Always { options, used: None };
        }
        let (windows, estimator) = (Windows::new(budget), Estimator::default());
        Self::Sampled(Box::new(Sampled { options, windows, estimator, stage: Stage::Waiting, asked_at: 0 }))
    }

    /// Begins and ends uses. It comes before the flush of the same pass.
    pub(super) fn switch(&mut self, kernels: &Kernels, pass: Pass<'_>) {
        match self {
            Self::Always { options, used } if pass.is_on => {
                if used.is_none() {
                    kernels.join().sums.get_or_insert_with(|| Sums::from(0, options.kernel_names));
                    *used = kernels.begin(options).ok();
                }
            }
            Self::Always { used, .. } => *used = None,
            Self::Sampled(sampled) => sampled.switch(kernels, pass),
        }
    }

    /// Whether the worker should come back soon, so that a window is no longer than it has to be.
    pub(super) fn is_busy(&self) -> bool {
        matches!(self, Self::Sampled(sampled) if !matches!(sampled.stage, Stage::Waiting | Stage::Stopped))
    }

    /// `Handle::flush` promises that CUPTI has started when it returns.
    pub(super) fn wait_for_start(&self, kernels: &Kernels) {
        if matches!(self, Self::Always { used: Some(used), .. } if used.age() < ATTACH_PATIENCE) {
            kernels.session.wait_until_attached(ATTACH_PATIENCE);
        }
    }

    /// The kernel time since the last call. `is_checked` says that CUPTI has just been flushed and found sound.
    pub(super) fn take_times(&mut self, kernels: &Kernels, pass: Pass<'_>, is_checked: bool) -> Times {
        match self {
            Self::Always { .. } if is_checked => {
                kernels.join().sums.as_mut().map(|sums| std::mem::take(&mut sums.times)).unwrap_or_default()
            }
            Self::Always { .. } => Times::default(),
            Self::Sampled(sampled) => sampled.take_times(kernels, pass, is_checked),
        }
    }

    /// For the status.
    pub(super) fn describe(&self) -> Option<String> {
        let Self::Sampled(sampled) = self else { return None };
        let Sampled { windows, estimator, stage, .. } = &**sampled;
        if matches!(stage, Stage::Stopped) {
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

impl Sampled {
    fn switch(&mut self, kernels: &Kernels, pass: Pass<'_>) {
        let now = pass.counted_at;
        self.windows.add_calls(pass.calls);
        kernels.session.expect_more(pass.is_on);
        let phase = kernels.session.phase();
        self.stage = match std::mem::replace(&mut self.stage, Stage::Waiting) {
            Stage::Waiting | Stage::Stopped if !pass.is_on => Stage::Waiting,
            // An earlier attempt of a recording may have had another library, so the first window tries for itself.
            Stage::Waiting if matches!(phase, Phase::Unavailable(_)) && self.windows.count > 0 => {
                Stage::Stopped
            }
            Stage::Waiting if self.is_due(pass) && phase != Phase::Detaching => {
                self.asked_at = clock::now();
                // What recordings have spent is not the budget's to pay.
                kernels.session.take_spent_ns();
                kernels
                    .begin(&self.options)
                    .map_or(Stage::Stopped, |used| Stage::Starting { used, on_at: None })
            }
            Stage::Waiting => Stage::Waiting,
            Stage::Stopped if phase == Phase::Recording => Stage::Waiting,
            _ if !pass.is_on || matches!(phase, Phase::Unavailable(_)) => {
                self.windows.abandon();
                kernels.join().sums = None;
                Stage::Stopped
            }
            // Counts that were read before records came on would have calls without their kernels.
            Stage::Starting { used, on_at: Some(on_at) } if now >= on_at => {
                kernels.join().sums = Some(Sums::from(now, self.options.kernel_names));
                self.windows.open(now);
                Stage::Open { used }
            }
            Stage::Starting { used, on_at } => Stage::Starting {
                used,
                on_at: on_at.or_else(|| (phase == Phase::Recording).then(clock::now)),
            },
            Stage::Open { used } => match self.windows.close_if_done(now) {
                Some(calls) => {
                    kernels.end_sums(now);
                    Stage::Draining { calls, until_ns: now }
                }
                None => Stage::Open { used },
            },
            stage => stage,
        };
    }

    /// Attaching waits for the GPU, which could ruin a capture. A window in which nothing runs would be wasted.
    fn is_due(&self, pass: Pass<'_>) -> bool {
        !pass.calls.is_empty()
            && self.windows.is_due(pass.counted_at, self.estimator.has_waiting_calls())
            && !cupti::is_capturing()
    }

    fn take_times(&mut self, kernels: &Kernels, pass: Pass<'_>, is_checked: bool) -> Times {
        let mut times = Times::default();
        if matches!(self.stage, Stage::Stopped) {
            return times;
        }
        for &(path, calls) in pass.calls {
            self.estimator.estimate(path, calls, &mut times);
        }
        let Stage::Draining { calls, until_ns } = &self.stage else { return times };
        let now = clock::now();
        let has_ended = is_checked && kernels.join_until(*until_ns);
        let is_given_up = now.saturating_sub(*until_ns) > LONGEST_DRAIN;
        // The window is paid for once CUPTI has been detached, so that the price includes that.
        if (has_ended && kernels.session.phase() != Phase::Detaching) || is_given_up {
            if let Some(sums) = kernels.join().sums.take().filter(|sums| has_ended && !sums.lacks_records) {
                let mut by_counted_path = Times::default();
                for ((path, part), ns) in sums.times {
                    let path = path.map(|path| kernels.spans.without_values(path));
                    *by_counted_path.entry((path, part)).or_default() += ns;
                }
                self.estimator.learn(calls, by_counted_path, &mut times);
            }
            let has_graphs = kernels.session.phase() == Phase::Idle;
            let spent_ns = kernels.session.take_spent_ns();
            let recorded_ns = until_ns.saturating_sub(self.asked_at).saturating_sub(spent_ns);
            self.windows.pay(now, recorded_ns, spent_ns, has_graphs);
            self.stage = Stage::Waiting;
        }
        times
    }
}
