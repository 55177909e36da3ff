//! A newcomer's program, for .ci/package. It prints a profile and its address, then decodes until it is killed.

use tracing_subscriber::prelude::*;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    let mut buffer = stream.alloc_zeros::<u8>(1 << 20)?;

    let (layer, gpu) = tracing_cuda::builder().build_from_env()?;
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    let _bound = tracing_cuda::Stream::from(&stream).bind();

    let mut decode = || {
        tracing::info_span!("decode", model = "small").in_scope(|| stream.memset_zeros(&mut buffer))?;
        tracing::trace_span!("filtered").in_scope(|| stream.synchronize())
    };
    let recording = gpu.record();
    for _ in 0..20 {
        decode()?;
    }
    let profile = recording.finish();
    profile.export_chrome_trace("decode.json")?;
    println!("{profile}\n{}", gpu.status());
    loop {
        decode()?;
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
}
