//! The three kinds of time, for every entry of a profile. Nothing here recurses, so any depth of nesting works.

use std::fmt;
use std::hash::Hash;
use std::ops::Range;

use foldhash::HashMap;

use super::{Entry, Profile};

/// A kind of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Measure {
    /// Enter to exit on the host.
    Host,
    /// Between an entry's two events on its stream, idle gaps included.
    Gpu,
    /// The summed kernels, copies and fills that an entry launched.
    Kernel,
}

impl Measure {
    pub(crate) const ALL: [Self; 3] = [Self::Host, Self::Gpu, Self::Kernel];
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host time",
            Self::Gpu => "GPU time",
            Self::Kernel => "kernel time",
        })
    }
}

impl Profile {
    /// Whether anything in the profile has this kind of time.
    pub fn has(&self, measure: Measure) -> bool {
        match measure {
            Measure::Host => !self.entries.is_empty(),
            Measure::Gpu => self.entries.iter().any(|entry| entry.gpu.is_ok()),
            Measure::Kernel => !self.activities.is_empty(),
        }
    }

    /// What reports lead with: GPU time if there is any, else kernel time, else host time.
    pub fn main_measure(&self) -> Measure {
        [Measure::Gpu, Measure::Kernel]
            .into_iter()
            .find(|&measure| self.has(measure))
            .unwrap_or(Measure::Host)
    }
}

/// One entry's time, with and without its children's.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Time {
    pub(crate) total_ns: u64,
    pub(crate) self_ns: u64,
}

impl Time {
    /// The time of something without children.
    pub(crate) fn all_self(ns: u64) -> Self {
        Self { total_ns: ns, self_ns: ns }
    }
}

/// A profile's entries as a tree, with their times. Entries go by their position in the profile.
pub(crate) struct Tree<'a> {
    pub(crate) profile: &'a Profile,
    /// A parent always comes before its children.
    parents: Vec<Option<u32>>,
    /// The entry that launched each activity.
    launchers: Vec<Option<u32>>,
    host_self_ns: Vec<u64>,
    /// Empty in a profile without activities.
    kernels: Vec<Time>,
}

impl<'a> Tree<'a> {
    pub(crate) fn new(profile: &'a Profile) -> Self {
        let entries = &profile.entries;
        let mut ids: Vec<_> = entries.iter().map(|entry| entry.id).zip(0u32..).collect();
        ids.sort_unstable();
        // Siblings come in runs, and ask for the same id.
        let mut last = None;
        let mut position = |id| {
            if last.is_none_or(|(last_id, _)| last_id != id) {
                last =
                    Some((id, ids.binary_search_by_key(&id, |&(id, _)| id).ok().map(|found| ids[found].1)));
            }
            last?.1
        };
        let parents: Vec<_> = (entries.iter().zip(0..))
            .map(|(entry, own)| position(entry.parent?).filter(|&parent| parent < own))
            .collect();
        let launchers: Vec<_> = profile.activities.iter().map(|activity| position(activity.entry?)).collect();
        drop(ids);

        let mut kernels = vec![Time::default(); if launchers.is_empty() { 0 } else { entries.len() }];
        for (activity, launcher) in profile.activities.iter().zip(&launchers) {
            if let Some(launcher) = launcher.filter(|_| activity.kind.is_work()) {
                add(&mut kernels[launcher as usize].self_ns, activity.duration_ns);
            }
        }
        for index in (0..kernels.len()).rev() {
            let total_ns = kernels[index].total_ns.saturating_add(kernels[index].self_ns);
            kernels[index].total_ns = total_ns;
            if let Some(parent) = parents[index] {
                add(&mut kernels[parent as usize].total_ns, total_ns);
            }
        }
        // Unlike subtracting the children's time, this holds after crossed exits.
        let mut host_self_ns = vec![0; entries.len()];
        for_each_innermost(entries, |entry, time| host_self_ns[entry] += time.end - time.start);
        Self { profile, parents, launchers, host_self_ns, kernels }
    }

    pub(crate) fn parent(&self, entry: usize) -> Option<usize> {
        self.parents[entry].map(|parent| parent as usize)
    }

    pub(crate) fn launcher(&self, activity: usize) -> Option<usize> {
        self.launchers[activity].map(|entry| entry as usize)
    }

    /// When an activity was launched or, failing that, when its entry began or it began itself.
    pub(crate) fn launch_ns(&self, activity: usize) -> u64 {
        let own = &self.profile.activities[activity];
        let entered_ns = || Some(self.profile.entries[self.launcher(activity)?].host_start_ns);
        own.launch_ns.or_else(entered_ns).unwrap_or(own.start_ns)
    }

