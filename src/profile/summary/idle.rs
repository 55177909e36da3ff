//! What the host was doing while a device had nothing to run.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use super::data::{GapRow, TopRow};
use super::top::{NO_LAUNCH, OUTSIDE_SPANS, SumsByName};
use crate::profile::measure::for_each_innermost;
use crate::profile::roles::Role;
use crate::profile::steps::Steps;
use crate::profile::verdict::{DeviceTime, Diagnosis, GapCause};

const LISTED: usize = 3;
/// A gap or an operator this long is a piece of host work, and no cost of launching.
const LONG_NS: u64 = 1_000_000;

#[derive(Default)]
pub(super) struct Idle {
    /// The idle time by where the host was or, if it was not the host's doing, by its cause.
    pub(super) places: Vec<TopRow>,
    /// Like `places`, for only the gaps in which the GPU waited for the host.
    pub(super) host_places: Vec<TopRow>,
    pub(super) largest: Vec<GapRow>,
    /// The gaps in which the GPU waited for the host, in order, without those between steps.
    pub(super) late: Vec<Range<u64>>,
    pub(super) late_ns: u64,
    /// How much of `late` is in gaps of a millisecond or more.
    pub(super) long_ns: u64,
    /// How much of `late` the host spent in calls of the runtime or driver that took a millisecond or more.
    pub(super) in_long_calls_ns: u64,
}

/// What stands in the place of a span's name for a gap that is not known to be the host's doing.
fn label(cause: GapCause) -> &'static str {
    match cause {
        GapCause::Host(_) | GapCause::Queued => "(not the host: the next work was already launched)",
        GapCause::NoLaunch => NO_LAUNCH,
        GapCause::NoRecord => "(not known: a kernel with no record may have run)",
    }
}

impl Idle {
    /// Only the gaps that the verdict takes into account are looked at.
    pub(super) fn of(host: &HostPlaces<'_>, device: &DeviceTime<'_>, diagnosis: &Diagnosis<'_>) -> Self {
        let profile = host.steps.tree.profile;
        let mut gaps: Vec<_> =
            device.gaps.iter().filter(|(gap, _)| diagnosis.covers(gap.start)).cloned().collect();
        let (mut idle, mut sums, mut names) = (Self::default(), SumsByName::default(), Vec::new());
        let mut other_causes = Vec::new();
        for (gap, cause) in &gaps {
            let gap_ns = gap.end - gap.start;
            let GapCause::Host(thread) = *cause else {
                other_causes.push((*cause, gap_ns));
                continue;
            };
            let mut late_ns = gap_ns;
            host.visit(thread, gap.clone(), |place, ns| {
                if place.is_some_and(|place| {
                    profile.roles[place].is_call() && profile.entries[place].host_ns >= LONG_NS
                }) {
                    idle.in_long_calls_ns += ns;
                }
                if place.is_none() && diagnosis.between_steps_ns > 0 {
                    late_ns -= ns;
                }
                names.push((host.name(place), ns));
            });
            idle.late_ns += late_ns;
            idle.long_ns += if gap_ns >= LONG_NS { late_ns } else { 0 };
            if late_ns > gap_ns / 2 {
                idle.late.push(gap.clone());
            }
            // A place counts once for each gap, however often the host came back to it.
            names.sort_unstable();
            for parts in names.chunk_by(|(a, _), (b, _)| a == b) {
                sums.add(parts[0].0, parts.iter().map(|(_, ns)| ns).sum());
            }
            names.clear();
        }
        idle.host_places = sums.top(LISTED);
        for (cause, ns) in other_causes {
            sums.add(label(cause), ns);
        }
        idle.places = sums.top(LISTED);

        let order = |(gap, _): &(Range<u64>, GapCause)| (Reverse(gap.end - gap.start), gap.start);
        if gaps.len() > LISTED {
            gaps.select_nth_unstable_by_key(LISTED, order);
            gaps.truncate(LISTED);
        }
        gaps.sort_unstable_by_key(order);
        let describe = |(gap, cause): (Range<u64>, GapCause)| GapRow {
            ns: gap.end - gap.start,
            at_ns: gap.start - device.window.start,
            host_in: match cause {
                GapCause::Host(thread) => host.main_place(thread, gap),
                other => label(other).to_owned(),
            },
        };
        idle.largest = gaps.into_iter().map(describe).collect();
        idle
    }
}

