//! A job's ranks: their table, their straggler, and what made it slow.

use std::fmt;
use std::path::Path;

use foldhash::HashMap;

use super::rounds::{RankJudgement, RankStep, Rounds, Straggler, median};
use crate::error::{Error, Result};
use crate::profile::measure::{Tree, add};
use crate::profile::roles::Role;
use crate::profile::text::escape::Printable;
use crate::profile::text::format::format_ns;
use crate::profile::text::grid::Grid;
use crate::profile::text::short::{cut, plain_kernel};
use crate::profile::write::chrome;
use crate::profile::{Measure, Profile, Summary, write_whole};

/// The profiles of one job's processes. It prints how long each took over the steps, and names the straggler.
///
/// ```
/// use tracing_cuda::profile::{Profile, Ranks};
///
/// let rank = |rank: u32, load_us: u32| {
///     let trace = format!(
///         r#"{{"distributedInfo": {{"rank": {rank}}}, "traceEvents": [
///             {{"ph": "X", "name": "step", "ts": 0, "dur": 100}},
///             {{"ph": "X", "name": "all_reduce", "ts": {load_us}, "dur": {}}}]}}"#,
///         100 - load_us
///     );
///     Profile::read_all(trace.as_bytes(), "trace")
/// };
/// let ranks = Ranks::new([rank(0, 20)?, rank(1, 90)?].concat());
/// assert_eq!(ranks.straggler().unwrap().process().rank(), Some(1));
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ranks {
    profiles: Vec<Profile>,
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
        let rounds = Rounds::of(&self.profiles)
            .ok_or_else(|| Error::invalid_input("the profiles share no step to align them by"))?;
        let last_ends: Vec<_> =
            (0..rounds.count).map(|n| rounds.round(n).map(|step| step.end_ns).max()).collect();
        let early = |steps: &Vec<RankStep>| {
            median(steps.iter().zip(&last_ends).map(|(step, last)| last.unwrap_or(0) - step.end_ns))
        };
        let shifts: Vec<_> = rounds.steps.iter().map(early).collect();
        for (&member, shift_ns) in rounds.members.iter().zip(shifts).filter(|&(_, shift_ns)| shift_ns > 0) {
            let profile = &mut self.profiles[member];
            move_later(profile, shift_ns);
            profile.add_note(format!("Moved {} later to line up with the others.", format_ns(shift_ns)));
        }
        Ok(())
    }

    /// The rank that the others wait for in over two thirds of the steps.
    ///
    /// That is the one that spends clearly less time than the median rank in collectives with nothing to compute, or
    /// else the one whose own work takes 3% longer. With one or two steps, it has to be behind by a tenth of a step.
    ///
    /// Collectives are the spans and kernels with one of these in their name, ignoring case
    /// and `_`: `nccl`, `rccl`, `msccl`, `gloo`, `c10d::`, `allreduce`, `allgather`, `alltoall`, `reducescatter`,
    /// `crossdevicereduce`, `nvshmem` and `barrier`. The kernels of an experts' all-to-all, such as DeepEP's, count too.
    pub fn straggler(&self) -> Option<&Profile> {
        let rounds = Rounds::of(&self.profiles)?;
        Some(&self.profiles[rounds.members[rounds.judge().straggler?.rank]])
    }

    /// The [summary](Profile::summary) of the straggler, with that as its first finding, or else of the first
    /// rank that used a GPU. `None` without profiles.
    pub fn summary(&self) -> Option<Summary> {
        let rounds = Rounds::of(&self.profiles);
        let found = rounds.as_ref().and_then(|rounds| Some((rounds, rounds.judge().straggler?)));
        let shown = match &found {
            Some((rounds, found)) => rounds.members[found.rank],
            None => {
                self.profiles.iter().position(|profile| profile.main_measure() != Measure::Host).unwrap_or(0)
            }
        };
        let mut summary = self.profiles.get(shown)?.summary();
        let all = self.profiles.len();
        if let Some((rounds, found)) = found {
            let text = format!(
                "This is the slowest of {} ranks.{} {}",
                rounds.members.len(),
                self.cause(&found, rounds),
                delay(&found, rounds)
            );
            summary.add_straggler(found.behind_ns.saturating_mul(rounds.count as u64), text);
        } else if all > 1 {
            let outcome = if rounds.is_some() {
                "among which no straggler was found"
            } else {
                "which have no step to be compared by"
            };
            summary
                .add_note(format!("This is one of {all} processes, {outcome}. --process N shows another."));
        }
        Some(summary)
    }

    /// Saves one timeline of all processes, which [`Profile::read_all`] reads back. The file appears whole or
    /// not at all, and a path that ends in `.gz` is compressed.
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        write_whole(path.as_ref(), |out| chrome::write(&self.profiles.iter().collect::<Vec<_>>(), out))
    }

    /// A sentence on the kernel or span whose time on the straggler is furthest above that on the others, if that
    /// explains a good part of the delay.
    fn cause(&self, straggler: &Straggler, rounds: &Rounds) -> String {
        let excess = |measure| {
            let ranks = rounds.members.iter().zip(&rounds.steps);
            let mut others: Vec<_> =
                ranks.map(|(&n, steps)| self_times(&self.profiles[n], measure, steps)).collect();
            let excess = others.remove(straggler.rank).into_iter().map(|(place, ns)| {
                let theirs = median(others.iter().map(|times| times.get(&place).copied().unwrap_or(0)));
                (ns.saturating_sub(theirs) / rounds.count as u64, place)
            });
            // While a backward pass is slow on its own thread, a span on the thread of the steps waits for it.
            let is_cause =
                |ns: u64, place: TimeSpentIn<'_>| place.is_on_other_thread && ns > straggler.behind_ns / 2;
            let (ns, place) = excess.max_by_key(|&(ns, place)| (is_cause(ns, place), ns, place.name))?;
            (ns > straggler.behind_ns / 4).then_some((ns, place.name))
        };
        // A slow kernel also lengthens the span that waits for it, so kernels are asked first.
        let place = match (excess(Measure::Kernel), excess(rounds.measure)) {
            (Some((ns, kernel)), span) if span.is_none() || ns > straggler.behind_ns / 2 => {
                Some((ns, format!("the kernel {}", cut(&Printable(&plain_kernel(kernel)).to_string(), 60))))
            }
            (_, span) => span.map(|(ns, span)| (ns, format!("{} itself", Printable(span)))),
        };
        let sentence =
            |(ns, place)| format!(" It spent {} a step more than the others in {place}.", format_ns(ns));
        place.map(sentence).unwrap_or_default()
    }
}

