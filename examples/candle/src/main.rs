//! Profiles candle's BERT and Llama, unmodified, through the spans that they already have.

#[cfg(feature = "cuda")]
mod graph;
mod hub;
mod overhead;
mod weights;
mod workload;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use clap::Parser;
use tracing_subscriber::prelude::*;

use crate::weights::Source;
use crate::workload::Workload;

/// Prints where the time of a BERT or Llama step goes.
#[derive(Parser)]
struct Args {
    /// With random weights: `minilm`, `llama`, `bert` or a config.json. With real ones: a folder, or OWNER/NAME
    /// on the Hugging Face hub
    model: String,
    /// Steps to record, or to a block with --overhead
    #[arg(long, default_value = "10")]
    steps: NonZeroUsize,
    /// Sequences in a step [default: 1, or 32 for `bert`]
    #[arg(long)]
    batch: Option<NonZeroUsize>,
    /// BERT: tokens in a sequence. Llama: tokens before the one that a step decodes [default: 32, 256 for `bert`,
    /// 64 for a Llama]
    #[arg(long)]
    tokens: Option<NonZeroUsize>,
    /// f32, f16 or bf16 [default: f32, or bf16 for a Llama on a GPU]
    #[arg(long)]
    dtype: Option<DType>,
    /// Also save a Chrome trace, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Also record each span's kernels, through CUPTI
    #[arg(long)]
    kernels: bool,
    /// Capture the forward pass as a CUDA graph, and replay that in each step. It implies --kernels
    #[arg(long)]
    graph: bool,
    /// Print what the layer adds to a step instead of the table
    #[arg(long, conflicts_with_all = ["trace", "kernels"])]
    overhead: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(cfg!(feature = "cuda") || !args.graph, "--graph needs a GPU: build with --features cuda");

    // candle makes its spans with the model, so the subscriber comes first.
    let (layer, gpu) = tracing_cuda::builder().build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;

    let device = if cfg!(feature = "cuda") { Device::new_cuda(0)? } else { Device::Cpu };
    #[cfg(feature = "cuda")]
    if args.graph {
        // SAFETY: all work is on one stream. A capture cannot wait for the events with which cudarc orders streams.
        unsafe { device.as_cuda_device()?.disable_event_tracking() };
    }
    #[cfg(feature = "cuda")]
    let _bound = tracing_cuda::Stream::from(device.as_cuda_device()?.cuda_stream()).bind();

    let source = Source::find(&args.model)?;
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
