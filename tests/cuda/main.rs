//! Streams, events, devices and buffers, through the public API on the simulated driver.

mod buffers;
mod devices;
mod drivers;
mod events;
mod streams;

use std::fmt::Debug;
use std::time::Duration;

use tracing_cuda::{ErrorKind, Result};

const MS: Duration = Duration::from_millis(1);

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(text), "{error:?} lacks {text:?}");
    assert_eq!(error.kind(), kind, "{error}");
}

/// Runs `body` on a thread that has no context and no bound stream.
fn on_fresh_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(body).join().unwrap())
}