fn move_later(profile: &mut Profile, shift_ns: u64) {
    let shift = |ns: &mut u64| *ns = ns.saturating_add(shift_ns).min(i64::MAX as u64);
    for entry in &mut profile.entries {
        shift(&mut entry.host_start_ns);
        if let Ok(gpu) = &mut entry.gpu {
            shift(&mut gpu.start_ns);
        }
    }
    for activity in &mut profile.activities {
        shift(&mut activity.start_ns);
        if let Some(launch_ns) = &mut activity.launch_ns {
            shift(launch_ns);
        }
    }
    for level in &mut profile.pool.levels {
        shift(&mut level.at_ns);
    }
    for wait in &mut profile.waits {
        shift(&mut wait.start_ns);
    }
}

/// A kernel or, for another measure than kernel time, a span.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TimeSpentIn<'a> {
    name: &'a str,
    /// It is a span, and not on the thread of the steps.
    is_on_other_thread: bool,
}

/// The self times during `steps`. What only waits for others is left out.
fn self_times<'a>(
    profile: &'a Profile,
    measure: Measure,
    steps: &[RankStep],
) -> HashMap<TimeSpentIn<'a>, u64> {
    let (tree, mut times) = (Tree::new(profile), HashMap::default());
    let period = steps[0].period.0..steps[steps.len() - 1].period.1;
    if measure == Measure::Kernel {
        for (index, activity) in profile.work() {
            if period.contains(&tree.launch_ns(index)) && !profile.work_roles[index].is_communication() {
                let place = TimeSpentIn { name: &activity.name, is_on_other_thread: false };
                add(times.entry(place).or_default(), activity.duration_ns);
            }
        }
        return times;
    }
    for (index, (entry, &role)) in profile.entries.iter().zip(&profile.roles).enumerate() {
        let waits = role == Role::Collective || matches!(role, Role::Call(call) if call.always_waits());
        if period.contains(&entry.host_start_ns) && !waits {
            let is_on_other_thread = steps[0].thread.is_some_and(|thread| thread != entry.thread.id);
            let place = TimeSpentIn { name: entry.name(), is_on_other_thread };
            add(times.entry(place).or_default(), tree.time(index, measure).map_or(0, |time| time.self_ns));
        }
    }
    times
}

