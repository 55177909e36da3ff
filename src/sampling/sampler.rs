//! Chooses which entries to measure and which of their blocks to time.
//!
//! Each choice is random, with a probability fixed before the entry runs, so no pattern in a workload can line up
//! with it. Every path is offered the same number of samples a second: rare ones are therefore always measured.

use fastrand::Rng;

use super::Limiter;

/// The segments in a block. A window of this many always fits in a stream's queue of about 1,020 commands.
pub(crate) const BLOCK: u32 = 128;
/// An entry that comes after a pause of this many intervals is measured, however busy its path was before.
const LONG_PAUSE: f64 = 4.0;
/// A path's first entry counts as coming this long after the one before.
const FIRST_GAP_NS: f64 = 1e9;
/// In the mean, a gap counts for at most this many usual ones.
const LONGEST_GAP: f64 = 8.0;
/// Entries differ in length. A block that this many in a row did not reach is given up, and windows start over.
const MAX_MISSES: u8 = 8;

/// One thread's sampling of one call path.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sampler {
    /// Zero before the first entry.
    entered_at: u64,
    /// The time from one entry to the next, fading, and how many gaps it is made of.
    mean_gap_ns: f64,
    gaps: u32,
    /// The segments of a measured entry: the mean, and a maximum that decays.
    mean_segments: f32,
    most_segments: f32,
    /// The next window starts where the last one ended, so that all blocks are timed in turn.
    next_block: u32,
    misses: u8,
    /// How many entries those stood for that were chosen and found no room for their events.
    refused: f32,
}

/// What to time of one measured entry.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Plan {
    /// How many entries that are not measured this one stands for.
    pub(crate) weight: f32,
    due_block: Option<u32>,
    /// The chance of a window on each of the other blocks.
    extra: f32,
    entered_at: u64,
    block_began_at: u64,
}

/// Why a block should be timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Window {
    /// It is the block's turn.
    Due,
    /// The budget allows more than one window in this entry.
    Extra,
}

impl Sampler {
    /// Decides whether to measure the entry that begins `now`.
    #[inline]
    pub(crate) fn choose(
        &mut self,
        now: u64,
        event_ns: f64,
        limiter: &Limiter,
        rng: &mut Rng,
    ) -> Option<Plan> {
        let gap_ns = self.note_entry(now);
        let interval = limiter.ends.interval(2.0 * event_ns, now);
        let usual_gap_ns = if self.gaps == 0 || gap_ns >= LONG_PAUSE * interval {
            gap_ns.max(self.mean_gap_ns)
        } else {
            self.mean_gap_ns
        };
        let probability = (usual_gap_ns / interval).min(1.0);
        if rng.f64() >= probability {
            return None;
        }
        let window_interval = limiter.events.interval(f64::from(self.window_events()) * event_ns, now);
        let windows_in = |gap_ns| gap_ns / window_interval / probability;
        Some(Plan {
            weight: (1.0 / probability - 1.0) as f32 + std::mem::take(&mut self.refused),
            due_block: (rng.f64() < windows_in(usual_gap_ns)).then_some(self.next_block),
            // One pause earns one window, so that the step after it is not slowed much.
            extra: ((windows_in(if self.gaps == 0 { gap_ns } else { self.mean_gap_ns }) - 1.0)
                / f64::from(self.blocks())) as f32,
            ..Plan::starting(now)
        })
    }

    /// Gives the time since the entry before.
    #[inline]
    fn note_entry(&mut self, now: u64) -> f64 {
        let before = std::mem::replace(&mut self.entered_at, now);
        if before == 0 {
            return FIRST_GAP_NS;
        }
        let gap_ns = now.saturating_sub(before) as f64;
        // Without the cap, a program that works in bursts would spend the budget of its pauses on its steps.
        let longest_ns = if self.gaps == 0 { FIRST_GAP_NS } else { LONGEST_GAP * self.mean_gap_ns.max(1.0) };
        self.gaps = (self.gaps + 1).min(256);
        self.mean_gap_ns +=
            (gap_ns.min(longest_ns).min(FIRST_GAP_NS) - self.mean_gap_ns) / f64::from(self.gaps);
        gap_ns
    }

    /// About how many events a window takes.
    pub(crate) fn window_events(&self) -> u32 {
        if self.mean_segments == 0.0 { BLOCK } else { (self.mean_segments as u32).min(BLOCK) }
    }

    /// How many blocks the path's longer entries have.
    pub(crate) fn blocks(&self) -> u32 {
        (self.most_segments as u32).div_ceil(BLOCK).max(1)
    }

    /// Call if a chosen entry could not be measured. The next one stands for it too.
    pub(crate) fn refuse(&mut self, plan: &Plan) {
        self.refused = plan.weight + 1.0;
    }

    /// Call when the window that was due begins. One that finds no room stays due, so that no block is left out.
    pub(crate) fn note_due_window(&mut self) {
        self.next_block += 1;
        self.misses = 0;
    }

    /// Call when a measured entry exits.
    pub(crate) fn note_exit(&mut self, plan: &Plan, segments: u32) {
        let length = segments as f32;
        let change = if self.mean_segments == 0.0 { 1.0 } else { 1.0 / 8.0 };
        self.mean_segments += (length - self.mean_segments) * change;
        self.most_segments = length.max(self.most_segments + (length - self.most_segments) / 256.0);
        if plan.due_block.is_some_and(|block| block >= segments.div_ceil(BLOCK)) {
            self.misses += 1;
        }
        if self.next_block >= self.blocks() || self.misses >= MAX_MISSES {
            (self.next_block, self.misses) = (0, 0);
        }
    }
}

impl Plan {
    /// The plan of an entry that is measured for certain, with no window due.
    pub(crate) fn starting(now: u64) -> Self {
        Self { entered_at: now, block_began_at: now, ..Self::default() }
    }

    /// Decides whether to time the block that begins `now`.
    pub(crate) fn window(
        &mut self,
        block: u32,
        now: u64,
        event_ns: f64,
        limiter: &Limiter,
        rng: &mut Rng,
    ) -> Option<Window> {
        let last_block_ns = now.saturating_sub(std::mem::replace(&mut self.block_began_at, now)) as f64;
        if self.due_block == Some(block) {
            return Some(Window::Due);
        }
        // An entry that outlasts its plan, such as a server's loop, earns windows by the time that passes.
        let interval = limiter.events.interval(f64::from(BLOCK) * event_ns, now);
        let probability = if now.saturating_sub(self.entered_at) as f64 > interval {
            (last_block_ns / interval).max(self.extra.into())
        } else {
            self.extra.into()
        };
        // At most a half, so that early blocks do not always take the room in the queue.
        (rng.f64() < probability.min(0.5)).then_some(Window::Extra)
    }
}
