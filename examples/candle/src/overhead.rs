//! What the layer adds to a step.

use std::time::{Duration, Instant};

use anyhow::Result;
use tracing_cuda::Handle;

use crate::workload::Workload;

const ROUNDS: usize = 12;

#[derive(Clone, Copy)]
enum Mode {
    /// The baseline. A model's spans stay with the subscriber that they were made under, so a bare registry would
    /// need a second copy of the model, at another place in memory.
    Off,
    Default,
    Recording,
}

const MODES: [(Mode, &str); 3] =
    [(Mode::Off, "layer switched off"), (Mode::Default, "default mode"), (Mode::Recording, "recording")];

/// Runs blocks of `steps` steps in each mode by turns, so that drift in the machine's speed meets them all alike.
pub fn compare(workload: &Workload, gpu: &Handle, steps: usize) -> Result<()> {
    let mut times = MODES.map(|_| Vec::new());
    for round in 0..ROUNDS {
        for turn in 0..MODES.len() {
            let index = (round + turn) % MODES.len();
            times[index].push(block(workload, gpu, MODES[index].0, steps)?);
        }
    }

    let medians = times.map(|mut times| {
        times.sort();
        times[times.len() / 2].as_secs_f64()
    });
    println!("mean step, in the median of {ROUNDS} blocks of {steps}");
    for ((_, name), median) in MODES.iter().zip(medians) {
        println!("{name:20}{:10.3} ms{:8.3}x", median * 1e3, median / medians[0]);
    }
    println!("{}", gpu.status());
    Ok(())
}

/// The mean, since a median would hide the few steps that the default mode times in full.
fn block(workload: &Workload, gpu: &Handle, mode: Mode, steps: usize) -> Result<Duration> {
    gpu.set_enabled(!matches!(mode, Mode::Off));
    let recording = matches!(mode, Mode::Recording).then(|| gpu.record());
    let start = Instant::now();
    workload.run(steps)?;
    let mean = start.elapsed().div_f64(steps as f64);
    // The worker finishes with this block before the next one starts.
    drop(recording.map(|recording| recording.finish()));
    gpu.flush(Duration::from_secs(5));
    gpu.set_enabled(true);
    Ok(mean)
}
