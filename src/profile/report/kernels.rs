//! What the rows of spans gain from their kernels and allocations.

use super::group::Groups;
use super::row::{Memory, Row};
use crate::profile::measure::{Tree, add};
use crate::profile::{Measure, Track};

/// Where the work under an entry ran.
#[derive(Clone, Copy, PartialEq)]
enum Streams {
    None,
    One((u32, u64)),
    Several,
}

impl Streams {
    fn of(track: &Track) -> Self {
        Self::One(track.key())
    }

    fn with(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, only) | (only, Self::None) => only,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

pub(super) fn add_idle_shares(tree: &Tree<'_>, groups: &Groups, rows: &mut [Row]) {
    let profile = tree.profile;
    if !(profile.has(Measure::Kernel) && profile.has(Measure::Gpu)) {
        return;
    }
    let mut streams = vec![Streams::None; profile.entries.len()];
    for (index, activity) in profile.activities.iter().enumerate() {
        if let Some(entry) = tree.launcher(index).filter(|_| activity.kind.is_work()) {
            streams[entry] = streams[entry].with(Streams::of(&activity.track));
        }
    }
    // GPU time and kernel time, while they can be compared.
    let mut sums = vec![Some((0, 0)); rows.len()];
    let repeats = tree.repeats(Measure::Gpu, |index| groups.of_entry[index]);
    for (index, entry) in profile.entries.iter().enumerate().rev() {
        if let Some(parent) = tree.parent(index) {
            streams[parent] = streams[parent].with(streams[index]);
        }
        let Some(gpu) = entry.timed().filter(|_| !repeats[index]) else { continue };
        let sum = &mut sums[groups.of_entry[index] as usize];
        sum.take_if(|_| streams[index].with(Streams::of(&gpu.track)) == Streams::Several);
        if let Some((gpu_ns, kernel_ns)) = sum {
            add(gpu_ns, gpu.total_ns);
            add(kernel_ns, tree.time(index, Measure::Kernel).unwrap_or_default().total_ns);
        }
    }
    for (row, sum) in rows.iter_mut().zip(sums) {
        let share = |(gpu_ns, kernel_ns): (u64, u64)| gpu_ns.saturating_sub(kernel_ns) as f64 / gpu_ns as f64;
        row.idle_share = sum.filter(|&(gpu_ns, _)| gpu_ns > 0).map(share);
    }
}

pub(super) fn add_memory(tree: &Tree<'_>, groups: &Groups, rows: &mut [Row]) {
    let profile = tree.profile;
    if profile.memory.is_none() {
        return;
    }
    let mut totals = vec![0i64; profile.entries.len()];
    let repeats = tree.repeats(Measure::Host, |index| groups.of_entry[index]);
    for (index, entry) in profile.entries.iter().enumerate().rev() {
        let own = profile.memory_of(entry).unwrap_or(0);
        let total = totals[index].saturating_add(own);
        if let Some(parent) = tree.parent(index) {
            totals[parent] = totals[parent].saturating_add(total);
        }
        let sum: &mut Memory = rows[groups.of_entry[index] as usize].memory.get_or_insert_default();
        sum.own = sum.own.saturating_add(own);
        sum.total = sum.total.saturating_add(if repeats[index] { 0 } else { total });
    }
}
