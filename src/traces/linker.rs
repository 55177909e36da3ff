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
use tracing::Dispatch;
use tracing::dispatcher::WeakDispatch;

use super::planned::{Limits, PlannedSpan};
use crate::model::EntryId;
use crate::shared::{Attention, ObservedBoundary, Observer, OpenEntries, Shared};

/// A thread remembers the counts of at least this many of the traces that it last added to.
const TRACES_REMEMBERED: usize = 1024;

thread_local! {
    static LOCAL: RefCell<ThreadTraces> = RefCell::default();
}

#[derive(Default)]
struct ThreadTraces {
    counts: SpanCounts,
    /// The places of the open entries, outermost first. Each is known by its linker, its span and when it was entered.
    places: Vec<((u64, u64, u32), TracePlace)>,
}

/// How many GPU spans this thread has added to each trace, for each layer.
#[derive(Default)]
struct SpanCounts {
    newer: HashMap<(u64, TraceId), u32>,
    older: HashMap<(u64, TraceId), u32>,
}

/// Where the GPU spans inside an entry go. It is worked out only when a timed entry needs it.
#[derive(Clone, Default)]
struct TracePlace {
    /// `None` outside a trace, and in one that is not sampled.
    host: Option<SpanContext>,
    parent: Option<Arc<PlannedSpan>>,
    depth: u32,
}

/// The layer's half.
pub(crate) struct Linker {
    id: u64,
    limits: Limits,
    nodes: SyncSender<Arc<PlannedSpan>>,
    shared: Arc<Shared>,
    dispatch: Arc<OnceLock<WeakDispatch>>,
}

impl Observer for Linker {
    fn on_boundary(&self, boundary: &ObservedBoundary<'_>) -> Attention {
        if let Some(entry) = boundary.entry.id
            && boundary.is_enter
            && boundary.entry.is_timed
            && let Some(dispatch) = self.dispatch.get().and_then(WeakDispatch::upgrade)
        {
            // The thread's locals are gone if it is ending.
            let _ = LOCAL.try_with(|local| {
                local
                    .try_borrow_mut()
                    .map(|mut local| self.on_timed_enter(&mut local, entry, boundary.open, &dispatch))
            });
        }
        Attention::after(u32::MAX)
    }

    /// A hidden span can be the one that is in a distributed trace.
    fn needs_hidden_spans(&self) -> bool {
        true
    }
}

impl Linker {
    pub(super) fn new(
        limits: Limits,
        nodes: SyncSender<Arc<PlannedSpan>>,
        shared: Arc<Shared>,
        dispatch: Arc<OnceLock<WeakDispatch>>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), limits, nodes, shared, dispatch }
    }

    /// Works out the place of each open entry that has none yet, and adds a span for the innermost, which is `entry`.
    fn on_timed_enter(
        &self,
        local: &mut ThreadTraces,
        entry: EntryId,
        open: &dyn OpenEntries,
        dispatch: &Dispatch,
    ) {
        let (places, mut depth) = (&mut local.places, 0);
        while let Some(open) = open.get(depth) {
            let key = (self.id, open.span.into_u64(), open.entered_at);
            if places.get(depth).is_none_or(|(known, _)| *known != key) {
                places.truncate(depth);
                let own = tracing_opentelemetry::get_otel_context(&open.span, dispatch).map(|context| {
                    let host = Some(context.span().span_context().clone()).filter(SpanContext::is_sampled);
                    TracePlace { host, ..TracePlace::default() }
                });
                let place = own.or(places.last().map(|(_, around)| around.clone())).unwrap_or_default();
                places.push((key, place));
            }
            depth += 1;
        }
        places.truncate(depth);
        if let Some((_, place)) = places.last_mut() {
            self.add_span(&mut local.counts, entry, place);
        }
    }

    /// Asks the worker for a span, if the limits allow. They apply in order of entry, so parents are kept first.
    fn add_span(&self, counts: &mut SpanCounts, entry: EntryId, place: &mut TracePlace) -> Option<()> {
        let host = place.host.clone()?;
        let count = counts.of(self.id, host.trace_id());
        if place.depth < self.limits.depth && *count < self.limits.per_trace {
            let parent = place.parent.clone();
            let node =
                Arc::new(PlannedSpan { entry, host, parent, omitted: 0.into(), emitted: OnceLock::new() });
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

impl SpanCounts {
    fn of(&mut self, linker: u64, trace: TraceId) -> &mut u32 {
        if self.newer.len() >= TRACES_REMEMBERED {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        let key = (linker, trace);
        self.newer.entry(key).or_insert_with(|| self.older.get(&key).copied().unwrap_or(0))
    }
}
