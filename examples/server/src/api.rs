//! The service's routes. The layer serves the metrics and profiles itself.

use std::time::Instant;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tracing::field::Empty;
use tracing::{Instrument, Span, error, info, info_span};

use crate::batcher::{Done, Job, Queue};
use crate::model::{ModelName, Pass, Phase};

const MAX_TOKENS: usize = 4096;
const GENERATED_TOKENS: u32 = 40;
const INJECTED_CONTEXT: u32 = 128_000;

type Refusal = (StatusCode, String);

#[derive(Deserialize)]
struct Request {
    input: String,
    #[serde(default)]
    model: ModelName,
}

#[derive(Serialize)]
struct Embedding {
    embedding: Vec<f32>,
    tokens: u32,
    batch: u64,
}

#[derive(Serialize)]
struct Completion {
    tokens: u32,
    generated_tokens: u32,
}

pub fn routes(queue: Queue) -> Router {
    let span = || info_span!("request", batch = Empty);
    Router::new()
        .route("/embed", post(move |queue, request| embed(queue, request).instrument(span())))
        .route("/generate", post(move |queue, request| generate(queue, request).instrument(span())))
        .route("/inject", post(move |queue| inject(queue).instrument(span())))
        .with_state(queue)
}

async fn embed(State(queue): State<Queue>, Json(request): Json<Request>) -> Result<Json<Embedding>, Refusal> {
    let (start, tokens) = (Instant::now(), count_tokens(&request.input)?);
    let Done { batch, output } = run(&queue, prefill(request.model, tokens)).await?;
    info!(tokens, took = ?start.elapsed(), "embedded");
    Ok(Json(Embedding { embedding: output, tokens, batch }))
}

async fn generate(
    State(queue): State<Queue>,
    Json(request): Json<Request>,
) -> Result<Json<Completion>, Refusal> {
    let (start, tokens) = (Instant::now(), count_tokens(&request.input)?);
    complete(&queue, request.model, tokens).await?;
    info!(tokens, took = ?start.elapsed(), "generated");
    Ok(Json(Completion { tokens, generated_tokens: GENERATED_TOKENS }))
}

/// Runs one decode step whose context is so long that `attention` makes the step slow.
async fn inject(State(queue): State<Queue>) -> Result<String, Refusal> {
    let Done { batch, .. } = run(&queue, decode(ModelName::Code, INJECTED_CONTEXT)).await?;
    Ok(format!(
        "Batch {batch} was a decode step of the model `code` with {INJECTED_CONTEXT} tokens of context.\n"
    ))
}

/// Acts as a client that sends one prompt after another, of 1,000 to 3,000 tokens, until a request fails.
pub async fn make_traffic(queue: Queue, model: ModelName) {
    for extra_tokens in (0..2000).cycle().step_by(773) {
        if complete(&queue, model, 1000 + extra_tokens).await.is_err() {
            return;
        }
    }
}

fn count_tokens(input: &str) -> Result<u32, Refusal> {
    match input.split_whitespace().count() {
        words @ 1..=MAX_TOKENS => Ok(words as u32),
        _ => Err((StatusCode::BAD_REQUEST, format!("input needs 1 to {MAX_TOKENS} words\n"))),
    }
}

fn prefill(model: ModelName, tokens: u32) -> Pass {
    Pass { model, phase: Phase::Prefill, tokens, context: 0 }
}

fn decode(model: ModelName, context: u32) -> Pass {
    Pass { model, phase: Phase::Decode, tokens: 1, context }
}

/// Reads a prompt of `tokens`, and then generates one token at a time.
async fn complete(queue: &Queue, model: ModelName, tokens: u32) -> Result<(), Refusal> {
    run(queue, prefill(model, tokens)).await?;
    for generated in 0..GENERATED_TOKENS {
        run(queue, decode(model, tokens + generated)).await?;
    }
    Ok(())
}

/// Queues a pass for the GPU's thread, and waits for its batch to finish.
async fn run(queue: &Queue, pass: Pass) -> Result<Done, Refusal> {
    let unavailable = |why: &str| (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"));
    let (reply, answer) = oneshot::channel();
    queue
        .try_send(Job { pass, request: Span::current(), reply })
        .map_err(|_| unavailable("the queue is full"))?;
    let answer = answer.await.map_err(|_| unavailable("the GPU thread has stopped"))?;
    answer.map_err(|cause| {
        error!("the batch failed: {cause}");
        unavailable("the GPU has failed")
    })
}
