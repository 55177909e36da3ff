//! How to run a benchmark.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};

pub(super) const MAX_THREADS: usize = 1024;
const MAX_ITERS: u64 = 1_000_000_000_000;

/// How to run a benchmark. The defaults are PyTorch's: one thread, 10 warm-up calls and 100 timed ones.
#[derive(Clone, Debug)]
#[must_use]
pub struct BenchmarkOptions {
    pub(super) threads: usize,
    pub(super) warmup_iters: u64,
    pub(super) iters: u64,
    pub(super) seed: u64,
    pub(super) steady: Option<Steady>,
    pub(super) profile: bool,
    pub(super) profile_path: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Steady {
    pub(super) percent: f64,
    pub(super) time_limit: Duration,
}

impl Default for BenchmarkOptions {
    fn default() -> Self {
        Self {
            threads: 1,
            warmup_iters: 10,
            iters: 100,
            seed: 0,
            steady: None,
            profile: false,
            profile_path: None,
        }
    }
}

impl BenchmarkOptions {
    /// How many threads call the module at once, from 1 to 1,024.
    pub fn num_calling_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The calls that each thread makes before timing, up to 10^12.
    pub fn num_warmup_iters(self, warmup_iters: u64) -> Self {
        Self { warmup_iters, ..self }
    }

    /// The timed calls in a round, shared among the threads, from 1 to 10^12.
    pub fn num_iters(self, iters: u64) -> Self {
        Self { iters, ..self }
    }

    /// Decides which input each iteration gets, whatever the number of threads. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Repeats the timed round until its [noise](super::ExecutionStats::noise_percent) is at most `percent`, and
    /// gives the median round. That takes 8 rounds or more. None starts after `time_limit`, or after 1,000 rounds.
    pub fn until_steady(self, percent: f64, time_limit: Duration) -> Self {
        Self { steady: Some(Steady { percent, time_limit }), ..self }
    }

    /// Records the spans of the timed phase for [`ExecutionStats::profile`](super::ExecutionStats::profile), each
    /// call inside one named `iteration`. Their cost is part of the result.
    ///
    /// It uses the [`CudaLayer`](crate::CudaLayer) in the program's subscriber or, with no subscriber, one of its own.
    /// That one cannot see spans made earlier, so for candle install the layer before the model is built.
    pub fn profile(self, profile: bool) -> Self {
        Self { profile, ..self }
    }

    /// Records a [`profile`](Self::profile) and [exports](crate::Profile::export_chrome_trace) it here. An empty path
    /// asks for none.
    pub fn profiler_output_path(self, path: impl Into<PathBuf>) -> Self {
        Self { profile_path: Some(path.into()).filter(|path| !path.as_os_str().is_empty()), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let within = |name, value: u64, least: u64, most: u64| match (least..=most).contains(&value) {
            true => Ok(()),
            false => Err(Error::invalid_input(format!("{name} must be from {least} to {most}, not {value}"))),
        };
        within("num_calling_threads", self.threads as u64, 1, MAX_THREADS as u64)?;
        within("num_iters", self.iters, 1, MAX_ITERS)?;
        within("num_warmup_iters", self.warmup_iters, 0, MAX_ITERS)?;
        match self.steady {
            Some(Steady { percent, .. }) if !(0.0..=100.0).contains(&percent) => Err(Error::invalid_input(
                format!("the noise to run until must be from 0 to 100 percent, not {percent}"),
            )),
            _ => Ok(()),
        }
    }
}