    pub(crate) fn time(&self, index: usize, measure: Measure) -> Option<Time> {
        let entry = &self.profile.entries[index];
        match measure {
            Measure::Host => Some(Time { total_ns: entry.host_ns, self_ns: self.host_self_ns[index] }),
            Measure::Gpu => entry.timed().map(|gpu| Time { total_ns: gpu.total_ns, self_ns: gpu.self_ns }),
            Measure::Kernel => self.kernels.get(index).copied(),
        }
    }

    /// Each entry's step: the nearest of itself and its ancestors that is one, or else the outermost.
    pub(crate) fn steps(&self) -> Vec<u32> {
        let mut steps = Vec::with_capacity(self.parents.len());
        for (index, entry) in self.profile.entries.iter().enumerate() {
            steps.push(
                self.parent(index).filter(|_| !entry.is_step).map_or(index as u32, |parent| steps[parent]),
            );
        }
        steps
    }

    /// For each entry, whether its time is already inside that of an ancestor in the same group.
    pub(crate) fn repeats<G: Copy + Eq + Hash>(
        &self,
        measure: Measure,
        group: impl Fn(usize) -> G,
    ) -> Vec<bool> {
        // An untimed entry covers nothing, and time on one stream does not cover that on another.
        let group = |index: usize| match measure {
            Measure::Gpu => Some((group(index), self.profile.entries[index].timed()?.track.key())),
            Measure::Host | Measure::Kernel => Some((group(index), Default::default())),
        };
        let mut repeats = vec![false; self.parents.len()];
        // Whether an entry of each group is on the current path, by a number given when the group is first seen.
        let (mut numbers, mut is_open) = (HashMap::default(), Vec::new());
        let mut path: Vec<(usize, Option<usize>)> = Vec::new();
        for index in self.depth_first() {
            while let Some((_, closed)) = path.pop_if(|(top, _)| Some(*top) != self.parent(index)) {
                if let Some(closed) = closed {
                    is_open[closed] = false;
                }
            }
            let own = group(index).map(|own| {
                *numbers.entry(own).or_insert_with(|| {
                    is_open.push(false);
                    is_open.len() - 1
                })
            });
            repeats[index] = own.is_some_and(|own| std::mem::replace(&mut is_open[own], true));
            path.push((index, own.filter(|_| !repeats[index])));
        }
        repeats
    }

    /// Every entry, each followed by its descendants.
    fn depth_first(&self) -> impl Iterator<Item = usize> + use<> {
        let count = self.parents.len();
        let mut sizes = vec![1u32; count];
        for index in (0..count).rev() {
            if let Some(parent) = self.parent(index) {
                sizes[parent] += sizes[index];
            }
        }
        // Once an entry is placed, its slot in `sizes` holds the place of its next child.
        let (mut order, mut next_root) = (vec![0u32; count], 0);
        for index in 0..count {
            let size = sizes[index];
            let next = self.parent(index).map_or(&mut next_root, |parent| &mut sizes[parent]);
            let place = std::mem::replace(next, *next + size);
            order[place as usize] = index as u32;
            sizes[index] = place + 1;
        }
        order.into_iter().map(|index| index as usize)
    }
}

/// Sums come from files too, so they saturate.
pub(crate) fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}

/// Gives `visit` each stretch of time in which one entry was its thread's innermost. A thread's come in order.
pub(super) fn for_each_innermost(entries: &[Entry], mut visit: impl FnMut(usize, Range<u64>)) {
    #[derive(Default)]
    struct UnendedEntries {
        now_ns: u64,
        open: Vec<usize>,
    }

    let mut advance = |thread: &mut UnendedEntries, until_ns: u64| {
        while let Some(&top) = thread.open.last() {
            let end_ns = entries[top].host_end_ns();
            let reached_ns = end_ns.min(until_ns);
            if reached_ns > thread.now_ns {
                visit(top, thread.now_ns..reached_ns);
                thread.now_ns = reached_ns;
            }
            if end_ns > until_ns {
                break;
            }
            thread.open.pop();
        }
        thread.now_ns = until_ns;
    };
    let mut threads: HashMap<u64, UnendedEntries> = HashMap::default();
    for (index, entry) in entries.iter().enumerate() {
        let thread = threads.entry(entry.thread.id).or_default();
        advance(thread, entry.host_start_ns);
        thread.open.push(index);
    }
    for thread in threads.values_mut() {
        advance(thread, u64::MAX);
    }
}
