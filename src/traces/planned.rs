//! What the linker passes to the emitter, and the limits on that.

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};

use opentelemetry::trace::SpanContext;

use crate::model::EntryId;

/// The most spans at each stage of waiting for their GPU times.
pub(super) const MAX_WAITING: usize = 16 * 1024;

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
pub(super) struct PlannedSpan {
    pub(super) entry: EntryId,
    /// The nearest span of the trace that was entered on the thread.
    pub(super) host: SpanContext,
    /// The GPU span between this one and `host`.
    pub(super) parent: Option<Arc<PlannedSpan>>,
    /// Timed entries inside this one that the limits left out.
    pub(super) omitted: AtomicU32,
    pub(super) emitted: OnceLock<SpanContext>,
}
