//! Finds the step: the kind of span that repeats and holds the GPU's work.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use crate::model::Untimed;
use crate::profile::data::Profile;
use crate::profile::measure::{Measure, Tree};
use crate::profile::numbered::NumberedNames;
use crate::profile::roles::Role;

/// A step holds at least this share of the time of the work since it first began. Start-up work does not count.
const MIN_SHARE_SINCE_FIRST: f64 = 0.3;
/// A step also holds at least this share of all the work, so that a short loop at the end is not taken for it.
const MIN_SHARE: f64 = 0.15;
/// A span is only a part of the step if over this share of the work is launched between its repeats.
const MAX_SHARE_BETWEEN: f64 = 0.25;

/// The kind of span that is the step of some profiles.
pub(crate) struct StepKind<'a> {
    pub(crate) names: NumberedNames<'a>,
    /// The label of the kind. It is `None` if the profiles share no step.
    pub(crate) label: Option<String>,
    /// Whether the span is only one phase of the step. A step then runs from one start of the span to the next.
    pub(crate) is_phase: bool,
}

/// How well a kind of span fits the part of the step, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Collective,
    /// The span is outermost, but it runs once or holds little.
    Outermost,
    Phase,
    Repeats,
    /// The profiler or the user marked the span as a step.
    Marked,
}

/// What one profile shows of a kind of span.
#[derive(Clone, Copy)]
struct Candidate {
    fit: Fit,
    /// Its share of the profile's work, in thousandths.
    share: u32,
    /// The position of its first entry. An outer span comes before the spans inside it.
    first: usize,
}

impl<'a> StepKind<'a> {
    /// The best kind of those that all the profiles have.
    pub(crate) fn of(trees: &[&Tree<'a>]) -> Self {
        let names = NumberedNames::of(trees.iter().map(|tree| tree.profile));
        let all: Vec<_> = trees.iter().map(|tree| candidates(tree, &names)).collect();
        let shared = all.first().into_iter().flat_map(HashMap::keys).filter_map(|&label| {
            let each: Vec<_> = all.iter().map(|own| own.get(label)).collect::<Option<_>>()?;
            let fit = each.iter().map(|own| own.fit).max()?;
            let share = each.iter().map(|own| own.share).min()?;
            Some((fit, share, Reverse(each[0].first), label))
        });
        let best = shared.max();
        let is_phase = best.is_some_and(|(fit, ..)| fit == Fit::Phase);
        let label = best.map(|(.., label)| label.to_owned());
        Self { names, label, is_phase }
    }

    /// The name under which reports list a span. The steps share one, and so do spans whose numbers count calls.
    pub(crate) fn row_name<'s>(&'s self, name: &'s str) -> &'s str {
        match self.names.kind(name) {
            label if Some(label) == self.label.as_deref() => label,
            _ => self.names.without_counter(name).unwrap_or(name),
        }
    }

    /// Whether the entry at `index` is of this kind.
    pub(super) fn matches(&self, profile: &Profile, index: usize) -> bool {
        can_be_step(profile, index)
            && Some(self.names.kind(profile.entries[index].name())) == self.label.as_deref()
    }
}

/// The layer says which of its spans are steps. In another profiler's trace, any range that the user named may be.
fn can_be_step(profile: &Profile, index: usize) -> bool {
    let entry = &profile.entries[index];
    match profile.roles[index] {
        Role::ProfilerStep => true,
        Role::Span => entry.is_step || entry.untimed() == Some(Untimed::Imported),
        // Older releases of PyTorch file the user's ranges among the operators.
        Role::Operator | Role::Collective => entry.is_step,
        _ => false,
    }
}

/// An amount of work. Both its time and its number of pieces count, so that one long kernel does not decide.
#[derive(Clone, Copy, Default)]
struct Load {
    ns: f64,
    pieces: f64,
}

impl Load {
    fn plus(self, other: Self) -> Self {
        Self { ns: self.ns + other.ns, pieces: self.pieces + other.pieces }
    }

    fn minus(self, other: Self) -> Self {
        Self { ns: self.ns - other.ns, pieces: self.pieces - other.pieces }
    }

    /// The share of the time, and the share of the pieces.
    fn shares(self, whole: Self) -> [f64; 2] {
        [self.ns / whole.ns.max(1.0), self.pieces / whole.pieces.max(1.0)]
    }
}

/// Running sums of work, by the time of its launch.
struct LoadOverTime(Vec<(u64, Load)>);

impl LoadOverTime {
    fn new(mut pieces: Vec<(u64, Load)>) -> Self {
        pieces.sort_by_key(|&(at_ns, _)| at_ns);
        for index in 1..pieces.len() {
            pieces[index].1 = pieces[index].1.plus(pieces[index - 1].1);
        }
        Self(pieces)
    }

