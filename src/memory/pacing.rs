//! Chooses which steps are read, and how closely, so that readings keep to their part of the budget.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::{MILLISECOND, SECOND};
use crate::sampling::RateLimiter;

/// The parts of the budget for readings at the ends of steps, and for those inside steps.
const FOR_ENDS: f64 = 0.05;
const FOR_INSIDES: f64 = 0.1;
/// How far spending inside steps may run ahead before a path has to wait its turn, so that a step that follows
/// unexplained growth can be read in full at once.
const FREE_ADVANCE_NS: u64 = 4 * SECOND;
/// How far it may run ahead at all. Each new thread and path gets its first turn at once, and there may be many.
const LONGEST_ADVANCE_NS: u64 = 60 * SECOND;
/// A path's first step often allocates what later ones reuse, so the second is read in full too.
const FIRST_STEPS: u32 = 2;
/// Like the first events, the first readings are a cost of starting, and take nothing from the budget for sampling.
const FREE_READINGS: u32 = 4096;
/// The first readings at the ends of steps need not wait their turn, so a short program has all its steps read.
const UNPACED_ENDS: u32 = 512;

/// For each of a step's boundaries, its path's steps run for this long before the next is read in full for no reason. A
/// boundary that is read costs about 2 us, so such readings take 0.04% of the steps' time.
const ROUTINE_NS_A_BOUNDARY: u64 = 5 * MILLISECOND;

/// Where in a step the pool is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadAt {
    Nowhere,
    Ends,
    EveryBoundary,
}

/// What all threads may spend on readings.
pub(super) struct ReadingAllowance {
    ends: RateLimiter,
    insides: RateLimiter,
    free_readings: AtomicU32,
    unpaced_ends: AtomicU32,
}

/// When one thread may next read the steps of one path. A path waits until what had been spent at its last turn is paid
/// for, so a frequent step never locks a rare one out.
#[derive(Default)]
pub(super) struct Pace {
    full_steps: u32,
    ends_due_at: u64,
    insides_due_at: u64,
    /// From when, and after how many more steps, a step is read in full although nothing has changed. Steps are counted
    /// as well, so that a program that works in bursts does not get such a reading in every burst.
    routine_at: u64,
    steps_until_routine: u64,
}

impl ReadingAllowance {
    pub(super) fn new(budget: f64) -> Self {
        let [ends, insides] = [FOR_ENDS, FOR_INSIDES].map(|part| RateLimiter::with_share(part * budget));
        Self { ends, insides, free_readings: FREE_READINGS.into(), unpaced_ends: UNPACED_ENDS.into() }
    }

    /// Pays for a reading, and says whether it was a free one.
    pub(super) fn pay(&self, is_at_end: bool, cost_ns: f64, now: u64) -> bool {
        let take =
            |count: &AtomicU32| count.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        if !is_at_end {
            self.insides.spend(cost_ns, now);
        } else if !take(&self.unpaced_ends) {
            self.ends.spend(cost_ns, now);
        }
        take(&self.free_readings)
    }

    pub(super) fn allows_insides(&self, now: u64) -> bool {
        self.insides.advance_ns(now) < LONGEST_ADVANCE_NS
    }
}

impl Pace {
    fn is_starting(&self) -> bool {
        self.full_steps < FIRST_STEPS
    }

    #[inline]
    pub(super) fn choose(&mut self, allowance: &ReadingAllowance, now: u64) -> ReadAt {
        self.steps_until_routine = self.steps_until_routine.saturating_sub(1);
        if now < self.ends_due_at || allowance.ends.advance_ns(now) >= LONGEST_ADVANCE_NS {
            return ReadAt::Nowhere;
        }
        let is_due = self.is_starting()
            || (self.steps_until_routine == 0 && now >= self.routine_at.max(self.insides_due_at));
        if is_due && allowance.allows_insides(now) { ReadAt::EveryBoundary } else { ReadAt::Ends }
    }

    /// Call after a step that was read.
    pub(super) fn note_step(&mut self, step: ReadStep, allowance: &ReadingAllowance, now: u64) {
        let paid_at = |limiter: &RateLimiter| now.saturating_add(limiter.advance_ns(now));
        self.ends_due_at = paid_at(&allowance.ends);
        if step.read_at == ReadAt::EveryBoundary {
            self.full_steps = self.full_steps.saturating_add(1);
            (self.insides_due_at, self.routine_at) =
                (paid_at(&allowance.insides) - FREE_ADVANCE_NS, now + SECOND);
            self.steps_until_routine =
                u64::from(step.boundaries) * ROUTINE_NS_A_BOUNDARY / step.host_ns.max(1);
        } else if !step.is_explained {
            (self.routine_at, self.steps_until_routine) = (now, 0);
        }
    }
}

/// What pacing needs to know of a step that was read.
pub(super) struct ReadStep {
    pub(super) read_at: ReadAt,
    pub(super) boundaries: u32,
    pub(super) host_ns: u64,
    /// Unset if the step grew in a way that no full reading has shown.
    pub(super) is_explained: bool,
}
