//! Chooses which steps to time, so that timing stays within the budget and what it finds scales up without bias.
//!
//! Steps are taken in blocks. One step of each block, chosen at random, is timed and stands for the whole block.
//! A block's length is fixed before any of its steps runs, so no pattern in the workload can line up with it.
//! The same is done again among the timed steps, to choose those whose whole trees are timed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use foldhash::HashMap;
use tracing::Metadata;

use crate::Budget;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::link::{ThreadLink, Weights, lock};

/// Events that are free, so that a short program is timed in full.
const ALLOWANCE: i64 = 4096;
/// The part of the budget spent on events. The rest is left for counting entries, and for errors of calibration.
const SPENT_ON_EVENTS: f64 = 0.5;
/// The most of that which the ends of steps may take, so that some trees are always timed.
const SPENT_ON_ENDS: f64 = 0.75;
/// Further kinds of step share the last slot.
const MAX_SITES: usize = 1024;
const MAX_BLOCK: f64 = 1e6;
/// A stream's queue holds no more steps than about this, so no more can have done work while timing was refused.
const MAX_OWED: f32 = 1024.0;

/// Paces spending that all threads share.
struct Pace {
    share: f64,
    /// The time by which what has been spent will be within the share.
    paid_at: AtomicU64,
}

impl Pace {
    fn time_to_earn(&self, cost_ns: f64) -> u64 {
        (cost_ns / self.share) as u64
    }

    fn spend(&self, cost_ns: f64, now: u64) {
        let time = self.time_to_earn(cost_ns);
        let _ = self.paid_at.fetch_update(Relaxed, Relaxed, |at| Some(at.max(now).saturating_add(time)));
    }

    /// How long to leave between two purchases. The more threads and steps compete, the longer it gets.
    fn interval(&self, cost_ns: f64, now: u64) -> u64 {
        self.time_to_earn(cost_ns).saturating_add(self.paid_at.load(Relaxed).saturating_sub(now))
    }
}

/// One layer's budget.
pub(super) struct Wallet {
    allowance: AtomicI64,
    all: Pace,
    ends: Pace,
}

impl Wallet {
    pub(super) fn new(budget: Budget) -> Self {
        let pace = |part: f64| Pace { share: budget.share() * part, paid_at: 0.into() };
        Self {
            allowance: ALLOWANCE.into(),
            all: pace(SPENT_ON_EVENTS),
            ends: pace(SPENT_ON_EVENTS * SPENT_ON_ENDS),
        }
    }
}

/// Picks one candidate in each block.
#[derive(Default)]
struct Picker {
    /// Candidates to pass over before the next pick.
    skip: u32,
    block: u32,
    /// What is left of the block after its pick.
    tail: u32,
    /// When to give up a block that was sized for a faster workload. Zero before the first.
    stale_at: u64,
    planned_at: u64,
    seen: u32,
    /// Recent time and the candidates in it, both fading.
    recent: (f64, f64),
}

impl Picker {
    /// The number of candidates that this one stands for, if it is picked. `interval` gives the time wanted
    /// between picks. Passing over a candidate reads no clock.
    #[inline]
    fn pick(
        &mut self,
        coarse_now: u64,
        rng: &mut fastrand::Rng,
        interval: impl Fn(u64) -> u64,
    ) -> Option<u32> {
        if coarse_now >= self.stale_at {
            self.tail = 0;
            self.plan(coarse_now, interval(coarse_now), rng);
        }
        self.seen += 1;
        if self.skip > 0 {
            self.skip -= 1;
            return None;
        }
        let (weight, now) = (self.block, clock::now());
        self.plan(now, interval(now), rng);
        Some(weight)
    }

    fn plan(&mut self, now: u64, interval: u64, rng: &mut fastrand::Rng) {
        const FADE: f64 = 0.75;
        const FIRST_GUESS_AT_PERIOD: f64 = (10 * MILLISECOND) as f64;
        let seen = f64::from(std::mem::take(&mut self.seen));
        // A long pause shows only that blocks could be short, so it must not outweigh what follows.
        let time = (now.saturating_sub(self.planned_at) as f64).min(2.0 * interval as f64 * seen);
        self.recent = (self.recent.0 * FADE + time, self.recent.1 * FADE + seen);
        let period = if self.recent.0 > 0.0 { self.recent.0 / self.recent.1 } else { FIRST_GUESS_AT_PERIOD };

        self.block = (interval as f64 / period).ceil().clamp(1.0, MAX_BLOCK) as u32;
        let place = rng.u32(..self.block);
        self.skip = self.tail + place;
        self.tail = self.block - 1 - place;
        self.planned_at = now;
        self.stale_at = now.saturating_add(interval.saturating_mul(8).max(SECOND));
    }
}

