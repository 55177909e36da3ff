//! Times real kernels on two streams. It prints a recording of a few steps, then the sums that the default mode keeps.
//!
//! `cargo run -p quickstart --profile quick` is the quickest way to build it.

#[path = "support/gpu.rs"]
mod gpu;

use std::error::Error;
use std::time::Duration;

use tracing::info_span;
use tracing_cuda::Stream;
use tracing_subscriber::prelude::*;

use self::gpu::{Gpu, NoGpu};

const ELEMENTS: usize = 4 << 20;
const LIVE_STEPS: usize = 500;
const RECORDED_STEPS: usize = 20;

fn main() -> Result<(), Box<dyn Error>> {
    let device = match Gpu::open() {
        Err(NoGpu::Neither) => None,
        opened => Some(opened?),
    };
    match &device {
        Some(device) => println!("{device}\n"),
        None => println!("No GPU found, and no simulated driver: only host times are shown.\n"),
    }
    let run = |steps| match &device {
        Some(device) => decode(device, steps),
        None => info_span!("decode").in_scope(|| {
            std::thread::sleep(Duration::from_millis(1));
            Ok(())
        }),
    };

    let (layer, gpu) = tracing_cuda::builder().prometheus().build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;

    // The default mode counts every span and times a sample. A server would add this page to its /metrics.
    run(LIVE_STEPS)?;
    gpu.flush(Duration::from_secs(5));
    let page = gpu.prometheus_text();

    // A recording times every span.
    let recording = gpu.record();
    run(RECORDED_STEPS)?;
    let profile = recording.finish();
    println!("{}\n{profile}", profile.summary());

    if device.is_some() {
        println!("From the Prometheus page, after {LIVE_STEPS} steps in default mode:");
        print_sums(&page);
    }
    Ok(())
}

/// Steps of a made-up model, which updates a cache on a second stream meanwhile.
fn decode(device: &Gpu, steps: usize) -> Result<(), Box<dyn Error>> {
    let (main, side) = (device.context().new_stream()?, device.context().new_stream()?);
    let (x, mut cache) = (side.alloc_zeros::<f32>(ELEMENTS)?, side.alloc_zeros::<f32>(ELEMENTS)?);
    let logits = main.alloc_zeros::<f32>(1024)?;

    let _bound = Stream::from(&main).bind();
    for _ in 0..steps {
        let _step = info_span!("decode").entered();
        for _ in 0..4 {
            let _block = info_span!("block").entered();
            info_span!("attention").in_scope(|| device.spin(&main, Duration::from_micros(300)))?;
            info_span!("mlp").in_scope(|| device.spin(&main, Duration::from_micros(500)))?;
        }
        {
            let _bound = Stream::from(&side).bind();
            let _update = info_span!("update_cache").entered();
            for _ in 0..8 {
                device.saxpy(&side, 0.5, &x, &mut cache)?;
            }
        }
        info_span!("readback").in_scope(|| main.clone_dtoh(&logits))?;
    }
    Ok(side.synchronize()?)
}

/// Prints each span's calls and self time, without the label of the device.
fn print_sums(page: &str) {
    for line in page.lines() {
        let Some((series, rest)) = line.split_once(",hw_id=") else { continue };
        if series.starts_with("gpu_span_calls_total") || series.starts_with("gpu_span_time_seconds_total") {
            let value: f64 = rest.rsplit(' ').next().and_then(|it| it.parse().ok()).unwrap_or(f64::NAN);
            println!("{series}}} {}", (value * 1e3).round() / 1e3);
        }
    }
}
