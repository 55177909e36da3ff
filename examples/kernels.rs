//! Shows which kernels, copies and memory each span caused, and what launching on the wrong stream looks like.
//!
//! With a path as its argument, it also saves the timeline there.

#[path = "support/gpu.rs"]
mod gpu;

use std::error::Error;
use std::time::Duration;

use tracing::info_span;
use tracing_cuda::Stream;
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::GroupBy;
use tracing_subscriber::prelude::*;

use self::gpu::Gpu;

const ELEMENTS: usize = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let device = Gpu::open()?;
    println!("{device}\n");
    let (layer, gpu) = tracing_cuda::builder().build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;

    let mut options = Options::new().memory(true);
    if device.is_simulated() {
        // The simulated driver, which is loaded under this name, has a simulated CUPTI in it.
        options = options.library("libcuda.so");
    }
    let recording = gpu.record_kernels(options);
    decode(&device)?;
    let profile = recording.finish();

    println!("{}\n{profile}\n{}", profile.summary(), profile.report(GroupBy::Path));
    if let Some(path) = std::env::args_os().nth(1) {
        profile.export_chrome_trace(path)?;
    }
    Ok(())
}

/// Ten steps of a made-up model.
fn decode(device: &Gpu) -> Result<(), Box<dyn Error>> {
    let (main, side) = (device.context().new_stream()?, device.context().new_stream()?);
    let input = vec![1.0f32; ELEMENTS];
    let _bound = Stream::from(&main).bind();
    for _ in 0..10 {
        let _step = info_span!("decode").entered();
        let x = info_span!("upload").in_scope(|| main.clone_htod(&input))?;
        let mut y = main.alloc_zeros::<f32>(ELEMENTS)?;

        // The host takes longer over each launch than the GPU does, so the stream is mostly idle.
        let small_ops = info_span!("small_ops").entered();
        for _ in 0..8 {
            std::thread::sleep(Duration::from_micros(50));
            device.saxpy(&main, 0.5, &x, &mut y)?;
        }
        drop(small_ops);
        info_span!("matmul").in_scope(|| device.spin(&main, Duration::from_millis(2)))?;
        // A mistake: this is not the bound stream, so events see none of it.
        info_span!("update_cache").in_scope(|| device.spin(&side, Duration::from_micros(400)))?;
        info_span!("readback").in_scope(|| main.clone_dtoh(&y.slice(..1024)))?;
    }
    Ok(())
}
