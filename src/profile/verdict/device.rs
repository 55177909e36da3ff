//! One device's time, sorted into its work and the gaps in that.
//!
//! A gap is put down to the host only if the work that ended it had not been launched when the gap began, only until
//! that work was launched, and only if no kernel without a record could have been running.

use std::collections::BTreeMap;
use std::ops::Range;

use super::rule::TimeSplit;
use crate::profile::intervals::Intervals;
use crate::profile::launches::Launches;
use crate::profile::measure::Tree;
use crate::profile::roles::WorkRole;

/// A GPU takes up to this long between two queued kernels, so a shorter gap is no wait for anything else.
const BETWEEN_KERNELS_NS: u64 = 20_000;
/// Work that has not started this long after its launch call returned is waiting for something other than the host.
const HELD_UP_NS: u64 = 1_000_000;

/// Why a device had nothing to run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GapCause {
    /// The host had not launched the next work yet. This has the thread that launched it, if that is known.
    Host(Option<u64>),
    /// The next work had been launched.
    Queued,
    /// The profile lacks the launch of the next work.
    NoLaunch,
    /// A kernel that has no record may have been running.
    NoRecord,
}

pub(crate) struct DeviceTime<'a> {
    pub(crate) index: u32,
    pub(crate) name: &'a str,
    /// From the start of the device's first work to the end of its last.
    pub(crate) window: Range<u64>,
    /// The gaps inside `window`, in order.
    pub(crate) gaps: Vec<(Range<u64>, GapCause)>,
    pub(crate) busy: Intervals,
    pub(crate) compute: Intervals,
    pub(crate) communication: Intervals,
    kernels: Intervals,
    /// The gaps by their parts in a [`TimeSplit`]. They include the time before and after `window`.
    late: Intervals,
    blocked: Intervals,
    unknown: Intervals,
}

impl<'a> DeviceTime<'a> {
    /// Each device that has kernel records, by index.
    pub(crate) fn all(tree: &Tree<'a>, launches: &Launches) -> Vec<Self> {
        let mut devices: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
        for (index, activity) in tree.profile.work() {
            devices.entry(activity.track.device_index).or_default().push(index);
        }
        devices.into_values().map(|work| Self::new(tree, launches, &work)).collect()
    }

    /// `work` has the positions of the device's activities, and is not empty.
    fn new(tree: &Tree<'a>, launches: &Launches, work: &[usize]) -> Self {
        let profile = tree.profile;
        let with_role = |test: fn(WorkRole) -> bool| -> Intervals {
            let chosen = work.iter().filter(|&&index| test(profile.work_roles[index]));
            chosen.map(|&index| profile.activities[index].interval()).collect()
        };
        let compute = with_role(|role| role == WorkRole::Compute);
        let communication = with_role(WorkRole::is_communication);

        let (mut gaps, mut end_ns, mut last_launch_ns) = (Vec::new(), 0, 0);
        for &index in work {
            let ran = profile.activities[index].interval();
            if ran.start > end_ns {
                explain(tree, launches, Some(index), end_ns..ran.start, last_launch_ns, &mut gaps);
            }
            end_ns = end_ns.max(ran.end);
            last_launch_ns = last_launch_ns.max(profile.activities[index].launch_ns.unwrap_or(0));
        }
        explain(tree, launches, None, end_ns..u64::MAX, last_launch_ns, &mut gaps);
        let with_cause = |test: fn(GapCause, u64) -> bool| -> Intervals {
            gaps.iter()
                .filter(|(gap, cause)| test(*cause, gap.end - gap.start))
                .map(|(gap, _)| gap.clone())
                .collect()
        };
        let late = with_cause(|cause, _| matches!(cause, GapCause::Host(_)));
        let blocked = with_cause(|cause, ns| cause == GapCause::Queued && ns > BETWEEN_KERNELS_NS);
        let unknown = with_cause(|cause, _| matches!(cause, GapCause::NoLaunch | GapCause::NoRecord));

        let first = &profile.activities[work[0]];
        let window = first.start_ns..end_ns;
        gaps.retain(|(gap, _)| window.contains(&gap.start));
        Self {
            index: first.track.device_index,
            name: &first.track.device_name,
            window,
            gaps,
            busy: with_role(|_| true),
            kernels: compute.iter().chain(communication.iter()).collect(),
            compute,
            communication,
            late,
            blocked,
            unknown,
        }
    }

    /// Where the device's time went during `time`.
    pub(crate) fn split(&self, time: Range<u64>) -> TimeSplit {
        let time = time.start..time.end.max(time.start);
        let within = |intervals: &Intervals| intervals.within_ns(time.clone());
        TimeSplit {
            all_ns: time.end - time.start,
            compute_ns: within(&self.compute),
            communication_ns: within(&self.kernels) - within(&self.compute),
            copies_ns: within(&self.busy) - within(&self.kernels),
            late_ns: within(&self.late),
            blocked_ns: within(&self.blocked),
            unknown_ns: within(&self.unknown),
        }
    }
}

/// Adds `gap` to `gaps`, in several parts if it has several causes. `next` is the activity that ended the gap, and
/// `last_launch_ns` is the latest launch of the work that ran before it.
fn explain(
    tree: &Tree<'_>,
    launches: &Launches,
    next: Option<usize>,
    gap: Range<u64>,
    last_launch_ns: u64,
    gaps: &mut Vec<(Range<u64>, GapCause)>,
) {
    let profile = tree.profile;
    let launcher = next.and_then(|next| tree.launcher(next)).map(|entry| &profile.entries[entry]);
    let host = GapCause::Host(launcher.map(|entry| entry.thread.id));
    let queued_ns = match next {
        Some(next) => profile.activities[next].queued_ns().or(launcher.map(|entry| entry.host_end_ns())),
        None => Some(u64::MAX),
    };
    // A kernel with no record could have run here if it was launched between the work on either side of the gap.
    let lost = &launches.lost_ns[launches.lost_ns.partition_point(|&at_ns| at_ns <= last_launch_ns)..];
    let next_launch_ns = next.and_then(|next| profile.activities[next].launch_ns).unwrap_or(u64::MAX);
    let known_until_ns = match lost.first() {
        _ if profile.coverage.lacks_kernels => gap.start,
        Some(&lost_ns) if lost_ns < next_launch_ns => lost_ns.clamp(gap.start, gap.end),
        _ => gap.end,
    };

    let mut add = |part: Range<u64>, cause| {
        if !part.is_empty() {
            gaps.push((part, cause));
        }
    };
    let known = gap.start..known_until_ns;
    match (queued_ns, next.map_or(0, |next| launches.returned_ns[next])) {
        (None, _) => add(known, GapCause::NoLaunch),
        (Some(queued_ns), _) if queued_ns <= gap.start => add(known, GapCause::Queued),
        (Some(queued_ns), returned_ns @ 1..)
            if known.end.saturating_sub(returned_ns.max(queued_ns)) >= HELD_UP_NS =>
        {
            add(known.start..returned_ns.max(queued_ns), host);
            add(returned_ns.max(queued_ns)..known.end, GapCause::Queued);
        }
        _ => add(known, host),
    }
    add(known_until_ns..gap.end, GapCause::NoRecord);
}
