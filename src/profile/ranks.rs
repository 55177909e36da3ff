//! The processes of one job, side by side.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use super::escape::Printable;
use super::format::format_ns;
use super::grid::Grid;
use super::measure::{Tree, add};
use super::report::percentile;
use super::{Entry, GroupBy, Measure, Profile, trace, write_whole};
use crate::{Error, Result};

/// Spans and kernels with one of these in their name, ignoring case and `_`, wait for the other ranks.
const COLLECTIVES: [&str; 8] =
    ["nccl", "gloo", "allreduce", "allgather", "alltoall", "reducescatter", "barrier", "c10d::"];
/// A rank is behind in a step if its own work takes this many times as long as that of the next.
const BEHIND: f64 = 1.03;

/// The profiles of one job's processes. It prints how long each took over the steps, and names the straggler.
#[derive(Clone, Debug)]
pub struct Ranks {
    profiles: Vec<Profile>,
}

/// The steps that all ranks have. The nth of each rank make a round.
struct Rounds<'a> {
    name: &'a str,
    measure: Measure,
    count: usize,
    /// For each rank, `count` steps.
    steps: Vec<Vec<Step>>,
}

#[derive(Clone, Copy)]
struct Step {
    start_ns: u64,
    end_ns: u64,
    total_ns: u64,
    waiting_ns: u64,
}

impl Step {
    /// Collectives make all ranks' steps equally long, so only the rest tells them apart.
    fn own_ns(&self) -> u64 {
        self.total_ns.saturating_sub(self.waiting_ns)
    }
}

impl Ranks {
    /// Orders the profiles by rank. Those without one stay as given, at the end.
    pub fn new(mut profiles: Vec<Profile>) -> Self {
        profiles.sort_by_key(|profile| (profile.process.rank.is_none(), profile.process.rank));
        Self { profiles }
    }

    /// The profiles, by rank.
    pub fn profiles(&self) -> &[Profile] {
        &self.profiles
    }

    /// Moves each profile in time so that the steps end together, for machines whose clocks disagree.
    /// It fails if the profiles have no step in common.
    pub fn align_steps(&mut self) -> Result<()> {
        let rounds = self
            .rounds()
            .ok_or_else(|| Error::invalid_input("the profiles share no step to align them by"))?;
        let last_ends: Vec<_> =
            (0..rounds.count).map(|n| rounds.round(n).map(|step| step.end_ns).max()).collect();
        let early = |steps: &Vec<Step>| {
            median(steps.iter().zip(&last_ends).map(|(step, last)| last.unwrap_or(0) - step.end_ns))
        };
        let shifts: Vec<_> = rounds.steps.iter().map(early).collect();
        for (profile, shift_ns) in self.profiles.iter_mut().zip(shifts).filter(|&(_, shift_ns)| shift_ns > 0)
        {
            let shift = |ns: &mut u64| *ns = ns.saturating_add(shift_ns).min(i64::MAX as u64);
            for entry in &mut profile.entries {
                shift(&mut entry.host_start_ns);
                entry.gpu.iter_mut().for_each(|gpu| shift(&mut gpu.start_ns));
            }
            profile.activities.iter_mut().for_each(|activity| shift(&mut activity.start_ns));
            profile.add_note(format!("Moved {} later to line up with the others.", format_ns(shift_ns)));
        }
        Ok(())
    }

    /// The rank whose own work, less its collectives, is clearly the longest in over two thirds of the steps.
    pub fn straggler(&self) -> Option<&Profile> {
        Some(&self.profiles[self.rounds()?.straggler()?])
    }

