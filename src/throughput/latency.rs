//! Quantiles of the times of single calls, in bounded memory.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::clock::SECOND;

/// How long single calls took. Quantiles are right to 0.1%; the rest is exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latency {
    count: u64,
    min_ns: u64,
    mean_ns: u64,
    p50_ns: u64,
    p90_ns: u64,
    p99_ns: u64,
    max_ns: u64,
}

impl Latency {
    /// How many calls were timed.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The shortest.
    pub fn min(&self) -> Duration {
        Duration::from_nanos(self.min_ns)
    }

    /// The mean.
    pub fn mean(&self) -> Duration {
        Duration::from_nanos(self.mean_ns)
    }

    /// The median.
    pub fn p50(&self) -> Duration {
        Duration::from_nanos(self.p50_ns)
    }

    /// What 90 calls in 100 took at most.
    pub fn p90(&self) -> Duration {
        Duration::from_nanos(self.p90_ns)
    }

    /// What 99 calls in 100 took at most.
    pub fn p99(&self) -> Duration {
        Duration::from_nanos(self.p99_ns)
    }

    /// The longest.
    pub fn max(&self) -> Duration {
        Duration::from_nanos(self.max_ns)
    }
}

pub(super) struct Latencies {
    histogram: Histogram<u64>,
    sum_ns: u128,
    min_ns: u64,
    max_ns: u64,
}

impl Latencies {
    pub(super) fn new() -> Self {
        // Room for a second is made now, so that only slower calls ever pay for growth.
        let mut histogram = Histogram::new_with_max(SECOND, 3).expect("these bounds are valid");
        histogram.auto(true);
        Self { histogram, sum_ns: 0, min_ns: u64::MAX, max_ns: 0 }
    }

    #[inline]
    pub(super) fn record(&mut self, ns: u64) {
        // A histogram that may grow takes any value.
        let _ = self.histogram.record(ns);
        self.sum_ns += u128::from(ns);
        (self.min_ns, self.max_ns) = (self.min_ns.min(ns), self.max_ns.max(ns));
    }

    pub(super) fn add(&mut self, other: &Self) {
        let _ = self.histogram.add(&other.histogram);
        self.sum_ns += other.sum_ns;
        (self.min_ns, self.max_ns) = (self.min_ns.min(other.min_ns), self.max_ns.max(other.max_ns));
    }

    pub(super) fn summary(&self) -> Option<Latency> {
        let Self { min_ns, max_ns, .. } = *self;
        let count = self.histogram.len();
        let mean_ns = self.sum_ns.checked_div(count.into())? as u64;
        let at = |quantile| self.histogram.value_at_quantile(quantile).clamp(min_ns, max_ns);
        Some(Latency { count, min_ns, mean_ns, p50_ns: at(0.5), p90_ns: at(0.9), p99_ns: at(0.99), max_ns })
    }
}
