//! Gives another profiler's slices their parents, and its kernels their launchers.

use std::cmp::Reverse;
use std::num::NonZeroU64;
use std::sync::Arc;

use crate::profile::{Activity, Coverage, Entry, EntryId, Process, Profile, Thread};

/// Slices as a trace lists them. Entries' ids count from 1 in that order, and start times are [biased](Self::biased).
#[derive(Default)]
pub(super) struct Unlinked {
    pub(super) entries: Vec<Entry>,
    pub(super) activities: Vec<Activity>,
    /// One for each activity.
    pub(super) launches: Vec<Launch>,
    /// torch.profiler's external ids, and their entries.
    pub(super) operators: Vec<(NonZeroU64, EntryId)>,
    /// CUPTI's correlation ids, and their entries.
    pub(super) calls: Vec<(NonZeroU64, EntryId)>,
    pub(super) overhead: foldhash::HashSet<EntryId>,
}

/// What a kernel says of its launch.
pub(super) struct Launch {
    pub(super) operator: Option<NonZeroU64>,
    pub(super) call: Option<NonZeroU64>,
}

impl Unlinked {
    /// The duration of a slice that has only begun.
    pub(super) const NEVER_ENDED: u64 = u64::MAX;

    /// Timestamps can be negative, and their base can come last in the file. This keeps their order meanwhile.
    pub(super) fn biased(ns: i64) -> u64 {
        ns.abs_diff(i64::MIN)
    }

    /// An entry's thread is the one in `threads` at the position that its thread's id gives.
    pub(super) fn link(mut self, threads: &[Arc<Thread>], base_ns: i64) -> Profile {
        let listed = self.entries.len();
        self.entries.retain(|entry| entry.host_ns != Self::NEVER_ENDED);
        let coverage = Coverage { open: (listed - self.entries.len()) as u64, ..Coverage::default() };
        self.entries.sort_unstable_by_key(|entry| (entry.host_start_ns, Reverse(entry.host_ns), entry.id));

        let parents = self.nest(threads);
        let new_ids = self.renumber(&parents, listed);
        self.operators.sort_unstable();
        self.calls.sort_unstable();
        let find = |ids: &[(NonZeroU64, EntryId)], id: Option<NonZeroU64>| {
            let (found, entry) = *ids.get(ids.partition_point(|&(other, _)| Some(other) < id))?;
            new_ids[slot(entry)].filter(|_| Some(found) == id)
        };
        for (activity, launch) in self.activities.iter_mut().zip(&self.launches) {
            activity.entry =
                find(&self.operators, launch.operator).or_else(|| find(&self.calls, launch.call));
        }
        self.rebase(base_ns);
        let Self { entries, activities, .. } = self;
        let mut profile = Profile { entries, ..Profile::new(Vec::new(), coverage, Process::default()) };
        profile.set_activities(activities);
        profile
    }

    /// Each entry's parent, by position: the innermost slice of its thread that holds it.
    fn nest(&mut self, threads: &[Arc<Thread>]) -> Vec<Option<u32>> {
        let mut open: Vec<Vec<(u32, u64)>> = vec![Vec::new(); threads.len()];
        let mut last_lane = 0;
        let nest = |(entry, position): (&mut Entry, u32)| {
            let (start_ns, end_ns) = (entry.host_start_ns, entry.host_end_ns());
            let holds = |&(_, other_end_ns): &(u32, u64)| start_ns < other_end_ns && end_ns <= other_end_ns;
            let own_lane = entry.thread.id as usize;
            // The profiler's own work interrupts whichever thread was running.
            if self.overhead.contains(&entry.id) {
                let stack = &open[last_lane];
                let parent = stack[..stack.partition_point(holds)].last().map(|&(parent, _)| parent);
                entry.thread = Arc::clone(&threads[if parent.is_some() { last_lane } else { own_lane }]);
                return parent;
            }
            let stack = &mut open[own_lane];
            while stack.pop_if(|top| !holds(top)).is_some() {}
            let parent = stack.last().map(|&(parent, _)| parent);
            stack.push((position, end_ns));
            entry.thread = Arc::clone(&threads[own_lane]);
            last_lane = own_lane;
            parent
        };
        self.entries.iter_mut().zip(0..).map(nest).collect()
    }

    /// Numbers the entries in their new order. As in PyTorch, an operator that only calls itself counts once.
    /// Returns the new id for each old one.
    fn renumber(&mut self, parents: &[Option<u32>], listed: usize) -> Vec<Option<EntryId>> {
        let mut children = vec![0u8; parents.len()];
        for &parent in parents.iter().flatten() {
            children[parent as usize] = children[parent as usize].saturating_add(1);
        }
        let mut new_ids = vec![None; listed];
        let mut kept = Vec::with_capacity(parents.len());
        for (position, parent) in
            parents.iter().map(|parent| parent.map(|parent| parent as usize)).enumerate()
        {
            let entry = &self.entries[position];
            let duplicated = parent.filter(|&parent| {
                children[parent] == 1
                    && matches!(entry.target(), "cpu_op" | "Operator" | "user_annotation")
                    && self.entries[parent].name() == entry.name()
            });
            let id = duplicated
                .map_or(EntryId::MIN.saturating_add(position as u64), |parent| self.entries[parent].id);
            new_ids[slot(entry.id)] = Some(id);
            kept.push(duplicated.is_none());
            let parent = parent.map(|parent| self.entries[parent].id);
            let entry = &mut self.entries[position];
            (entry.id, entry.parent, entry.is_step) = (id, parent, parent.is_none());
        }
        let mut kept = kept.into_iter();
        self.entries.retain(|_| kept.next() == Some(true));
        new_ids
    }

    /// Turns biased times into Unix times. A trace that would start before 1970 is moved to start then.
    fn rebase(&mut self, base_ns: i64) {
        let host = self.entries.iter_mut().map(|entry| &mut entry.host_start_ns);
        let mut starts: Vec<_> =
            host.chain(self.activities.iter_mut().map(|activity| &mut activity.start_ns)).collect();
        let first = starts.iter().map(|start| i128::from(**start)).min().unwrap_or(0);
        let shift = (i128::from(base_ns) + i128::from(i64::MIN)).max(-first);
        starts
            .iter_mut()
            .for_each(|start| **start = (i128::from(**start) + shift).min(i64::MAX.into()) as u64);
    }
}

fn slot(listed_id: EntryId) -> usize {
    listed_id.get() as usize - 1
}
