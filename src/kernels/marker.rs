//! Notices graph captures on the launching thread, and marks which nodes each span creates. It adds no node.
//!
//! An entry that asks its stream whether it captures costs eight times as much as a counted one, so few ask. A capture
//! usually begins between steps or in a span of its own: so outermost entries ask, and so does every entry for a while
//! after a new call path or a capture. A capture that is noticed later than that leaves its first nodes unplaced.
//!
//! Only the thread that captures may read the graph, and the driver does not say which that is. CUPTI does, if it saw
//! the capture begin. Otherwise a thread reads it only if no other has spans on the stream, and `capturer` agrees.

use std::cell::{Cell, RefCell};

use tracing::span;

use super::capture::{CaptureStore, CapturedNode, MarkerIds, NodeShape, SharedCapture};
use super::capturer::is_own_capture;
use super::spans::{OpenSpans, SpanName};
use crate::cuda::graph::{NodeKind, NodeList, OpenCapture};
use crate::cuda::process::thread_id;
use crate::cuda::{Context, Stream};
use crate::model::lock;
use crate::{clock, cupti};

/// How many entries ask their stream whether it captures, after a new call path or a capture.
const WATCHED_ENTRIES: u32 = 16 * 1024;
/// At other times, an entry asks once in this many boundaries.
const ASK_EVERY: u32 = 128;
/// Each boundary lists all nodes so far, at 7.5 ns each. Marking stops after about a second of that.
const MAX_LISTED_NODES: usize = 128 * 1024 * 1024;
/// The most nodes and spans of one capture.
const MAX_ITEMS: usize = 256 * 1024;

/// Graphs belong to the process, so all layers share this.
pub(super) static CAPTURES: CaptureStore = CaptureStore::new();

thread_local! {
    static ENTRIES_TO_WATCH: Cell<u32> = const { Cell::new(0) };
    static ASKED_AT: Cell<u32> = const { Cell::new(0) };
    static IS_MARKING: Cell<bool> = const { Cell::new(false) };
    static MARKING: RefCell<Option<Marking>> = const { RefCell::new(None) };
}

/// The capture that this thread is in.
struct Marking {
    /// Only one layer marks, or each span would be there twice.
    layer: usize,
    id: u64,
    marked: SharedCapture,
    /// The spans that were entered during the capture and are still open, with their positions in it.
    open: Vec<(span::Id, u32)>,
    list: NodeList,
    listed_nodes: usize,
}

/// The layer that a boundary belongs to.
#[derive(Clone, Copy)]
pub(super) struct MarkingLayer<'a> {
    pub(super) id: usize,
    pub(super) spans: &'a OpenSpans,
    pub(super) default_stream: Option<&'a Stream>,
    /// Whether the bound stream is worth asking, and safe to ask.
    pub(super) may_capture: bool,
}

impl MarkingLayer<'_> {
    /// The stream that this thread launches on, unless that is the legacy one, which cannot capture.
    fn stream(&self) -> Option<Stream> {
        let stream = Stream::bound().or_else(|| self.default_stream.cloned())?;
        if stream.as_raw() == Stream::legacy().as_raw() { None } else { Some(stream) }
    }
}

pub(super) struct EnteredSpan<'a> {
    pub(super) span: &'a span::Id,
    pub(super) is_outermost: bool,
    /// No thread has entered its call path before.
    pub(super) is_new: bool,
    pub(super) boundaries: u32,
}

/// Whether this thread wants to hear of every boundary.
#[inline]
pub(crate) fn is_watching() -> bool {
    ENTRIES_TO_WATCH.get() > 0 || IS_MARKING.get() || cupti::has_begun_capture()
}

/// Whether this thread, having passed so many boundaries, wants to hear of its next entry.
#[inline]
pub(crate) fn is_due(boundaries: u32) -> bool {
    boundaries.wrapping_sub(ASKED_AT.get()) >= ASK_EVERY
}

/// How many more boundaries this thread may pass before it wants to hear of one.
#[inline]
pub(super) fn boundaries_until_due(boundaries: u32) -> u32 {
    if is_watching() { 0 } else { ASK_EVERY.saturating_sub(boundaries.wrapping_sub(ASKED_AT.get())) }
}

pub(super) fn on_enter(layer: MarkingLayer<'_>, entry: EnteredSpan<'_>, named: impl FnOnce() -> SpanName) {
    let EnteredSpan { span, is_outermost, is_new, boundaries } = entry;
    ASKED_AT.set(boundaries);
    let was_watching = is_watching();
    if is_new && layer.stream().is_some() {
        ENTRIES_TO_WATCH.set(WATCHED_ENTRIES);
    } else {
        ENTRIES_TO_WATCH.set(ENTRIES_TO_WATCH.get().saturating_sub(1));
    }
    at_boundary(layer, !was_watching && !is_outermost, |marking| {
        let parent = marking.innermost();
        let position = lock(&marking.marked).capture.add_span(named(), parent);
        marking.open.push((span.clone(), position));
    });
}

