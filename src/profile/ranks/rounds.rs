//! The steps of all ranks side by side, and which rank the others wait for. The steps that ran together make a
//! round.

use std::ops::Range;

use crate::profile::intervals::Intervals;
use crate::profile::measure::Tree;
use crate::profile::report::percentile;
use crate::profile::roles::Role;
use crate::profile::steps::{StepKind, StepRepeat, Steps};
use crate::profile::{Entry, Measure, Profile};

/// A rank is behind in a round if its own work takes this many times as long as the median rank's.
const BEHIND: f64 = 1.03;
/// In fewer rounds than this, some rank is a little behind in all of them by chance.
const ENOUGH_ROUNDS: usize = 3;

pub(super) struct Rounds {
    /// The positions of the profiles that take part. A rank's number in this file is its position in this list.
    pub(super) members: Vec<usize>,
    /// `None` if the ranks share only collectives, so that each whole run is one step.
    pub(super) name: Option<String>,
    /// Whether steps were paired by their numbers, and not in their order.
    pub(super) by_number: bool,
    pub(super) measure: Measure,
    pub(super) count: usize,
    /// For each rank, `count` steps.
    pub(super) steps: Vec<Vec<RankStep>>,
}

#[derive(Clone, Copy)]
pub(super) struct RankStep {
    /// The number that the program gave to the step.
    number: Option<i64>,
    /// From when the host began the step until it began the next.
    pub(super) period: (u64, u64),
    pub(super) thread: Option<u64>,
    pub(super) start_ns: u64,
    pub(super) end_ns: u64,
    /// The time in collectives during which the rank computed nothing. `None` if the step has no collective.
    collectives_ns: Option<u64>,
}

impl RankStep {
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

pub(super) struct RankJudgement {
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

impl Rounds {
    /// A process with no GPU work, such as a server's front end, is no rank if others have some.
    pub(super) fn of(profiles: &[Profile]) -> Option<Self> {
        let uses_gpu = |profile: &Profile| profile.main_measure() != Measure::Host;
        let any_uses_gpu = profiles.iter().any(uses_gpu);
        let members: Vec<_> =
            (0..profiles.len()).filter(|&n| !any_uses_gpu || uses_gpu(&profiles[n])).collect();
        let trees: Vec<_> = members.iter().map(|&n| Tree::new(&profiles[n])).collect();
        let kind = StepKind::of(&trees.iter().collect::<Vec<_>>());
        let all: Vec<_> = trees.iter().map(|tree| Steps::new(tree, &kind)).collect();
        let is_timed = |steps: &Steps<'_>| (0..steps.list.len()).all(|step| steps.entry(step).gpu.is_ok());
        let is_timed = kind.label.is_some() && all.iter().all(is_timed);
        let measure = if is_timed { Measure::Gpu } else { Measure::Host };

        let mut steps: Vec<_> = all.iter().map(|steps| steps_of(steps, measure)).collect();
        let by_number = keep_shared_numbers(&mut steps);
        let count = steps.iter().map(Vec::len).min().filter(|&count| count > 0)?;
        for steps in &mut steps {
            steps.truncate(count);
        }
        Some(Self { members, name: kind.label.clone(), by_number, measure, count, steps })
    }

    pub(super) fn round(&self, n: usize) -> impl Iterator<Item = RankStep> + Clone {
        self.steps.iter().map(move |steps| steps[n])
    }

