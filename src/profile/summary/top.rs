//! The few names that have the most time. Shares are of all names' time, listed or not.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::data::TopRow;
use crate::profile::measure::add;
use crate::profile::steps::Steps;
use crate::profile::text::format::share;
use crate::profile::{Measure, Profile};

const LISTED: usize = 5;
pub(super) const OUTSIDE_SPANS: &str = "(outside any span)";
pub(super) const NO_LAUNCH: &str = "(not known: the launch is not in the trace)";

/// A time and a count for each name.
#[derive(Default)]
pub(super) struct SumsByName<'a>(HashMap<&'a str, (u64, u64)>);

impl<'a> SumsByName<'a> {
    pub(super) fn add(&mut self, name: &'a str, ns: u64) {
        let (total_ns, total_count) = self.0.entry(name).or_default();
        add(total_ns, ns);
        *total_count += 1;
    }

    pub(super) fn top(&self, listed: usize) -> Vec<TopRow> {
        let all_ns = self.0.values().fold(0, |sum: u64, &(ns, _)| sum.saturating_add(ns));
        let mut sums: Vec<_> =
            self.0.iter().map(|(&name, &sums)| (name, sums)).filter(|&(_, (ns, _))| ns > 0).collect();
        sums.sort_unstable_by_key(|&(name, (ns, _))| (Reverse(ns), name));
        let top = |(name, (ns, count)): (&str, _)| TopRow {
            name: name.to_owned(),
            ns,
            share: share(ns, all_ns),
            count,
        };
        sums.into_iter().take(listed).map(top).collect()
    }
}

/// The spans with the most self time. Work that hangs from its launch call counts for the span around that call.
pub(super) fn spans(steps: &Steps<'_>, measure: Measure) -> Vec<TopRow> {
    let (tree, profile, mut sums) = (steps.tree, steps.tree.profile, SumsByName::default());
    let self_ns = |index| tree.time(index, measure).map_or(0, |time| time.self_ns);
    let (mut times_ns, mut outside) = (vec![0; profile.entries.len()], Vec::new());
    for index in (0..profile.entries.len()).rev() {
        let ns = self_ns(index).saturating_add(times_ns[index]);
        if measure != Measure::Kernel || !profile.roles[index].is_call() {
            sums.add(steps.row_name(index), ns);
        } else if let Some(parent) = tree.parent(index) {
            add(&mut times_ns[parent], ns);
        } else if ns > 0 {
            outside.push(ns);
        }
    }
    // With no span that holds any work, the list would say nothing.
    if sums.top(1).is_empty() {
        return Vec::new();
    }
    for ns in outside {
        sums.add(OUTSIDE_SPANS, ns);
    }
    for (_, work) in profile.work().filter(|&(index, _)| tree.launcher(index).is_none()) {
        sums.add(if work.launch_ns.is_some() { OUTSIDE_SPANS } else { NO_LAUNCH }, work.duration_ns);
    }
    sums.top(LISTED)
}

pub(super) fn kernels(profile: &Profile) -> Vec<TopRow> {
    let mut sums = SumsByName::default();
    for (_, activity) in profile.work() {
        sums.add(&activity.name, activity.duration_ns);
    }
    sums.top(LISTED)
}
