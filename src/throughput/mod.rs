//! How many calls a second a module serves, as `torch.utils.ThroughputBenchmark` measures it, but with a clock
//! that stops when the GPU has finished.
//!
//! ```
//! use tracing_cuda::throughput::{Options, ThroughputBenchmark};
//!
//! let mut bench = ThroughputBenchmark::new(|text: &&str| text.parse::<f64>());
//! bench.add_input("2.5").add_input("1e-9");
//! assert_eq!(bench.run_once(&"4")?, 4.0);
//!
//! let stats = bench.benchmark(Options::default().num_calling_threads(2).num_iters(1000))?;
//! assert_eq!(stats.num_iters(), 1000);
//! println!("{}", stats.report());
//! # Ok::<(), tracing_cuda::Error>(())
//! ```

mod caller;
mod compare;
mod failure;
mod gpu;
mod latency;
mod module;
mod options;
mod progress;
mod report;
mod round;
mod run;
mod saved;
mod spans;
mod stats;
mod sweep;

use std::fmt;

pub use compare::Comparison;
pub use latency::Latency;
pub use module::{CallingThread, Module, with_state};
pub use options::BenchmarkOptions as Options;
pub use stats::ExecutionStats;
pub use sweep::Sweep;

use self::failure::Place;
use crate::error::{Error, Result};
use crate::model::text;
pub use crate::profile::Change;

/// A [`Module`] and the inputs to call it on.
pub struct ThroughputBenchmark<'a, M, I> {
    module: M,
    inputs: Vec<I>,
    work: Option<(String, WorkOfInput<'a, I>)>,
}

type WorkOfInput<'a, I> = Box<dyn Fn(&I) -> f64 + Send + Sync + 'a>;

impl<'a, M: Module<I>, I: Sync> ThroughputBenchmark<'a, M, I> {
    /// Takes a closure from `&I` to a `Result`, one made by [`with_state`], or any other [`Module`].
    pub fn new(module: M) -> Self {
        Self { module, inputs: Vec::new(), work: None }
    }

    /// Adds an input. Each call draws one, uniformly and with replacement. Several arguments go in a tuple.
    pub fn add_input(&mut self, input: I) -> &mut Self {
        self.inputs.push(input);
        self
    }

    /// Says how many of `unit`, such as tokens or bytes, an input is, for [`ExecutionStats::work_per_second`].
    /// `amount` is asked once for each input, before timing.
    pub fn work(&mut self, unit: &str, amount: impl Fn(&I) -> f64 + Send + Sync + 'a) -> &mut Self {
        self.work = Some((text::bounded(unit), Box::new(amount)));
        self
    }

    /// Calls the module once on this thread, with a fresh state, and gives its output.
    pub fn run_once(&self, input: &I) -> Result<M::Output> {
        let mut thread = CallingThread::new(0);
        let called = failure::catch(|| self.module.forward(&mut self.module.setup(&mut thread)?, input));
        called.map_err(|failure| failure.at(Place::RunOnce))
    }

    /// Warms the module up on each calling thread, then times the calls that they share, until the GPU is done.
    ///
    /// The threads start with this thread's `tracing` subscriber, CUDA context and [bound](crate::Stream::bind)
    /// stream. All have ended when this returns.
    ///
    /// # Errors
    /// With no inputs, threads or iterations; if the GPU faults; or if the profile cannot be written. The module's
    /// first error or panic gives an [`ErrorKind::Callback`](crate::ErrorKind::Callback) that says where it happened,
    /// with the original as its `source`.
    pub fn benchmark(&self, options: Options) -> Result<ExecutionStats> {
        options.check()?;
        if self.inputs.is_empty() {
            return Err(Error::invalid_input("the benchmark has no inputs: call add_input first"));
        }
        let mut stats = run::run(&self.module, &self.inputs, &self.amounts()?, &options)?;
        stats.figures.work_unit = self.work.as_ref().map(|(unit, _)| unit.clone());
        Ok(stats)
    }

    /// Runs [`benchmark`](Self::benchmark) with each number of calling threads in turn.
    ///
    /// # Errors
    /// As that does; with no counts or over 1,024; or with a profiler output path, which each run would overwrite.
    pub fn sweep(&self, thread_counts: impl IntoIterator<Item = usize>, options: Options) -> Result<Sweep> {
        let runs = sweep::plan(thread_counts, &options)?.into_iter().map(|options| self.benchmark(options));
        runs.collect::<Result<_>>().map(Sweep)
    }

    /// The work in each input.
    fn amounts(&self) -> Result<Vec<f64>> {
        let amount = |input| self.work.as_ref().map_or(0.0, |(_, amount)| amount(input));
        let checked = |(index, input)| match amount(input) {
            amount @ 0.0..=1e100 => Ok(amount),
            amount => Err(Error::invalid_input(format!(
                "the work of input {index} must be from 0 to 1e100, not {amount:?}"
            ))),
        };
        self.inputs.iter().enumerate().map(checked).collect()
    }
}

impl<M, I> fmt::Debug for ThroughputBenchmark<'_, M, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThroughputBenchmark").field("inputs", &self.inputs.len()).finish_non_exhaustive()
    }
}

/// A time in `us`, `ms` or `s`, with three decimals.
///
/// # Errors
/// Unless exactly one of the three is given.
pub fn format_time(time_us: Option<f64>, time_ms: Option<f64>, time_s: Option<f64>) -> Result<String> {
    let time_us = match (time_us, time_ms, time_s) {
        (Some(us), None, None) => us,
        (None, Some(ms), None) => ms * 1e3,
        (None, None, Some(s)) => s * 1e6,
        _ => return Err(Error::invalid_input("give exactly one of time_us, time_ms and time_s")),
    };
    Ok(crate::profile::text::format::format_time(time_us))
}
