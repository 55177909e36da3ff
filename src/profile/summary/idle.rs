//! What the host was doing while a device had nothing to run.
//!
//! A gap is put down to the host only if the work that ended it had not been launched when the gap began, and
//! only until that work was launched.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;
use serde::Serialize;

use super::top::{OUTSIDE_SPANS, Sums, Top};
use crate::profile::measure::{Tree, for_each_innermost};
use crate::profile::names::{TORCH_STEP, is_api_call, is_operator};
use crate::profile::steps::Steps;

const LISTED: usize = 3;
/// A gap or an operator this long is a piece of host work, and no cost of launching.
const LONG_NS: u64 = 1_000_000;
const QUEUED: &str = "(not the host: the next work was already launched)";
const UNKNOWN: &str = "(not known: the launch is not in the trace)";

#[derive(Clone, Debug, Serialize)]
pub(super) struct Gap {
    pub(super) ns: u64,
    /// From the start of the device's first work.
    pub(super) at_ns: u64,
    /// Where the host spent most of it.
    pub(super) host_in: String,
}

#[derive(Default)]
pub(super) struct Idle {
    /// By where the host was.
    pub(super) places: Vec<Top>,
    pub(super) largest: Vec<Gap>,
    /// The gaps in which the GPU waited for the host, in order.
    pub(super) late: Vec<Range<u64>>,
    /// How much of those the host spent inside a span, and outside all.
    pub(super) in_spans_ns: u64,
    pub(super) outside_ns: u64,
    /// How much of those is in gaps of a millisecond or more.
    pub(super) long_ns: u64,
    /// How much of those the host spent in calls of the runtime or driver that took a millisecond or more.
    pub(super) in_long_calls_ns: u64,
    /// Gaps that end with work of no known launch.
    pub(super) unknown_ns: u64,
    pub(super) launches: u64,
    /// The longer of the host's times before the first launch and after the last work, and where it was then.
    pub(super) edge: Option<(u64, String)>,
}

#[derive(Clone, Copy)]
enum Cause {
    /// With the thread that was late, if it is known.
    Host(Option<u64>),
    Queued,
    Unknown,
}

impl Idle {
    pub(super) fn of(tree: &Tree<'_>, steps: &Steps<'_>, device: u32) -> Self {
        let (profile, host) = (tree.profile, Host::new(tree, steps));
        let (mut idle, mut sums, mut gaps) = (Self::default(), Sums::default(), Vec::new());
        let mut busy: Option<Range<u64>> = None;
        for (index, activity) in profile.work() {
            if activity.track.device_index != device || activity.duration_ns == 0 {
                continue;
            }
            idle.launches += u64::from(!activity.in_graph);
            let ran = activity.interval();
            let busy = busy.get_or_insert(ran.clone());
            if ran.start > busy.end {
                explain(tree, index, busy.end..ran.start, &mut gaps);
            }
            busy.end = busy.end.max(ran.end);
        }

        let mut names = Vec::new();
        for (gap, cause) in &gaps {
            let gap_ns = gap.end - gap.start;
            match *cause {
                Cause::Queued => sums.add(QUEUED, gap_ns, 1),
                Cause::Unknown => {
                    idle.unknown_ns += gap_ns;
                    sums.add(UNKNOWN, gap_ns, 1);
                }
                Cause::Host(thread) => {
                    idle.late.push(gap.clone());
                    idle.long_ns += if gap_ns >= LONG_NS { gap_ns } else { 0 };
                    host.visit(thread, gap.clone(), |place, ns| {
                        let entry = place.map(|place| &profile.entries[place]);
                        *(if entry.is_some() { &mut idle.in_spans_ns } else { &mut idle.outside_ns }) += ns;
                        if entry.is_some_and(|entry| is_api_call(entry) && entry.host_ns >= LONG_NS) {
                            idle.in_long_calls_ns += ns;
                        }
                        names.push((entry.map_or(OUTSIDE_SPANS, |entry| entry.name()), ns));
                    });
                    names.sort_unstable();
                    for parts in names.chunk_by(|(a, _), (b, _)| a == b) {
                        let (name, _) = parts[0];
                        sums.add(name, parts.iter().map(|(_, ns)| ns).sum(), 1);
                    }
                    names.clear();
                }
            }
        }
        idle.places = sums.top(LISTED);

        let order = |(gap, _): &(Range<u64>, Cause)| (Reverse(gap.end - gap.start), gap.start);
        if gaps.len() > LISTED {
            gaps.select_nth_unstable_by_key(LISTED, order);
            gaps.truncate(LISTED);
        }
        gaps.sort_unstable_by_key(order);
        idle.edge = busy.as_ref().and_then(|busy| host.edge(steps, busy.end));
        let first_ns = busy.map_or(0, |busy| busy.start);
        let describe = |(gap, cause): (Range<u64>, Cause)| Gap {
            ns: gap.end - gap.start,
            at_ns: gap.start - first_ns,
            host_in: match cause {
                Cause::Host(thread) => host.main_place(thread, gap),
                Cause::Queued => QUEUED.to_owned(),
                Cause::Unknown => UNKNOWN.to_owned(),
            },
        };
        idle.largest = gaps.into_iter().map(describe).collect();
        idle
    }
}

