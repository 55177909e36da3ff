//! Reports faults and stalls through `tracing`.

use std::sync::{Arc, OnceLock};

use tracing::dispatcher::{self, WeakDispatch};

use crate::model::{Batch, IncidentKind, Sink};

/// Logs to the subscriber that holds the layer, which need not be the global one.
pub(crate) struct IncidentLog(pub(crate) Arc<OnceLock<WeakDispatch>>);

impl Sink for IncidentLog {
    fn consume(&mut self, batch: &Batch) {
        for incident in batch.incidents() {
            let kind = incident.kind().label();
            let log = || match incident.kind() {
                IncidentKind::Fault => tracing::error!(target: "tracing_cuda", kind, "{incident}"),
                IncidentKind::Stall => tracing::warn!(target: "tracing_cuda", kind, "{incident}"),
            };
            match self.0.get().and_then(WeakDispatch::upgrade) {
                Some(dispatch) => dispatcher::with_default(&dispatch, log),
                None => log(),
            }
        }
    }
}