#[derive(Default)]
struct Site {
    ends: Picker,
    trees: Picker,
    /// What timing one of its trees costs, on average. `None` until one has been timed.
    tree_cost_ns: Option<f64>,
    /// Steps that were picked and could not be timed. The next timed one stands for them too.
    owed: f32,
}

/// Who pays for an entry's events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Payer {
    /// A recording, or a layer with no ceiling.
    #[default]
    Nobody,
    Allowance,
    Budget,
}

/// One thread's sampling.
pub(super) struct Sampler {
    wallet: Arc<Wallet>,
    slots: HashMap<usize, u16>,
    sites: Vec<Site>,
    rng: fastrand::Rng,
    unbilled_events: i64,
    unbilled_ns: f64,
}

impl Sampler {
    pub(super) fn new(wallet: Arc<Wallet>, link: &ThreadLink) -> Self {
        let rng = fastrand::Rng::with_seed(clock::now() ^ link.thread.id.rotate_right(20));
        Self {
            wallet,
            slots: HashMap::default(),
            sites: Vec::new(),
            rng,
            unbilled_events: 0,
            unbilled_ns: 0.0,
        }
    }

    #[inline]
    pub(super) fn slot(&mut self, metadata: &'static Metadata<'static>, link: &ThreadLink) -> u16 {
        let key = std::ptr::from_ref(metadata).addr();
        if let Some(&slot) = self.slots.get(&key) {
            return slot;
        }
        if self.sites.len() < MAX_SITES {
            self.slots.insert(key, self.sites.len() as u16);
            self.sites.push(Site::default());
            lock(&link.inbox).step_sites.push(metadata);
        }
        (self.sites.len() - 1) as u16
    }

    #[inline]
    pub(super) fn has_allowance(&self) -> bool {
        self.wallet.allowance.load(Relaxed) > self.unbilled_events
    }

    /// Decides for one step. `None` skips it.
    #[inline]
    pub(super) fn choose(
        &mut self,
        slot: u16,
        event_cost_ns: f64,
        coarse_now: u64,
    ) -> Option<(Weights, Payer)> {
        let free = self.has_allowance();
        let Self { wallet, sites, rng, .. } = self;
        let site = &mut sites[usize::from(slot)];
        let (block, tree_block) = if free {
            (1, 1)
        } else {
            let ends_cost = 2.0 * event_cost_ns;
            let block = site.ends.pick(coarse_now, rng, |now| wallet.ends.interval(ends_cost, now))?;
            wallet.ends.spend(ends_cost, site.ends.planned_at);
            let tree_block = match site.tree_cost_ns {
                Some(0.0) => Some(1),
                cost => site.trees.pick(coarse_now, rng, |now| wallet.all.interval(cost.unwrap_or(0.0), now)),
            };
            (block, tree_block.unwrap_or(0))
        };
        let ends = block as f32 + std::mem::take(&mut site.owed);
        let payer = if free { Payer::Allowance } else { Payer::Budget };
        Some((Weights { ends, tree: ends * tree_block as f32 }, payer))
    }

    /// Takes back the choice of a step that there was no room to time.
    pub(super) fn put_back(&mut self, slot: u16, weights: Weights) {
        self.sites[usize::from(slot)].owed = weights.ends.min(MAX_OWED);
    }

    pub(super) fn note_tree_cost(&mut self, slot: u16, cost_ns: f64) {
        let average = &mut self.sites[usize::from(slot)].tree_cost_ns;
        *average = Some(average.map_or(cost_ns, |average| average + (cost_ns - average) / 4.0));
    }

    #[inline]
    pub(super) fn charge_event(&mut self, payer: Payer, cost_ns: f64) {
        match payer {
            Payer::Nobody => {}
            Payer::Allowance => self.unbilled_events += 1,
            Payer::Budget => self.unbilled_ns += cost_ns,
        }
    }

    /// Tells the other threads what this one has spent. Once a step is often enough.
    pub(super) fn settle(&mut self, now: u64) {
        if self.unbilled_events > 0 {
            self.wallet.allowance.fetch_sub(std::mem::take(&mut self.unbilled_events), Relaxed);
        }
        if self.unbilled_ns > 0.0 {
            self.wallet.all.spend(std::mem::take(&mut self.unbilled_ns), now);
        }
    }
}

// A thread that ends inside a step still pays.
impl Drop for Sampler {
    fn drop(&mut self) {
        self.settle(clock::now());
    }
}