/// Where each thread was, over time.
pub(super) struct HostPlaces<'a> {
    steps: &'a Steps<'a>,
    /// Each thread's times inside a span, in order, with that span's position among the entries.
    threads: HashMap<u64, Vec<(Range<u64>, usize)>>,
    step_thread: Option<u64>,
}

impl<'a> HostPlaces<'a> {
    pub(super) fn new(steps: &'a Steps<'a>) -> Self {
        let (tree, entries, roles) = (steps.tree, &steps.tree.profile.entries, &steps.tree.profile.roles);
        // Short operators and calls count towards what is around them, which is the code that a user can change.
        let mut places: Vec<usize> = Vec::with_capacity(entries.len());
        for (index, entry) in entries.iter().enumerate() {
            let is_detail = entry.host_ns < LONG_NS && (roles[index].is_call() || roles[index].is_operator());
            let around =
                tree.parent(index).filter(|&parent| is_detail && roles[parent] != Role::ProfilerStep);
            places.push(around.map_or(index, |parent| places[parent]));
        }
        let mut threads: HashMap<u64, Vec<(Range<u64>, usize)>> = HashMap::default();
        for_each_innermost(entries, |entry, time| {
            let times = threads.entry(entries[entry].thread.id).or_default();
            match times.last_mut() {
                Some((last, place)) if *place == places[entry] && last.end == time.start => {
                    last.end = time.end
                }
                _ => times.push((time, places[entry])),
            }
        });
        Self { steps, threads, step_thread: steps.list.first().map(|step| entries[step.entry].thread.id) }
    }

    /// Splits `time` among the entries that `thread` was in. While that was in none, it was waiting to be given
    /// work, so the thread of the steps is asked instead.
    fn visit(&self, thread: Option<u64>, time: Range<u64>, mut part: impl FnMut(Option<usize>, u64)) {
        self.visit_thread(thread, time, &mut |place, time| match place {
            Some(_) => part(place, time.end - time.start),
            None => self
                .visit_thread(self.step_thread, time, &mut |place, time| part(place, time.end - time.start)),
        });
    }

    fn visit_thread(
        &self,
        thread: Option<u64>,
        time: Range<u64>,
        part: &mut impl FnMut(Option<usize>, Range<u64>),
    ) {
        let times = thread.and_then(|thread| self.threads.get(&thread)).map_or(&[][..], Vec::as_slice);
        let first = times.partition_point(|(inside, _)| inside.end <= time.start);
        let mut now_ns = time.start;
        for (inside, place) in times[first..].iter().take_while(|(inside, _)| inside.start < time.end) {
            if now_ns < inside.start {
                part(None, now_ns..inside.start);
            }
            part(Some(*place), inside.start.max(now_ns)..inside.end.min(time.end));
            now_ns = inside.end;
        }
        if now_ns < time.end {
            part(None, now_ns..time.end);
        }
    }

    fn name(&self, place: Option<usize>) -> &'a str {
        place.map_or(OUTSIDE_SPANS, |place| self.steps.row_name(place))
    }

    /// The name of the span in which `thread` spent most of `time`.
    pub(super) fn main_place(&self, thread: Option<u64>, time: Range<u64>) -> String {
        let mut sums = SumsByName::default();
        self.visit(thread, time, |place, ns| sums.add(self.name(place), ns));
        sums.top(1).pop().map(|top| top.name).unwrap_or_default()
    }
}
