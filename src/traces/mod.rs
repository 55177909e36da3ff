//! GPU intervals as spans in a request's distributed trace.
//!
//! The [`Linker`] finds each timed entry's place in a trace, on the launching thread. The [`Emitter`] makes the span
//! on the worker's thread, once the entry has its time. They meet only in the [`Node`]s that they pass.

mod emitter;
mod linker;

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock, mpsc};

use opentelemetry::global::BoxedTracer;
use opentelemetry::trace::{SpanContext, Tracer};

use self::emitter::Emitter;
pub(crate) use self::linker::Linker;
use crate::link::Shared;
use crate::profile::EntryId;
use crate::{Builder, Sink};

/// The most spans at each stage of waiting for their GPU times.
const MAX_WAITING: usize = 16 * 1024;

/// What the builder keeps for this.
#[derive(Default)]
pub(crate) struct Config {
    tracer: Option<BoxedTracer>,
    limits: Limits,
}

#[derive(Clone, Copy)]
struct Limits {
    depth: u32,
    per_trace: u32,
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
    pub(crate) fn build(self, shared: &Arc<Shared>) -> Option<(Linker, Box<dyn Sink>)> {
        let tracer = self.tracer?;
        let (sender, receiver) = mpsc::sync_channel(MAX_WAITING);
        let emitter = Emitter::new(tracer, receiver, Arc::clone(shared));
        Some((Linker::new(self.limits, sender, Arc::clone(shared)), Box::new(emitter)))
    }
}

impl Builder {
    /// Adds timed entries to distributed traces, as spans with the GPU's start and end.
    ///
    /// Each goes under the nearest span entered on its thread that `tracing-opentelemetry` has put in a trace, if
    /// that trace is sampled. Take `tracer` from the same provider as that layer's.
    pub fn gpu_spans<T>(mut self, tracer: T) -> Self
    where
        T: Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static,
    {
        self.traces.tracer = Some(BoxedTracer::new(Box::new(tracer)));
        self
    }

    /// How deep [GPU spans](Self::gpu_spans) nest under a host span, up to 64, and how many one thread adds to one
    /// trace. The defaults are 3 and 256.
    pub fn gpu_span_limits(mut self, depth: u32, per_trace: u32) -> Self {
        self.traces.limits = Limits { depth: depth.min(64), per_trace };
        self
    }
}
