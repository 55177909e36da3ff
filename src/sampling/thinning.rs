//! Gives every call in one histogram the same chance of being in it.
//!
//! A histogram's series can merge several call paths, and a rare path is timed far more often than a frequent one.
//! Each path's samples are therefore kept at the rate of the series' least sampled path.

use fastrand::Rng;

use super::{Key, row};

/// Counts fade over this long.
const MEMORY_NS: f64 = 10e9;
/// A path with a smaller share of its series' calls does not set the rate.
const LEAST_SHARE: f64 = 0.01;

#[derive(Default)]
struct Path {
    series: Key,
    timed: f64,
    untimed: f64,
    /// The chance that a sample is left out.
    surplus: f64,
}

#[derive(Clone, Copy, Default)]
struct Series {
    calls: f64,
    least_rate: Option<f64>,
}

pub(crate) struct Thinning {
    paths: Vec<Path>,
    series: Vec<Series>,
    rng: Rng,
}

impl Path {
    fn calls(&self) -> f64 {
        self.timed + self.untimed
    }

    fn rate(&self) -> f64 {
        self.timed / self.calls()
    }
}

impl Thinning {
    pub(crate) fn new(seed: u64) -> Self {
        Self { paths: Vec::new(), series: Vec::new(), rng: Rng::with_seed(seed) }
    }

    pub(crate) fn count(&mut self, key: Key, series: Key, timed: u64, untimed: u64) {
        let path = row(&mut self.paths, key);
        path.series = series;
        path.timed += timed as f64;
        path.untimed += untimed as f64;
    }

    /// Works out each path's rate anew, `elapsed_ns` after the last time.
    pub(crate) fn update(&mut self, elapsed_ns: u64) {
        self.series.fill(Series::default());
        for path in &self.paths {
            row(&mut self.series, path.series).calls += path.calls();
        }
        // With less than one sample, a path's rate is not known.
        for path in self.paths.iter().filter(|path| path.timed >= 1.0) {
            let series = &mut self.series[path.series as usize];
            if path.calls() >= LEAST_SHARE * series.calls {
                series.least_rate = Some(path.rate().min(series.least_rate.unwrap_or(1.0)));
            }
        }
        let kept = (-(elapsed_ns as f64) / MEMORY_NS).exp();
        for path in &mut self.paths {
            let least_rate = self.series[path.series as usize].least_rate.filter(|_| path.timed > 0.0);
            path.surplus = least_rate.map_or(0.0, |rate| 1.0 - rate / path.rate());
            path.timed *= kept;
            path.untimed *= kept;
        }
    }

    /// Whether this sample goes in the histogram.
    #[inline]
    pub(crate) fn keeps(&mut self, key: Key) -> bool {
        let surplus = self.paths.get(key as usize).map_or(0.0, |path| path.surplus);
        surplus <= 0.0 || self.rng.f64() >= surplus
    }
}