fn delay(straggler: &Straggler, rounds: &Rounds) -> String {
    let step_ns =
        median(rounds.steps[straggler.rank].iter().map(RankStep::total_ns)).max(straggler.behind_ns);
    let (delay, percent) =
        (format_ns(straggler.behind_ns), straggler.behind_ns as f64 * 100.0 / step_ns.max(1) as f64);
    match straggler.shown_by_collectives {
        true => format!("The others waited {delay} a step for it, which is {percent:.0}% of a step."),
        false => format!(
            "Its own work takes {delay} a step longer ({percent:.0}%); no collective shows the others waiting."
        ),
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Rounds::of(&self.profiles) {
            Some(rounds) => self.write_rounds(f, &rounds)?,
            None => writeln!(f, "The profiles share no step, so they cannot be compared.")?,
        }
        for profile in &self.profiles {
            for caveat in profile.caveats() {
                writeln!(f, "In {}: {caveat}", profile.process)?;
            }
        }
        Ok(())
    }
}

impl Ranks {
    fn write_rounds(&self, f: &mut fmt::Formatter<'_>, rounds: &Rounds) -> fmt::Result {
        let RankJudgement { straggler, times_behind } = rounds.judge();
        let first_starts: Vec<_> =
            (0..rounds.count).map(|n| rounds.round(n).map(|step| step.start_ns).min()).collect();
        let row = |(rank, steps): (usize, &Vec<RankStep>)| {
            let typical = |pick: fn(&RankStep) -> u64| format_ns(median(steps.iter().map(pick)));
            let late =
                steps.iter().zip(&first_starts).map(|(step, first)| step.start_ns - first.unwrap_or(0));
            vec![
                self.profiles[rounds.members[rank]].process.to_string(),
                format_ns(median(late)),
                typical(RankStep::total_ns),
                typical(RankStep::collectives_ns),
                typical(RankStep::own_ns),
                format!("{} of {}", times_behind[rank], rounds.count),
            ]
        };
        let rows: Vec<_> = rounds.steps.iter().enumerate().map(row).collect();
        Grid::write_fitted(
            f,
            &["Process", "Starts late", "Step", "Collectives", "Own work", "Behind in"],
            &rows,
        )?;
        let time = match rounds.measure {
            Measure::Gpu => "GPU time, which includes idle gaps",
            _ if self.profiles.iter().any(|profile| profile.has(Measure::Kernel)) => {
                "host time or that of its kernels"
            }
            _ => "host time",
        };
        let paired = if rounds.by_number { ", paired by number" } else { "" };
        match &rounds.name {
            Some(name) => writeln!(f, "Medians over the step {}{paired}, in {time}.", Printable(name))?,
            None => writeln!(f, "The profiles share no step, so each whole run counts as one.")?,
        }

        for (_, profile) in self.profiles.iter().enumerate().filter(|(n, _)| !rounds.members.contains(n)) {
            writeln!(f, "Left out, since it has no GPU work: {}.", profile.process)?;
        }

        let Some(straggler) = straggler else {
            return writeln!(f, "No straggler: no rank is steadily behind the others.");
        };
        writeln!(
            f,
            "Straggler: {}.{}",
            self.profiles[rounds.members[straggler.rank]].process,
            self.cause(&straggler, rounds)
        )?;
        writeln!(f, "{}", delay(&straggler, rounds))
    }
}
