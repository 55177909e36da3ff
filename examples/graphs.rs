//! Shows the spans inside a CUDA graph. It captures one token of a small Llama, as recorded on an H100, and records ten
//! replays.
//!
//! With a path as its argument, it also saves the profile there.

use std::error::Error;

use sim::{Gpu, RecordedGraph, Sim};
use tracing::info_span;
use tracing_cuda::Stream;
use tracing_cuda::cupti::Options;
use tracing_subscriber::prelude::*;

fn main() -> Result<(), Box<dyn Error>> {
    let mut options = Options::new();
    let sim = (!sim::real_gpu_present()).then(Sim::start);
    if let Some(sim) = &sim {
        println!("No GPU found: running on the simulated driver, so GPU times are simulated.\n");
        sim.set_measured_costs(true);
        options = options.library(sim::library_path().ok_or("the simulated driver was not built")?);
    }
    let (layer, gpu) = tracing_cuda::builder().build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;

    let device = Gpu::open(0);
    let stream = device.stream();
    // The layer marks a capture on the bound stream. Nothing else is needed yet, and CUPTI is not even loaded.
    let _bound = Stream::from(&stream).bind();
    let model = RecordedGraph::llama(&device, &stream);
    let graph = model.capture(1, |name| sim::recorded_span!(name).entered());

    let recording = gpu.record_kernels(options);
    for _ in 0..10 {
        let _step = info_span!("decode").entered();
        graph.replay();
        stream.synchronize()?;
    }
    let profile = recording.finish();

    if let Some(path) = std::env::args_os().nth(1) {
        profile.export_chrome_trace(path)?;
    }
    println!("{}\n{profile}", profile.summary());
    Ok(())
}
