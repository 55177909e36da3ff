//! The times of one of the two profiles: each row's and each total's, step by step.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::mean::Mean;
use crate::profile::intervals::Intervals;
use crate::profile::measure::{Measure, Time, add};
use crate::profile::report::group::{self, GroupBy, Groups};
use crate::profile::steps::Steps;

/// A row that occurs in fewer than one of this many steps gets no mean.
const STEPS_FOR_EACH_SUM: usize = 1000;

/// The times from which a row's median is taken.
#[derive(Default)]
pub(crate) struct Samples {
    /// The row's sum in each step in which it ran, in order.
    pub(crate) steps: Vec<Time>,
    /// In the order of calling.
    pub(crate) calls: Vec<Time>,
}

/// One row's times in one profile.
#[derive(Default)]
pub(super) struct RowTimes {
    /// The row's sum in each step, by the position of that step's entry. It is `None` if some entry lacks the time.
    sums: BTreeMap<usize, Option<Time>>,
    calls: Vec<Time>,
}

impl RowTimes {
    fn add(&mut self, step_entry: Option<usize>, time: Option<Time>, repeats: bool) {
        self.calls.extend(time);
        let Some(step_entry) = step_entry else { return };
        let sum = self.sums.entry(step_entry).or_insert(Some(Time::default()));
        *sum = sum.zip(time).map(|(mut sum, time)| {
            add(&mut sum.total_ns, if repeats { 0 } else { time.total_ns });
            add(&mut sum.self_ns, time.self_ns);
            sum
        });
    }

    pub(super) fn into_samples(self) -> Samples {
        Samples { steps: self.sums.into_values().flatten().collect(), calls: self.calls }
    }
}

/// One of the two profiles.
pub(super) struct DiffSide<'a> {
    pub(super) steps: Steps<'a>,
    /// With a unit that the caller chose, how many of it each step holds. Work outside the steps is then in no sum.
    pub(super) units: Option<Vec<f64>>,
    /// The units in a mean step of both profiles, if their steps' sizes differ only by chance.
    pub(super) shared_size: Option<f64>,
    /// Whether so many kernel records are missing that the profile's kernel time is not known.
    pub(super) lacks_records: bool,
}

/// All the time of one kind.
pub(super) struct TotalTime {
    pub(super) all_ns: u64,
    /// The time that belongs to no step.
    pub(super) outside_ns: u64,
    /// The time of each step. It is `None` for a step that was not measured.
    pub(super) steps_ns: Vec<Option<u64>>,
}

impl<'a> DiffSide<'a> {
    pub(super) fn new(steps: Steps<'a>, units: Option<Vec<f64>>) -> Self {
        let profile = steps.tree.profile;
        let lacks_records = profile.coverage.lacks_kernels
            || match steps.list.len() {
                0 => steps.launches.lost_ns.len() > profile.activities.len() / 100,
                all => 2 * steps.list.iter().filter(|step| step.lacks_records).count() > all,
            };
        Self { steps, units, shared_size: None, lacks_records }
    }

    /// Whether this kind of time counts in `step`, or outside the steps.
    fn counts(&self, step: Option<usize>, measure: Measure) -> bool {
        let steps = &self.steps;
        match (step, measure) {
            (None, Measure::Kernel) => !self.lacks_records,
            (None, _) => true,
            // A stall of the host lengthens no kernel. So an odd step's kernels count, unless the profiler's own start
            // or end may have made a collective wait.
            (Some(step), Measure::Kernel) => {
                let is_edge = step == 0 || step + 1 == steps.list.len();
                !(steps.list[step].lacks_records
                    || steps.tree.profile.coverage.lacks_kernels
                    || is_edge && steps.odd == Some(step))
            }
            (Some(step), _) => steps.odd != Some(step),
        }
    }

    /// The mean for a step or unit, given each step's time.
    pub(super) fn mean(&self, steps_ns: impl IntoIterator<Item = Option<u64>>) -> Option<Mean> {
        let units = |step: usize| self.units.as_ref().map_or(1.0, |units| units[step]);
        Mean::of(
            steps_ns.into_iter().enumerate().map(|(step, ns)| Some((ns? as f64, units(step)))),
            self.shared_size,
        )
    }

    /// The mean of a row over the steps that make up `total`, so that the rows add up to it.
    pub(super) fn row_mean(
        &self,
        row: &RowTimes,
        total: &[Option<u64>],
        pick: fn(Time) -> u64,
    ) -> Option<Mean> {
        // Grouping by a request's id gives a row for each step. Going through all steps for each would take too long.
        if row.sums.len() < total.len() / STEPS_FOR_EACH_SUM {
            return None;
        }
        self.mean(self.steps.list.iter().zip(total).map(|(step, total_ns)| {
            total_ns.and(row.sums.get(&step.entry).map_or(Some(0), |sum| sum.map(pick)))
        }))
    }

    /// The length of each typical step.
    pub(super) fn lengths_ns(&self) -> Vec<Option<u64>> {
        let mut lengths = vec![None; self.steps.list.len()];
        for step in self.steps.typical() {
            lengths[step] = Some(self.steps.list[step].length_ns());
        }
        lengths
    }

    /// When the GPU ran anything.
    pub(super) fn busy(&self) -> Intervals {
        self.steps.tree.profile.work().map(|(_, work)| work.interval()).collect()
    }

