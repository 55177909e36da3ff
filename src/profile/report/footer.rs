//! What a table's times mean, and what is missing from them.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

use super::Report;
use super::row::NOISE_FLOOR_NS;

use crate::profile::intervals::Intervals;
use crate::profile::measure::Tree;
use crate::profile::roles::Role;
use crate::profile::steps::{StepKind, Steps};
use crate::profile::text::escape::Printable;
use crate::profile::text::format::{self, count_entries, format_ns};
use crate::profile::verdict::{Bound, Diagnosis, step_verdicts};
use crate::profile::{Entry, Measure, Profile, Untimed, UntimedCounts};

/// The most step or span names that the footer lists.
const MAX_NAMES: usize = 5;

/// How much a table shows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TableDetail {
    /// PyTorch's columns, and only those others without which they would mislead.
    PyTorch,
    Full,
}

impl Report<'_> {
    pub(super) fn write_footer(&self, f: &mut Formatter<'_>, detail: TableDetail) -> fmt::Result {
        let meaning = match self.measure {
            Measure::Gpu => "GPU time (the CUDA columns) is elapsed stream time: it includes idle gaps.",
            Measure::Kernel => {
                "The CUDA columns are kernel time: summed kernels, copies and fills, without gaps."
            }
            Measure::Host if self.rows.is_empty() => "The profile is empty: it holds no entry of any span.",
            Measure::Host => "Host times only: nothing was timed on a GPU.",
        };
        writeln!(f, "{meaning}")?;
        if self.rows().any(|row| row.activity.is_some_and(|kind| !kind.is_work())) {
            writeln!(
                f,
                "A range drawn over the GPU's work has a row too. It includes gaps, and is in no total."
            )?;
        }
        self.write_kernels(f)?;
        write_verdicts(f, self.profile)?;
        write_waits(f, self.profile)?;
        self.write_noise(f, detail)?;
        for caveat in self.profile.caveats() {
            writeln!(f, "{caveat}")?;
        }
        Ok(())
    }

    fn write_kernels(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let work = self.profile.work().map(|(_, activity)| activity);
        let all = work.clone().count();
        if all == 0 {
            return Ok(());
        }
        if self.measure == Measure::Gpu {
            writeln!(
                f,
                "Kernel time, and a kernel's own row, have no gaps. Idle % is the rest of the GPU time."
            )?;
        }
        let ids: foldhash::HashSet<_> = self.profile.entries.iter().map(|entry| entry.id).collect();
        let tied = work.clone().filter(|activity| activity.entry.is_some_and(|id| ids.contains(&id))).count();
        let total_ns = work.clone().fold(0, |sum: u64, activity| sum.saturating_add(activity.duration_ns));
        // Rounded down, so that 100% means all.
        let share = (tied * 10_000 / all) as f64 / 100.0;
        let total = format_ns(total_ns);
        writeln!(
            f,
            "Kernels, copies and fills: {total} in all; {tied} of {all} ({share:.2}%) tied to a span here."
        )?;
        let busy_ns = work.map(|activity| activity.interval()).collect::<Intervals>().total_ns();
        if busy_ns < total_ns {
            writeln!(f, "Some of them overlapped: at least one was running for {}.", format_ns(busy_ns))?;
        }
        if self.profile.roles.contains(&Role::InGraph) {
            writeln!(
                f,
                "Spans inside replayed graphs have a call for each replay, and no host time. Recording widens the gaps in them."
            )?;
        }
        Ok(())
    }

    fn write_noise(&self, f: &mut Formatter<'_>, detail: TableDetail) -> fmt::Result {
        let noisy: Vec<_> = self.rows().filter(|row| row.near_noise_floor()).collect();
        if noisy.is_empty() {
            return Ok(());
        }
        write!(
            f,
            "Near the noise floor (under {}us a call, of which events add up to 5us): ",
            NOISE_FLOOR_NS / 1000
        )?;
        if detail == TableDetail::Full {
            return writeln!(f, "marked ~.");
        }
        let names: Vec<_> =
            noisy.iter().take(MAX_NAMES).map(|row| Printable(row.name()).to_string()).collect();
        match noisy.len() - names.len() {
            0 => writeln!(f, "{}.", names.join(", ")),
            more => writeln!(f, "{} and {more} more.", names.join(", ")),
        }
    }
}

