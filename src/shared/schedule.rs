//! Which steps a scheduled recording keeps.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// Which steps a recording keeps, as in `torch.profiler.schedule`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Schedule {
    wait: u32,
    warmup: u32,
    pub(crate) active: u32,
    repeat: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Wait,
    Warmup,
    Active,
}

impl Schedule {
    /// Lets `wait` steps pass, times `warmup` steps in full and discards them, then keeps `active` steps.
    pub fn new(wait: u32, warmup: u32, active: u32) -> Self {
        Self { wait, warmup, active, repeat: 1 }
    }

    /// Runs this many cycles instead of one. Zero runs until the recording is finished.
    pub fn repeat(self, cycles: u32) -> Self {
        Self { repeat: cycles, ..self }
    }

    fn cycle(self) -> u64 {
        (u64::from(self.wait) + u64::from(self.warmup) + u64::from(self.active)).max(1)
    }

    fn is_over_after(self, steps: u64) -> bool {
        self.repeat > 0 && steps / self.cycle() >= self.repeat.into()
    }

    fn phase(self, step: u64) -> Phase {
        match (step % self.cycle()).checked_sub(self.wait.into()) {
            _ if self.is_over_after(step) => Phase::Wait,
            None => Phase::Wait,
            Some(step) if step < self.warmup.into() => Phase::Warmup,
            Some(_) => Phase::Active,
        }
    }
}

/// The one schedule that a layer can follow at a time, where launching threads can read it without a lock.
#[derive(Debug, Default)]
pub(crate) struct RunningSchedule {
    running: AtomicBool,
    /// Its recording has reached its memory limit, so its entries are only counted.
    pub(crate) is_full: AtomicBool,
    pub(crate) dropped: AtomicU64,
    parts: [AtomicU32; 4],
    steps: AtomicU64,
    /// The active steps that the worker has been told of.
    active_steps: AtomicU64,
}

impl RunningSchedule {
    /// The caller sees to it that none is running.
    pub(crate) fn start(&self, Schedule { wait, warmup, active, repeat }: Schedule) {
        for (part, value) in self.parts.iter().zip([wait, warmup, active, repeat]) {
            part.store(value, Relaxed);
        }
        self.is_full.store(false, Relaxed);
        self.dropped.store(0, Relaxed);
        self.steps.store(0, Relaxed);
        self.active_steps.store(0, Relaxed);
        self.running.store(true, Release);
    }

    pub(crate) fn stop(&self) {
        self.running.store(false, Relaxed);
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.running.load(Acquire)
    }

    /// Whether the last step that it keeps has begun.
    pub(crate) fn is_over(&self) -> bool {
        let Schedule { active, repeat, .. } = self.schedule();
        repeat > 0 && self.active_steps.load(Acquire) >= u64::from(active) * u64::from(repeat)
    }

    /// Whether the latest step or the next one is kept. A step's span is made before it is entered.
    pub(crate) fn is_near_active_step(&self) -> bool {
        let is_active = |step| self.schedule().phase(step) == Phase::Active;
        self.is_running() && !self.is_full.load(Relaxed) && {
            let next = self.steps.load(Relaxed);
            is_active(next) || next.checked_sub(1).is_some_and(is_active)
        }
    }

    pub(crate) fn note_active_step(&self) {
        self.active_steps.fetch_add(1, Release);
    }

    /// Counts a step, and says what becomes of it.
    pub(crate) fn next_step(&self) -> Phase {
        self.schedule().phase(self.steps.fetch_add(1, Relaxed))
    }

    fn schedule(&self) -> Schedule {
        let [wait, warmup, active, repeat] = self.parts.each_ref().map(|part| part.load(Relaxed));
        Schedule { wait, warmup, active, repeat }
    }
}
