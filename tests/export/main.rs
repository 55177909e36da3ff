//! From the environment to a backend: the variables, the exporters, the endpoints, `top` and distributed traces.

#[cfg(feature = "otlp")]
mod backend;
#[cfg(feature = "metrics")]
mod facade;
mod harmless;
mod labels;
#[cfg(feature = "otlp")]
mod otlp;
mod page;
mod problems;
#[cfg(feature = "serve")]
mod program;
#[cfg(feature = "serve")]
mod serve;
mod status;
#[cfg(all(feature = "serve", feature = "cli"))]
mod top;
#[cfg(feature = "otel-spans")]
mod traces;
#[cfg(all(feature = "serve", feature = "cli"))]
mod tree;
mod variables;

use std::time::Duration;

use tracing::subscriber::with_default;
use tracing_cuda::CudaLayer;
use tracing_subscriber::prelude::*;

/// What `src/export` imports from its crate, for the test that compiles it here.
mod model {
    pub use tracing_cuda::profile::Verdict;
    pub use tracing_cuda::{
        Batch, DeviceMemory, IncidentKind, MemoryReport, Node, Problem, Sample, Sink, Untimed, Value,
    };
}

mod shared {
    pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

const MS: Duration = Duration::from_millis(1);
/// Only a broken test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

fn under<T>(layer: CudaLayer, work: impl FnOnce() -> T) -> T {
    with_default(tracing_subscriber::registry().with(layer), work)
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(5 * MS);
    }
}

/// The value of the one series with this name, on a Prometheus page, whose line has `label` in it.
fn value(page: &str, name: &str, label: &str) -> f64 {
    let is_wanted = |line: &&str| line.split(['{', ' ']).next() == Some(name) && line.contains(label);
    let [line] = *Vec::from_iter(page.lines().filter(is_wanted)) else { panic!("{name} {label}: {page}") };
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// Runs `count` steps of 2 ms and 10 tokens on a fresh stream. The gate makes their times exact.
fn decode(sim: &sim::Sim, count: usize) {
    let gpu = sim.gpu(0);
    let stream = gpu.stream();
    // Pending entries would be lost with the context, which the session ends anyway.
    std::mem::forget(std::sync::Arc::clone(gpu.context()));
    let _bound = tracing_cuda::Stream::from(&stream).bind();
    let _gate = sim.gate(&stream);
    for _ in 0..count {
        let step = tracing::info_span!("decode", tokens = 10, model = "a \"b\"\n");
        step.in_scope(|| gpu.spin(&stream, 2 * MS));
    }
}