#[inline]
pub(super) fn on_exit(layer: MarkingLayer<'_>, span: &span::Id, named: impl FnOnce() -> SpanName) {
    if !IS_MARKING.get() {
        return;
    }
    at_boundary(layer, false, |marking| {
        let capture = &mut lock(&marking.marked).capture;
        if let Some(position) = marking.open.iter().rposition(|(open, _)| open == span) {
            marking.open.remove(position);
        } else if capture.unseen_nodes.is_some() && marking.open.is_empty() {
            // It was open when the capture was noticed, and has ended before the capture: all since then was in it.
            capture.wrap_in(named());
        }
    });
}

/// Gives the nodes since the last boundary to the innermost span, and then lets `change` open or close a span.
fn at_boundary(layer: MarkingLayer<'_>, is_late: bool, change: impl FnOnce(&mut Marking)) {
    let capture = open_capture(layer);
    if capture.is_none() && !IS_MARKING.get() {
        return;
    }
    let _ = MARKING.try_with(|marking| {
        let Ok(mut slot) = marking.try_borrow_mut() else { return };
        if let Some(ended) =
            slot.take_if(|marking| Some(marking.id) != capture.as_ref().map(|(open, _)| open.id))
        {
            CAPTURES.finish(&ended.marked);
        }
        IS_MARKING.set(capture.is_some());
        let Some((capture, shared_stream)) = capture else { return };
        ENTRIES_TO_WATCH.set(WATCHED_ENTRIES);
        cupti::note_capture();
        let is_first = slot.is_none();
        let marking = slot.get_or_insert_with(|| {
            let is_contested = shared_stream.is_some_and(|stream| {
                layer.spans.is_open_elsewhere_on(&stream) || !is_own_capture(&stream, capture.id)
            });
            Marking::new(layer.id, capture.id, is_contested)
        });
        if marking.layer == layer.id && marking.add_new_nodes(&capture, is_first && is_late) {
            change(marking);
            lock(&marking.marked).capture.is_span_open = !marking.open.is_empty();
        }
    });
}

/// Also gives the stream, if another thread could be the one that is capturing on it.
fn open_capture(layer: MarkingLayer<'_>) -> Option<(OpenCapture, Option<Stream>)> {
    let begun_here = cupti::capturing_stream();
    let is_begun_here = begun_here.is_some();
    let stream = if is_begun_here || !layer.may_capture { begun_here } else { layer.stream() }?;
    if stream.follows_context() && Context::current().is_err() {
        return None;
    }
    // A context that has failed goes on failing, so stop asking at every entry.
    let capture = OpenCapture::on(&stream).inspect_err(|_| ENTRIES_TO_WATCH.set(0)).ok()??;
    if is_begun_here || stream.as_raw() == Stream::per_thread().as_raw() {
        return Some((capture, None));
    }
    if cupti::saw_capture_begin_on(&stream) { None } else { Some((capture, Some(stream))) }
}

impl Marking {
    fn new(layer: usize, id: u64, is_contested: bool) -> Self {
        Self {
            layer,
            id,
            marked: CAPTURES.begin(MarkerIds { capture: id, thread: thread_id() }, is_contested),
            open: Vec::new(),
            list: NodeList::default(),
            listed_nodes: 0,
        }
    }

    fn innermost(&self) -> Option<u32> {
        self.open.last().map(|&(_, position)| position)
    }

    /// Says whether marking goes on.
    fn add_new_nodes(&mut self, open: &OpenCapture, were_unseen: bool) -> bool {
        let span = self.innermost();
        let mut marked = lock(&self.marked);
        if marked.is_contested {
            return false;
        }
        marked.last_boundary_ns = clock::now();
        let capture = &mut marked.capture;
        capture.is_cut_short |= self.listed_nodes > MAX_LISTED_NODES || capture.items() > MAX_ITEMS;
        if capture.is_cut_short {
            return false;
        }
        let listed = open.new_nodes(capture.nodes.len(), &mut self.list, |kind| {
            capture.has_child_graph |= matches!(kind, NodeKind::ChildGraph);
            capture.has_conditional |= matches!(kind, NodeKind::Conditional);
            capture.nodes.push(CapturedNode { shape: shape_of(&kind), span });
        });
        self.listed_nodes += capture.nodes.len();
        capture.is_cut_short = listed.is_err();
        if were_unseen {
            capture.unseen_nodes = Some(capture.nodes.len());
        }
        listed.is_ok()
    }
}

fn shape_of(kind: &NodeKind<'_>) -> NodeShape {
    match *kind {
        NodeKind::Kernel { name, grid } => {
            NodeShape::Kernel { symbol: name.map(|name| cupti::hash_symbol(name.to_bytes())), grid }
        }
        NodeKind::CopyOrFill => NodeShape::CopyOrFill,
        NodeKind::NoWork | NodeKind::ChildGraph | NodeKind::Conditional => NodeShape::Silent,
        NodeKind::Other => NodeShape::Other,
    }
}
