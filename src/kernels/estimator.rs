//! Turns measured time and exact calls into kernel time, by the ratios that windows have seen. It has no CUDA, threads or clock.
//!
//! One span can run in two very different ways, as it does in a server's decode and prefill steps: with a GPU that waits for
//! the host, and behind queued work. The events say how much of its time was of each kind, so each has ratios of its own.

use foldhash::HashMap;

use super::lesson::{MeasuredSteps, WindowLesson};
use super::ratios::{FADE, KernelEstimates, PathRatios};
use super::steps::{WholeStep, WindowPiece};
use crate::model::{Node, StreamTime};
use crate::shared::PathId;

/// How many windows may miss a path before its waiting calls are given up.
const WINDOWS_TO_WAIT: u32 = 3;
/// A program or a path is taken to run only behind queued work if it does so this often.
const NEARLY_ALWAYS: f64 = 0.9;

/// What a node has done: its calls, and the time that was measured for it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct NodeActivity {
    pub(super) calls: u64,
    pub(super) time: StreamTime,
}

impl NodeActivity {
    pub(super) fn of_calls(calls: u64) -> Self {
        Self { calls, ..Self::default() }
    }

    pub(super) fn of_time(time: StreamTime) -> Self {
        Self { calls: 0, time }
    }

    fn add(&mut self, more: Self) {
        self.calls += more.calls;
        self.time += more.time;
    }
}

/// A path's counts, which fade with each window.
#[derive(Clone, Copy, Debug, Default)]
struct RecentCounts {
    calls: f64,
    segments: f64,
    queued_segments: f64,
    /// Calls are known before their times. So calls that were estimated again, from their queued time, are taken off later ones.
    owed_calls: f64,
    /// Several windows have seen the path, and only in steps that were queued.
    is_only_in_queued_steps: bool,
}

/// The activity of a node whose path no window has seen.
#[derive(Debug)]
struct UnseenNode {
    node: Node,
    activity: NodeActivity,
    windows: u32,
}

#[derive(Debug, Default)]
pub(super) struct KernelEstimator {
    /// What was learned from steps in which the GPU kept up with the host, and from those that ran behind queued work.
    unqueued: PathRatios,
    queued: PathRatios,
    recent: HashMap<PathId, RecentCounts>,
    /// The recent measured steps, and those of them that were queued.
    steps: f64,
    queued_steps: f64,
    unseen: HashMap<usize, UnseenNode>,
    pub(super) estimated_calls: u64,
    pub(super) missed_calls: u64,
}

impl KernelEstimator {
    pub(super) fn has_waiting_calls(&self) -> bool {
        self.unseen.values().any(|unseen| unseen.activity.calls > 0)
    }

    pub(super) fn note_step(&mut self, was_queued: bool) {
        self.steps += 1.0;
        self.queued_steps += f64::from(was_queued);
    }

    fn has_unqueued_steps(&self) -> bool {
        self.queued_steps < NEARLY_ALWAYS * self.steps
    }

    /// Whether a window should stay open for a step in which the GPU keeps up with the host. Only a window can tell how
    /// busy the GPU is in such steps.
    pub(super) fn lacks_steps(&self, pieces: &[(WindowPiece, bool)], measured: &MeasuredSteps) -> bool {
        let is_unqueued = |(piece, _): &(WindowPiece, bool)| match piece.step {
            Some(WholeStep::Timed(id)) => measured.get(&id).is_some_and(|step| !step.was_queued),
            _ => false,
        };
        self.has_unqueued_steps() && self.queued_steps > 0.0 && !pieces.iter().any(is_unqueued)
    }

    /// Adds the kernel time of a node's new activity to `estimates`.
    pub(super) fn estimate(&mut self, node: &Node, activity: NodeActivity, estimates: &mut KernelEstimates) {
        let recent = self.recent.entry(node.path().id() as PathId).or_default();
        recent.calls += activity.calls as f64;
        recent.segments += activity.time.segments as f64;
        recent.queued_segments += activity.time.queued_segments as f64;
        if !self.try_estimate(node, activity, estimates) {
            let new = || UnseenNode { node: node.clone(), activity: NodeActivity::default(), windows: 0 };
            self.unseen.entry(node.id()).or_insert_with(new).activity.add(activity);
        }
    }

    /// Says whether the windows have seen enough of the node's path.
    fn try_estimate(
        &mut self,
        node: &Node,
        NodeActivity { calls, time }: NodeActivity,
        estimates: &mut KernelEstimates,
    ) -> bool {
        let path = node.path().id() as PathId;
        let has_unqueued_steps = self.has_unqueued_steps();
        let recent = self.recent.entry(path).or_default();
        let is_mostly_queued = !has_unqueued_steps
            || recent.is_only_in_queued_steps
            || recent.queued_segments >= NEARLY_ALWAYS * recent.segments;
        if self.unqueued.knows(path) {
            // This takes a call to have as many segments in one kind of step as in the other.
            let queued_calls = time.queued_segments as f64 * recent.calls / recent.segments.max(1.0);
            if self.queued.knows(path) {
                self.queued.estimate(node, queued_calls, time.queued_ns, estimates);
            } else {
                self.unqueued.estimate_queued(node, queued_calls, time.queued_ns, estimates);
            }
            let unqueued_calls = calls as f64 - recent.owed_calls - queued_calls;
            recent.owed_calls = (-unqueued_calls).max(0.0);
            self.unqueued.estimate(node, unqueued_calls.max(0.0), time.ns - time.queued_ns, estimates);
        } else if self.queued.knows(path) && is_mostly_queued {
            self.queued.estimate(node, calls as f64, time.ns, estimates);
        } else {
            return false;
        }
        self.estimated_calls += calls;
        true
    }

    /// Learns from one window, and adds the kernel time of what was waiting for it to `estimates`.
    pub(super) fn learn(&mut self, [unqueued, queued]: [WindowLesson; 2], estimates: &mut KernelEstimates) {
        self.unqueued.learn(unqueued);
        self.queued.learn(queued);
        for (id, mut unseen) in std::mem::take(&mut self.unseen) {
            unseen.windows += 1;
            // The first spans of a prefill run on an idle GPU, but no window will see them in a step that is not queued.
            let path = unseen.node.path().id() as PathId;
            self.recent.entry(path).or_default().is_only_in_queued_steps |=
                unseen.windows >= WINDOWS_TO_WAIT && self.queued.knows(path);
            if self.try_estimate(&unseen.node, unseen.activity, estimates) {
                continue;
            }
            if unseen.windows < WINDOWS_TO_WAIT {
                self.unseen.insert(id, unseen);
            } else {
                self.missed_calls += unseen.activity.calls;
            }
        }
        (self.steps, self.queued_steps) = (FADE * self.steps, FADE * self.queued_steps);
        for RecentCounts { calls, segments, queued_segments, owed_calls, .. } in self.recent.values_mut() {
            [calls, segments, queued_segments, owed_calls].into_iter().for_each(|count| *count *= FADE);
        }
    }

    /// The share of recent kernel time that may be wrong or missing. `split_error` is that of the measured times.
    pub(super) fn error(&self, split_error: f64) -> f64 {
        let errors = [&self.unqueued, &self.queued].map(|ratios| ratios.error_ns(split_error));
        let share = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let lacking =
            self.missed_calls + self.unseen.values().map(|unseen| unseen.activity.calls).sum::<u64>();
        let lacking = share(lacking as f64, (lacking + self.estimated_calls) as f64);
        (share(errors[0].0 + errors[1].0, errors[0].1 + errors[1].1) + lacking).min(1.0)
    }
}
