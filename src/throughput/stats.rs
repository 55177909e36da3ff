//! The result of a benchmark.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Latency;
use crate::error::{Error, Result};
use crate::profile::Profile;
use crate::profile::diff::median::{MIN_SAMPLES, Median};
use crate::profile::measure::Time;
use crate::profile::text::format::format_time;

/// The result of a benchmark. It prints as PyTorch's four lines; [`report`](Self::report) has the rest.
///
/// After [several rounds](super::Options::until_steady), PyTorch's figures are those of the median round, while
/// latencies and the profile cover all rounds.
#[derive(Clone, Debug, PartialEq)]
pub struct ExecutionStats {
    pub(super) figures: Figures,
    pub(super) profile: Option<Profile>,
}

/// The part that is saved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Figures {
    pub(super) latency_avg_ms: f32,
    pub(super) num_iters: u64,
    pub(super) num_calling_threads: usize,
    pub(super) rounds_ns: Vec<u64>,
    pub(super) is_steady: bool,
    pub(super) seed: Option<u64>,
    pub(super) host_latency: Option<Latency>,
    pub(super) gpu_latency: Option<Latency>,
    pub(super) work_unit: Option<String>,
    pub(super) work_per_iter: f64,
    pub(super) devices: BTreeSet<String>,
    /// Whole sentences for the end of the report.
    pub(super) notes: Vec<String>,
}

impl Figures {
    pub(super) fn of_rounds(rounds_ns: Vec<u64>, num_iters: u64, num_calling_threads: usize) -> Self {
        let wall_ms = median(&rounds_ns).map_or(0, |median| median.ns) as f64 / 1e6;
        let latency_avg_ms = (wall_ms * num_calling_threads as f64 / num_iters as f64) as f32;
        Self { latency_avg_ms, num_iters, num_calling_threads, rounds_ns, ..Self::default() }
    }

    /// Whether rates can be worked out.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        if self.num_iters == 0 || self.num_calling_threads == 0 {
            Err("num_iters and num_calling_threads must be at least 1")
        } else if !(self.latency_avg_ms > 0.0 && self.latency_avg_ms.is_finite())
            || self.rounds_ns.contains(&0)
        {
            Err("times must be finite and above 0")
        } else {
            Ok(())
        }
    }
}

impl ExecutionStats {
    /// A result with only PyTorch's figures, such as one that PyTorch measured.
    ///
    /// # Errors
    /// Unless all three are finite and above zero.
    pub fn new(latency_avg_ms: f32, num_iters: u64, num_calling_threads: usize) -> Result<Self> {
        let figures = Figures { latency_avg_ms, num_iters, num_calling_threads, ..Figures::default() };
        figures.check().map_err(Error::invalid_input)?;
        Ok(Self { figures, profile: None })
    }

    /// The wall time, times the threads, over the iterations.
    pub fn latency_avg_ms(&self) -> f32 {
        self.figures.latency_avg_ms
    }

    /// The timed calls in a round, of all threads together.
    pub fn num_iters(&self) -> u64 {
        self.figures.num_iters
    }

    /// How many threads called the module.
    pub fn num_calling_threads(&self) -> usize {
        self.figures.num_calling_threads
    }

    /// From the first call until the GPU had finished the last.
    pub fn total_time_seconds(&self) -> f64 {
        self.num_iters() as f64 * (f64::from(self.latency_avg_ms()) / 1000.0)
            / self.num_calling_threads() as f64
    }

    /// Across all threads.
    pub fn iters_per_second(&self) -> f64 {
        self.num_iters() as f64 / self.total_time_seconds()
    }

    /// In the unit given to [`ThroughputBenchmark::work`](super::ThroughputBenchmark::work), if any.
    pub fn work_per_second(&self) -> Option<f64> {
        self.figures.work_unit.as_ref().map(|_| self.figures.work_per_iter * self.iters_per_second())
    }

    /// How long each call took to return. For a call that only launches, that is the time to launch.
    pub fn host_latency(&self) -> Option<Latency> {
        self.figures.host_latency
    }

    /// The time on the bound stream from a call's start to the end of its work, idle gaps included. Calls under
    /// 400 us are sampled. `None` if no stream was bound, or the work ran on another.
    pub fn gpu_latency(&self) -> Option<Latency> {
        self.figures.gpu_latency
    }

    /// How many timed rounds there were.
    pub fn rounds(&self) -> usize {
        self.figures.rounds_ns.len().max(1)
    }

    /// How far the true median round may lie from the one seen. `None` with fewer than five rounds.
    pub fn noise_percent(&self) -> Option<f64> {
        noise_percent(&self.figures.rounds_ns)
    }

    /// Whether the noise came down to what [`until_steady`](super::Options::until_steady) asked for.
    pub fn is_steady(&self) -> bool {
        self.figures.is_steady
    }

    /// The spans of the timed phase, if [asked for](super::Options::profile).
    pub fn profile(&self) -> Option<&Profile> {
        self.profile.as_ref()
    }
}

/// PyTorch's text, with no final newline.
impl fmt::Display for ExecutionStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Average latency per example: {}", format_time(f64::from(self.latency_avg_ms()) * 1e3))?;
        writeln!(f, "Total number of iterations: {}", self.num_iters())?;
        writeln!(
            f,
            "Total number of iterations per second (across all threads): {:.2}",
            self.iters_per_second()
        )?;
        write!(f, "Total time: {}", format_time(self.total_time_seconds() * 1e6))
    }
}

fn median(rounds_ns: &[u64]) -> Option<Median> {
    Median::of(&rounds_ns.iter().copied().map(Time::all_self).collect::<Vec<_>>())
}

pub(super) fn noise_percent(rounds_ns: &[u64]) -> Option<f64> {
    let Median { low_ns, ns, high_ns, .. } = median(rounds_ns).filter(|_| rounds_ns.len() >= MIN_SAMPLES)?;
    Some((ns - low_ns).max(high_ns - ns) as f64 * 100.0 / ns as f64)
}
