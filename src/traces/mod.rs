//! GPU intervals as spans in a request's distributed trace.
//!
//! The [`Linker`] finds each timed entry's place in a trace, on the launching thread. The [`Emitter`] makes the span
//! on the worker's thread, once the entry has its time. They meet only in the `PlannedSpan`s that they pass.

mod emitter;
mod linker;
mod planned;

use std::sync::{Arc, OnceLock, mpsc};

use opentelemetry::global::BoxedTracer;
use tracing::dispatcher::WeakDispatch;

use self::emitter::Emitter;
use self::linker::Linker;
pub(crate) use self::planned::Limits;
use self::planned::MAX_WAITING;
use crate::model::Sink;
use crate::shared::Shared;

/// What the builder keeps for this.
#[derive(Default)]
pub(crate) struct Config {
    pub(crate) tracer: Option<BoxedTracer>,
    pub(crate) limits: Limits,
}

impl Config {
    pub(crate) fn build(
        self,
        shared: &Arc<Shared>,
        dispatch: &Arc<OnceLock<WeakDispatch>>,
    ) -> Option<(Linker, Box<dyn Sink>)> {
        let tracer = self.tracer?;
        let (sender, receiver) = mpsc::sync_channel(MAX_WAITING);
        let emitter = Emitter::new(tracer, receiver, Arc::clone(shared));
        Some((Linker::new(self.limits, sender, Arc::clone(shared), Arc::clone(dispatch)), Box::new(emitter)))
    }
}
