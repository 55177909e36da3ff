//! An inference service: HTTP on tokio, one thread that batches requests for the GPU, and two made-up models.
//!
//! All that tracing-cuda needs is in `telemetry.rs`, and one `bind` in `batcher.rs`.

mod api;
mod batcher;
#[path = "../../support/gpu.rs"]
mod gpu;
mod model;
mod telemetry;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::batcher::Queue;
use self::gpu::Gpu;
use self::model::{ModelName, Models};
use self::telemetry::Telemetry;

/// An inference service with GPU metrics, traces and profiles.
#[derive(Parser)]
struct Args {
    /// Where to serve /embed, /generate and /inject
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// The loopback port of /metrics, /status, /slow, /flight and /profile, unless TRACING_CUDA_LISTEN is set
    #[arg(long, default_value_t = 8081)]
    admin_port: u16,
    /// The most requests in one batch
    #[arg(long, default_value = "32")]
    max_batch: NonZeroUsize,
    /// The GPU time that the model `text` takes for each token, in microseconds. `code` takes twice as long
    #[arg(long, default_value_t = 5)]
    token_micros: u32,
    /// Keep both models busy with made-up requests
    #[arg(long)]
    traffic: bool,
    /// Leave the GPU layer out, to measure what it costs
    #[arg(long)]
    no_layer: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let gpu = Gpu::open()?;
    println!("{gpu}");
    // Entries still pending at shutdown would be lost with the context, so that outlives the telemetry.
    let _context = gpu.context().clone();

    // Before the models are built: spans made without a subscriber stay disabled.
    let telemetry = Telemetry::install(!args.no_layer, args.admin_port)?;
    let models = Models::load(gpu, Duration::from_micros(args.token_micros.into()))?;
    let (queue, batcher) = batcher::start(models, args.max_batch.get())?;

    tokio::runtime::Runtime::new()?.block_on(serve(&args, queue, &telemetry))?;
    batcher.join().map_err(|_| anyhow!("the GPU thread panicked"))
}

async fn serve(args: &Args, queue: Queue, telemetry: &Telemetry) -> Result<()> {
    let listener =
        TcpListener::bind(args.listen).await.with_context(|| format!("cannot listen on {}", args.listen))?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let admin = telemetry.address().map(|address| format!(", admin on http://{address}")).unwrap_or_default();
    println!("Serving on http://{}{admin}", listener.local_addr()?);

    if args.traffic {
        for model in [ModelName::Text, ModelName::Code] {
            tokio::spawn(api::make_traffic(queue.clone(), model));
        }
    }

    let stop = async move {
        tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () }
    };
    Ok(axum::serve(listener, api::routes(queue)).with_graceful_shutdown(stop).await?)
}
