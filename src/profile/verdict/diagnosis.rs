//! The verdict on each step, and on a whole run. Kernel records decide, and events stand in where those cannot tell.

use std::ops::Range;

use foldhash::HashSet;

use super::device::{DeviceTime, GapCause};
use super::events::EventVerdicts;
use super::rule::{Bound, TimeSplit};
use crate::model::{Entry, Untimed, Verdict};
use crate::profile::data::Profile;
use crate::profile::intervals::Intervals;
use crate::profile::launches::Launches;
use crate::profile::measure::{Measure, Tree};
use crate::profile::steps::Steps;
use crate::profile::text::format::count;

impl Profile {
    /// Every step, in the order of entering, with what held it up. Kernel records decide, where there are any.
    pub fn verdicts(&self) -> impl Iterator<Item = (&Entry, Verdict)> {
        step_verdicts(self).into_iter().map(|(step, bound)| (step, bound.coarse()))
    }
}

/// Like [`Profile::verdicts`], with the finer verdicts that kernel records allow.
pub(crate) fn step_verdicts(profile: &Profile) -> Vec<(&Entry, Bound)> {
    // For each entry, when the last work under it ended, and on which device.
    let (mut last_work, mut devices) = (Vec::new(), Vec::new());
    if profile.has(Measure::Kernel) {
        let tree = Tree::new(profile);
        devices = DeviceTime::all(&tree, &Launches::of(&tree));
        last_work.resize(profile.entries.len(), None);
        for (index, activity) in profile.work() {
            if let Some(entry) = tree.launcher(index) {
                last_work[entry] =
                    last_work[entry].max(Some((activity.interval().end, activity.track.device_index)));
            }
        }
        for entry in (0..profile.entries.len()).rev() {
            if let Some(parent) = tree.parent(entry) {
                last_work[parent] = last_work[parent].max(last_work[entry]);
            }
        }
    }
    let by_kernels = |index: usize, step: &Entry| {
        let (end_ns, device) = (*last_work.get(index)?)?;
        let device = &devices[devices.partition_point(|other| other.index < device)];
        Some(device.split(step.host_start_ns..step.host_end_ns().max(end_ns)).judge())
    };
    let events = EventVerdicts::of(profile);
    let judge = |(index, step)| match by_kernels(index, step) {
        None | Some(Bound::CannotTell) => (step, Bound::from_events(events.judge(step))),
        Some(bound) => (step, bound),
    };
    profile.entries.iter().enumerate().filter(|(_, entry)| entry.is_step).map(judge).collect()
}

/// What held a whole run up.
pub(crate) struct Diagnosis<'a> {
    pub(crate) bound: Bound,
    /// The figures behind the verdict.
    pub(crate) reason: String,
    /// The devices that have kernel records.
    pub(crate) devices: Vec<DeviceTime<'a>>,
    /// The position in `devices` of the busiest one, which the verdict is about.
    pub(crate) main: Option<usize>,
    /// From the first measured step to the last or, without steps, from the first work to the last.
    pub(crate) window: Range<u64>,
    /// The time that was judged: `window` without `left_out` and `between_steps_ns`.
    pub(crate) split: TimeSplit,
    /// The time of the step that is unlike all the others.
    pub(crate) left_out: Range<u64>,
    /// How long the GPU waited while the host was in no span. A server does that for want of requests.
    pub(crate) between_steps_ns: u64,
    /// If the host spent so long before or after all the GPU's work that there is no verdict, that time.
    pub(crate) edge: Option<Range<u64>>,
}

impl<'a> Diagnosis<'a> {
    pub(crate) fn of(steps: &Steps<'a>) -> Self {
        let devices = DeviceTime::all(steps.tree, &steps.launches);
        let mut this = Self {
            bound: Bound::CannotTell,
            reason: "nothing was timed on a GPU".to_owned(),
            main: (0..devices.len()).rev().max_by_key(|&device| devices[device].busy.total_ns()),
            devices,
            split: TimeSplit::default(),
            window: 0..0,
            left_out: 0..0,
            between_steps_ns: 0,
            edge: None,
        };
        if let Some(main) = this.main {
            this.judge_by_kernels(steps, main);
        }
        if this.bound == Bound::CannotTell && this.edge.is_none() && steps.tree.profile.has(Measure::Gpu) {
            this.judge_by_events(steps);
        }
        this
    }

