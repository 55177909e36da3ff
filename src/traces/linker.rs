//! Finds an entry's place in a trace, through the spans that its thread has entered.
//!
//! The registry's parents are no use: a span stored in a model was created long before the request.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use opentelemetry::trace::{SpanContext, TraceContextExt, TraceId};
use tracing::{Dispatch, span};

use super::{Limits, Node};
use crate::model::EntryId;
use crate::shared::Shared;

/// A thread remembers the counts of at least this many of the traces that it last added to.
const TRACES_REMEMBERED: usize = 1024;

thread_local! {
    static COUNTS: RefCell<Counts> = RefCell::default();
}

/// How many GPU spans this thread has added to each trace, for each layer.
#[derive(Default)]
struct Counts {
    newer: HashMap<(u64, TraceId), u32>,
    older: HashMap<(u64, TraceId), u32>,
}

/// Where the GPU spans inside an entry go. It is worked out only when a timed entry needs it.
#[derive(Clone, Default)]
pub(crate) struct Place {
    /// `None` outside a trace, and in one that is not sampled.
    host: Option<SpanContext>,
    parent: Option<Arc<Node>>,
    depth: u32,
}

/// The layer's half.
pub(crate) struct Linker {
    id: u64,
    limits: Limits,
    nodes: SyncSender<Arc<Node>>,
    shared: Arc<Shared>,
}

impl Linker {
    pub(super) fn new(limits: Limits, nodes: SyncSender<Arc<Node>>, shared: Arc<Shared>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), limits, nodes, shared }
    }

    /// `open` is the thread's open spans, outermost first, each with its place if that is known. The last is `entry`.
    pub(crate) fn on_timed_enter<'a>(
        &self,
        entry: EntryId,
        open: impl Iterator<Item = (&'a span::Id, &'a mut Option<Box<Place>>)>,
        dispatch: &Dispatch,
    ) {
        let mut innermost: Option<&mut Place> = None;
        for (span, place) in open {
            let around = innermost.take();
            let own = || {
                let context = tracing_opentelemetry::get_otel_context(span, dispatch)?;
                let host = Some(context.span().span_context().clone()).filter(SpanContext::is_sampled);
                Some(Place { host, ..Place::default() })
            };
            innermost =
                Some(place.get_or_insert_with(|| Box::new(own().or(around.cloned()).unwrap_or_default())));
        }
        if let Some(place) = innermost {
            // The counts are gone if the thread is ending.
            let _ =
                COUNTS.try_with(|counts| self.add_span(&mut *counts.try_borrow_mut().ok()?, entry, place));
        }
    }

    /// Asks the worker for a span, if the limits allow. They apply in order of entry, so parents are kept first.
    fn add_span(&self, counts: &mut Counts, entry: EntryId, place: &mut Place) -> Option<()> {
        let host = place.host.clone()?;
        let count = counts.of(self.id, host.trace_id());
        if place.depth < self.limits.depth && *count < self.limits.per_trace {
            let parent = place.parent.clone();
            let node = Arc::new(Node { entry, host, parent, omitted: 0.into(), emitted: OnceLock::new() });
            if self.nodes.try_send(Arc::clone(&node)).is_ok() {
                *count += 1;
                (place.parent, place.depth) = (Some(node), place.depth + 1);
                return Some(());
            }
        }
        if let Some(parent) = &place.parent {
            parent.omitted.fetch_add(1, Relaxed);
        }
        self.shared.omitted_gpu_spans.fetch_add(1, Relaxed);
        None
    }
}

impl Counts {
    fn of(&mut self, linker: u64, trace: TraceId) -> &mut u32 {
        if self.newer.len() >= TRACES_REMEMBERED {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        let key = (linker, trace);
        self.newer.entry(key).or_insert_with(|| self.older.get(&key).copied().unwrap_or(0))
    }
}
