//! Gives another profiler's slices their parents, and its kernels the entries that launched them.
//!
//! A kernel belongs to one entry at most.

use std::cmp::Reverse;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::check::check;
use crate::profile::roles::{CallRole, Role, TORCH_STEP, WorkRole, is_operator_category};
use crate::profile::{Activity, Coverage, Entry, EntryId, Process, Profile, Thread, Wait};

/// Slices as a trace lists them. Entries' ids rise in that order, their threads' ids are the positions of their
/// tracks, and start times are [biased](Self::biased) until [`rebase`](Self::rebase).
#[derive(Default)]
pub(super) struct Unresolved {
    pub(super) entries: Vec<Entry>,
    pub(super) activities: Vec<Activity>,
    /// One for each activity.
    pub(super) launches: Vec<LaunchIds>,
    /// torch.profiler's external ids, and their entries.
    pub(super) operators: Vec<(NonZeroU64, EntryId)>,
    /// CUPTI's correlation ids, and their entries.
    pub(super) calls: Vec<(NonZeroU64, EntryId)>,
    /// Whether work goes under any range around its launch call. In PyTorch's table, only an operator holds work.
    pub(super) ranges_hold_work: bool,
    /// What [`rebase`](Self::rebase) made of the time 0.
    pub(super) zero_ns: Option<u64>,
}

/// What a kernel says of its launch, and the position of its own track.
pub(super) struct LaunchIds {
    pub(super) operator: Option<NonZeroU64>,
    pub(super) call: Option<NonZeroU64>,
    pub(super) track: usize,
}

impl Unresolved {
    /// The duration of a slice that has only begun.
    pub(super) const NEVER_ENDED: u64 = u64::MAX;

    /// Timestamps can be negative, and their base can come last in the file. This keeps their order meanwhile.
    pub(super) fn biased(ns: i64) -> u64 {
        ns.abs_diff(i64::MIN)
    }

    /// Turns biased times into Unix times. A trace that would start before 1970 is moved to start then.
    pub(super) fn rebase(&mut self, base_ns: i64) {
        let host = self.entries.iter().map(|entry| entry.host_start_ns);
        let first = host.chain(self.activities.iter().map(|activity| activity.start_ns)).min().unwrap_or(0);
        let shift = (i128::from(base_ns) + i128::from(i64::MIN)).max(-i128::from(first));
        self.zero_ns = u64::try_from(i128::from(Self::biased(0)) + shift).ok();
        let host = self.entries.iter_mut().map(|entry| &mut entry.host_start_ns);
        for start in host.chain(self.activities.iter_mut().map(|activity| &mut activity.start_ns)) {
            *start = (i128::from(*start) + shift).min(i64::MAX.into()) as u64;
        }
    }

    pub(super) fn track_of(&self, entry: EntryId) -> Option<usize> {
        // An entry is at the position that its id gives, unless some before it were left out.
        let unmoved = self.entries.get(slot(entry)).filter(|found| found.id == entry);
        let search = || self.entries.get(self.entries.binary_search_by_key(&entry, |entry| entry.id).ok()?);
        Some(unmoved.or_else(search)?.thread.id as usize)
    }

    /// `threads` has a thread for each track.
    pub(super) fn resolve(mut self, threads: &[Arc<Thread>]) -> Profile {
        self.entries.sort_unstable_by_key(|entry| (entry.host_start_ns, Reverse(entry.host_ns), entry.id));
        let roles = Role::of_entries(&self.entries);
        let parents = self.nest(threads, &roles);
        let launchers = self.find_launchers(&parents, &roles);
        let kept = self.renumber(&parents);
        let Self { mut entries, mut activities, zero_ns, .. } = self;
        for (activity, launcher) in activities.iter_mut().zip(launchers) {
            activity.entry = launcher.map(|launcher| entries[launcher].id);
        }
        let mut kept = kept.into_iter();
        entries.retain(|_| kept.next() == Some(true));
        let mut profile = Profile::new(entries, Coverage::default(), Process::default());
        profile.set_activities(activities);
        check(&mut profile, zero_ns);
        profile.set_waits(waits(&profile));
        profile
    }

    /// Each entry's parent, by position: the innermost slice of its thread that holds it.
    fn nest(&mut self, threads: &[Arc<Thread>], roles: &[Role]) -> Vec<Option<u32>> {
        let mut open: Vec<Vec<(u32, u64)>> = vec![Vec::new(); threads.len()];
        let mut last_track = 0;
        let nest = |(entry, position): (&mut Entry, u32)| {
            let (start_ns, end_ns) = (entry.host_start_ns, entry.host_end_ns());
            let holds = |&(_, other_end_ns): &(u32, u64)| start_ns < other_end_ns && end_ns <= other_end_ns;
            let own_track = entry.thread.id as usize;
            // The profiler's own work interrupts whichever thread was running.
            if roles[position as usize] == Role::Overhead {
                let stack = &open[last_track];
                let parent = stack[..stack.partition_point(holds)].last().map(|&(parent, _)| parent);
                entry.thread = Arc::clone(&threads[if parent.is_some() { last_track } else { own_track }]);
                return parent;
            }
            let stack = &mut open[own_track];
            while stack.pop_if(|top| !holds(top)).is_some() {}
            let parent = stack.last().map(|&(parent, _)| parent);
            stack.push((position, end_ns));
            entry.thread = Arc::clone(&threads[own_track]);
            last_track = own_track;
            parent
        };
        self.entries.iter_mut().zip(0..).map(nest).collect()
    }

