//! Reports incidents and new problems through `tracing`.

use std::sync::{Arc, OnceLock};

use tracing::dispatcher::{self, WeakDispatch};

use crate::model::{Batch, Incident, IncidentKind, Problem, Sink};

/// A stall is logged as an incident. A program with no bind or no GPU may want only NVTX ranges or host times.
const NOT_LOGGED: [Problem; 5] =
    [Problem::GpuStalled, Problem::StepBlocked, Problem::Unbound, Problem::NoContext, Problem::NoDriver];

/// Logs to the subscriber that holds the layer, which need not be the global one.
pub(crate) struct Log {
    dispatch: Arc<OnceLock<WeakDispatch>>,
    problems: Vec<Problem>,
}

impl Log {
    pub(crate) fn new(dispatch: Arc<OnceLock<WeakDispatch>>) -> Self {
        Self { dispatch, problems: Vec::new() }
    }

    pub(crate) fn write_incident(&self, incident: &Incident) {
        let kind = incident.kind().label();
        self.write(|| match incident.kind() {
            IncidentKind::Fault | IncidentKind::OutOfMemory => {
                tracing::error!(target: "tracing_cuda", parent: None, kind, "{incident}");
            }
            _ => tracing::warn!(target: "tracing_cuda", parent: None, kind, "{incident}"),
        });
    }

    fn write(&self, log: impl FnOnce()) {
        match self.dispatch.get().and_then(WeakDispatch::upgrade) {
            Some(dispatch) => dispatcher::with_default(&dispatch, log),
            None => log(),
        }
    }
}

impl Sink for Log {
    fn consume(&mut self, batch: &Batch) {
        for incident in batch.incidents() {
            // A failed call has been logged by the thread that made it.
            if !matches!(incident.kind(), IncidentKind::OutOfMemory | IncidentKind::DriverError) {
                self.write_incident(incident);
            }
        }
        for problem in batch.problems() {
            if !self.problems.contains(problem) && !NOT_LOGGED.contains(problem) {
                self.write(|| tracing::warn!(target: "tracing_cuda", kind = problem.label(), "{problem}"));
            }
        }
        batch.problems().clone_into(&mut self.problems);
    }
}
