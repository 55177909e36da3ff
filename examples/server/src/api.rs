//! The service's one route. The layer serves the metrics and profiles itself.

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

const MAX_TOKENS: usize = 512;

type Refusal = (StatusCode, String);

#[derive(Deserialize)]
struct Request {
    input: String,
}

#[derive(Serialize)]
struct Response {
    embedding: Vec<f32>,
    tokens: u32,
    batch: u64,
}

pub fn routes(queue: Queue) -> Router {
    let traced = |queue, request| embed(queue, request).instrument(info_span!("request", batch = Empty));
    Router::new().route("/embed", post(traced)).with_state(queue)
}

async fn embed(State(queue): State<Queue>, Json(request): Json<Request>) -> Result<Json<Response>, Refusal> {
    let start = Instant::now();
    let tokens = match request.input.split_whitespace().count() {
        words @ 1..=MAX_TOKENS => words as u32,
        _ => return Err((StatusCode::BAD_REQUEST, format!("input needs 1 to {MAX_TOKENS} words\n"))),
    };
    let unavailable = |why: &str| (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"));
    let (reply, answer) = oneshot::channel();
    queue
        .try_send(Job { tokens, request: Span::current(), reply })
        .map_err(|_| unavailable("the queue is full"))?;
    let answer = answer.await.map_err(|_| unavailable("the GPU thread has stopped"))?;
    let Done { batch, embedding } = answer.map_err(|cause| {
        error!("the batch failed: {cause}");
        unavailable("the GPU has failed")
    })?;
    info!(tokens, took = ?start.elapsed(), "embedded");
    Ok(Json(Response { embedding, tokens, batch }))
}
