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
use crate::link::{Entered, Shared};
use crate::profile::EntryId;

const MAX_FRAMES: usize = 4096;
/// A thread remembers the counts of at least this many of the traces that it last added to.
const TRACES_REMEMBERED: usize = 1024;

thread_local! {
    static THREAD: RefCell<Thread> = RefCell::default();
}

/// Shared by all the layers that a thread reports to.
#[derive(Default)]
struct Thread {
    frames: Vec<Frame>,
    counts: HashMap<(u64, TraceId), u32>,
    older_counts: HashMap<(u64, TraceId), u32>,
}

struct Frame {
    linker: u64,
    span: span::Id,
    /// Worked out when a timed entry needs it, so that the others cost only a push and a pop.
    place: Option<Place>,
}

/// Where the GPU spans inside an entry go.
#[derive(Clone, Default)]
struct Place {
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

    /// A span that the layer's filter hides can still be the one that is in the trace.
    pub(crate) fn on_hidden(&self, span: &span::Id) {
        with_thread(|thread| self.push(thread, span));
    }

    pub(crate) fn on_enter(
        &self,
        span: &span::Id,
        entered: &Entered,
        dispatch: impl Fn() -> Option<Dispatch>,
    ) {
        with_thread(|thread| {
            self.push(thread, span)?;
            let entry = entered.id.filter(|_| entered.is_timed)?;
            let around = self.innermost_place(&mut thread.frames, &dispatch()?);
            let inside = self.link(thread, entry, around)?;
            thread.frames.last_mut().map(|frame| frame.place = Some(inside))
        });
    }

    pub(crate) fn on_exit(&self, span: &span::Id) {
        with_thread(|Thread { frames, .. }| {
            let own = frames.iter().rposition(|frame| frame.linker == self.id && frame.span == *span)?;
            frames.remove(own);
            Some(())
        });
    }

    fn push(&self, thread: &mut Thread, span: &span::Id) -> Option<()> {
        let frame = Frame { linker: self.id, span: span.clone(), place: None };
        (thread.frames.len() < MAX_FRAMES).then(|| thread.frames.push(frame))
    }

    fn innermost_place(&self, frames: &mut [Frame], dispatch: &Dispatch) -> Place {
        let known = frames.iter().rposition(|frame| frame.linker == self.id && frame.place.is_some());
        let mut place = Place::default();
        for frame in frames[known.unwrap_or(0)..].iter_mut().filter(|frame| frame.linker == self.id) {
            let own = || {
                let context = tracing_opentelemetry::get_otel_context(&frame.span, dispatch)?;
                let host = Some(context.span().span_context().clone()).filter(SpanContext::is_sampled);
                Some(Place { host, ..Place::default() })
            };
            place = frame.place.get_or_insert_with(|| own().unwrap_or(place)).clone();
        }
        place
    }

    /// Asks the worker for a span, if the limits allow. They apply in order of entry, so parents are kept first.
    fn link(&self, thread: &mut Thread, entry: EntryId, around: Place) -> Option<Place> {
        let host = around.host.clone()?;
        let count = thread.count(self.id, host.trace_id());
        if around.depth < self.limits.depth && *count < self.limits.per_trace {
            let parent = around.parent.clone();
            let node = Arc::new(Node { entry, host, parent, omitted: 0.into(), emitted: OnceLock::new() });
            if self.nodes.try_send(Arc::clone(&node)).is_ok() {
                *count += 1;
                return Some(Place { host: around.host, parent: Some(node), depth: around.depth + 1 });
            }
        }
        around.parent.iter().for_each(|parent| _ = parent.omitted.fetch_add(1, Relaxed));
        self.shared.omitted_gpu_spans.fetch_add(1, Relaxed);
        None
    }
}

impl Thread {
    fn count(&mut self, linker: u64, trace: TraceId) -> &mut u32 {
        if self.counts.len() >= TRACES_REMEMBERED {
            std::mem::swap(&mut self.counts, &mut self.older_counts);
            self.counts.clear();
        }
        let key = (linker, trace);
        self.counts.entry(key).or_insert_with(|| self.older_counts.get(&key).copied().unwrap_or(0))
    }
}

/// Does nothing once the thread's locals are gone, or for a span that a sampler enters from inside `work`.
fn with_thread(work: impl FnOnce(&mut Thread) -> Option<()>) {
    let _ = THREAD.try_with(|thread| work(&mut *thread.try_borrow_mut().ok()?));
}
