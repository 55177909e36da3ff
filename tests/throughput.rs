//! The throughput benchmark. Every test starts a session first, since a benchmark looks for a CUDA driver.

#[path = "throughput/calls.rs"]
mod calls;
#[path = "throughput/failures.rs"]
mod failures;
#[path = "throughput/gpu.rs"]
mod gpu;
#[path = "throughput/results.rs"]
mod results;

use std::convert::Infallible;
use std::time::Duration;

use tracing_cuda::Result;
use tracing_cuda::throughput::{ExecutionStats, Module, Options, ThroughputBenchmark};

const MS: Duration = Duration::from_millis(1);

fn options(threads: usize, warm_up: u64, iters: u64) -> Options {
    Options::default().num_calling_threads(threads).num_warmup_iters(warm_up).num_iters(iters)
}

/// With one input, which says nothing.
fn run(module: impl Module<()>, options: Options) -> Result<ExecutionStats> {
    ThroughputBenchmark::new(module).add_input(()).benchmark(options)
}

fn always(call: impl Fn() + Sync) -> impl Module<()> {
    move |(): &()| {
        call();
        Ok::<_, Infallible>(())
    }
}

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in\n{text}");
}
