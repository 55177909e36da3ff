//! What the feature `cupti` costs. Name parts to run only those: `recording`, `marking`, `windows`, `join`.
//!
//! It runs on a real GPU if there is one, and otherwise on the simulated driver. `windows` takes three minutes.

mod marking;
mod recording;
mod windows;

use std::time::Duration;

use sim::{Gpu, Sim};
use tracing_cuda::cupti::Options;

struct Setup {
    gpu: Gpu,
    options: Options,
}

fn main() {
    let parts: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wants = |part: &str| parts.is_empty() || parts.iter().any(|wanted| wanted == part);
    let sim = (!sim::real_gpu_present()).then(Sim::start);
    let mut options = Options::new();
    match &sim {
        Some(sim) => {
            println!("On the simulated driver, which charges CUPTI's cost as it was measured on an H100.");
            sim.set_measured_costs(true);
            options = options.library(sim::library_path().expect("it is loaded"));
        }
        None => println!("On a real GPU."),
    }
    let setup = Setup { gpu: Gpu::open(0), options };

    // The parts that replay a graph come last, since CUPTI stays in the driver after them.
    if wants("recording") {
        recording::run(&setup, recording::steps);
    }
    if wants("windows") {
        windows::run(&setup);
    }
    // This captures the same graph with other spans, after which a replay could not be matched to one capture.
    if wants("marking") {
        marking::run(&setup);
    }
    if wants("join") {
        if let Some(sim) = &sim {
            sim.set_measured_costs(false);
        }
        recording::run(&setup, recording::join);
    }
}

fn median(times: impl Iterator<Item = Duration>) -> Duration {
    let mut times: Vec<_> = times.collect();
    times.sort();
    times[times.len() / 2]
}
