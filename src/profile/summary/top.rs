//! The few names that have the most time. Shares are of all names' time, listed or not.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::Serialize;

use super::share;
use crate::profile::measure::{Tree, add};
use crate::profile::{Measure, Profile};

const LISTED: usize = 5;
pub(super) const OUTSIDE_SPANS: &str = "(outside any span)";

#[derive(Clone, Debug, Serialize)]
pub(super) struct Top {
    pub(super) name: String,
    pub(super) ns: u64,
    /// From 0 to 1.
    pub(super) share: f64,
    /// Calls or, for idle time, gaps.
    pub(super) count: u64,
}

/// A time and a count for each name.
#[derive(Default)]
pub(super) struct Sums<'a>(HashMap<&'a str, (u64, u64)>);

impl<'a> Sums<'a> {
    pub(super) fn add(&mut self, name: &'a str, ns: u64, count: u64) {
        let (total_ns, total_count) = self.0.entry(name).or_default();
        add(total_ns, ns);
        *total_count += count;
    }

    pub(super) fn top(self, listed: usize) -> Vec<Top> {
        let all_ns = self.0.values().fold(0, |sum: u64, &(ns, _)| sum.saturating_add(ns));
        let mut sums: Vec<_> = self.0.into_iter().filter(|&(_, (ns, _))| ns > 0).collect();
        sums.sort_unstable_by_key(|&(name, (ns, _))| (Reverse(ns), name));
        let top = |(name, (ns, count)): (&str, _)| Top {
            name: name.to_owned(),
            ns,
            share: share(ns, all_ns),
            count,
        };
        sums.into_iter().take(listed).map(top).collect()
    }
}

/// By self time.
pub(super) fn spans(tree: &Tree<'_>, measure: Measure) -> Vec<Top> {
    let (profile, mut sums) = (tree.profile, Sums::default());
    for (index, entry) in profile.entries.iter().enumerate() {
        sums.add(entry.name(), tree.time(index, measure).map_or(0, |time| time.self_ns), 1);
    }
    for (index, activity) in profile.work() {
        if tree.launcher(index).is_none() && !profile.entries.is_empty() {
            sums.add(OUTSIDE_SPANS, activity.duration_ns, 1);
        }
    }
    sums.top(LISTED)
}

pub(super) fn kernels(profile: &Profile) -> Vec<Top> {
    let mut sums = Sums::default();
    for (_, activity) in profile.work() {
        sums.add(&activity.name, activity.duration_ns, 1);
    }
    sums.top(LISTED)
}
