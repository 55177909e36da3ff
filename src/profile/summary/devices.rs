//! Where each device's time went. Every instant counts once: as compute, communication, copies or idle, in that order.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use crate::profile::intervals::Intervals;
use crate::profile::names::Collectives;
use crate::profile::{ActivityKind, Entry, Profile};

#[derive(Clone, Debug, Serialize)]
pub(super) struct Device {
    pub(super) index: u32,
    pub(super) name: String,
    /// From the start of its first work to the end of its last. With events alone, the time inside timed spans.
    pub(super) time_ns: u64,
    /// `None` with events alone.
    #[serde(flatten)]
    pub(super) split: Option<Split>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Split {
    pub(super) busy_ns: u64,
    pub(super) compute_ns: u64,
    /// Copies and fills while no kernel ran.
    pub(super) copies_ns: u64,
    /// Collectives while no other kernel ran.
    pub(super) communication_ns: u64,
    /// Collectives during compute, which cost no time of their own.
    pub(super) hidden_communication_ns: u64,
    pub(super) idle_ns: u64,
}

#[derive(Default)]
struct Work<'a> {
    name: &'a str,
    compute: Vec<Range<u64>>,
    communication: Vec<Range<u64>>,
    copies: Vec<Range<u64>>,
}

/// The devices by index and, if there are kernel records, how long any of them was busy.
pub(super) fn of(profile: &Profile) -> (Vec<Device>, Option<u64>) {
    let mut work: BTreeMap<u32, Work<'_>> = BTreeMap::new();
    let mut collectives = Collectives::default();
    for (_, activity) in profile.work() {
        let work = work.entry(activity.track.device_index).or_default();
        work.name = &activity.track.device_name;
        let ranges = match activity.kind {
            ActivityKind::Kernel if collectives.contains(&activity.name) => &mut work.communication,
            ActivityKind::Kernel => &mut work.compute,
            _ => &mut work.copies,
        };
        ranges.push(activity.interval());
    }
    if work.is_empty() {
        return (timed_by_events(profile), None);
    }

    let (mut devices, mut all) = (Vec::new(), Vec::new());
    for (index, work) in work {
        let [compute, communication] = [work.compute, work.communication].map(Intervals::from_iter);
        let kernels: Intervals = compute.iter().chain(communication.iter()).collect();
        let busy: Intervals = kernels.iter().chain(work.copies).collect();
        let split = Split {
            busy_ns: busy.total_ns(),
            compute_ns: compute.total_ns(),
            copies_ns: busy.total_ns() - kernels.total_ns(),
            communication_ns: kernels.total_ns() - compute.total_ns(),
            hidden_communication_ns: communication.overlap_ns(&compute),
            idle_ns: busy.gaps().map(|gap| gap.end - gap.start).sum(),
        };
        let time_ns = split.busy_ns + split.idle_ns;
        devices.push(Device { index, name: work.name.to_owned(), time_ns, split: Some(split) });
        all.extend(busy.iter());
    }
    (devices, Some(Intervals::from_iter(all).total_ns()))
}

fn timed_by_events(profile: &Profile) -> Vec<Device> {
    let mut devices: BTreeMap<u32, (&str, Vec<Range<u64>>)> = BTreeMap::new();
    for gpu in profile.entries.iter().filter_map(Entry::timed) {
        let (_, ranges) =
            devices.entry(gpu.track.device_index).or_insert((&gpu.track.device_name, Vec::new()));
        // Most entries lie inside the one kept before them.
        if ranges.last().is_none_or(|last| gpu.start_ns < last.start || last.end < gpu.end_ns()) {
            ranges.push(gpu.start_ns..gpu.end_ns());
        }
    }
    let device = |(index, (name, ranges)): (u32, (&str, Vec<_>))| Device {
        index,
        name: name.to_owned(),
        time_ns: Intervals::from_iter(ranges).total_ns(),
        split: None,
    };
    devices.into_iter().map(device).collect()
}