    fn within(&self, time: Range<u64>) -> Load {
        let before = |ns| match self.0.partition_point(|&(at_ns, _)| at_ns < ns) {
            0 => Load::default(),
            count => self.0[count - 1].1,
        };
        before(time.end.max(time.start)).minus(before(time.start))
    }
}

/// Where a profile's work is. Without kernel records, each entry's self time is a piece of work.
struct Loads {
    all: LoadOverTime,
    /// The work that no possible step launched, such as that of a backward pass on its own thread.
    loose: LoadOverTime,
    /// For each entry, the rest of the work that it and its descendants launched.
    held: Vec<Load>,
}

impl Loads {
    fn of(tree: &Tree<'_>) -> Self {
        let profile = tree.profile;
        let mut is_owned = Vec::with_capacity(profile.entries.len());
        for index in 0..profile.entries.len() {
            is_owned.push(
                can_be_step(profile, index) || tree.parent(index).is_some_and(|parent| is_owned[parent]),
            );
        }
        let (mut all, mut loose, mut held) = (Vec::new(), Vec::new(), vec![Load::default(); is_owned.len()]);
        let mut add = |owner: Option<usize>, at_ns: u64, ns: u64| {
            let load = Load { ns: ns as f64, pieces: 1.0 };
            all.push((at_ns, load));
            match owner.filter(|&owner| is_owned[owner]) {
                Some(owner) => held[owner] = held[owner].plus(load),
                None => loose.push((at_ns, load)),
            }
        };
        for (index, work) in profile.work() {
            add(tree.launcher(index), tree.launch_ns(index), work.duration_ns);
        }
        if profile.work().next().is_none() {
            let measure = if profile.has(Measure::Gpu) { Measure::Gpu } else { Measure::Host };
            for (index, entry) in profile.entries.iter().enumerate() {
                if let Some(time) = tree.time(index, measure) {
                    add(Some(index), entry.host_start_ns, time.self_ns);
                }
            }
        }
        for index in (0..held.len()).rev() {
            if let Some(parent) = tree.parent(index) {
                held[parent] = held[parent].plus(held[index]);
            }
        }
        Self { all: LoadOverTime::new(all), loose: LoadOverTime::new(loose), held }
    }
}

/// The kinds of span that could be this profile's step, by their labels.
fn candidates<'s>(tree: &Tree<'s>, names: &'s NumberedNames<'_>) -> HashMap<&'s str, Candidate> {
    let profile = tree.profile;
    let mut kinds: HashMap<&str, Vec<usize>> = HashMap::default();
    let mut open_until_ns = HashMap::default();
    for (index, entry) in profile.entries.iter().enumerate().filter(|&(index, _)| can_be_step(profile, index))
    {
        let label = names.kind(entry.name());
        // An entry inside another of its kind is no repeat.
        let until_ns = open_until_ns.entry((label, entry.thread.id)).or_insert(0);
        if entry.host_start_ns >= *until_ns {
            *until_ns = entry.host_end_ns();
            kinds.entry(label).or_default().push(index);
        }
    }
    if kinds.is_empty() {
        return HashMap::default();
    }
    let loads = Loads::of(tree);
    kinds
        .into_iter()
        .filter_map(|(label, entries)| Some((label, judge(profile, &loads, &entries)?)))
        .collect()
}

/// How well the `entries` of one kind fit the part of the step. It is `None` if they cannot be steps.
fn judge(profile: &Profile, loads: &Loads, entries: &[usize]) -> Option<Candidate> {
    let time = |index: usize| profile.entries[index].host_start_ns..profile.entries[index].host_end_ns();
    let sum = |loads: &mut dyn Iterator<Item = Load>| loads.fold(Load::default(), Load::plus);
    let (first, last) = (entries[0], *entries.last()?);
    let everything = loads.all.within(0..u64::MAX);
    let held = sum(&mut entries.iter().map(|&index| loads.held[index].plus(loads.loose.within(time(index)))));
    let share = held.shares(everything).iter().sum::<f64>() / 2.0;
    let [share_since_first, _] = held.shares(loads.all.within(time(first).start..u64::MAX));

    let gaps = || entries.windows(2).map(|pair| loads.all.within(time(pair[0]).end..time(pair[1]).start));
    let between = sum(&mut gaps());
    // The pieces of work from each start to the next. A trace may lack the records of its last repeats.
    let periods =
        entries.windows(2).map(|pair| loads.all.within(time(pair[0]).start..time(pair[1]).start).pieces);
    let periods: Vec<_> = periods.filter(|&pieces| pieces > 0.0).collect();
    let is_imported = profile.entries[first].untimed() == Some(Untimed::Imported);
    let is_part = is_imported
        && 4 * gaps().filter(|gap| gap.pieces > 0.0).count() >= 3 * periods.len()
        && between.shares(between.plus(held)).iter().any(|&share| share > MAX_SHARE_BETWEEN);

    let is_marked = |&index: &usize| {
        let entry = &profile.entries[index];
        profile.roles[index] == Role::ProfilerStep || entry.is_step && entry.parent.is_some()
    };
    let fit = if profile.roles[first] == Role::Collective {
        if is_part { return None } else { Fit::Collective }
    } else if entries.iter().any(is_marked) {
        Fit::Marked
    } else if is_part {
        let covered = loads.all.within(time(first).start..time(last).end).shares(everything);

        if covered.iter().all(|&share| share < 0.5) || !are_alike(periods) {
            return None;
        }
        Fit::Phase
    } else if entries.len() > 1 && share >= MIN_SHARE && share_since_first >= MIN_SHARE_SINCE_FIRST {
        Fit::Repeats
    } else if profile.entries[first].is_step && (!is_imported || share >= MIN_SHARE) {
        Fit::Outermost
    } else {
        return None;
    };
    Some(Candidate { fit, share: (share * 1000.0).round() as u32, first })
}

/// Whether there are at least two counts, and over two thirds of them are within a fifth of their median.
fn are_alike(mut counts: Vec<f64>) -> bool {
    counts.sort_by(f64::total_cmp);
    let is_near = |count: &&f64| (**count - counts[counts.len() / 2]).abs() <= counts[counts.len() / 2] / 5.0;
    counts.len() >= 2 && 3 * counts.iter().filter(is_near).count() > 2 * counts.len()
}