    /// A collective ends on all ranks at once, so the rank that spends least time in it came last. Where that
    /// shows nobody, or there are no collectives, the ranks' own work is compared.
    pub(super) fn judge(&self) -> RankJudgement {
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
    fn behind(&self, own_ns: impl Fn(usize) -> Vec<u64>) -> RankJudgement {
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
        RankJudgement { straggler, times_behind }
    }
}

/// The lower one of two. `values` is not empty.
pub(super) fn median(values: impl Iterator<Item = u64>) -> u64 {
    percentile(&mut values.collect::<Vec<_>>(), 50)
}

/// If the steps' numbers rise on every rank, and all ranks share some, keeps only those steps. The recordings of a job
/// need not begin with the same step.
fn keep_shared_numbers(ranks: &mut [Vec<RankStep>]) -> bool {
    let rises = |steps: &Vec<RankStep>| {
        steps.iter().all(|step| step.number.is_some()) && steps.is_sorted_by(|a, b| a.number < b.number)
    };
    let Some(first) = ranks.first() else { return false };
    let has = |steps: &Vec<RankStep>, number| steps.binary_search_by_key(&number, |step| step.number).is_ok();
    let numbers = first.iter().map(|step| step.number);
    let shared: Vec<_> = numbers.filter(|&number| ranks.iter().all(|steps| has(steps, number))).collect();
    if shared.is_empty() || !ranks.iter().all(rises) {
        return false;
    }
    for steps in ranks {
        steps.retain(|step| shared.binary_search(&step.number).is_ok());
    }
    true
}

/// A collective belongs to the step that began last before it, whichever thread it is on: NCCL's are launched by
/// the backward pass's thread, and gloo's run on a worker.
fn steps_of(steps: &Steps<'_>, measure: Measure) -> Vec<RankStep> {
    let (tree, profile, has_steps) = (steps.tree, steps.tree.profile, steps.kind.label.is_some());
    let time = |entry: &Entry| match entry.timed() {
        Some(gpu) if measure == Measure::Gpu => gpu.start_ns..gpu.end_ns(),
        _ => entry.host_start_ns..entry.host_end_ns(),
    };
    let step_time = |(n, step): (usize, &StepRepeat)| {
        let own = if measure == Measure::Gpu { time(steps.entry(n)) } else { step.host.clone() };
        step.work.clone().filter(|work| work.end - work.start > own.end - own.start).unwrap_or(own)
    };
    let mut times: Vec<Range<u64>> = steps.list.iter().enumerate().map(step_time).collect();
    if !has_steps {
        let all =
            profile.entries.iter().map(time).chain(profile.activities.iter().map(|work| work.interval()));
        times.extend(all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)));
    }
    let step_at = |at_ns| if has_steps { steps.latest_at(at_ns) } else { Some(0) };

    let (mut kernels, mut spans) = (vec![Vec::new(); times.len()], vec![Vec::new(); times.len()]);
    // What runs for a collective is no compute, whatever its name.
    let (mut compute, mut is_in_collective) = (Vec::new(), Vec::with_capacity(profile.entries.len()));
    for (index, (entry, &role)) in profile.entries.iter().zip(&profile.roles).enumerate() {
        let is_collective =
            role == Role::Collective && Some(steps.row_name(index)) != steps.kind.label.as_deref();
        is_in_collective
            .push(is_collective || tree.parent(index).is_some_and(|parent| is_in_collective[parent]));
        if is_collective && let Some(step) = step_at(entry.host_start_ns) {
            spans[step].push(time(entry));
        } else if profile.activities.is_empty() && !is_in_collective[index] && role == Role::TensorOperator {
            compute.push(time(entry));
        }
    }
    for (index, activity) in profile.work() {
        let is_collective = profile.work_roles[index].is_communication();
        let launch_ns = steps.launches.at_ns[index];
        if is_collective && let Some(step) = if has_steps { launch_ns.and_then(step_at) } else { Some(0) } {
            kernels[step].push(activity.interval());
        } else if !is_collective && !tree.launcher(index).is_some_and(|entry| is_in_collective[entry]) {
            compute.push(activity.interval());
        }
    }

    let compute = Intervals::from_iter(compute);
    let alone_ns = |ranges: &[Range<u64>]| {
        let ranges: Intervals = ranges.iter().cloned().collect();
        (ranges.total_ns() > 0).then(|| ranges.total_ns() - ranges.overlap_ns(&compute))
    };
    let begins_ns = |n: usize| steps.list.get(n).map(|step| step.host.start);
    let step = |(n, time): (usize, Range<u64>)| RankStep {
        number: if has_steps { steps.number(n) } else { None },
        period: (begins_ns(n).unwrap_or(0), begins_ns(n + 1).unwrap_or(u64::MAX)),
        thread: has_steps.then(|| steps.entry(n).thread.id),
        start_ns: time.start,
        end_ns: time.end,
        // The spans around a kernel only launch it or wait for it, so the two are not added.
        collectives_ns: alone_ns(&kernels[n]).max(alone_ns(&spans[n])),
    };
    let steps = times.into_iter().enumerate().map(step);
    steps.filter(|step| has_steps || step.collectives_ns.is_some()).collect()
}
