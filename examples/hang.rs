//! Names the span whose kernel hangs, long after the default mode has stopped timing every span.

#[path = "support/gpu.rs"]
mod gpu;

use std::error::Error;
use std::time::Duration;

use tracing::info_span;
use tracing_cuda::Stream;
use tracing_subscriber::prelude::*;

const STEPS: u32 = 2000;
const USUAL: Duration = Duration::from_micros(50);
const TOO_LONG: Duration = Duration::from_secs(2);

fn main() -> Result<(), Box<dyn Error>> {
    let device = gpu::Gpu::open()?;
    println!("{device}\n");
    let (layer, gpu) = tracing_cuda::builder()
        .attributes(["layer"])
        .stall_timeout(Duration::from_secs(1))
        .on_incident(|incident| println!("{incident}"))
        .build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;

    let stream = device.context().new_stream()?;
    let _bound = Stream::from(&stream).bind();
    for step in 1..=STEPS {
        let _step = info_span!("decode").entered();
        for layer in 0..4 {
            info_span!("attention", layer).in_scope(|| device.spin(&stream, USUAL))?;
            let _all_reduce = info_span!("all_reduce", layer).entered();
            device.spin(&stream, if (step, layer) == (STEPS, 2) { TOO_LONG } else { USUAL })?;
            stream.synchronize()?;
        }
    }
    gpu.flush(Duration::from_secs(1));
    Ok(())
}
