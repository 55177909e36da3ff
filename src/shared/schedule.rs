//! Which steps a scheduled recording keeps.

/// Which steps a recording keeps, as in `torch.profiler.schedule`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Schedule {
    pub(super) wait: u32,
    pub(super) warmup: u32,
    pub(crate) active: u32,
    pub(super) repeat: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StepPhase {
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

    pub(super) fn phase(self, step: u64) -> StepPhase {
        match (step % self.cycle()).checked_sub(self.wait.into()) {
            _ if self.is_over_after(step) => StepPhase::Wait,
            None => StepPhase::Wait,
            Some(step) if step < self.warmup.into() => StepPhase::Warmup,
            Some(_) => StepPhase::Active,
        }
    }
}
