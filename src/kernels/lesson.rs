//! What one window saw, summed over its whole pieces. This has no CUDA, threads or clock.

use foldhash::HashMap;

use super::steps::{WholeStep, WindowPiece};
use crate::model::EntryId;
use crate::shared::{KernelPart, LaunchedWork, PathId};

/// The self GPU time of each path in each measured step, in nanoseconds.
pub(super) type MeasuredSteps = HashMap<EntryId, Vec<(PathId, f64)>>;

/// Kernel time, with the amount of something else that it came with: calls, or elapsed time.
#[derive(Debug, Default)]
pub(super) struct KernelRatio {
    pub(super) amount: f64,
    pub(super) ns: HashMap<KernelPart, f64>,
}

impl KernelRatio {
    pub(super) fn total_ns(&self) -> f64 {
        self.ns.values().sum()
    }

    /// All kernel time for each unit of the amount.
    pub(super) fn rate(&self) -> f64 {
        if self.amount > 0.0 { self.total_ns() / self.amount } else { 0.0 }
    }

    /// Adds a later window, after multiplying what is here by `fade`.
    pub(super) fn merge(&mut self, later: Self, fade: f64) {
        self.amount = self.amount * fade + later.amount;
        self.ns.retain(|_, ns| {
            *ns *= fade;
            *ns >= 1.0
        });
        for (part, ns) in later.ns {
            *self.ns.entry(part).or_default() += ns;
        }
    }

    fn add(&mut self, work: &LaunchedWork) {
        *self.ns.entry(work.part.clone()).or_default() += work.ns as f64;
    }
}

#[derive(Debug, Default)]
pub(super) struct WindowLesson {
    /// By the launching path.
    pub(super) per_call: HashMap<PathId, KernelRatio>,
    /// By the path whose time is measured: the launching path if it has a stream, and otherwise its step.
    pub(super) per_time: HashMap<PathId, KernelRatio>,
    /// For each path with no stream, the step that it was in.
    pub(super) steps_of_paths: HashMap<PathId, PathId>,
    /// The host time and the kernel time of each step with no stream, by its path.
    pub(super) host_steps: HashMap<PathId, Vec<(f64, f64)>>,
}

impl WindowLesson {
    pub(super) fn new(mut pieces: Vec<WindowPiece>, work: &[LaunchedWork], measured: &MeasuredSteps) -> Self {
        let mut lesson = Self::default();
        pieces.sort_by_key(|piece| (piece.thread, piece.during_ns.start));
        let mut kernel_ns = vec![0.0; pieces.len()];
        for work in work {
            let after =
                pieces.partition_point(|it| (it.thread, it.during_ns.start) <= (work.thread, work.at_ns));
            let (Some(index), Some(launcher)) = (after.checked_sub(1), work.launcher) else { continue };
            let piece = &pieces[index];
            if piece.thread != work.thread || !piece.during_ns.contains(&work.at_ns) {
                continue;
            }
            kernel_ns[index] += work.ns as f64;
            lesson.per_call.entry(launcher).or_default().add(work);
            match piece.step {
                Some(WholeStep::Timed(id)) if measured.contains_key(&id) => {
                    lesson.per_time.entry(launcher).or_default().add(work);
                }
                Some(WholeStep::OnHost(step)) => lesson.per_time.entry(step).or_default().add(work),
                _ => {}
            }
        }
        for (piece, kernel_ns) in pieces.iter().zip(kernel_ns) {
            lesson.add_amounts(piece, kernel_ns, measured);
        }
        lesson.per_call.retain(|_, ratio| ratio.amount > 0.0);
        lesson.per_time.retain(|_, ratio| ratio.amount > 0.0);
        lesson
    }

    fn add_amounts(&mut self, piece: &WindowPiece, kernel_ns: f64, measured: &MeasuredSteps) {
        for (&path, &calls) in &piece.calls {
            self.per_call.entry(path).or_default().amount += calls as f64;
        }
        match piece.step {
            Some(WholeStep::Timed(id)) => {
                for &(path, ns) in measured.get(&id).into_iter().flatten() {
                    self.per_time.entry(path).or_default().amount += ns;
                }
            }
            Some(WholeStep::OnHost(step)) => {
                let host_ns = (piece.during_ns.end - piece.during_ns.start) as f64;
                self.per_time.entry(step).or_default().amount += host_ns;
                self.host_steps.entry(step).or_default().push((host_ns, kernel_ns));
                self.steps_of_paths.extend(piece.calls.keys().map(|&path| (path, step)));
            }
            Some(WholeStep::Counted) | None => {}
        }
    }
}
