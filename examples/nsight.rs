//! Spans, events, threads and an async span, to look at in Nsight Systems. It needs no GPU.
//!
//! ```sh
//! cargo build --release --example nsight
//! nsys profile --trace=nvtx target/release/examples/nsight
//! ```

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use tracing::{Instrument, info, info_span};
use tracing_cuda::nvtx;
use tracing_subscriber::prelude::*;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = nvtx::Options::default().lifetimes(|span| span.name() == "request");
    #[cfg(feature = "nvtx-domains")]
    let options = options.domain("example").payload("batch");
    let (layer, gpu) = tracing_cuda::builder().nvtx(options).build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;

    {
        let _range = nvtx::range!("load {} layers", 4);
        work(2);
    }
    thread::scope(|scope| {
        for worker in 0..2 {
            thread::Builder::new().name(format!("inference-worker-{worker}")).spawn_scoped(scope, infer)?;
        }
        std::io::Result::Ok(())
    })?;
    block_on(respond().instrument(info_span!("request")));

    println!("{}", gpu.status());
    Ok(())
}

fn infer() {
    // Made once and entered many times, as a model's spans are.
    let (attention, mlp) = (info_span!("attention"), info_span!("mlp"));
    for batch in 1..=3 {
        let _step = info_span!("step", batch).entered();
        for _layer in 0..4 {
            attention.in_scope(|| work(2));
            mlp.in_scope(|| work(1));
        }
        info!(batch, "step done");
    }
}

/// Each poll is a range of its own. The span's lifetime also covers the waits between them.
async fn respond() {
    let mut tokens = 0;
    std::future::poll_fn(|context| {
        info_span!("token").in_scope(|| work(1));
        tokens += 1;
        if tokens == 3 {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Stands in for an async runtime that has other tasks to run between polls.
fn block_on(future: impl Future<Output = ()>) {
    let mut future = pin!(future);
    while future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        work(2);
    }
}

fn work(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}
