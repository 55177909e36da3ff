//! Whether an exporter's metrics arrive. It says `exported` only after something has received them.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::shared::lock;

/// Shared by an exporter and the status.
#[derive(Clone)]
pub(crate) struct Delivery {
    destination: String,
    state: Arc<Mutex<State>>,
}

enum State {
    /// Holds the likely cause, and the fix.
    Waiting(String),
    Received(Instant),
    #[cfg(feature = "otlp")]
    Failed(String),
}

impl Delivery {
    /// `advice` is shown until something is received.
    pub(crate) fn new(destination: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { destination: destination.into(), state: Arc::new(Mutex::new(State::Waiting(advice.into()))) }
    }

    pub(crate) fn received(&self) {
        *lock(&self.state) = State::Received(Instant::now());
    }

    #[cfg(feature = "otlp")]
    pub(crate) fn failed(&self, cause: String) {
        *lock(&self.state) = State::Failed(cause);
    }

    /// Why the last attempt failed, if it did.
    #[cfg(feature = "otlp")]
    pub(crate) fn failure(&self) -> Option<String> {
        if let State::Failed(cause) = &*lock(&self.state) { Some(cause.clone()) } else { None }
    }
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let destination = &self.destination;
        match &*lock(&self.state) {
            State::Waiting(advice) => write!(f, "nothing has reached {destination} yet: {advice}"),
            State::Received(at) => write!(f, "exported to {destination}, {} s ago", at.elapsed().as_secs()),
            #[cfg(feature = "otlp")]
            State::Failed(cause) => write!(f, "not reaching {destination}: {cause}"),
        }
    }
}
