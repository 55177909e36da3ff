//! The one thread that launches GPU work. It runs whatever has queued up as a batch.

use std::thread::JoinHandle;

use cudarc::driver::DriverError;
use tokio::sync::{mpsc, oneshot};
use tracing::{Span, info_span};
use tracing_cuda::Stream;

use crate::model::Model;

const MAX_QUEUED: usize = 1024;

pub type Queue = mpsc::Sender<Job>;

pub struct Job {
    pub tokens: u32,
    /// The request's span. It is only linked to here, never entered.
    pub request: Span,
    pub reply: oneshot::Sender<Result<Done, DriverError>>,
}

pub struct Done {
    pub batch: u64,
    pub embedding: Vec<f32>,
}

/// The thread ends when the last sender of the queue is dropped.
pub fn start(model: Model, max_batch: usize) -> std::io::Result<(Queue, JoinHandle<()>)> {
    let (queue, mut queued) = mpsc::channel(MAX_QUEUED);
    let thread = std::thread::Builder::new().name("gpu".into()).spawn(move || {
        // Only this thread is bound, so the runtime's workers never make a CUDA call.
        let _bound = Stream::from(model.stream()).bind();
        for batch in 1.. {
            let mut jobs = Vec::new();
            if queued.blocking_recv_many(&mut jobs, max_batch) == 0 {
                return;
            }
            run(&model, batch, jobs);
        }
    })?;
    Ok((queue, thread))
}

fn run(model: &Model, batch: u64, jobs: Vec<Job>) {
    let tokens = jobs.iter().map(|job| job.tokens).sum();
    // A batch serves many traces, so it has one of its own, with links both ways.
    let span = info_span!(parent: None, "batch", batch, tokens, requests = jobs.len());
    for job in &jobs {
        span.follows_from(&job.request);
        job.request.follows_from(&span).record("batch", batch);
    }
    let result = span.in_scope(|| model.forward(tokens));
    for job in jobs {
        // The client may have gone away.
        let _ = job.reply.send(result.clone().map(|embedding| Done { batch, embedding }));
    }
}