    /// Saves one timeline of all processes, which [`Profile::read_all`] reads back. The file appears whole or
    /// not at all, and a path that ends in `.gz` is compressed.
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        write_whole(path.as_ref(), |out| trace::write(&self.profiles.iter().collect::<Vec<_>>(), out))
    }

    /// Goes by the step name that takes the longest on all ranks.
    fn rounds(&self) -> Option<Rounds<'_>> {
        let mut names: BTreeMap<&str, Vec<Option<u64>>> = BTreeMap::new();
        for (rank, profile) in self.profiles.iter().enumerate() {
            for step in profile.entries.iter().filter(|entry| entry.is_step) {
                let sums = names.entry(step.name()).or_insert_with(|| vec![None; self.profiles.len()]);
                add(
                    sums[rank].get_or_insert(0),
                    step.host_ns.max(step.timed().map_or(0, |gpu| gpu.total_ns)),
                );
            }
        }
        let shared = names.into_iter().filter_map(|(name, sums)| Some((sums.into_iter().min()??, name)));
        let (_, name) = shared.max_by_key(|&(ns, name)| (!is_collective(name), ns))?;

        let is_round = |entry: &Entry| entry.is_step && entry.name() == name;
        let mut all =
            self.profiles.iter().flat_map(|profile| &profile.entries).filter(|entry| is_round(entry));
        let measure = if all.all(|step| step.gpu.is_ok()) { Measure::Gpu } else { Measure::Host };
        let mut steps: Vec<_> =
            self.profiles.iter().map(|profile| steps(profile, measure, is_round)).collect();
        let count = steps.iter().map(Vec::len).min()?;
        steps.iter_mut().for_each(|steps| steps.truncate(count));
        Some(Rounds { name, measure, count, steps })
    }

    /// The span whose self time on `rank` is furthest above that on the others, and by how much in a step.
    fn cause(&self, rank: usize, rounds: &Rounds<'_>) -> Option<(u64, String)> {
        let self_times = |profile: &Profile| -> BTreeMap<String, u64> {
            // Ranks may have recorded different numbers of steps.
            let steps = profile.entries.iter().filter(|entry| entry.is_step && entry.name() == rounds.name);
            let (steps, report) = (steps.count().max(1) as u64, profile.report(GroupBy::Name));
            let rows = report.rows().filter(|row| !is_collective(row.name()));
            rows.filter_map(|row| {
                Some((
                    row.name().to_owned(),
                    row.times(rounds.measure)?.self_total().as_nanos() as u64 / steps,
                ))
            })
            .collect()
        };
        let mut others: Vec<_> = self.profiles.iter().map(self_times).collect();
        let excess = others.remove(rank).into_iter().map(|(name, ns)| {
            (
                ns.saturating_sub(median(others.iter().map(|other| other.get(&name).copied().unwrap_or(0)))),
                name,
            )
        });
        excess.max().filter(|&(ns, _)| ns > 0)
    }
}

fn is_collective(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace('_', "");
    COLLECTIVES.iter().any(|collective| name.contains(collective))
}

fn steps(profile: &Profile, measure: Measure, is_round: impl Fn(&Entry) -> bool) -> Vec<Step> {
    let tree = Tree::new(profile);
    let step_of = tree.steps();
    let mut known = foldhash::HashMap::default();
    let mut is_collective = |name| *known.entry(name).or_insert_with(|| is_collective(name));

    // For each step, the time in collective spans and that in collective kernels. They overlap.
    let mut waiting: foldhash::HashMap<u32, [u64; 2]> = foldhash::HashMap::default();
    let mut inside = vec![false; profile.entries.len()];
    for (index, entry) in profile.entries.iter().enumerate().filter(|(_, entry)| !entry.is_step) {
        let covered = tree.parent(index).is_some_and(|parent| inside[parent]);
        inside[index] = covered || is_collective(entry.name());
        if let Some(time) = tree.time(index, measure).filter(|_| inside[index] && !covered) {
            add(&mut waiting.entry(step_of[index]).or_default()[0], time.total_ns);
        }
    }
    for (index, activity) in profile.activities.iter().enumerate() {
        if let Some(entry) =
            tree.launcher(index).filter(|_| activity.kind.is_work() && is_collective(&activity.name))
        {
            add(&mut waiting.entry(step_of[entry]).or_default()[1], activity.duration_ns);
        }
    }

    let step = |(entry, index): (&Entry, u32)| {
        let (start_ns, total_ns) = match entry.timed().filter(|_| measure == Measure::Gpu) {
            Some(gpu) => (gpu.start_ns, gpu.total_ns),
            None => (entry.host_start_ns, entry.host_ns),
        };
        let waiting_ns = waiting.get(&index).map_or(0, |[spans, kernels]| *spans.max(kernels));
        Step { start_ns, end_ns: start_ns.saturating_add(total_ns), total_ns, waiting_ns }
    };
    profile.entries.iter().zip(0..).filter(|(entry, _)| is_round(entry)).map(step).collect()
}

