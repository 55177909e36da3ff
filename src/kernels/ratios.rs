//! What windows have shown of each path in one kind of step: its kernel time for each call, and for each unit of its time.
//!
//! Where kernels fill nearly all of a path's time, its kernel time is that busy share of its measured time, and so
//! follows spikes and larger inputs. Elsewhere elapsed time says little of kernels, and CUPTI itself lengthens it during
//! a window. Such a path gets its kernel time per call.

use std::ops::Range;

use foldhash::HashMap;

use super::lesson::{KernelRatio, WindowLesson};
use crate::model::Node;
use crate::shared::{KernelPart, PathId};

/// What the earlier windows of a path count for, each time that another sees it.
pub(super) const FADE: f64 = 0.5;
/// Over this range of busy shares, the estimate moves from calls to time. A share cannot be much higher outside a
/// window than these, so CUPTI's slowdown can bias it only a little.
const BUSY_SHARES: Range<f64> = 0.8..0.9;
/// Where the steps as a whole are that busy, the gaps between small kernels are not the host's doing. This share is then enough.
const LEAST_SHARE_IN_BUSY_STEPS: f64 = 0.5;
/// With a larger share than this, the kernels did not run in the time that was measured.
const LARGEST_SHARE: f64 = 1.25;
/// Steps whose host times differ by more than about this share show whether kernel time follows host time.
const TELLING_SPREAD: f64 = 0.1;
/// CUPTI's slowdown alone can part the two estimates by this share.
const SLOWDOWN: f64 = 0.3;
/// What a stream loses between two queued kernels is 1.4 us on an H100.
const LAUNCH_GAP_NS: f64 = 1500.0;
/// About how much of a path's queued time may not be its own kernels', until a window has shown that.
const GUESS_ERROR: f64 = 0.05;

/// Nanoseconds of kernel time, each with the node whose labels it gets.
pub(super) type KernelEstimates = Vec<(Node, KernelPart, f64)>;

#[derive(Debug, Default)]
struct PathModel {
    per_call: KernelRatio,
    per_time: KernelRatio,
    /// The step whose host time stands in for this path's time, if it has no stream.
    step: Option<PathId>,
    /// How much of the estimate comes from time and not from calls, from 0 to 1.
    time_weight: f64,
    /// What calls alone and time alone have given lately for the kernels in `per_time`.
    by_calls_ns: f64,
    by_time_ns: f64,
}

impl PathModel {
    /// How much the busy share has risen since the windows. Calls that take longer have larger kernels, and the same gaps.
    fn growth(&self) -> f64 {
        let share = self.per_time.rate();
        if self.by_time_ns <= self.by_calls_ns || share >= 1.0 || share == 0.0 {
            return 1.0;
        }
        (1.0 - (1.0 - share) * self.by_calls_ns / self.by_time_ns) / share
    }
}

#[derive(Debug, Default)]
pub(super) struct PathRatios {
    paths: HashMap<PathId, PathModel>,
    /// How far the latest windows were from what earlier ones predicted, and all their kernel time.
    surprise_ns: f64,
    learned_ns: f64,
    /// The kernel time that [`Self::estimate_queued`] has given lately.
    guessed_ns: f64,
}

impl PathRatios {
    pub(super) fn knows(&self, path: PathId) -> bool {
        self.paths.contains_key(&path)
    }

    /// For calls that ran behind queued work, which no window has seen their path do. The GPU was not idle then, so their
    /// kernels filled all of their time but the gaps between launches.
    pub(super) fn estimate_queued(
        &mut self,
        node: &Node,
        calls: f64,
        ns: f64,
        estimates: &mut KernelEstimates,
    ) {
        let Some(PathModel { per_call: usual, .. }) = self.paths.get(&(node.path().id() as PathId)) else {
            return;
        };
        if usual.rate() > 0.0 && ns > 0.0 {
            let kernel_ns =
                (ns - calls * LAUNCH_GAP_NS * usual.launches / usual.amount).max(calls * usual.rate());
            let scale = kernel_ns / usual.total_ns();
            estimates.extend(usual.ns.iter().map(|(part, ns)| (node.clone(), part.clone(), ns * scale)));
            self.guessed_ns += kernel_ns;
        }
    }

    /// Adds the kernel time of a node's new calls and newly measured time to `estimates`.
    pub(super) fn estimate(&mut self, node: &Node, calls: f64, ns: f64, estimates: &mut KernelEstimates) {
        let path = node.path().id() as PathId;
        let Some(model) = self.paths.get(&path) else { return };
        let timed_path = model.step.unwrap_or(path);
        let call_weight = 1.0 - self.paths.get(&timed_path).map_or(0.0, |timed| timed.time_weight);
        let amounts = [
            (&model.per_call, call_weight * calls),
            (&model.per_time, model.time_weight * model.growth() * ns),
        ];
        for (ratio, amount) in amounts {
            if amount > 0.0 {
                let scale = amount / ratio.amount;
                estimates.extend(ratio.ns.iter().map(|(part, ns)| (node.clone(), part.clone(), ns * scale)));
            }
        }
        let (by_calls_ns, by_time_ns) = (model.per_call.rate() * calls, model.per_time.rate() * ns);
        if let Some(timed) = self.paths.get_mut(&timed_path) {
            timed.by_calls_ns += by_calls_ns;
            timed.by_time_ns += by_time_ns;
        }
    }

