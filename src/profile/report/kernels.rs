//! Each row's busy time, idle share and memory. Work that overlaps counts once, and what cannot be known is left out.

use super::group::Groups;
use super::row::{MemorySum, NOISE_FLOOR_NS, Row};
use crate::profile::measure::{Measure, Tree, add};

/// Where the work under an entry ran.
#[derive(Clone, Copy, PartialEq)]
enum StreamsUsed {
    None,
    One((u32, u64)),
    Several,
}

impl StreamsUsed {
    fn with(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, only) | (only, Self::None) => only,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

pub(super) fn add_busy_and_idle(tree: &Tree<'_>, groups: &Groups, rows: &mut [Row]) {
    let Some(busy_ns) = busy_times(tree) else { return };
    let repeats = tree.repeats(Measure::Kernel, |index| groups.of_entry[index]);
    for (index, &busy_ns) in busy_ns.iter().enumerate().filter(|&(index, _)| !repeats[index]) {
        add(rows[groups.of_entry[index] as usize].busy_ns.get_or_insert(0), busy_ns);
    }
    if tree.profile.has(Measure::Gpu) {
        add_idle_shares(tree, groups, &busy_ns, rows);
    }
}

/// For each entry, the length of the union of its own and its descendants' work.
///
/// `None` without kernels, or if so much overlaps so deep down that this would take more than about a second.
fn busy_times(tree: &Tree<'_>) -> Option<Vec<u64>> {
    const MAX_VISITS: u32 = 200_000_000;
    let profile = tree.profile;
    let totals = (0..profile.entries.len()).map(|entry| Some(tree.time(entry, Measure::Kernel)?.total_ns));
    let mut busy_ns: Vec<u64> = totals.collect::<Option<_>>()?;
    let mut work = profile
        .work()
        .filter_map(|(index, activity)| Some((tree.launcher(index)?, activity.interval())))
        .peekable();
    // Work comes in the order of starting, so the latest end so far tells how much of the next is covered already.
    let (mut ends_ns, mut latest_end_ns, mut visits) = (vec![0u64; busy_ns.len()], 0, 0..MAX_VISITS);
    while let Some((launcher, ran)) = work.next() {
        let overlaps = ran.start < latest_end_ns || work.peek().is_some_and(|(_, next)| next.start < ran.end);
        latest_end_ns = latest_end_ns.max(ran.end);
        for entry in std::iter::successors(overlaps.then_some(launcher), |&entry| tree.parent(entry)) {
            visits.next()?;
            let covered_ns = ends_ns[entry].min(ran.end).saturating_sub(ran.start);
            busy_ns[entry] = busy_ns[entry].saturating_sub(covered_ns);
            ends_ns[entry] = ends_ns[entry].max(ran.end);
        }
    }
    Some(busy_ns)
}

fn add_idle_shares(tree: &Tree<'_>, groups: &Groups, busy_ns: &[u64], rows: &mut [Row]) {
    #[derive(Clone, Copy, Default)]
    struct IdleSums {
        gpu_ns: u64,
        busy_ns: u64,
        /// Work ran on another stream than the timed one, so the two times cannot be compared.
        has_other_stream: bool,
    }

    let profile = tree.profile;
    let mut streams = vec![StreamsUsed::None; profile.entries.len()];
    for (index, activity) in profile.work() {
        if let Some(entry) = tree.launcher(index).filter(|_| !activity.in_graph) {
            streams[entry] = streams[entry].with(StreamsUsed::One(activity.track.key()));
        }
    }
    let mut sums = vec![IdleSums::default(); rows.len()];
    let repeats = tree.repeats(Measure::Gpu, |index| groups.of_entry[index]);
    for (index, entry) in profile.entries.iter().enumerate().rev() {
        if let Some(parent) = tree.parent(index) {
            streams[parent] = streams[parent].with(streams[index]);
        }
        let Some(gpu) = entry.timed().filter(|_| !repeats[index]) else { continue };
        let sums = &mut sums[groups.of_entry[index] as usize];
        sums.has_other_stream |=
            streams[index].with(StreamsUsed::One(gpu.track.key())) == StreamsUsed::Several;
        // A graph's records do not tell which stream it was launched on, but its length does.
        sums.has_other_stream |= busy_ns[index] / 2 > gpu.total_ns.saturating_add(NOISE_FLOOR_NS);
        add(&mut sums.gpu_ns, gpu.total_ns);
        add(&mut sums.busy_ns, busy_ns[index]);
    }
    for (row, IdleSums { gpu_ns, busy_ns, has_other_stream }) in rows.iter_mut().zip(sums) {
        if gpu_ns > 0 && !has_other_stream {
            row.idle_share = Some(gpu_ns.saturating_sub(busy_ns) as f64 / gpu_ns as f64);
        }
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
        let sum: &mut MemorySum = rows[groups.of_entry[index] as usize].memory.get_or_insert_default();
        sum.own = sum.own.saturating_add(own);
        sum.total = sum.total.saturating_add(if repeats[index] { 0 } else { total });
    }
}
