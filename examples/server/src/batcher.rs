//! The one thread that launches GPU work. It runs whatever has queued up, in batches.

use std::thread::JoinHandle;

use cudarc::driver::DriverError;
use tokio::sync::{mpsc, oneshot};
use tracing::{Span, info_span};
use tracing_cuda::Stream;

use crate::model::{Models, Pass};

const MAX_QUEUED: usize = 1024;
/// A batch is as slow as its longest context, so contexts of more than this many tokens get batches of their own.
const LONG_CONTEXT: u32 = 16_384;

pub type Queue = mpsc::Sender<Job>;

pub struct Job {
    pub pass: Pass,
    /// The request's span. It is only linked to here, never entered.
    pub request: Span,
    pub reply: oneshot::Sender<Result<Done, DriverError>>,
}

pub struct Done {
    pub batch: u64,
    pub output: Vec<f32>,
}

/// The thread ends when the last sender of the queue is dropped.
pub fn start(models: Models, max_batch: usize) -> std::io::Result<(Queue, JoinHandle<()>)> {
    let (queue, mut queued) = mpsc::channel::<Job>(MAX_QUEUED);
    let thread = std::thread::Builder::new().name("gpu".into()).spawn(move || {
        // Only this thread is bound, so the runtime's workers never make a CUDA call.
        let _bound = Stream::from(models.stream()).bind();
        let kind = |job: &Job| (job.pass.model, job.pass.phase, job.pass.context > LONG_CONTEXT);
        let mut waiting = Vec::new();
        for batch in 1.. {
            if waiting.is_empty() && queued.blocking_recv_many(&mut waiting, max_batch) == 0 {
                return;
            }
            let first = kind(&waiting[0]);
            run(&models, batch, waiting.extract_if(.., |job| kind(job) == first).collect());
        }
    })?;
    Ok((queue, thread))
}

/// `jobs` are of one model and one phase, and there is at least one.
fn run(models: &Models, batch: u64, jobs: Vec<Job>) {
    let tokens = jobs.iter().map(|job| job.pass.tokens).sum();
    let context = jobs.iter().map(|job| job.pass.context).fold(0, u32::max);
    let pass = Pass { tokens, context, ..jobs[0].pass };
    let (model, phase) = (pass.model.as_str(), pass.phase.as_str());
    // A batch serves many traces, so it has one of its own, with links both ways.
    let span = info_span!(parent: None, "batch", model, phase, batch, tokens, context, requests = jobs.len());
    for job in &jobs {
        span.follows_from(&job.request);
        job.request.follows_from(&span).record("batch", batch);
    }
    let result = span.in_scope(|| models.forward(pass));
    for job in jobs {
        // The client may have gone away.
        let _ = job.reply.send(result.clone().map(|output| Done { batch, output }));
    }
}