/// Adds the gap before this activity to `gaps`, in two parts if it has two causes.
fn explain(tree: &Tree<'_>, activity: usize, gap: Range<u64>, gaps: &mut Vec<(Range<u64>, Cause)>) {
    let launcher = tree.launcher(activity).map(|entry| &tree.profile.entries[entry]);
    let (activity, exited_ns) =
        (&tree.profile.activities[activity], launcher.map(|entry| entry.host_end_ns()));
    let Some(launched_ns) = activity.queued_ns().or(exited_ns) else {
        return gaps.push((gap, Cause::Unknown));
    };
    if launched_ns <= gap.start {
        return gaps.push((gap, Cause::Queued));
    }
    // A launch call can take long, but is over once the entry around it has exited. Work that has not started well
    // after that is waiting for something else, such as another device.
    let host = Cause::Host(launcher.map(|entry| entry.thread.id));
    match exited_ns.filter(|_| !activity.in_graph).map(|exited_ns| exited_ns.max(launched_ns)) {
        Some(done_ns) if gap.end.saturating_sub(done_ns) >= LONG_NS => {
            gaps.extend([(gap.start..done_ns, host), (done_ns..gap.end, Cause::Queued)]);
        }
        _ => gaps.push((gap, host)),
    }
}

/// Where each thread was, over time.
struct Host<'a> {
    tree: &'a Tree<'a>,
    /// Each thread's times inside a span, in order, with that span's position among the entries.
    threads: HashMap<u64, Vec<(Range<u64>, usize)>>,
    step_thread: Option<u64>,
}

impl<'a> Host<'a> {
    fn new(tree: &'a Tree<'a>, steps: &Steps<'_>) -> Self {
        let entries = &tree.profile.entries;
        // Short operators and calls count towards what is around them, which is the code that a user can change.
        let mut places: Vec<usize> = Vec::with_capacity(entries.len());
        for (index, entry) in entries.iter().enumerate() {
            let is_detail = entry.host_ns < LONG_NS && (is_api_call(entry) || is_operator(entry));
            let around =
                tree.parent(index).filter(|&parent| is_detail && entries[parent].name() != TORCH_STEP);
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
        Self { tree, threads, step_thread: steps.iter().next().map(|step| step.thread.id) }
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

    fn edge(&self, steps: &Steps<'_>, work_end_ns: u64) -> Option<(u64, String)> {
        let (first, last) = (steps.iter().next()?, steps.iter().last()?);
        let launches = (0..self.tree.profile.activities.len()).map(|activity| self.tree.launch_ns(activity));
        let edges = [first.host_start_ns..launches.min()?, work_end_ns..last.host_end_ns()];
        let edge =
            edges.into_iter().filter(|edge| !edge.is_empty()).max_by_key(|edge| edge.end - edge.start)?;
        Some((edge.end - edge.start, self.main_place(self.step_thread, edge)))
    }

    fn main_place(&self, thread: Option<u64>, time: Range<u64>) -> String {
        let mut sums = Sums::default();
        self.visit(thread, time, |place, ns| {
            sums.add(place.map_or(OUTSIDE_SPANS, |place| self.tree.profile.entries[place].name()), ns, 1);
        });
        sums.top(1).pop().map(|top| top.name).unwrap_or_default()
    }
}