    /// The position of each activity's entry. It also sets when each was launched.
    fn find_launchers(&mut self, parents: &[Option<u32>], roles: &[Role]) -> Vec<Option<usize>> {
        let Self { entries, activities, launches, operators, calls, ranges_hold_work, .. } = self;
        let mut positions = vec![None; entries.iter().map(|entry| slot(entry.id) + 1).max().unwrap_or(0)];
        for (entry, position) in entries.iter().zip(0u32..) {
            positions[slot(entry.id)] = Some(position);
        }
        operators.sort_unstable();
        calls.sort_unstable();
        let find = |ids: &[(NonZeroU64, EntryId)], id: Option<NonZeroU64>| {
            let (found, entry) = *ids.get(ids.partition_point(|&(other, _)| Some(other) < id))?;
            Some(positions.get(slot(entry)).copied()?.filter(|_| Some(found) == id)? as usize)
        };
        // A runtime call can hold a driver call, and that the profiler's own work.
        let caller = |call: usize| {
            let around = std::iter::successors(parents[call], |&entry| parents[entry as usize]);
            around.map(|entry| entry as usize).take(4).find(|&entry| !roles[entry].is_call())
        };
        // Traces from 2023 have the correlation id as the external id, where it names some unrelated operator.
        let repeats_call = |launch: &LaunchIds| launch.operator.is_some() && launch.operator == launch.call;
        let all_repeat = !calls.is_empty()
            && launches.iter().all(|launch| launch.operator.is_none() || repeats_call(launch));

        let launcher = |(activity, launch): (&mut Activity, &LaunchIds)| {
            let named = || find(operators, launch.operator).filter(|_| !all_repeat);
            let Some(call) = find(calls, launch.call) else { return named() };
            activity.launch_ns = Some(entries[call].host_start_ns);
            activity.in_graph |= roles[call] == Role::Call(CallRole::GraphLaunch);
            let operator = match launch.operator {
                _ if !roles[call].is_call() => None,
                None => caller(call).filter(|&caller| {
                    *ranges_hold_work
                        || is_operator_category(entries[caller].target())
                            && roles[caller] != Role::ProfilerStep
                }),
                Some(_) if repeats_call(launch) => caller(call),
                // Times are rounded, so the id is the surer sign, provided that the operator was running.
                Some(_) => {
                    let launch_ns = entries[call].host_start_ns;
                    let running =
                        |entry: &Entry| (entry.host_start_ns..=entry.host_end_ns()).contains(&launch_ns);
                    named().filter(|&named| running(&entries[named])).or_else(|| caller(call)).or_else(named)
                }
            };
            Some(operator.unwrap_or(call))
        };
        activities.iter_mut().zip(&*launches).map(launcher).collect()
    }

    /// Numbers the entries in their new order. As in PyTorch, an operator that only calls itself counts once:
    /// the inner entry gets the id of the outer one. Returns which entries to keep.
    fn renumber(&mut self, parents: &[Option<u32>]) -> Vec<bool> {
        let mut children = vec![0u8; parents.len()];
        for &parent in parents.iter().flatten() {
            children[parent as usize] = children[parent as usize].saturating_add(1);
        }
        let mut kept = Vec::with_capacity(parents.len());
        for (position, parent) in parents.iter().enumerate() {
            let (entry, parent) = (&self.entries[position], parent.map(|parent| parent as usize));
            let duplicated = parent.filter(|&parent| {
                children[parent] == 1
                    && matches!(entry.target(), "cpu_op" | "Operator" | "user_annotation")
                    && self.entries[parent].name() == entry.name()
            });
            let id = duplicated
                .map_or(EntryId::MIN.saturating_add(position as u64), |parent| self.entries[parent].id);
            kept.push(duplicated.is_none());
            let parent = parent.map(|parent| self.entries[parent].id);
            let entry = &mut self.entries[position];
            (entry.id, entry.parent, entry.is_step) = (id, parent, parent.is_none());
        }
        kept
    }
}

/// Takes the number out of `ProfilerStep#12`, since all of torch.profiler's steps belong in one row.
pub(super) fn split_torch_step(name: &str) -> (&str, Option<i64>) {
    match name.strip_prefix("ProfilerStep#") {
        Some(number) => (TORCH_STEP, number.parse().ok()),
        None => (name, None),
    }
}

/// The calls that block the host, each under the entry that made it.
fn waits(profile: &Profile) -> Vec<Wait> {
    let pageable = profile.work().filter(|&(index, _)| profile.work_roles[index] == WorkRole::PageableCopy);
    let pageable_launches: foldhash::HashSet<_> = pageable.filter_map(|(_, copy)| copy.launch_ns).collect();
    let (mut waits, mut last_call) = (Vec::new(), None);
    for (call, role) in profile.entries.iter().zip(&profile.roles) {
        let Role::Call(role) = *role else { continue };
        let blocks = role.always_waits()
            || role == CallRole::AsyncCopy && pageable_launches.contains(&call.host_start_ns);
        // A runtime call and the driver call inside it are one wait.
        if blocks && (call.parent.is_none() || call.parent != last_call) {
            last_call = Some(call.id);
            waits.push(Wait {
                entry: call.parent.unwrap_or(call.id),
                call: call.name().into(),
                start_ns: call.host_start_ns,
                duration_ns: call.host_ns,
            });
        }
    }
    waits
}

fn slot(listed_id: EntryId) -> usize {
    listed_id.get() as usize - 1
}
