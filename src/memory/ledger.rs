//! Books each change in a pool's bytes in use to whatever was running. It makes no driver call and reads no clock.

use foldhash::HashMap;

use super::holdings::{Holder, Holdings};
use crate::cuda::PoolUse;
use crate::shared::PathId;

/// What one thread has been running since its last reading.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) step: PathId,
    /// The innermost span, if the step is being read at every boundary.
    pub(super) span: Option<PathId>,
    /// The thread is between the steps of a loop, where it may be waiting for work.
    pub(super) is_idle: bool,
}

/// The steps that ran since the last reading with no reading of their own.
#[derive(Clone, Copy, Default)]
pub(super) struct UnreadRun {
    pub(super) steps: u64,
    /// Their path, if they all had the same.
    pub(super) path: Option<PathId>,
}

/// What happened between two readings.
#[derive(Clone, Copy)]
pub(super) struct Booking {
    pub(super) growth: i64,
    pub(super) peak: u64,
    /// The thread whose claim got the growth.
    pub(super) owner: Option<u64>,
    /// Several threads had steps open.
    pub(super) is_shared: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct PathMemory {
    pub(super) self_kept: i64,
    pub(super) unsplit: i64,
    pub(super) peak: u64,
    pub(super) temporary: u64,
}

/// How the last step of a path that was read in full split its growth among the spans inside it.
#[derive(Clone, Default)]
struct KnownSplit {
    parts: Vec<(PathId, i64)>,
    growth: i64,
    /// How many times the parts are still to be added for later steps that grew alike, and those steps' growth.
    weight: f64,
    weighted_growth: i64,
    /// The growth of the path's last step that was read, and whether the parts explain it.
    last_growth: i64,
    is_last_explained: bool,
}

#[derive(Clone, Default)]
pub(super) struct Ledger {
    pub(super) last: PoolUse,
    /// How many readings have been booked.
    pub(super) readings: u64,
    pub(super) peak: (u64, Option<PathId>),
    pub(super) paths: HashMap<PathId, PathMemory>,
    pub(super) holdings: Holdings,
    claims: Vec<(u64, Claim)>,
    splits: HashMap<PathId, KnownSplit>,
}

impl KnownSplit {
    /// Takes a step's growth into the weight, if it is within a factor of two of the growth that was split.
    fn explain(&mut self, growth: i64) -> bool {
        let ratio = if growth == self.growth { 1.0 } else { growth as f64 / self.growth as f64 };
        let is_alike = (0.5..=2.0).contains(&ratio);
        if is_alike {
            self.weight += ratio;
            self.weighted_growth += growth;
        }
        is_alike || growth == 0
    }

    /// Moves the growth that the weight stands for from the step to the spans inside it.
    fn apply(&mut self, step: PathId, paths: &mut HashMap<PathId, PathMemory>) {
        let (weight, mut left) =
            (std::mem::take(&mut self.weight), std::mem::take(&mut self.weighted_growth));
        paths.entry(step).or_default().unsplit -= left;
        for &(path, bytes) in &self.parts {
            let share = (bytes as f64 * weight).round() as i64;
            paths.entry(path).or_default().self_kept += share;
            left -= share;
        }
        // What is left is rounding.
        paths.entry(step).or_default().self_kept += left;
    }
}

impl Ledger {
    pub(super) fn book(&mut self, reading: PoolUse, unread: UnreadRun) -> Booking {
        let before = std::mem::replace(&mut self.last, reading);
        let growth = reading.used.wrapping_sub(before.used) as i64;
        // A high mark that has moved, up or by a reset, was reached since the last reading.
        let reached = if reading.high == before.high { reading.used } else { reading.high.max(reading.used) };
        let peak = reached.max(before.used);
        self.readings += 1;

        let is_any_busy = self.claims.iter().any(|(_, claim)| !claim.is_idle);
        let mut running = self.claims.iter().filter(|(_, claim)| claim.is_idle != is_any_busy).copied();
        let (first, is_shared) = (running.next(), running.next().is_some());
        let owner = if is_shared || unread.steps > 0 { None } else { first };
        for (_, claim) in &self.claims {
            let own = self.paths.entry(claim.span.unwrap_or(claim.step)).or_default();
            own.peak = own.peak.max(peak);
        }
        if reached > self.peak.0 {
            self.peak = (reached, owner.map(|(_, claim)| claim.span.unwrap_or(claim.step)));
        }
        match owner {
            Some((_, claim)) => {
                let own = self.paths.entry(claim.span.unwrap_or(claim.step)).or_default();
                *(if claim.span.is_some() { &mut own.self_kept } else { &mut own.unsplit }) += growth;
                self.holdings.add(Holder::Step(claim.step), growth);
            }
            None if is_shared => self.holdings.add(Holder::SeveralThreads, growth),
            None if unread.steps > 0 => self.book_unread(growth, unread),
            None => self.holdings.add(Holder::Outside, growth),
        }
        Booking { growth, peak, owner: owner.map(|(thread, _)| thread), is_shared }
    }