    /// How long the GPU ran nothing in each typical step.
    pub(super) fn idle_ns(&self) -> Vec<Option<u64>> {
        let busy = self.busy();
        let idle = |(step, length_ns): (usize, Option<u64>)| match self.counts(Some(step), Measure::Kernel) {
            true => Some(length_ns? - busy.within_ns(self.steps.list[step].time.clone())),
            false => None,
        };
        self.lengths_ns().into_iter().enumerate().map(idle).collect()
    }

    /// The spans' times, by the row's label. A row that has entries, but not this kind of time, has no samples.
    pub(super) fn spans(&self, by: &GroupBy, measure: Measure) -> HashMap<String, RowTimes> {
        let (steps, tree) = (&self.steps, self.steps.tree);
        let Groups { groups, of_entry } = Groups::new(tree, by, |index| steps.row_name(index));
        // Outside the steps that are compared, each other step or outermost entry makes a sum of its own.
        let others = tree.steps();
        let summed_in = |index: usize| {
            steps.of_entry(index).map_or(others[index] as usize, |step| steps.list[step].entry)
        };
        let repeats = tree.repeats(measure, |index| (of_entry[index], summed_in(index)));

        let mut times: Vec<_> = (0..of_entry.len()).map(|index| tree.time(index, measure)).collect();
        if measure == Measure::Kernel && !steps.kind.is_phase {
            // A step's kernel time includes what other threads launched during it.
            for (step, sum_ns) in steps.list.iter().zip(self.step_sums(measure).0) {
                if let Some(time) = &mut times[step.entry] {
                    time.total_ns = time.total_ns.max(sum_ns);
                }
            }
        }
        let mut rows: Vec<RowTimes> = groups.iter().map(|_| RowTimes::default()).collect();
        for (index, (time, repeats)) in times.into_iter().zip(repeats).enumerate() {
            if self.counts(steps.of_entry(index), measure) {
                rows[of_entry[index] as usize].add(Some(summed_in(index)), time, repeats);
            }
        }

        let mut labelled: HashMap<String, RowTimes> = HashMap::default();
        for (own, mut times) in groups.iter().zip(rows) {
            let mut label = group::path(own, |parent| &groups[parent]);
            label.extend(own.shapes.iter().map(|shapes| format!(" {shapes}")));
            label.extend(own.stack.iter().map(|frame| format!(" < {frame}")));
            let row = labelled.entry(label).or_default();
            row.sums.append(&mut times.sums);
            row.calls.append(&mut times.calls);
        }
        labelled
    }

    /// The times of the kernels, copies and fills, by name.
    pub(super) fn kernels(&self) -> HashMap<String, RowTimes> {
        let mut rows: HashMap<&str, RowTimes> = HashMap::default();
        for (index, activity) in self.steps.tree.profile.work() {
            let (row, step) = (rows.entry(&activity.name).or_default(), self.steps.of_activity(index));
            if self.steps.launches.at_ns[index].is_some() && self.counts(step, Measure::Kernel) {
                row.add(
                    step.map(|step| self.steps.list[step].entry),
                    Some(Time::all_self(activity.duration_ns)),
                    false,
                );
            }
        }
        rows.into_iter().map(|(name, row)| (name.to_owned(), row)).collect()
    }

    /// The GPU time or kernel time in each step, and each piece of it that is in none, with the time of its launch.
    fn step_sums(&self, measure: Measure) -> (Vec<u64>, Vec<(u64, u64)>) {
        let (steps, profile) = (&self.steps, self.steps.tree.profile);
        let (mut sums, mut outside) = (vec![0; steps.list.len()], Vec::new());
        let mut part = |step: Option<usize>, at_ns, ns| match step {
            Some(step) => add(&mut sums[step], ns),
            None => outside.push((at_ns, ns)),
        };
        if measure == Measure::Kernel {
            for (index, activity) in profile.work() {
                if let Some(at_ns) = steps.launches.at_ns[index] {
                    part(steps.of_activity(index), at_ns, activity.duration_ns);
                }
            }
        } else {
            for (index, entry) in profile.entries.iter().enumerate() {
                if let Some(gpu) = entry.timed() {
                    let at_ns = entry.host_start_ns;
                    part(steps.of_entry(index).or_else(|| steps.open_at(at_ns)), at_ns, gpu.self_ns);
                }
            }
        }
        (sums, outside)
    }

    /// Work between two steps counts with the first of them. Start-up and shut-down do not count, because the same
    /// work divided by more steps would look like a change.
    pub(super) fn total(&self, measure: Measure) -> TotalTime {
        let (sums, outside) = self.step_sums(measure);
        let all_ns =
            sums.iter().chain(outside.iter().map(|(_, ns)| ns)).fold(0, |sum, ns| ns.saturating_add(sum));
        let mut after_ns = vec![0; sums.len()];
        for &(at_ns, ns) in &outside {
            if self.units.is_none()
                && let Some(step) = self.steps.latest_at(at_ns)
            {
                add(&mut after_ns[step], ns);
            }
        }
        if let [between @ .., last] = &mut after_ns[..] {
            *last = between.iter().copied().max().unwrap_or(0).min(*last);
        }
        let own_ns = |step: usize| sums[step].saturating_add(after_ns[step]);
        // A step without any of this time was not measured, and would pass for a fast one.
        let measured =
            |step: usize| (sums[step] > 0 && self.counts(Some(step), measure)).then(|| own_ns(step));
        TotalTime {
            all_ns,
            outside_ns: (0..sums.len()).fold(all_ns, |rest, step| rest.saturating_sub(own_ns(step))),
            steps_ns: (0..sums.len()).map(measured).collect(),
        }
    }
}
