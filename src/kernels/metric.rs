//! Each span's kernel time for `gpu.span.kernel_time`: exact sums, or estimates from the sums of a few windows.

use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;

use super::launch::LaunchCall;
use crate::cupti::WorkRecord;
use crate::shared::PathId;

/// What the earlier windows of a path count for, each time that another sees it.
const FADE: f64 = 0.5;

/// What sets one sum under a call path apart.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct KernelSumKey {
    /// The span inside a replayed graph, if the time is not the path's own.
    pub(super) captured: Option<&'static str>,
    pub(super) device: u32,
    pub(super) kernel: Option<Arc<str>>,
}

/// Nanoseconds, by the path that launched the work. Only a replay can be outside any.
pub(super) type KernelTimes = HashMap<(Option<PathId>, KernelSumKey), u64>;

/// The kernel time of what was launched in some period.
#[derive(Debug)]
pub(super) struct KernelSums {
    pub(super) during_ns: RangeInclusive<u64>,
    pub(super) has_kernel_names: bool,
    pub(super) times: KernelTimes,
    /// Records were lost meanwhile, so means from these sums would be too low.
    pub(super) lacks_records: bool,
}

impl KernelSums {
    pub(super) fn from(start_ns: u64, has_kernel_names: bool) -> Self {
        Self {
            during_ns: start_ns..=u64::MAX,
            has_kernel_names,
            times: KernelTimes::default(),
            lacks_records: false,
        }
    }

    pub(super) fn add(&mut self, work: &WorkRecord, launch: &LaunchCall, captured: Option<&'static str>) {
        let path = launch.owner.map(|owner| owner.path);
        if self.during_ns.contains(&launch.at_ns) && (path.is_some() || captured.is_some()) {
            let kernel = self.has_kernel_names.then(|| Arc::clone(&work.name));
            let sum =
                self.times.entry((path, KernelSumKey { captured, device: work.device, kernel })).or_default();
            *sum = sum.saturating_add(work.duration_ns);
        }
    }
}

/// What the windows saw of one path, fading.
#[derive(Debug, Default)]
struct PathMeans {
    calls: f64,
    ns: HashMap<KernelSumKey, f64>,
}

/// Turns exact counts of calls into kernel time: a path's calls times its mean kernel time a call.
///
/// A window's edges can part an entry from its kernels. So calls and times are summed over windows, and then divided.
#[derive(Debug, Default)]
pub(super) struct KernelEstimator {
    paths: HashMap<PathId, PathMeans>,
    /// Calls of paths that no window has seen. They wait for one more window, and no longer.
    waiting: HashMap<PathId, u64>,
    pub(super) estimated_calls: u64,
    pub(super) missed_calls: u64,
}

impl KernelEstimator {
    pub(super) fn has_waiting_calls(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn estimate(&mut self, path: PathId, calls: u64, times: &mut KernelTimes) {
        let Some(seen) = self.paths.get(&path).filter(|seen| seen.calls > 0.0) else {
            *self.waiting.entry(path).or_default() += calls;
            return;
        };
        self.estimated_calls += calls;
        for (part, ns) in &seen.ns {
            *times.entry((Some(path), part.clone())).or_default() +=
                (ns / seen.calls * calls as f64).round() as u64;
        }
    }

    /// Learns from one window, and adds the time of the calls that were waiting for it to `times`.
    pub(super) fn learn(
        &mut self,
        window_calls: &HashMap<PathId, u64>,
        window_times: KernelTimes,
        times: &mut KernelTimes,
    ) {
        for (&path, &calls) in window_calls {
            let seen = self.paths.entry(path).or_default();
            seen.calls = seen.calls * FADE + calls as f64;
            seen.ns.retain(|_, ns| {
                *ns *= FADE;
                *ns >= 1.0
            });
        }
        for ((path, part), ns) in window_times {
            if let Some(path) = path {
                *self.paths.entry(path).or_default().ns.entry(part).or_default() += ns as f64;
            }
        }
        for (path, calls) in std::mem::take(&mut self.waiting) {
            self.estimate(path, calls, times);
        }
        self.missed_calls += self.waiting.drain().map(|(_, calls)| calls).sum::<u64>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PART: KernelSumKey = KernelSumKey { captured: None, device: 0, kernel: None };

    fn learn(estimator: &mut KernelEstimator, path: PathId, calls: u64, ns: u64) -> u64 {
        let mut times = KernelTimes::default();
        let window_times = [((Some(path), PART), ns)].into_iter().collect();
        estimator.learn(&[(path, calls)].into_iter().collect(), window_times, &mut times);
        times.values().sum()
    }

    fn estimate(estimator: &mut KernelEstimator, path: PathId, calls: u64) -> u64 {
        let mut times = KernelTimes::default();
        estimator.estimate(path, calls, &mut times);
        times.values().sum()
    }

    #[test]
    fn calls_wait_for_one_window_and_are_counted_as_missed_after_it() {
        let mut estimator = KernelEstimator::default();
        assert_eq!([estimate(&mut estimator, 1, 100), estimate(&mut estimator, 2, 7)], [0, 0]);
        assert_eq!(learn(&mut estimator, 1, 10, 50), 500);
        assert_eq!(learn(&mut estimator, 2, 1, 1000), 0);
        assert_eq!((estimator.estimated_calls, estimator.missed_calls), (100, 7));
    }

    #[test]
    fn a_mean_follows_a_change_within_five_windows() {
        let mut estimator = KernelEstimator::default();
        for ns in [[1000; 5], [2000; 5]].concat() {
            learn(&mut estimator, 1, 10, 10 * ns);
        }
        assert!((1950..2000).contains(&estimate(&mut estimator, 1, 1)));
    }
}
