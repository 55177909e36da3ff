//! Estimates the share of recent time that is under the wrong call path.
//!
//! Three things misplace time. A step's segments vary around their predictions, which evens out over many steps. The
//! predictions come from a limited number of samples. And an interval can be far longer than anything in it explains.

use super::history::{History, PathHistory};
use super::plan::Key;

/// The error is that of about this much of the latest GPU time.
const MEMORY_NS: f64 = 10e9;
/// The share of estimated time that is misplaced however many samples there are.
const BIAS: f64 = 0.002;
/// The same for time that shares an interval with idle gaps of unknown length, so that not even its sum is measured.
const BIAS_BESIDE_GAPS: f64 = 0.012;

#[derive(Clone, Copy, Debug, Default)]
struct PathError {
    variance: f64,
    estimated_ns: f64,
    samples: f64,
}

#[derive(Debug, Default)]
pub(super) struct SplitError {
    paths: Vec<PathError>,
    unexplained_ns: f64,
    beside_gaps_ns: f64,
    total_ns: f64,
    unfaded_ns: f64,
}

impl SplitError {
    /// Adds one stretch's figures for one path.
    pub(super) fn add_path(&mut self, key: Key, variance: f64, estimated_ns: f64, samples: f64) {
        self.paths.resize(self.paths.len().max(key as usize + 1), PathError::default());
        let path = &mut self.paths[key as usize];
        path.variance += variance;
        path.estimated_ns += estimated_ns;
        path.samples += samples;
    }

    pub(super) fn add_unexplained(&mut self, ns: f64) {
        self.unexplained_ns += ns;
    }

    pub(super) fn add_beside_gaps(&mut self, ns: f64) {
        self.beside_gaps_ns += ns;
    }

    pub(super) fn add_time(&mut self, ns: f64) {
        self.total_ns += ns;
        self.unfaded_ns += ns;
        // Fading visits every path, so it is done only now and then.
        if self.unfaded_ns > MEMORY_NS / 50.0 {
            // A stretch that is longer than the memory must not fade itself away.
            let kept = (-std::mem::take(&mut self.unfaded_ns) / MEMORY_NS).exp().max(0.5);
            self.total_ns *= kept;
            self.unexplained_ns *= kept;
            self.beside_gaps_ns *= kept;
            for path in &mut self.paths {
                path.variance *= kept * kept;
                path.estimated_ns *= kept;
                path.samples *= kept;
            }
        }
    }

    /// From 0 to 1. It is two to three times the expected error, so that the real one is seldom above it.
    pub(super) fn share(&self, history: &History) -> f64 {
        let of_means = |(error, path): (&PathError, &PathHistory)| {
            error.estimated_ns.powi(2) * path.figures.square_miss / (error.samples + 1.0)
        };
        let paths = || self.paths.iter().zip(&history.paths);
        // Measured lengths correct the mean of a path that is the only one to vary.
        let all: f64 = paths().map(of_means).sum::<f64>().max(1e-9);
        let deviation =
            |path: (&PathError, _)| (path.0.variance + of_means(path) * (1.0 - of_means(path) / all)).sqrt();
        let deviations: f64 = paths().map(deviation).sum();
        // Surprises are guessed wrongly in both directions, so most of their time evens out.
        let ns = 1.05 * deviations
            + 0.3 * self.unexplained_ns
            + BIAS_BESIDE_GAPS * self.beside_gaps_ns
            + BIAS * paths().map(|(path, _)| path.estimated_ns).sum::<f64>();
        (ns / self.total_ns.max(1.0)).min(1.0)
    }
}
