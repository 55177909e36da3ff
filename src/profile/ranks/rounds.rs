//! The steps of all ranks side by side, and which rank the others wait for. The nth steps make a round.

use std::ops::Range;

use crate::profile::intervals::Intervals;
use crate::profile::measure::Tree;
use crate::profile::names::{Collectives, is_computing_operator};
use crate::profile::report::percentile;
use crate::profile::steps::{self, Steps};
use crate::profile::{Entry, Measure, Profile};

/// A rank is behind in a round if its own work takes this many times as long as the median rank's.
const BEHIND: f64 = 1.03;
/// In fewer rounds than this, some rank is a little behind in all of them by chance.
const ENOUGH_ROUNDS: usize = 3;

pub(super) struct Rounds<'a> {
    /// `None` if the ranks share only collectives, so that each whole run is one step.
    pub(super) name: Option<&'a str>,
    pub(super) measure: Measure,
    pub(super) count: usize,
    /// For each rank, `count` steps.
    pub(super) steps: Vec<Vec<Step>>,
    /// For each rank, how many steps it recorded.
    pub(super) recorded: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) start_ns: u64,
    pub(super) end_ns: u64,
    /// The time in collectives during which the rank computed nothing. `None` if the step has no collective.
    collectives_ns: Option<u64>,
}

impl Step {
    pub(super) fn total_ns(&self) -> u64 {
        self.end_ns - self.start_ns
    }

    pub(super) fn collectives_ns(&self) -> u64 {
        self.collectives_ns.unwrap_or(0)
    }

    pub(super) fn own_ns(&self) -> u64 {
        self.total_ns().saturating_sub(self.collectives_ns())
    }
}

pub(super) struct Judgement {
    pub(super) straggler: Option<Straggler>,
    /// For each rank, in how many rounds it was behind.
    pub(super) times_behind: Vec<usize>,
}

pub(super) struct Straggler {
    pub(super) rank: usize,
    /// Whether the others spend `behind_ns` longer than it in a step's collectives.
    pub(super) shown_by_collectives: bool,
    /// How much longer than theirs its own work takes in a step.
    pub(super) behind_ns: u64,
}

impl<'a> Rounds<'a> {
    pub(super) fn of(profiles: &'a [Profile]) -> Option<Self> {
        let name = steps::shared_name(&profiles.iter().collect::<Vec<_>>());
        let is_round = |entry: &&Entry| entry.is_step && Some(entry.name()) == name;
        let mut rounds = profiles.iter().flat_map(|profile| &profile.entries).filter(is_round).peekable();
        let is_timed = rounds.peek().is_some() && rounds.all(|step| step.gpu.is_ok());
        let measure = if is_timed { Measure::Gpu } else { Measure::Host };
        let mut steps: Vec<_> = profiles.iter().map(|profile| steps_of(profile, name, measure)).collect();
        let recorded: Vec<_> = steps.iter().map(Vec::len).collect();
        let count = recorded.iter().copied().min().filter(|&count| count > 0)?;
        for steps in &mut steps {
            steps.truncate(count);
        }
        Some(Self { name, measure, count, steps, recorded })
    }

    pub(super) fn round(&self, n: usize) -> impl Iterator<Item = Step> + Clone {
        self.steps.iter().map(move |steps| steps[n])
    }

    /// A collective ends on all ranks at once, so the rank that spends least time in it came last. Where that
    /// shows nobody, or there are no collectives, the ranks' own work is compared.
    pub(super) fn judge(&self) -> Judgement {
        let outside_collectives = |n| {
            let longest_ns =
                self.round(n).map(|step| step.total_ns().max(step.collectives_ns())).max().unwrap_or(0);
            let all_have_one = self.round(n).all(|step| step.collectives_ns.is_some());
            self.round(n)
                .map(|step| if all_have_one { longest_ns - step.collectives_ns() } else { 0 })
                .collect()
        };
        let mut judgement = self.behind(outside_collectives);
        match &mut judgement.straggler {
            Some(straggler) => straggler.shown_by_collectives = true,
            None => judgement = self.behind(|n| self.round(n).map(|step| step.own_ns()).collect()),
        }
        judgement
    }