/// `values` is not empty.
fn median(values: impl Iterator<Item = u64>) -> u64 {
    percentile(&mut values.collect::<Vec<_>>(), 50)
}

impl Rounds<'_> {
    fn round(&self, n: usize) -> impl Iterator<Item = Step> {
        self.steps.iter().map(move |steps| steps[n])
    }

    /// For each rank, in how many rounds it was behind all others.
    fn times_behind(&self) -> Vec<usize> {
        let mut counts = vec![0; self.steps.len()];
        for n in 0..self.count {
            let mut own: Vec<_> = self.round(n).map(|step| step.own_ns()).zip(0..).collect();
            own.sort_unstable();
            if let [.., (next_ns, _), (last_ns, rank)] = own[..] {
                counts[rank] += usize::from(last_ns as f64 > next_ns as f64 * BEHIND);
            }
        }
        counts
    }

    fn straggler(&self) -> Option<usize> {
        self.times_behind().iter().position(|&behind| 3 * behind > 2 * self.count)
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rounds() {
            Some(rounds) => self.write_rounds(f, &rounds)?,
            None => writeln!(f, "The profiles share no step, so they cannot be compared.")?,
        }
        for profile in &self.profiles {
            profile
                .caveats()
                .iter()
                .try_for_each(|caveat| writeln!(f, "In {}: {caveat}", profile.process))?;
        }
        Ok(())
    }
}

impl Ranks {
    fn write_rounds(&self, f: &mut fmt::Formatter<'_>, rounds: &Rounds<'_>) -> fmt::Result {
        let first_starts: Vec<_> =
            (0..rounds.count).map(|n| rounds.round(n).map(|step| step.start_ns).min()).collect();
        let row = |((profile, steps), behind): ((&Profile, &Vec<Step>), usize)| {
            let typical = |pick: fn(&Step) -> u64| format_ns(median(steps.iter().map(pick)));
            let late =
                steps.iter().zip(&first_starts).map(|(step, first)| step.start_ns - first.unwrap_or(0));
            vec![
                profile.process.to_string(),
                format_ns(median(late)),
                typical(|step| step.total_ns),
                typical(|step| step.waiting_ns),
                typical(Step::own_ns),
                format!("{behind} of {}", rounds.count),
            ]
        };
        let rows: Vec<_> =
            self.profiles.iter().zip(&rounds.steps).zip(rounds.times_behind()).map(row).collect();
        Grid::write_fitted(
            f,
            &["Process", "Starts late", "Step", "Collectives", "Own work", "Behind in"],
            &rows,
        )?;
        let gaps = if rounds.measure == Measure::Gpu { ", which includes idle gaps" } else { "" };
        writeln!(f, "Medians over the step {}, in {}{gaps}.", Printable(rounds.name), rounds.measure)?;

        let Some(rank) = rounds.straggler() else {
            return writeln!(f, "No straggler: no rank is steadily behind the others.");
        };
        write!(f, "Straggler: {}.", self.profiles[rank].process)?;
        if let Some((excess_ns, name)) = self.cause(rank, rounds) {
            write!(
                f,
                " It spent {} a step more than the others in {} itself.",
                format_ns(excess_ns),
                Printable(&name)
            )?;
        }
        writeln!(f)
    }
}
