//! Chooses which steps are read, and how closely, so that readings keep to their part of the budget.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::SECOND;
use crate::sampling::RateLimiter;

/// The parts of the budget for readings at the ends of steps, and for those inside steps.
const FOR_ENDS: f64 = 0.15;
const FOR_INSIDES: f64 = 0.1;
/// How far spending may run ahead before a path has to wait its turn. This lets a short program be read throughout.
const FREE_ADVANCE_NS: u64 = 4 * SECOND;
/// How far it may run ahead at all. Each new thread and path gets its first turn at once, and there may be many.
const LONGEST_ADVANCE_NS: u64 = 60 * SECOND;
/// A path's first step often allocates what later ones reuse, so the second is read in full too.
const FIRST_STEPS: u32 = 2;
/// Like the first events, the first readings are a cost of starting, and take nothing from the budget for sampling.
const FREE_READINGS: u32 = 4096;

/// Where in a step the pool is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadAt {
    Nowhere,
    Ends,
    EveryBoundary,
}

/// What all threads may spend on readings.
pub(super) struct ReadingAllowance {
    pub(super) ends: RateLimiter,
    pub(super) insides: RateLimiter,
    free_readings: AtomicU32,
}

/// When one thread may next read the steps of one path. A path waits until what had been spent at its last turn is paid
/// for, so a frequent step never locks a rare one out.
#[derive(Default)]
pub(super) struct Pace {
    full_steps: u32,
    ends_due_at: u64,
    insides_due_at: u64,
    /// When a step is read in full although nothing has changed.
    routine_at: u64,
}

impl ReadingAllowance {
    pub(super) fn new(budget: f64) -> Self {
        let [ends, insides] = [FOR_ENDS, FOR_INSIDES].map(|part| RateLimiter::with_share(part * budget));
        Self { ends, insides, free_readings: FREE_READINGS.into() }
    }

    pub(super) fn take_free_reading(&self) -> bool {
        self.free_readings.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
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
    pub(super) fn choose(&self, allowance: &ReadingAllowance, now: u64) -> ReadAt {
        if now < self.ends_due_at || allowance.ends.advance_ns(now) >= LONGEST_ADVANCE_NS {
            return ReadAt::Nowhere;
        }
        let is_due = self.is_starting() || now >= self.routine_at.max(self.insides_due_at);
        if is_due && allowance.allows_insides(now) { ReadAt::EveryBoundary } else { ReadAt::Ends }
    }

    /// Call after a step that was read. `is_unexplained` says that it grew in a way that no full reading has shown.
    pub(super) fn note_step(
        &mut self,
        read_at: ReadAt,
        is_unexplained: bool,
        allowance: &ReadingAllowance,
        now: u64,
    ) {
        let paid_at = |limiter: &RateLimiter| now.saturating_add(limiter.advance_ns(now)) - FREE_ADVANCE_NS;
        self.ends_due_at = paid_at(&allowance.ends);
        if read_at == ReadAt::EveryBoundary {
            self.full_steps = self.full_steps.saturating_add(1);
            (self.insides_due_at, self.routine_at) = (paid_at(&allowance.insides), now + SECOND);
        } else if is_unexplained {
            self.routine_at = now;
        }
    }
}
