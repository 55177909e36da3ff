//! What is remembered of graph captures: each node's shape, and the span in which it was created.
//!
//! A replay enters no spans, so this is the only record of them. The store is bounded, and forgets what was least
//! recently captured or replayed.

use std::sync::{Arc, Mutex};

use super::spans::SpanName;
use crate::model::lock;

/// Limits of the store. A node or a span takes about 32 bytes.
const MAX_CAPTURES: usize = 4096;
const MAX_ITEMS: usize = 1024 * 1024;

/// What a node's record must look like. Unknown parts fit anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NodeShape {
    Kernel {
        symbol: Option<u32>,
        grid: Option<[u32; 3]>,
    },
    CopyOrFill,
    /// Gives no record.
    Silent,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CapturedNode {
    pub(super) shape: NodeShape,
    /// The innermost span, by its position in [`Capture::spans`].
    pub(super) span: Option<u32>,
}

/// One entry of a span during a capture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CapturedSpan {
    pub(super) named: SpanName,
    /// An earlier position.
    pub(super) parent: Option<u32>,
}

/// A graph as far as its last span boundary. Nodes that were added after that are not known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Capture {
    pub(super) nodes: Vec<CapturedNode>,
    pub(super) spans: Arc<Vec<CapturedSpan>>,
    /// If the capture was noticed late: how many nodes came before that, in spans that were not seen.
    pub(super) unseen_nodes: Option<usize>,
    /// A span was open at the last boundary, so later nodes may be in it.
    pub(super) is_span_open: bool,
    /// Marking stopped at its limit.
    pub(super) is_cut_short: bool,
    pub(super) has_child_graph: bool,
    pub(super) has_conditional: bool,
}

impl Capture {
    pub(super) fn items(&self) -> usize {
        self.nodes.len() + self.spans.len()
    }

    pub(super) fn add_span(&mut self, named: SpanName, parent: Option<u32>) -> u32 {
        Arc::make_mut(&mut self.spans).push(CapturedSpan { named, parent });
        self.spans.len() as u32 - 1
    }

    /// Puts all that was seen so far inside a span whose entry was missed. It gets position 0, and the others move up.
    pub(super) fn wrap_in(&mut self, named: SpanName) {
        let moved = |span: Option<u32>| Some(span.map_or(0, |span| span + 1));
        let spans = Arc::make_mut(&mut self.spans);
        for span in spans.iter_mut() {
            span.parent = moved(span.parent);
        }
        spans.insert(0, CapturedSpan { named, parent: None });
        for node in &mut self.nodes[self.unseen_nodes.unwrap_or(0)..] {
            node.span = moved(node.span);
        }
    }
}

/// A capture that its thread may still be adding to. Nothing tells when a capture ends, so it is shared from the start.
#[derive(Debug, Default)]
pub(super) struct MarkedCapture {
    pub(super) capture: Capture,
    pub(super) last_boundary_ns: u64,
    pub(super) last_replay_ns: u64,
    pub(super) marker: MarkerIds,
    /// Several threads may be the one that captures, so none reads the graph, and no replay is matched to it.
    pub(super) is_contested: bool,
}

/// The ids of a capture, and of the thread that marks it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MarkerIds {
    pub(super) capture: u64,
    pub(super) thread: u64,
}

pub(super) type SharedCapture = Arc<Mutex<MarkedCapture>>;

#[derive(Debug, Default)]
pub(super) struct CaptureStore(Mutex<Vec<SharedCapture>>);

impl CaptureStore {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub(super) fn all(&self) -> Vec<SharedCapture> {
        lock(&self.0).clone()
    }

    /// Makes room for a new capture, and adds it. Another thread that marks the same one has stopped when this returns.
    pub(super) fn begin(&self, marker: MarkerIds, mut is_contested: bool) -> SharedCapture {
        let mut captures = lock(&self.0);
        let mut items = 0;
        for marked in captures.iter() {
            let mut marked = lock(marked);
            items += marked.capture.items();
            if marked.marker.capture == marker.capture && marked.marker.thread != marker.thread {
                (marked.is_contested, is_contested) = (true, true);
            }
        }
        if captures.len() >= MAX_CAPTURES || items > MAX_ITEMS {
            captures.sort_by_cached_key(|marked| {
                let marked = lock(marked);
                std::cmp::Reverse(marked.last_boundary_ns.max(marked.last_replay_ns))
            });
            // An eighth goes at once, so that the sort is rare.
            while captures.len() > MAX_CAPTURES / 8 * 7 || items > MAX_ITEMS / 8 * 7 {
                let Some(oldest) = captures.pop() else { break };
                items = items.saturating_sub(lock(&oldest).capture.items());
            }
        }
        let new = Arc::new(Mutex::new(MarkedCapture { marker, is_contested, ..MarkedCapture::default() }));
        captures.push(Arc::clone(&new));
        new
    }

    /// Drops a capture that has ended if an equal one is stored, as when a program captures every step anew.
    pub(super) fn finish(&self, ended: &SharedCapture) {
        let mut captures = lock(&self.0);
        let Some(position) = captures.iter().rposition(|other| Arc::ptr_eq(other, ended)) else { return };
        let mut ended = lock(ended);
        ended.capture.nodes.shrink_to_fit();
        for earlier in &captures[..position] {
            let mut earlier = lock(earlier);
            if earlier.capture == ended.capture && earlier.is_contested == ended.is_contested {
                earlier.last_replay_ns = earlier.last_replay_ns.max(ended.last_boundary_ns);
                drop(earlier);
                captures.remove(position);
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(store: &CaptureStore, at_ns: u64, blocks: u32, nodes: usize) {
        let new = store.begin(MarkerIds::default(), false);
        let shape = NodeShape::Kernel { symbol: None, grid: Some([blocks, 1, 1]) };
        let capture =
            Capture { nodes: vec![CapturedNode { shape, span: None }; nodes], ..Capture::default() };
        *lock(&new) = MarkedCapture { capture, last_boundary_ns: at_ns, ..MarkedCapture::default() };
        store.finish(&new);
    }

    #[test]
    fn equal_captures_are_kept_once() {
        let store = CaptureStore::new();
        for at_ns in 0..1000 {
            add(&store, at_ns, at_ns as u32 % 3, 5);
        }
        assert_eq!(store.all().len(), 3);
    }

    #[test]
    fn the_store_stays_within_its_limits_and_keeps_what_is_replayed() {
        for (captures, nodes) in [(MAX_CAPTURES + 100, 1), (40, 50_000)] {
            let store = CaptureStore::new();
            add(&store, 0, 0, nodes);
            let replayed = store.all().remove(0);
            lock(&replayed).last_replay_ns = u64::MAX;
            for number in 1..captures {
                add(&store, number as u64, number as u32, nodes);
            }
            let all = store.all();
            assert!(all.len() <= MAX_CAPTURES && (all.len() - 1) * nodes <= MAX_ITEMS);
            assert!(all.iter().any(|kept| Arc::ptr_eq(kept, &replayed)));
        }
    }
}