/// The summary's verdict if there are kernel records, and a line for each of a recording's longest kinds of step.
fn write_verdicts(f: &mut Formatter<'_>, profile: &Profile) -> fmt::Result {
    if profile.work().next().is_some() {
        let tree = Tree::new(profile);
        let kind = StepKind::of(&[&tree]);
        let verdict = Diagnosis::of(&Steps::new(&tree, &kind)).bound.label();
        writeln!(f, "Verdict: {verdict}. The summary gives the reasons.")?;
    }
    // Another profiler's outermost slices are operators more often than steps.
    if profile.entries.iter().all(|entry| entry.untimed() == Some(Untimed::Imported)) {
        return Ok(());
    }
    let mut steps: foldhash::HashMap<&str, (u128, BTreeMap<Bound, u64>)> = Default::default();
    for (step, bound) in step_verdicts(profile) {
        if step.timed().is_some() || bound != Bound::CannotTell {
            let (time_ns, counts) = steps.entry(step.name()).or_default();
            *time_ns += u128::from(step.timed().map_or(step.host_ns, |gpu| gpu.total_ns));
            *counts.entry(bound).or_default() += 1;
        }
    }
    let mut steps: Vec<_> = steps.into_iter().collect();
    steps.sort_unstable_by_key(|&(name, (time_ns, _))| (std::cmp::Reverse(time_ns), name));
    for (name, (_, counts)) in steps.into_iter().take(MAX_NAMES) {
        let all: u64 = counts.values().sum();
        let part = |(bound, count): (Bound, u64)| {
            let meaning = match bound {
                Bound::Host => " (the GPU was waiting for the host)",
                Bound::CannotTell => " what held it up",
                _ => "",
            };
            format!("{}{meaning} in {count} of {all}", bound.label())
        };
        writeln!(
            f,
            "Step {}: {}.",
            Printable(name),
            counts.into_iter().map(part).collect::<Vec<_>>().join("; ")
        )?;
    }
    Ok(())
}

/// A line for each of the spans and calls in which the host waited longest.
fn write_waits(f: &mut Formatter<'_>, profile: &Profile) -> fmt::Result {
    let mut sums: foldhash::HashMap<(&str, &str), (u64, u64)> = Default::default();
    // In an imported trace these calls have rows of their own.
    for entry in profile.entries.iter().filter(|entry| entry.untimed() != Some(Untimed::Imported)) {
        for wait in profile.waits_of(entry) {
            let (total_ns, count) = sums.entry((entry.name(), &wait.call)).or_default();
            *total_ns = total_ns.saturating_add(wait.duration_ns);
            *count += 1;
        }
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_unstable_by_key(|&(names, (total_ns, _))| (std::cmp::Reverse(total_ns), names));
    for &((span, call), (total_ns, count)) in sums.iter().take(MAX_NAMES) {
        let (span, call, total) = (Printable(span), Printable(call), format_ns(total_ns));
        writeln!(f, "The host waited in {span}: {total} in {} of {call}.", format::count(count, "call"))?;
    }
    if sums.len() > MAX_NAMES {
        writeln!(f, "The host waited, for less time, in {} more places.", sums.len() - MAX_NAMES)?;
    }
    Ok(())
}

impl Profile {
    /// What is missing from the profile and why, a sentence each, as at the foot of its table.
    pub fn caveats(&self) -> Vec<String> {
        let mut untimed = UntimedCounts::default();
        for reason in self.entries.iter().filter_map(Entry::untimed) {
            untimed.add(reason, 1);
        }
        let coverage = &self.coverage;
        let mut caveats = Vec::new();
        let mut say = |what: &str, count: u64, why: &dyn fmt::Display| {
            caveats.extend((count > 0).then(|| format!("{what}: {} ({why}).", count_entries(count))));
        };
        for (reason, count) in untimed.iter() {
            match reason {
                Untimed::Imported | Untimed::InGraph => {}
                Untimed::Pending => say("Still pending", count, &reason),
                _ => say("Left untimed", count, &reason),
            }
        }
        for (reason, count) in coverage.lost.iter() {
            say("Entirely dropped", count, &reason);
        }
        say("Entirely dropped", coverage.over_limit, &"the recording had reached its memory limit");
        say("Still open", coverage.open, &"not exited when the profile ended, so left out");
        caveats.extend(self.seem_streams_empty().then(|| crate::model::EMPTY_STREAM.into()));
        caveats.extend(coverage.notes.iter().map(|note| Printable(note).to_string()));
        caveats
    }
}
