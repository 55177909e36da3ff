//! The operator's routes. They have no authentication, so they are served on loopback only.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use serde::Deserialize;
use tokio::sync::Mutex;
use tracing_cuda::Handle;

use crate::api::Refusal;

const MAX_SECONDS: f64 = 60.0;

#[derive(Clone)]
struct Admin {
    gpu: Handle,
    /// Each recording can take 128 MiB, so there is one at a time.
    turn: Arc<Mutex<()>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    seconds: Option<f64>,
    #[serde(default)]
    format: Format,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Table,
    Trace,
}

pub fn routes(gpu: Handle) -> Router {
    Router::new()
        .route("/status", get(async |State(admin): State<Admin>| format!("{}\n", admin.gpu.status())))
        .route("/profile", post(profile))
        .with_state(Admin { gpu, turn: Arc::default() })
}

async fn profile(State(admin): State<Admin>, Query(wanted): Query<Wanted>) -> Result<Vec<u8>, Refusal> {
    let seconds = wanted.seconds.unwrap_or(1.0);
    if !(seconds > 0.0 && seconds <= MAX_SECONDS) {
        return Err((
            StatusCode::BAD_REQUEST,
            format!("seconds must be above 0 and at most {MAX_SECONDS}\n"),
        ));
    }
    let busy = |_| (StatusCode::CONFLICT, "another profile is being taken\n".to_owned());
    let turn = admin.turn.try_lock_owned().map_err(busy)?;

    let recording = admin.gpu.record();
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
    // `finish` waits for the GPU, which is no job for one of the runtime's workers.
    let report = tokio::task::spawn_blocking(move || {
        let (_turn, profile, mut body) = (turn, recording.finish(), Vec::new());
        match wanted.format {
            Format::Table => Ok(format!("{profile}\n").into_bytes()),
            Format::Trace => profile.write_chrome_trace(&mut body).map(|()| body),
        }
    });
    let report = report.await.unwrap_or_else(|panic| Err(panic.into()));
    report.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")))
}