    /// Whether the verdict takes this instant into account.
    pub(crate) fn covers(&self, at_ns: u64) -> bool {
        self.window.contains(&at_ns) && !self.left_out.contains(&at_ns)
    }

    /// How much of `time` the verdict takes into account.
    pub(crate) fn covered_ns(&self, time: &Intervals) -> u64 {
        time.within_ns(self.window.clone()) - time.within_ns(self.left_out.clone())
    }

    fn judge_by_kernels(&mut self, steps: &Steps<'_>, main: usize) {
        let (device, has_steps) = (&self.devices[main], steps.list.len() > 1);
        let times = || steps.measured.iter().map(|&step| &steps.list[step].time);
        let mut edges = [0..0, 0..0];
        self.window = device.window.clone();
        if let (Some(start_ns), Some(end_ns)) =
            (times().map(|time| time.start).min(), times().map(|time| time.end).max())
        {
            if has_steps || steps.entry(0).untimed() != Some(Untimed::Imported) {
                self.window = start_ns..end_ns;
            } else {
                // With one step, the profiler may have started or stopped in the middle of the host's work.
                let first_launch_ns = steps.launches.at_ns.iter().flatten().copied().min().unwrap_or(0);
                let host = &steps.list[0].host;
                edges = [host.start..first_launch_ns.min(self.window.start), self.window.end..host.end];
            }
        }
        if let Some(odd) = steps.odd {
            self.left_out = steps.list[odd].time.clone();
        }
        self.split = device.split(self.window.clone()).without(device.split(self.left_out.clone()));
        if has_steps && !steps.kind.is_phase {
            self.between_steps_ns = self.idle_outside_spans_ns(steps, device);
            self.split.all_ns -= self.between_steps_ns;
            self.split.late_ns -= self.between_steps_ns;
        }
        self.bound = self.split.judge();
        self.reason = self.split.reason(if has_steps { "a step" } else { "the time" });

        let is_long = |edge: &Range<u64>| {
            !has_steps && device.split(edge.clone()).late_ns > (device.window.end - device.window.start) / 2
        };
        if self.bound.coarse() == Verdict::GpuBound
            && let Some(edge) = edges.into_iter().filter(is_long).max_by_key(|edge| edge.end - edge.start)
        {
            (self.bound, self.edge) = (Bound::CannotTell, Some(edge));
        }
    }

    /// How long `device` waited for the host while no thread that gives it work was in a span.
    fn idle_outside_spans_ns(&self, steps: &Steps<'_>, device: &DeviceTime<'_>) -> u64 {
        let mut threads: HashSet<_> = (0..steps.list.len()).map(|step| steps.entry(step).thread.id).collect();
        threads.extend(device.gaps.iter().filter_map(|(_, cause)| match cause {
            GapCause::Host(thread) => *thread,
            _ => None,
        }));
        let (tree, entries) = (steps.tree, &steps.tree.profile.entries);
        let outermost =
            (0..entries.len()).filter(|&index| tree.parent(index).is_none()).map(|index| &entries[index]);
        let in_spans = outermost.filter(|entry| threads.contains(&entry.thread.id));
        let in_spans = in_spans.map(|entry| entry.host_start_ns..entry.host_end_ns());
        let accounted: Intervals = in_spans
            .chain([0..self.window.start, self.left_out.clone(), self.window.end..u64::MAX])
            .collect();
        let late = device.gaps.iter().filter(|(_, cause)| matches!(cause, GapCause::Host(_)));
        late.map(|(gap, _)| gap.end - gap.start - accounted.within_ns(gap.clone())).sum()
    }

    fn judge_by_events(&mut self, steps: &Steps<'_>) {
        let (events, all) = (EventVerdicts::of(steps.tree.profile), steps.list.len());
        let with = |verdict| (0..all).filter(|&step| events.judge(steps.entry(step)) == verdict).count();
        let (host_bound, gpu_bound) = (with(Verdict::HostBound), with(Verdict::GpuBound));
        let of_all = |some| format!("in {some} of {}", count(all as u64, "step"));
        if 2 * gpu_bound > all {
            (self.bound, self.reason) =
                (Bound::Gpu, format!("the GPU had work queued {}", of_all(gpu_bound)));
        } else if 2 * host_bound > all {
            (self.bound, self.reason) =
                (Bound::Host, format!("the GPU kept running out of work {}", of_all(host_bound)));
        } else if self.main.is_none() {
            self.reason =
                format!("events show the host behind {}, and the GPU in {gpu_bound}", of_all(host_bound));
        }
    }
}