    pub(super) fn learn(&mut self, mut lesson: WindowLesson) {
        self.note_surprise(&lesson);
        self.guessed_ns *= FADE;
        for model in self.paths.values_mut() {
            model.by_calls_ns *= FADE;
            model.by_time_ns *= FADE;
        }
        for (path, ratio) in lesson.per_call {
            let model = self.paths.entry(path).or_default();
            model.per_call.merge(ratio, FADE);
            model.step = lesson.steps_of_paths.remove(&path).or(model.step);
        }
        let sum = |of: fn(&KernelRatio) -> f64| lesson.per_time.values().map(of).sum::<f64>();
        let weight_of_steps = time_weight(sum(KernelRatio::total_ns) / sum(|ratio| ratio.amount).max(1.0));
        for (path, ratio) in lesson.per_time {
            let model = self.paths.entry(path).or_default();
            model.per_time.merge(ratio, FADE);
            let share = model.per_time.rate();
            model.time_weight = match lesson.host_steps.get(&path) {
                Some(steps) => follows_host_time(steps) * time_weight(share),
                None if (LEAST_SHARE_IN_BUSY_STEPS..1.0).contains(&share) => {
                    time_weight(share).max(weight_of_steps)
                }
                None => time_weight(share),
            };
        }
    }

    fn note_surprise(&mut self, lesson: &WindowLesson) {
        let surprise = |known: &KernelRatio, seen: &KernelRatio| {
            let scale = seen.amount / known.amount;
            let new_parts = seen.ns.iter().filter(|(part, _)| !known.ns.contains_key(part)).map(|(_, ns)| ns);
            let changes =
                known.ns.iter().map(|(part, ns)| (ns * scale - seen.ns.get(part).unwrap_or(&0.0)).abs());
            changes.sum::<f64>() + new_parts.sum::<f64>()
        };
        self.surprise_ns *= FADE;
        self.learned_ns *= FADE;
        for (path, seen) in &lesson.per_call {
            let Some(model) = self.paths.get(path).filter(|model| model.per_call.amount > 0.0) else {
                continue;
            };
            let weight = self.paths.get(&model.step.unwrap_or(*path)).map_or(0.0, |timed| timed.time_weight);
            self.surprise_ns += (1.0 - weight) * surprise(&model.per_call, seen);
            self.learned_ns += seen.total_ns();
        }
        for (path, seen) in &lesson.per_time {
            if let Some(model) = self.paths.get(path).filter(|model| model.time_weight > 0.0) {
                self.surprise_ns += model.time_weight * surprise(&model.per_time, seen);
            }
        }
    }

    /// How much of the recent kernel time may be wrong, and all of that time. `split_error` is that of the measured times.
    pub(super) fn error_ns(&self, split_error: f64) -> (f64, f64) {
        let (mut doubted_ns, mut all_ns) = (0.0, 0.0);
        for (&path, model) in &self.paths {
            let PathModel { time_weight, by_calls_ns, by_time_ns, .. } = *model;
            all_ns += time_weight * by_time_ns + (1.0 - time_weight) * by_calls_ns;
            if model.per_time.amount == 0.0 {
                continue;
            }
            // Time has changed and calls have not. Whether that was kernels is not known on a path that is seldom busy,
            // and whose kernels it was is not known where several paths share one measured time.
            let difference_ns = (by_time_ns - by_calls_ns).abs();
            let is_shared = model.per_time.ns.keys().any(|part| part.path != path);
            doubted_ns += (1.0 - time_weight) * (difference_ns - SLOWDOWN * by_calls_ns).max(0.0);
            doubted_ns += time_weight * if is_shared { difference_ns } else { split_error * by_time_ns };
        }
        let surprise = if self.learned_ns > 0.0 { self.surprise_ns / self.learned_ns } else { 0.0 };
        let guessed_ns = (split_error + GUESS_ERROR) * self.guessed_ns;
        (doubted_ns + surprise * all_ns + guessed_ns, all_ns + self.guessed_ns)
    }
}

fn time_weight(busy_share: f64) -> f64 {
    if busy_share > LARGEST_SHARE {
        return 0.0;
    }
    ((busy_share - BUSY_SHARES.start) / (BUSY_SHARES.end - BUSY_SHARES.start)).clamp(0.0, 1.0)
}

/// How far kernel time rose with host time among these steps, from 0 to 1. Steps that were all alike give 1.
fn follows_host_time(steps: &[(f64, f64)]) -> f64 {
    let count = steps.len() as f64;
    let mean_host_ns = steps.iter().map(|step| step.0).sum::<f64>() / count;
    let mean_kernel_ns = steps.iter().map(|step| step.1).sum::<f64>() / count;
    if mean_kernel_ns == 0.0 {
        return 0.0;
    }
    let (mut covariance, mut variance) = (TELLING_SPREAD.powi(2), TELLING_SPREAD.powi(2));
    for (host_ns, kernel_ns) in steps {
        let (host, kernel) = (host_ns / mean_host_ns - 1.0, kernel_ns / mean_kernel_ns - 1.0);
        covariance += host * kernel;
        variance += host * host;
    }
    (covariance / variance).clamp(0.0, 1.0)
}
