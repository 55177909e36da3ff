//! Each row's times in one profile: for each step, and for each call.

use foldhash::HashMap;

use crate::profile::measure::{Time, add};
use crate::profile::report::group::{self, Groups};
use crate::profile::steps::Steps;
use crate::profile::{GroupBy, Measure};

#[derive(Default)]
pub(crate) struct Samples {
    /// The row's sum in each step in which all its entries have the time.
    pub(crate) steps: Vec<Time>,
    /// In the order of calling.
    pub(crate) calls: Vec<Time>,
}

/// One of the two profiles.
pub(super) struct Side<'a> {
    pub(super) steps: Steps<'a>,
    /// With a unit that the caller chose: how many of it each step holds. Work outside the steps is then in no sum.
    pub(super) units: Option<Vec<f64>>,
}

/// All the time of one kind.
pub(super) struct Total {
    pub(super) all_ns: u64,
    pub(super) in_steps_ns: u64,
    /// How many steps, or units, that is the time of.
    pub(super) units: f64,
    /// For one unit, in each step.
    pub(super) each_ns: Vec<f64>,
}

impl Side<'_> {
    fn units_in(&self, step: usize) -> f64 {
        self.units.as_ref().map_or(1.0, |units| units[step])
    }

    fn per_unit(&self, step: usize, sum: Time) -> Time {
        let divided = |ns: u64| (ns as f64 / self.units_in(step)).round() as u64;
        Time { total_ns: divided(sum.total_ns), self_ns: divided(sum.self_ns) }
    }

    /// By the row's label. A row that has entries, but not this kind of time, has no samples.
    pub(super) fn spans(&self, by: &GroupBy, measure: Measure) -> HashMap<String, Samples> {
        let (steps, tree) = (&self.steps, self.steps.tree);
        let Groups { groups, of_entry } = Groups::new(tree, by);
        // Outside the steps that are compared, each other step or outermost entry makes a sum of its own.
        let others = tree.steps();
        let summed_in =
            |index: usize| steps.of_entry(index).map_or(others[index] as usize, |step| steps.entries[step]);
        let repeats = tree.repeats(measure, |index| (of_entry[index], summed_in(index)));

        let mut times: Vec<_> = (0..of_entry.len()).map(|index| tree.time(index, measure)).collect();
        if measure == Measure::Kernel {
            self.add_other_threads(&mut times);
        }
        let mut samples: Vec<Samples> = groups.iter().map(|_| Samples::default()).collect();
        let mut sums: HashMap<(u32, usize), Option<Time>> = HashMap::default();
        for (index, (time, repeats)) in times.into_iter().zip(repeats).enumerate() {
            samples[of_entry[index] as usize].calls.extend(time);
            let sum = sums.entry((of_entry[index], summed_in(index))).or_insert(Some(Time::default()));
            *sum = sum.zip(time).map(|(mut sum, time)| {
                add(&mut sum.total_ns, if repeats { 0 } else { time.total_ns });
                add(&mut sum.self_ns, time.self_ns);
                sum
            });
        }
        for ((row, entry), sum) in sums {
            let sum = match steps.of_entry(entry) {
                Some(step) => sum.map(|sum| self.per_unit(step, sum)),
                None => sum.filter(|_| self.units.is_none()),
            };
            samples[row as usize].steps.extend(sum);
        }

        let mut rows: HashMap<String, Samples> = HashMap::default();
        for (own, samples) in groups.iter().zip(samples) {
            let mut label = group::path(own, |parent| &groups[parent]);
            label.extend(own.shapes.iter().map(|shapes| format!(" {shapes}")));
            label.extend(own.stack.iter().map(|frame| format!(" < {frame}")));
            let row = rows.entry(label).or_default();
            row.steps.extend(samples.steps);
            row.calls.extend(samples.calls);
        }
        rows
    }

    /// Makes each step's kernel time that of all its work, including what other threads launched.
    fn add_other_threads(&self, times: &mut [Option<Time>]) {
        for (&entry, sum_ns) in self.steps.entries.iter().zip(self.step_sums(Measure::Kernel)) {
            if let Some(time) = &mut times[entry] {
                time.total_ns = time.total_ns.max(sum_ns);
            }
        }
    }

    /// By the name of the kernel, copy or fill.
    pub(super) fn kernels(&self) -> HashMap<String, Samples> {
        let mut rows: HashMap<&str, (Vec<Time>, HashMap<usize, u64>)> = HashMap::default();
        for (index, activity) in self.steps.tree.profile.work() {
            let (calls, sums) = rows.entry(&activity.name).or_default();
            calls.push(Time::all_self(activity.duration_ns));
            if let Some(step) = self.steps.of_activity(index) {
                add(sums.entry(step).or_default(), activity.duration_ns);
            }
        }
        let row = |(name, (calls, sums)): (&str, (_, HashMap<_, _>))| {
            let steps = sums.into_iter().map(|(step, ns)| self.per_unit(step, Time::all_self(ns)));
            (name.to_owned(), Samples { steps: steps.collect(), calls })
        };
        rows.into_iter().map(row).collect()
    }

    /// Gives `part` each piece of GPU time or kernel time, and its step.
    fn for_each_part(&self, measure: Measure, mut part: impl FnMut(Option<usize>, u64)) {
        let (steps, profile) = (&self.steps, self.steps.tree.profile);
        if measure == Measure::Kernel {
            for (index, activity) in profile.work() {
                part(steps.of_activity(index), activity.duration_ns);
            }
            return;
        }
        for (index, entry) in profile.entries.iter().enumerate() {
            if let Some(gpu) = entry.timed() {
                part(steps.of_entry(index).or_else(|| steps.open_at(entry.host_start_ns)), gpu.self_ns);
            }
        }
    }

    fn step_sums(&self, measure: Measure) -> Vec<u64> {
        let mut sums = vec![0; self.steps.entries.len()];
        self.for_each_part(measure, |step, ns| {
            if let Some(step) = step {
                add(&mut sums[step], ns);
            }
        });
        sums
    }

    pub(super) fn total(&self, measure: Measure) -> Total {
        let mut total = Total { all_ns: 0, in_steps_ns: 0, units: 0.0, each_ns: Vec::new() };
        self.for_each_part(measure, |_, ns| add(&mut total.all_ns, ns));
        for (step, sum_ns) in self.step_sums(measure).into_iter().enumerate() {
            // A step without any of this time was not measured, and would pass for a fast one.
            if sum_ns > 0 {
                add(&mut total.in_steps_ns, sum_ns);
                total.units += self.units_in(step);
                total.each_ns.push(sum_ns as f64 / self.units_in(step));
            }
        }
        total
    }
}