    /// A run of one path's steps gets as much growth as its last step that was read vouches for, and a quarter more.
    fn book_unread(&mut self, growth: i64, unread: UnreadRun) {
        let mut tied = 0;
        if let Some(step) = unread.path
            && let Some(split) = self.splits.get_mut(&step)
            && split.last_growth > 0
            && growth > 0
        {
            tied = growth.min((1.25 * split.last_growth as f64 * unread.steps as f64) as i64);
            if split.is_last_explained && split.growth > 0 {
                split.weight += tied as f64 / split.growth as f64;
                split.weighted_growth += tied;
            }
            self.paths.entry(step).or_default().unsplit += tied;
            self.holdings.add_kept(step, tied);
        }
        self.holdings.add(Holder::Unread, growth - tied);
    }

    pub(super) fn set_claim(&mut self, thread: u64, claim: Option<Claim>) {
        self.claims.retain(|&(other, _)| other != thread);
        self.claims.extend(claim.map(|claim| (thread, claim)));
    }

    pub(super) fn note_temporary(&mut self, path: PathId, bytes: u64) {
        let own = self.paths.entry(path).or_default();
        own.temporary = own.temporary.max(bytes);
    }

    /// Call at the end of a step that was read at every boundary, with what each of its segments kept.
    pub(super) fn learn_split(&mut self, step: PathId, parts: &[(PathId, i64)]) {
        let split = self.splits.entry(step).or_default();
        split.apply(step, &mut self.paths);
        parts.clone_into(&mut split.parts);
        split.growth = parts.iter().map(|(_, bytes)| bytes).sum();
        if !split.is_last_explained && split.last_growth != 0 {
            split.explain(split.last_growth);
        }
        (split.last_growth, split.is_last_explained) = (split.growth, true);
    }

    /// Call at the end of a step that was read only at its ends. Says whether the known split explains its growth.
    pub(super) fn reuse_split(&mut self, step: PathId, growth: i64) -> bool {
        let split = self.splits.entry(step).or_default();
        (split.last_growth, split.is_last_explained) = (growth, split.explain(growth));
        split.is_last_explained
    }

    /// Call at the end of a step that was read only at its ends, and had no span inside it.
    pub(super) fn keep_in_step(&mut self, step: PathId, growth: i64) {
        let own = self.paths.entry(step).or_default();
        (own.unsplit, own.self_kept) = (own.unsplit - growth, own.self_kept + growth);
        self.learn_split(step, &[(step, growth)]);
    }

    /// Brings `paths` up to date with the steps that reused a split, and sets the open steps' bytes apart.
    pub(super) fn close_for_report(&mut self) {
        for (_, claim) in self.claims.iter().filter(|(_, claim)| !claim.is_idle) {
            self.holdings.set_apart_running(claim.step);
        }
        self.splits.iter_mut().for_each(|(&step, split)| split.apply(step, &mut self.paths));
    }
}
