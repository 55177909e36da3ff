//! Each row's times, per step and per call, and how well their median is known.

use foldhash::HashMap;

use crate::profile::measure::{Time, Tree, add};
use crate::profile::report::group::{self, Groups};
use crate::profile::{GroupBy, Measure, Profile};

/// With fewer samples a side, two sets lie wholly apart by chance more than once in 250 times.
pub(crate) const MIN_SAMPLES: usize = 5;

#[derive(Default)]
pub(crate) struct Samples {
    /// The row's sum in each step in which all its entries have the time.
    pub(crate) steps: Vec<Time>,
    pub(crate) calls: Vec<Time>,
}

/// By the row's label. A row that has entries, but not this kind of time, has no samples.
pub(super) fn by_row(profile: &Profile, by: &GroupBy, measure: Measure) -> HashMap<String, Samples> {
    let tree = Tree::new(profile);
    let (Groups { groups, of_entry }, steps) = (Groups::new(&tree, by), tree.steps());
    let repeats = tree.repeats(measure, |index| (of_entry[index], steps[index]));

    let mut samples: Vec<Samples> = groups.iter().map(|_| Samples::default()).collect();
    let mut sums: HashMap<(u32, u32), Option<Time>> = HashMap::default();
    for (index, repeats) in repeats.into_iter().enumerate() {
        let time = tree.time(index, measure);
        samples[of_entry[index] as usize].calls.extend(time);
        let sum = sums.entry((of_entry[index], steps[index])).or_insert(Some(Time::default()));
        *sum = sum.zip(time).map(|(mut sum, time)| {
            add(&mut sum.total_ns, if repeats { 0 } else { time.total_ns });
            add(&mut sum.self_ns, time.self_ns);
            sum
        });
    }
    sums.into_iter().for_each(|((row, _), sum)| samples[row as usize].steps.extend(sum));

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

/// A median, with bounds that hold the true one 99 times in 100 whatever the distribution.
/// For a dozen samples or fewer they are the least and the greatest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Median {
    pub(crate) low_ns: u64,
    pub(crate) ns: u64,
    pub(crate) high_ns: u64,
    pub(super) self_ns: u64,
    pub(super) samples: usize,
}

impl Median {
    pub(crate) fn of(times: &[Time]) -> Option<Self> {
        const NORMAL_99_PERCENT: f64 = 2.576;
        let sorted = |pick: fn(&Time) -> u64| {
            let mut values: Vec<_> = times.iter().map(pick).collect();
            values.sort_unstable();
            values
        };
        let (totals, last) = (sorted(|time| time.total_ns), times.len().checked_sub(1)?);
        // How many samples fall under the true median is binomial.
        let count = times.len() as f64;
        let outside = ((count - NORMAL_99_PERCENT * count.sqrt()) / 2.0 - 0.5) as usize;
        Some(Self {
            low_ns: totals[outside],
            ns: totals[last / 2],
            high_ns: totals[last - outside],
            self_ns: sorted(|time| time.self_ns)[last / 2],
            samples: times.len(),
        })
    }
}
