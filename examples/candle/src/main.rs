//! Profiles candle's BERT and Llama, unmodified, through the spans that they already have.

mod account;
mod args;
#[cfg(feature = "cuda")]
mod graph;
mod hub;
mod models;
mod overhead;
mod server;
mod weights;
mod workload;

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use candle_core::Device;
use clap::Parser;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

use crate::account::AccountLayer;
use crate::args::Args;
use crate::server::Server;
use crate::weights::Source;
use crate::workload::Workload;

fn main() -> Result<()> {
    let args = Args::parse();
    for (flag, is_given) in [("--graph", args.graph), ("--wrong-stream", args.wrong_stream)] {
        ensure!(cfg!(feature = "cuda") || !is_given, "{flag} needs a GPU: build with --features cuda");
    }

    let device = match (cfg!(feature = "cuda"), args.wrong_stream) {
        (false, _) => Device::Cpu,
        (true, false) => Device::new_cuda(0)?,
        (true, true) => Device::new_cuda_with_stream(0)?,
    };

    // candle makes its spans with the model, so the subscriber comes first. The filter is on the log alone, since
    // those spans are at the level TRACE.
    let (layer, gpu) = tracing_cuda::builder().work_field("tokens").build_from_env()?;
    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_filter(LevelFilter::WARN);
    let subscriber = tracing_subscriber::registry().with(layer).with(log).with(AccountLayer::if_asked()?);
    tracing::subscriber::set_global_default(subscriber)?;

    #[cfg(feature = "cuda")]
    let _bound = if args.wrong_stream {
        tracing_cuda::Stream::per_thread().bind()
    } else {
        tracing_cuda::Stream::from(device.as_cuda_device()?.cuda_stream()).bind()
    };
    #[cfg(feature = "cuda")]
    if args.graph {
        // SAFETY: all work is on one stream. A capture cannot wait for the events with which cudarc orders streams.
        unsafe { device.as_cuda_device()?.disable_event_tracking() };
    }

    let source = Source::find(&args.model)?;
    if args.serve {
        let batch = args.batch.map_or(1, NonZeroUsize::get);
        let server = Server::load(&source, batch, args.dtype, &device)?;
        println!("{}", gpu.status());
        return server.run(args.requests.as_deref());
    }
    let workload = Workload::load(&source, &args, &device)?;
    println!("{}: {workload}", args.model);
    // The first steps load kernels and fill the allocator's pools.
    workload.run(2)?;

    if args.overhead {
        return overhead::compare(&workload, &gpu, args.steps.get());
    }
    let recording =
        if args.kernels || args.graph { gpu.record_kernels(Default::default()) } else { gpu.record() };
    // Nsight Systems can be told to capture only this range, and then sees the same steps.
    let range = tracing_cuda::nvtx::range("recorded");
    workload.run(args.steps.get())?;
    drop(range);
    let profile = recording.finish();
    println!("{}\n{profile}", profile.summary());
    if let Some(path) = &args.trace {
        profile.export_chrome_trace(path)?;
    }
    Ok(())
}
