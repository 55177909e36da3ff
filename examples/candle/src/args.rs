//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use candle_core::DType;
use clap::Parser;

/// Prints where the time of a BERT or Llama step goes.
#[derive(Parser)]
pub struct Args {
    /// With random weights: `minilm`, `llama`, `bert` or a config.json. With real ones: a folder, or OWNER/NAME
    /// on the Hugging Face hub
    pub model: String,
    /// Steps to record, or to a block with --overhead
    #[arg(long, default_value = "10")]
    pub steps: NonZeroUsize,
    /// Sequences in a step [default: 1, or 32 for `bert`]
    #[arg(long)]
    pub batch: Option<NonZeroUsize>,
    /// BERT: tokens in a sequence. Llama: tokens before the one that a step decodes [default: 32, 256 for `bert`,
    /// 64 for a Llama]
    #[arg(long)]
    pub tokens: Option<NonZeroUsize>,
    /// f32, f16 or bf16 [default: f32, or bf16 for a Llama on a GPU]
    #[arg(long)]
    pub dtype: Option<DType>,
    /// Also save a Chrome trace, for Perfetto
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Also record each span's kernels, through CUPTI
    #[arg(long)]
    pub kernels: bool,
    /// Capture the forward pass as a CUDA graph, and replay that in each step. It implies --kernels
    #[arg(long)]
    pub graph: bool,
    /// Print what the layer adds to a step instead of the table
    #[arg(long, conflicts_with_all = ["trace", "kernels"])]
    pub overhead: bool,
    /// Answer requests of varying length until stopped. Set TRACING_CUDA_LISTEN to watch it
    #[arg(long, conflicts_with_all = ["steps", "tokens", "trace", "kernels", "graph", "overhead"])]
    pub serve: bool,
    /// Answer only the requests in this file. A line such as `64 16` has the tokens of a prompt and of its answer,
    /// which BERT ignores
    #[arg(long, value_name = "FILE", requires = "serve")]
    pub requests: Option<PathBuf>,
    /// Bind another stream than the one that candle launches on, to see what the layer makes of that mistake
    #[arg(long)]
    pub wrong_stream: bool,
}
