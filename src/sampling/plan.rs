//! The chance of being timed that the worker gives each segment and each entry, in the form that planners read.

use std::ops::Range;

/// Names a call path. Keys are dense, so that they can index a table.
pub(crate) type Key = u32;

/// The path of the time that a stream spends outside any span.
pub(crate) const OUTSIDE: Key = 0;

/// A chance of 1. Chances are whole numbers, so that a certain segment is never missed by rounding.
pub(super) const CERTAIN: u32 = 1 << 20;

/// Until the worker has planned for a path, its first segments in each step are timed, and one in eight after those.
const FIRST_CHANCES: PathChances<'static> = PathChances {
    running_sums: &[CERTAIN, 2 * CERTAIN],
    total: 2 * CERTAIN,
    later: CERTAIN / 8,
    entry: 0.125,
};

/// The chances of every call path. A *slot* is a path's nth segment in a step.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    paths: Vec<Option<PlannedPath>>,
    running_sums: Vec<u32>,
}

#[derive(Clone, Debug)]
struct PlannedPath {
    slots: Range<u32>,
    total: u32,
    later: u32,
    entry: f32,
}

/// One path's part of a [`Plan`].
#[derive(Clone, Copy)]
pub(super) struct PathChances<'a> {
    /// For each slot, the sum of its chance and those of the slots before it.
    running_sums: &'a [u32],
    /// The last of those sums. Most steps time no slot of most paths, and this copy saves them a cache miss.
    total: u32,
    /// The chance of each segment after those.
    later: u32,
    /// The chance that a whole entry is timed, for histograms.
    pub(super) entry: f32,
}

impl Plan {
    /// Call with rising keys. All chances are from 0 to 1.
    pub(super) fn add(&mut self, key: Key, slots: impl Iterator<Item = f64>, later: f64, entry: f64) {
        let whole = |chance: f64| (chance.min(1.0) * f64::from(CERTAIN)) as u32;
        let (start, mut sum) = (self.running_sums.len() as u32, 0);
        for chance in slots {
            sum += whole(chance);
            self.running_sums.push(sum);
        }
        let slots = start..self.running_sums.len() as u32;
        self.paths.resize(key as usize, None);
        self.paths.push(Some(PlannedPath {
            slots,
            total: sum,
            later: whole(later),
            entry: entry.min(1.0) as f32,
        }));
    }

    pub(super) fn of(&self, key: Key) -> PathChances<'_> {
        let Some(Some(path)) = self.paths.get(key as usize) else { return FIRST_CHANCES };
        let running_sums = &self.running_sums[path.slots.start as usize..path.slots.end as usize];
        PathChances { running_sums, total: path.total, later: path.later, entry: path.entry }
    }
}

impl PathChances<'_> {
    /// The sum of the chances of the first `slots` slots.
    pub(super) fn before(self, slots: u32) -> u64 {
        let Some(last) = (slots as usize).checked_sub(1) else { return 0 };
        match self.running_sums.get(last) {
            Some(&sum) => sum.into(),
            None => {
                u64::from(self.total) + (last + 1 - self.running_sums.len()) as u64 * u64::from(self.later)
            }
        }
    }

    /// The slot that `point` falls in when the chances are laid end to end, or `u32::MAX` if there is none.
    pub(super) fn slot_at(self, point: u64) -> u32 {
        let Some(beyond) = point.checked_sub(self.total.into()) else {
            return self.running_sums.partition_point(|&sum| u64::from(sum) <= point) as u32;
        };
        let later_slots = beyond.checked_div(self.later.into()).unwrap_or(u32::MAX.into());
        (later_slots + self.running_sums.len() as u64).min(u32::MAX.into()) as u32
    }
}
