//! Medians, and how well they are known.

use super::noise::drift_factor;
use crate::profile::measure::Time;

/// With fewer samples a side, two sets lie wholly apart by chance more than once in 250 times.
pub(crate) const MIN_SAMPLES: usize = 5;
const NORMAL_99_PERCENT: f64 = 2.576;

/// A median, with bounds that hold the true one 99 times in 100 whatever the distribution.
/// For a dozen samples or fewer they are the least and the greatest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Median {
    pub(crate) low_ns: u64,
    pub(crate) ns: u64,
    pub(crate) high_ns: u64,
    pub(super) self_ns: u64,
    pub(super) samples: usize,
}

impl Median {
    pub(crate) fn of(times: &[Time]) -> Option<Self> {
        Self::within(times, NORMAL_99_PERCENT)
    }

    /// Like [`of`](Self::of), for times in the order in which they were taken. The bounds widen if the times drift.
    pub(super) fn of_series(times: &[Time]) -> Option<Self> {
        let median = Self::of(times)?;
        let sides: Vec<_> = times.iter().map(|time| f64::from(time.total_ns.cmp(&median.ns) as i8)).collect();
        match drift_factor(&sides) {
            1.0 => Some(median),
            factor => Self::within(times, NORMAL_99_PERCENT * factor.sqrt()),
        }
    }

    /// A time that has no bounds of its own.
    pub(super) fn exactly(ns: f64, self_ns: f64, samples: usize) -> Self {
        let ns = ns.round() as u64;
        Self { low_ns: ns, ns, high_ns: ns, self_ns: self_ns.round() as u64, samples }
    }

    fn within(times: &[Time], errors: f64) -> Option<Self> {
        let sorted = |pick: fn(&Time) -> u64| {
            let mut values: Vec<_> = times.iter().map(pick).collect();
            values.sort_unstable();
            values
        };
        let (totals, last) = (sorted(|time| time.total_ns), times.len().checked_sub(1)?);
        // How many samples fall under the true median is binomial.
        let count = times.len() as f64;
        let outside = ((count - errors * count.sqrt()) / 2.0 - 0.5) as usize;
        Some(Self {
            low_ns: totals[outside],
            ns: totals[last / 2],
            high_ns: totals[last - outside],
            self_ns: sorted(|time| time.self_ns)[last / 2],
            samples: times.len(),
        })
    }
}
