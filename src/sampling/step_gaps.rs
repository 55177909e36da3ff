//! The time that the host spends between the steps of one stream.
//!
//! A short step may have no event at its end, so an interval can hold both steps and a long wait. The host's clock then
//! tells the wait from the steps. Each stream has its own account, since a thread may work on another one meanwhile.

use super::plan::{Key, OUTSIDE};

#[derive(Debug)]
pub(crate) struct StepGaps {
    /// When the last step ended, unless another has begun since.
    ended_at: Option<u64>,
    /// The path that the host is in between steps, and how long it has spent there since the last event.
    key: Key,
    ns: u64,
}

impl Default for StepGaps {
    fn default() -> Self {
        Self { ended_at: None, key: OUTSIDE, ns: 0 }
    }
}

impl StepGaps {
    /// Gives the time since the last step ended.
    pub(crate) fn begin_step(&mut self, now: u64) -> u64 {
        let idle_ns = self.ended_at.take().map_or(0, |ended_at| now.saturating_sub(ended_at));
        self.ns += idle_ns;
        idle_ns
    }

    /// `next` is the path that the step has exited to.
    pub(crate) fn end_step(&mut self, next: Key, now: u64) {
        (self.ended_at, self.key) = (Some(now), next);
    }

    /// Call at each event. Gives the path that the host is in between steps, and its time there since the last event.
    #[inline]
    pub(crate) fn take(&mut self) -> (Key, u64) {
        (self.key, std::mem::take(&mut self.ns))
    }
}
