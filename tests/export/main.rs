//! From the environment to a backend: the variables, OTLP, the `metrics` facade and distributed traces.

#[cfg(feature = "otlp")]
mod backend;
#[cfg(feature = "metrics")]
mod facade;
#[cfg(feature = "otlp")]
mod otlp;
#[cfg(feature = "otel-spans")]
mod traces;
mod variables;

use std::time::Duration;

use tracing::subscriber::with_default;
use tracing_cuda::CudaLayer;
use tracing_subscriber::prelude::*;

const MS: Duration = Duration::from_millis(1);
/// Only a broken test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

fn under<T>(layer: CudaLayer, work: impl FnOnce() -> T) -> T {
    with_default(tracing_subscriber::registry().with(layer), work)
}

/// Runs `count` steps of 2 ms and 10 tokens on a fresh stream. The gate makes their times exact.
#[cfg(any(feature = "otlp", feature = "metrics"))]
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
