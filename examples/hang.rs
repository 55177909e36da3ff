//! Names the span whose kernel hangs.

#[path = "support/gpu.rs"]
mod gpu;

use std::error::Error;
use std::time::Duration;

use tracing::info_span;
use tracing_cuda::Stream;
use tracing_subscriber::prelude::*;

fn main() -> Result<(), Box<dyn Error>> {
    let device = gpu::Gpu::open()?;
    println!("{device}\n");
    let (layer, gpu) = tracing_cuda::builder()
        .stall_timeout(Duration::from_secs(1))
        .on_incident(|incident| println!("{incident}\n"))
        .build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;

    let stream = device.context().new_stream()?;
    let _bound = Stream::from(&stream).bind();
    let (usual, too_long) = (Duration::from_micros(100), Duration::from_secs(2));
    info_span!("decode").in_scope(|| {
        info_span!("attention").in_scope(|| device.spin(&stream, usual))?;
        info_span!("all_reduce").in_scope(|| device.spin(&stream, too_long))?;
        info_span!("mlp").in_scope(|| device.spin(&stream, usual))
    })?;
    stream.synchronize()?;

    gpu.flush(Duration::from_secs(1));
    println!("{}", gpu.status());
    Ok(())
}
