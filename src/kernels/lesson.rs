//! What one window saw, summed over its whole pieces. This has no CUDA, threads or clock.

use foldhash::HashMap;

use super::steps::{WholeStep, WindowPiece};
use crate::model::EntryId;
use crate::shared::{KernelPart, LaunchedWork, PathId};

/// A step that no events measured is taken to have been queued if its kernels fill this share of its host time.
const QUEUED_SHARE: f64 = 0.7;
/// Where kernels fill this share of a step, their records say how long each path took in it. That is far more exact than
/// the split that a few samples give of a single step.
const FULL_SHARE: f64 = 0.95;

pub(super) type MeasuredSteps = HashMap<EntryId, MeasuredStep>;

pub(super) struct MeasuredStep {
    /// The self GPU time of each path, in nanoseconds.
    pub(super) paths: Vec<(PathId, f64)>,
    /// Most of the step ran behind queued work.
    pub(super) was_queued: bool,
}

/// Kernel time, with the amount of something else that it came with: calls, or elapsed time.
#[derive(Debug, Default)]
pub(super) struct KernelRatio {
    pub(super) amount: f64,
    pub(super) launches: f64,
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
        self.launches = self.launches * fade + later.launches;
        self.ns.retain(|_, ns| {
            *ns *= fade;
            *ns >= 1.0
        });
        for (part, ns) in later.ns {
            *self.ns.entry(part).or_default() += ns;
        }
    }

    fn add(&mut self, work: &LaunchedWork) {
        self.launches += 1.0;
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
    /// The lessons of the pieces in which the GPU kept up with the host, and of those that ran behind queued work.
    pub(super) fn of_both_kinds(
        mut pieces: Vec<WindowPiece>,
        work: &[LaunchedWork],
        measured: &MeasuredSteps,
    ) -> [Self; 2] {
        pieces.sort_by_key(|piece| (piece.thread, piece.during_ns.start));
        let mut work_of_pieces = vec![Vec::new(); pieces.len()];
        for work in work.iter().filter(|work| work.launcher.is_some()) {
            let after =
                pieces.partition_point(|it| (it.thread, it.during_ns.start) <= (work.thread, work.at_ns));
            if let Some(index) = after.checked_sub(1)
                && pieces[index].thread == work.thread
                && pieces[index].during_ns.contains(&work.at_ns)
            {
                work_of_pieces[index].push(work);
            }
        }
        let mut lessons = [Self::default(), Self::default()];
        for (piece, work) in pieces.iter().zip(work_of_pieces) {
            let kernel_ns: f64 = work.iter().map(|work| work.ns as f64).sum();
            let was_queued = match piece.step {
                Some(WholeStep::Timed(id)) if measured.contains_key(&id) => measured[&id].was_queued,
                Some(WholeStep::Timed(_) | WholeStep::Counted) => {
                    kernel_ns >= QUEUED_SHARE * (piece.during_ns.end - piece.during_ns.start) as f64
                }
                Some(WholeStep::OnHost(_)) | None => false,
            };
            let lesson = &mut lessons[usize::from(was_queued)];
            work.iter().for_each(|work| lesson.add_work(piece, work, measured));
            lesson.add_amounts(piece, &work, kernel_ns, measured);
        }
        for lesson in &mut lessons {
            lesson.per_call.retain(|_, ratio| ratio.amount > 0.0);
            lesson.per_time.retain(|_, ratio| ratio.amount > 0.0);
        }
        lessons
    }

    fn add_work(&mut self, piece: &WindowPiece, work: &LaunchedWork, measured: &MeasuredSteps) {
        let Some(launcher) = work.launcher else { return };
        self.per_call.entry(launcher).or_default().add(work);
        match piece.step {
            Some(WholeStep::Timed(id)) if measured.contains_key(&id) => {
                self.per_time.entry(launcher).or_default().add(work);
            }
            Some(WholeStep::OnHost(step)) => self.per_time.entry(step).or_default().add(work),
            _ => {}
        }
    }

    fn add_amounts(
        &mut self,
        piece: &WindowPiece,
        work: &[&LaunchedWork],
        kernel_ns: f64,
        measured: &MeasuredSteps,
    ) {
        for (&path, &calls) in &piece.calls {
            self.per_call.entry(path).or_default().amount += calls as f64;
        }
        match piece.step {
            Some(WholeStep::Timed(id)) => {
                let Some(MeasuredStep { paths, .. }) = measured.get(&id) else { return };
                let step_ns: f64 = paths.iter().map(|(_, ns)| ns).sum();
                let mut add = |path, ns| self.per_time.entry(path).or_default().amount += ns;
                if (FULL_SHARE * step_ns..=step_ns).contains(&kernel_ns) {
                    let gap_ns = (step_ns - kernel_ns) / work.len() as f64;
                    for work in work {
                        work.launcher.into_iter().for_each(|path| add(path, work.ns as f64 + gap_ns));
                    }
                } else {
                    paths.iter().for_each(|&(path, ns)| add(path, ns));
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
