//! Keeps what all threads spend on events within the budget.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

/// Events that are free, so that a short program is timed in full.
const FREE_EVENTS: i64 = 4096;
/// The part of the budget that is handed out. The rest covers costs that cannot be measured, such as cache misses in
/// the program's own code.
const PLANNED: f64 = 0.75;
/// The part of the budget that events get however much else costs. Counting cannot be reduced, and times are still needed.
const LEAST_FOR_EVENTS: f64 = 0.25;
/// The most of the events' part that the ends of steps may take, so that there are always samples.
const MOST_FOR_STEPS: f64 = 0.55;
/// The most of the events' part that the extra samples of unusual steps may take.
const MOST_FOR_EXTRAS: f64 = 0.25;
/// The part of what counting leaves that goes to windows of kernel records, if kernel time is sampled.
const FOR_WINDOWS: f64 = 1.0 / 3.0;
/// How far spending may run ahead of the allowance before samples are refused. One long step may be launched at once.
const LONGEST_ADVANCE_NS: u64 = 1_000_000_000;

/// Keeps a running account of spending against a share of the time.
#[derive(Debug)]
pub(crate) struct RateLimiter {
    /// The bits of an `f64`.
    share: AtomicU64,
    /// The time by which what has been spent will be within the share.
    even_at: AtomicU64,
}

impl RateLimiter {
    pub(crate) fn with_share(share: f64) -> Self {
        Self { share: share.to_bits().into(), even_at: 0.into() }
    }

    fn share(&self) -> f64 {
        f64::from_bits(self.share.load(Relaxed))
    }

    pub(crate) fn spend(&self, cost_ns: f64, now: u64) {
        let time = (cost_ns / self.share()) as u64;
        let _ = self.even_at.fetch_update(Relaxed, Relaxed, |at| Some(at.max(now).saturating_add(time)));
    }

    pub(crate) fn advance_ns(&self, now: u64) -> u64 {
        self.even_at.load(Relaxed).saturating_sub(now)
    }
}

/// What one layer may still spend on events.
#[derive(Debug)]
pub(crate) struct Allowance {
    /// The share of the time that the whole layer may cost.
    budget: f64,
    free_events: AtomicI64,
    steps: RateLimiter,
    extras: RateLimiter,
    all_events: RateLimiter,
    windows: RateLimiter,
    has_windows: AtomicBool,
}

impl Allowance {
    pub(crate) fn new(budget: f64) -> Self {
        let [steps, extras, all_events, windows] = [(); 4].map(|()| RateLimiter::with_share(1.0));
        let allowance = Self {
            budget,
            free_events: FREE_EVENTS.into(),
            steps,
            extras,
            all_events,
            windows,
            has_windows: false.into(),
        };
        allowance.divide(0.0, 1.0);
        allowance
    }

    /// Gives events what is left once `other_share` of the time has gone on counting and the layer's other work.
    /// `room` is below 1 while events crowd a stream's queue.
    pub(crate) fn divide(&self, other_share: f64, room: f64) {
        let budget = self.budget;
        let left = (PLANNED * budget - other_share).max(LEAST_FOR_EVENTS * budget);
        let for_windows = if self.has_windows.load(Relaxed) { FOR_WINDOWS * left } else { 0.0 };
        let for_events = room * (left - for_windows);
        self.windows.share.store(for_windows.to_bits(), Relaxed);
        self.all_events.share.store(for_events.to_bits(), Relaxed);
        self.extras.share.store((MOST_FOR_EXTRAS * for_events).to_bits(), Relaxed);
        self.steps.share.store((MOST_FOR_STEPS * for_events).to_bits(), Relaxed);
    }

    /// The share of the time that events may cost.
    pub(crate) fn share(&self) -> f64 {
        self.all_events.share()
    }

    pub(super) fn spend(&self, cost_ns: f64, is_for_step: bool, now: u64) {
        self.all_events.spend(cost_ns, now);
        if is_for_step {
            self.steps.spend(cost_ns, now);
        }
    }

    /// The plan normally keeps spending within the allowance. This is the guard for when the program changes.
    pub(crate) fn is_overspent(&self, now: u64) -> bool {
        self.all_events.advance_ns(now) > LONGEST_ADVANCE_NS
    }

    /// Takes the cost of an unusual step's extra samples out of their own part of the allowance, if that has any left.
    ///
    /// `frequency` is the share of steps that are unusual in the same field. Rarer steps may run further ahead of the
    /// allowance, so that a server's many prefills leave some of it for the one decode step with a huge context.
    pub(super) fn take_extra(&self, cost_ns: f64, frequency: f32, now: u64) -> bool {
        let longest_advance_ns = 8.0 * LONGEST_ADVANCE_NS as f32 / (1.0 + 200.0 * frequency);
        let has_any_left = self.extras.advance_ns(now) <= longest_advance_ns as u64;
        if has_any_left {
            self.extras.spend(cost_ns, now);
        }
        has_any_left
    }

    /// The part of the allowance to plan with. It falls while spending runs ahead, so that samples are seldom refused.
    pub(super) fn restraint(&self, now: u64) -> f64 {
        (1.25 - 1.5 * self.all_events.advance_ns(now) as f64 / LONGEST_ADVANCE_NS as f64).clamp(0.1, 1.0)
    }

    /// How many nanoseconds one call path should leave, on average, between two steps that are measured at `cost_ns` each.
    ///
    /// Spending too fast lengthens this until the rate fits. So all paths slow down alike, and a rare step is never
    /// locked out by a frequent one.
    pub(super) fn step_interval_ns(&self, cost_ns: f64, now: u64) -> f64 {
        let own_ns = cost_ns / self.steps.share();
        // A measured step pays in advance, so a small debt is no sign of overspending.
        own_ns + (self.steps.advance_ns(now) as f64 - 8.0 * own_ns).max(0.0)
    }

    pub(crate) fn has_free_events(&self) -> bool {
        self.free_events.load(Relaxed) > 0
    }

    pub(crate) fn use_free_event(&self) {
        self.free_events.fetch_sub(1, Relaxed);
    }

    pub(crate) fn end_free_events(&self) {
        self.free_events.store(0, Relaxed);
    }
}

/// Windows of kernel records are few and dear, so their part is set aside. Charged to events, each would stop all samples for seconds.
#[cfg(feature = "cupti")]
impl Allowance {
    pub(crate) fn set_aside_for_windows(&self) {
        self.has_windows.store(true, Relaxed);
        self.divide(0.0, 1.0);
    }

    /// Gives how much longer the next window has to wait because of this one.
    pub(crate) fn pay_for_window(&self, cost_ns: f64, now: u64) -> u64 {
        self.windows.spend(cost_ns, now);
        (cost_ns / self.windows.share()) as u64
    }

    /// How long it is until the windows so far are paid for.
    pub(crate) fn window_debt_ns(&self, now: u64) -> u64 {
        self.windows.advance_ns(now)
    }
}
