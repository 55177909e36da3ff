//! The overhead budget, and the rate limiters that keep all threads together within it.

use std::str::FromStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use crate::error::{Error, Result};

/// Events that are free, so that a short program is timed in full.
const FREE_EVENTS: i64 = 4096;
/// The part of the budget for events and counting together. The rest covers what their costs are underestimated by.
const PLANNED: f64 = 0.7;
/// The part that events get however much counting takes. Counting cannot be reduced, and times are still needed.
const LEAST_FOR_EVENTS: f64 = 0.2;
/// The most of the events' part that the ends of measured entries may take, so that there are always windows.
const MOST_FOR_ENDS: f64 = 0.6;
/// What counting one entry costs in the middle of a model's step, where the layer's data has left the nearest cache.
const COUNTING_NS: f64 = 100.0;

/// A ceiling on the share of wall-clock time that timing may cost, summed over all threads.
///
/// The default is 1%.
///
/// ```
/// let budget: tracing_cuda::Budget = "0.5%".parse()?;
/// assert_eq!(budget.share(), 0.005);
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget(f64);

impl Budget {
    /// Time every entry, whatever that costs.
    pub const UNLIMITED: Self = Self(1.0);

    /// A share above 0 and up to 1, which is [`UNLIMITED`](Self::UNLIMITED).
    pub fn new(share: f64) -> Result<Self> {
        if share > 0.0 && share <= 1.0 { Ok(Self(share)) } else { Err(Self::refuse(share)) }
    }

    /// The ceiling, from 0 to 1.
    pub fn share(self) -> f64 {
        self.0
    }

    fn refuse(value: impl std::fmt::Debug) -> Error {
        let allowed = "a share above 0 and up to 100%, such as 1% or 0.01";
        Error::invalid_input(format!("{value:?} is not an overhead budget: use {allowed}"))
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self(0.01)
    }
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
        let share = number.trim().parse::<f64>().map_err(|_| Self::refuse(text))? / whole;
        Self::new(share).map_err(|_| Self::refuse(text))
    }
}

/// Keeps what all threads spend within a share of the time.
///
/// It refuses nothing. Spending too fast lengthens the [interval](Self::interval) until the rate fits, so every
/// spender slows down alike and a rare one is never locked out by a frequent one.
#[derive(Debug)]
pub(crate) struct RateLimiter {
    /// The bits of an `f64`.
    share: AtomicU64,
    /// The time by which what has been spent will be within the share.
    even_at: AtomicU64,
}

impl RateLimiter {
    pub(crate) fn new(share: f64) -> Self {
        Self { share: share.to_bits().into(), even_at: 0.into() }
    }

    /// The time of which `cost_ns` is the allowed share.
    fn time_for(&self, cost_ns: f64) -> f64 {
        cost_ns / f64::from_bits(self.share.load(Relaxed))
    }

    pub(crate) fn spend(&self, cost_ns: f64, now: u64) {
        let time = self.time_for(cost_ns) as u64;
        let _ = self.even_at.fetch_update(Relaxed, Relaxed, |at| Some(at.max(now).saturating_add(time)));
    }

    /// How many nanoseconds one spender should leave, on average, between two things that each cost `cost_ns`.
    #[inline]
    pub(crate) fn interval(&self, cost_ns: f64, now: u64) -> f64 {
        self.time_for(cost_ns) + self.even_at.load(Relaxed).saturating_sub(now) as f64
    }
}

/// One layer's budget, divided between counting, the ends of measured entries, and windows.
#[derive(Debug)]
pub(crate) struct Limiter {
    budget: Budget,
    free_events: AtomicI64,
    /// Is charged for the ends of measured entries.
    pub(crate) ends: RateLimiter,
    /// Is charged for every event, so that windows get what the ends leave.
    pub(crate) events: RateLimiter,
}

impl Limiter {
    pub(crate) fn new(budget: Budget) -> Self {
        let (ends, events) = (RateLimiter::new(1.0), RateLimiter::new(1.0));
        let limiter = Self { budget, free_events: FREE_EVENTS.into(), ends, events };
        limiter.set_counting_rate(0.0);
        limiter
    }

    /// Takes the cost of counting out of what events may spend.
    pub(crate) fn set_counting_rate(&self, entries_a_second: f64) {
        if self.budget == Budget::UNLIMITED {
            return;
        }
        let (budget, counting) = (self.budget.share(), entries_a_second * COUNTING_NS / 1e9);
        let for_events = (PLANNED * budget - counting).max(LEAST_FOR_EVENTS * budget);
        self.events.share.store(for_events.to_bits(), Relaxed);
        self.ends.share.store((MOST_FOR_ENDS * for_events).to_bits(), Relaxed);
    }

    #[inline]
    pub(crate) fn has_free_events(&self) -> bool {
        self.free_events.load(Relaxed) > 0
    }

    pub(crate) fn end_free_events(&self) {
        self.free_events.store(0, Relaxed);
    }

    pub(crate) fn use_free_event(&self) {
        self.free_events.fetch_sub(1, Relaxed);
    }
}
