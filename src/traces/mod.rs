//! GPU intervals as spans in a request's distributed trace.
//!
//! The [`Linker`] finds each timed entry's place in a trace, on the launching thread. The [`Emitter`] makes the span
//! on the worker's thread, once the entry has its time. They meet only in the [`Node`]s that they pass.

mod emitter;
mod linker;

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock, mpsc};

use opentelemetry::global::BoxedTracer;
use opentelemetry::trace::SpanContext;
use tracing::dispatcher::WeakDispatch;

use self::emitter::Emitter;
use self::linker::Linker;
use crate::model::{EntryId, Sink};
use crate::shared::Shared;

/// The most spans at each stage of waiting for their GPU times.
const MAX_WAITING: usize = 16 * 1024;

/// What the builder keeps for this.
#[derive(Default)]
pub(crate) struct Config {
    pub(crate) tracer: Option<BoxedTracer>,
    pub(crate) limits: Limits,
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) depth: u32,
    pub(crate) per_trace: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { depth: 3, per_trace: 256 }
    }
}

/// A GPU span that is to be made.
struct Node {
    entry: EntryId,
    /// The nearest span of the trace that was entered on the thread.
    host: SpanContext,
    /// The GPU span between this one and `host`.
    parent: Option<Arc<Node>>,
    /// Timed entries inside this one that the limits left out.
    omitted: AtomicU32,
    emitted: OnceLock<SpanContext>,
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
