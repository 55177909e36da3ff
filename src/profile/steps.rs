//! The step that a run repeats, and the work that belongs to each repeat, whichever thread launched it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::measure::{Tree, add};
use super::names::{TORCH_STEP, is_api_call, is_collective};
use super::{Entry, Profile};

/// Whether the entry can be one of a run's steps. In a trace from torch.profiler, many outermost slices are single
/// operators or calls.
fn is_candidate(entry: &Entry) -> bool {
    let is_built_in = || ["aten::", "autograd::"].iter().any(|prefix| entry.name().starts_with(prefix));
    entry.name() == TORCH_STEP
        || entry.is_step && !is_api_call(entry) && entry.target() != "overhead" && !is_built_in()
}

/// The name of the step that all the profiles have: one that the profiler or the user marked as a step, or else
/// the outermost span that takes longest.
pub(super) fn shared_name<'a>(profiles: &[&'a Profile]) -> Option<&'a str> {
    struct Seen {
        is_marked: bool,
        /// For each profile.
        total_ns: Vec<Option<u64>>,
    }

    let mut names: BTreeMap<&str, Seen> = BTreeMap::new();
    for (position, profile) in profiles.iter().enumerate() {
        for step in profile.entries.iter().filter(|entry| is_candidate(entry)) {
            let new = || Seen { is_marked: false, total_ns: vec![None; profiles.len()] };
            let seen = names.entry(step.name()).or_insert_with(new);
            seen.is_marked |= step.parent.is_some() || step.name() == TORCH_STEP;
            add(seen.total_ns[position].get_or_insert(0), length_ns(step));
        }
    }
    let ranked = names.into_iter().filter_map(|(name, seen)| {
        Some(((!is_collective(name), seen.is_marked, seen.total_ns.into_iter().min()??), name))
    });
    ranked.max().map(|(_, name)| name)
}

/// The longer of a step's host time and GPU time.
pub(super) fn length_ns(step: &Entry) -> u64 {
    step.host_ns.max(step.timed().map_or(0, |gpu| gpu.total_ns))
}

/// A profile's steps, numbered from 0 in the order of entering.
pub(super) struct Steps<'a> {
    pub(super) tree: &'a Tree<'a>,
    /// Each step's position among the entries.
    pub(super) entries: Vec<usize>,
    of_entry: Vec<Option<u32>>,
}

impl<'a> Steps<'a> {
    /// The steps of a name that [`shared_name`] gave. There are none without a name.
    pub(super) fn named(tree: &'a Tree<'a>, name: Option<&str>) -> Self {
        Self::new(tree, |entry| Some(entry.name()) == name && is_candidate(entry))
    }

    /// The steps are the outermost of the entries that pass `is_step`.
    ///
    /// An outermost entry on another thread belongs to the step that was open when it began, as the operators of
    /// a backward pass do, unless it was timed on a stream of its own.
    pub(super) fn new(tree: &'a Tree<'a>, is_step: impl Fn(&Entry) -> bool) -> Self {
        let all = &tree.profile.entries;
        let mut steps = Self { tree, entries: Vec::new(), of_entry: Vec::with_capacity(all.len()) };
        let mut is_inside = Vec::with_capacity(all.len());
        for (index, entry) in all.iter().enumerate() {
            let parent = tree.parent(index);
            let parent_is_inside = parent.is_some_and(|parent| is_inside[parent]);
            let begins = !parent_is_inside && is_step(entry);
            is_inside.push(parent_is_inside || begins);
            let step = match parent {
                _ if begins => {
                    steps.entries.push(index);
                    Some(steps.entries.len() - 1)
                }
                Some(parent) => steps.of_entry(parent),
                None => steps.open_at(entry.host_start_ns).filter(|_| entry.timed().is_none()),
            };
            steps.of_entry.push(step.map(|step| step as u32));
        }
        steps
    }

    pub(super) fn entry(&self, step: usize) -> &'a Entry {
        &self.tree.profile.entries[self.entries[step]]
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &'a Entry> {
        (0..self.entries.len()).map(|step| self.entry(step))
    }

    pub(super) fn of_entry(&self, entry: usize) -> Option<usize> {
        self.of_entry[entry].map(|step| step as usize)
    }

    /// The step of the entry that launched it, or else the one that was open at its launch.
    pub(super) fn of_activity(&self, activity: usize) -> Option<usize> {
        let of_launcher = self.tree.launcher(activity).and_then(|entry| self.of_entry(entry));
        of_launcher.or_else(|| self.open_at(self.tree.launch_ns(activity)))
    }

    /// For each step, from the start of its first kernel to the end of its last. A host that runs ahead of the GPU
    /// spends less time than that in the step.
    pub(super) fn kernel_times(&self) -> Vec<Option<Range<u64>>> {
        let mut times = vec![None; self.entries.len()];
        for (index, activity) in self.tree.profile.work() {
            if let Some(step) = self.of_activity(index) {
                let time: &mut Range<u64> = times[step].get_or_insert(activity.interval());
                time.end = time.end.max(activity.interval().end);
            }
        }
        times
    }

    /// The step that began last at or before this time.
    pub(super) fn latest_at(&self, at_ns: u64) -> Option<usize> {
        let all = &self.tree.profile.entries;
        self.entries.partition_point(|&step| all[step].host_start_ns <= at_ns).checked_sub(1)
    }

    pub(super) fn open_at(&self, at_ns: u64) -> Option<usize> {
        self.latest_at(at_ns).filter(|&step| at_ns < self.entry(step).host_end_ns())
    }
}