    /// Of the ranks that are behind in over two thirds of the rounds, the one that is furthest. `own_ns` gives
    /// each rank's own work in a round.
    fn behind(&self, own_ns: impl Fn(usize) -> Vec<u64>) -> Judgement {
        let mut times_behind = vec![0; self.steps.len()];
        let mut excess_ns = vec![Vec::new(); self.steps.len()];
        for n in 0..self.count {
            let own_ns = own_ns(n);
            let typical_ns = median(own_ns.iter().copied());
            // When collectives fill the step, a small difference in the rest is of no account.
            let step_ns = median(self.round(n).map(|step| step.total_ns()));
            let least_ns = if self.count < ENOUGH_ROUNDS { step_ns / 10 } else { step_ns / 100 };
            for (rank, &ns) in own_ns.iter().enumerate() {
                let excess = ns.saturating_sub(typical_ns);
                times_behind[rank] +=
                    usize::from(ns as f64 > typical_ns as f64 * BEHIND && excess > least_ns);
                excess_ns[rank].push(excess);
            }
        }
        let steady = (0..self.steps.len()).filter(|&rank| 3 * times_behind[rank] > 2 * self.count);
        let furthest = steady.map(|rank| (median(excess_ns[rank].iter().copied()), rank)).max();
        let straggler =
            furthest.map(|(behind_ns, rank)| Straggler { rank, shown_by_collectives: false, behind_ns });
        Judgement { straggler, times_behind }
    }
}

/// The lower one of two. `values` is not empty.
pub(super) fn median(values: impl Iterator<Item = u64>) -> u64 {
    percentile(&mut values.collect::<Vec<_>>(), 50)
}

/// A collective belongs to the step that began last before it, whichever thread it is on: NCCL's are launched by
/// the backward pass's thread, and gloo's run on a worker.
fn steps_of(profile: &Profile, name: Option<&str>, measure: Measure) -> Vec<Step> {
    let tree = Tree::new(profile);
    let steps = Steps::named(&tree, name);
    let time = |entry: &Entry| match entry.timed().filter(|_| measure == Measure::Gpu) {
        Some(gpu) => gpu.start_ns..gpu.end_ns(),
        None => entry.host_start_ns..entry.host_end_ns(),
    };
    let mut times: Vec<Range<u64>> = steps.iter().map(time).collect();
    if name.is_none() {
        let all =
            profile.entries.iter().map(time).chain(profile.activities.iter().map(|work| work.interval()));
        times.extend(all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)));
    }
    let step_at = |at_ns| if name.is_some() { steps.latest_at(at_ns) } else { Some(0) };

    let mut collectives = Collectives::default();
    let (mut kernels, mut spans) = (vec![Vec::new(); times.len()], vec![Vec::new(); times.len()]);
    // What runs for a collective is no compute, whatever its name.
    let (mut compute, mut is_in_collective) = (Vec::new(), Vec::with_capacity(profile.entries.len()));
    for (index, entry) in profile.entries.iter().enumerate() {
        let is_collective = Some(entry.name()) != name && collectives.contains(entry.name());
        is_in_collective
            .push(is_collective || tree.parent(index).is_some_and(|parent| is_in_collective[parent]));
        if is_collective && let Some(step) = step_at(entry.host_start_ns) {
            spans[step].push(time(entry));
        } else if profile.activities.is_empty() && !is_in_collective[index] && is_computing_operator(entry) {
            compute.push(time(entry));
        }
    }
    for (index, activity) in profile.work() {
        let is_collective = collectives.contains(&activity.name);
        if is_collective && let Some(step) = step_at(tree.launch_ns(index)) {
            kernels[step].push(activity.interval());
        } else if !is_collective && !tree.launcher(index).is_some_and(|entry| is_in_collective[entry]) {
            compute.push(activity.interval());
        }
    }

    for (time, on_gpu) in times.iter_mut().zip(steps.kernel_times()) {
        if let Some(longer) = on_gpu.filter(|gpu| gpu.end - gpu.start > time.end - time.start) {
            *time = longer;
        }
    }
    let compute = Intervals::from_iter(compute);
    let alone_ns = |ranges: &[Range<u64>]| {
        let ranges: Intervals = ranges.iter().cloned().collect();
        (ranges.total_ns() > 0).then(|| ranges.total_ns() - ranges.overlap_ns(&compute))
    };
    let step = |(n, time): (usize, Range<u64>)| Step {
        start_ns: time.start,
        end_ns: time.end,
        // The spans around a kernel only launch it or wait for it, so the two are not added.
        collectives_ns: alone_ns(&kernels[n]).max(alone_ns(&spans[n])),
    };
    let steps = times.into_iter().enumerate().map(step);
    steps.filter(|step| name.is_some() || step.collectives_ns.is_some()).collect()
}
