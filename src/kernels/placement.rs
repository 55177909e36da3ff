//! Finds the capture that a replay came from, and so the span of each of its kernels.
//!
//! An instance's id says nothing of its graph, so a replay is matched by its nodes: their ordinals, kernel names and
//! grids. That holds for clones and updated instances too. A kernel gets a span only if every capture that fits gives it
//! the same one.

use std::sync::Arc;

use super::capture::{Capture, CaptureStore, CapturedSpan, NodeShape};
use crate::cupti::WorkRecord;
use crate::model::lock;
use crate::profile::ActivityKind;

/// Why a graph's kernel stays under the span that replays it, although it may have been captured inside another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unplaced {
    NoCapture,
    Ambiguous,
    NoticedLate,
    TooLarge,
    Nested,
    OpenAtEnd,
    LateRecord,
}

impl Unplaced {
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::NoCapture => {
                "no capture with spans fits the graph: bind the stream while it captures, and let no other thread \
                 have a span open on it. If the graph has a loop, CUPTI may have recorded one pass only"
            }
            Self::Ambiguous => "several captures have the same kernels in different spans",
            Self::NoticedLate => "the capture began deep inside a step: put a span of its own around it",
            Self::TooLarge => "the graph has too many nodes and spans to mark them all",
            Self::Nested => {
                "they are in a child graph or a conditional node, or follow the last span of such a graph"
            }
            Self::OpenAtEnd => "a span was still open when the capture ended",
            Self::LateRecord => "their records came long after the rest of their replay",
        }
    }
}

/// The position of a span, or none for a kernel that was captured outside any.
pub(super) type NodePlace = Result<Option<u32>, Unplaced>;

#[derive(Debug)]
pub(super) struct KernelPlacement {
    pub(super) spans: Arc<Vec<CapturedSpan>>,
    /// One for each record.
    pub(super) places: Vec<NodePlace>,
    pub(super) has_conditional: bool,
}

impl KernelPlacement {
    pub(super) fn nowhere(records: usize, why: Unplaced) -> Self {
        Self { spans: Arc::default(), places: vec![Err(why); records], has_conditional: false }
    }

    /// `records` are those of one launch, and `is_whole` says that none is missing.
    pub(super) fn find(
        store: &CaptureStore,
        records: &[WorkRecord],
        launched_ns: u64,
        is_whole: bool,
    ) -> Self {
        // The body of a conditional node is a graph of its own, made after the one that holds it.
        let exec = records.iter().filter_map(|work| Some(work.node?.exec)).min();
        let ordinals: Vec<_> = (records.iter())
            .map(|work| work.node.filter(|node| Some(node.exec) == exec).map(|node| node.ordinal as usize))
            .collect();
        // A capture that knows none of these nodes, such as one of only a child graph, fits almost any replay.
        let (mut found, mut fallback): (Option<Self>, Option<Self>) = (None, None);
        for marked in store.all() {
            let mut marked = lock(&marked);
            if !marked.is_contested
                && marked.last_boundary_ns <= launched_ns
                && fits(&marked.capture, records, &ordinals, is_whole)
            {
                marked.last_replay_ns = marked.last_replay_ns.max(launched_ns);
                let own = Self::within(&marked.capture, &ordinals);
                let knows_any =
                    ordinals.iter().flatten().any(|&ordinal| ordinal < marked.capture.nodes.len());
                let slot = if knows_any { &mut found } else { &mut fallback };
                *slot = Some(match slot.take() {
                    Some(others) => others.agreed(&own),
                    None => own,
                });
            }
        }
        found.or(fallback).unwrap_or_else(|| Self::nowhere(records.len(), Unplaced::NoCapture))
    }

    fn within(capture: &Capture, ordinals: &[Option<usize>]) -> Self {
        let place = |ordinal: &Option<usize>| {
            let ordinal = ordinal.ok_or(Unplaced::Nested)?;
            match capture.nodes.get(ordinal) {
                Some(_) if ordinal < capture.unseen_nodes.unwrap_or(0) => Err(Unplaced::NoticedLate),
                Some(node) => Ok(node.span),
                None if capture.is_cut_short => Err(Unplaced::TooLarge),
                None if capture.has_child_graph || capture.has_conditional => Err(Unplaced::Nested),
                None if capture.is_span_open => Err(Unplaced::OpenAtEnd),
                None => Ok(None),
            }
        };
        Self {
            spans: Arc::clone(&capture.spans),
            places: ordinals.iter().map(place).collect(),
            has_conditional: capture.has_conditional,
        }
    }

    /// What both say.
    fn agreed(mut self, other: &Self) -> Self {
        for (own, others) in self.places.iter_mut().zip(&other.places) {
            *own = match (*own, *others) {
                (Ok(own), Ok(others)) if path(&self.spans, own).eq(path(&other.spans, others)) => Ok(own),
                (Ok(_), Ok(_)) => Err(Unplaced::Ambiguous),
                (Err(why), _) | (_, Err(why)) => Err(why),
            };
        }
        self.has_conditional |= other.has_conditional;
        if self.spans != other.spans {
            self.keep_spans_with_kernels();
        }
        self
    }

    /// The other spans may belong to another capture than the one that was replayed.
    fn keep_spans_with_kernels(&mut self) {
        let mut is_kept = vec![false; self.spans.len()];
        for span in self.places.iter().flatten().flatten() {
            is_kept[*span as usize] = true;
        }
        for (position, span) in self.spans.iter().enumerate().rev() {
            if is_kept[position]
                && let Some(parent) = span.parent
            {
                is_kept[parent as usize] = true;
            }
        }
        let (mut kept, mut moved_to) = (Vec::new(), Vec::new());
        for (span, is_kept) in self.spans.iter().zip(is_kept) {
            moved_to.push(kept.len() as u32);
            if is_kept {
                kept.push(CapturedSpan {
                    parent: span.parent.map(|parent| moved_to[parent as usize]),
                    ..span.clone()
                });
            }
        }
        for span in self.places.iter_mut().flatten().flatten() {
            *span = moved_to[*span as usize];
        }
        self.spans = kept.into();
    }
}

/// The names of a span and its ancestors.
fn path(spans: &[CapturedSpan], span: Option<u32>) -> impl Iterator<Item = &'static str> {
    std::iter::successors(span, |&span| spans[span as usize].parent)
        .map(|span| spans[span as usize].named.name)
}

/// Whether the records can be a replay of this capture.
fn fits(capture: &Capture, records: &[WorkRecord], ordinals: &[Option<usize>], is_whole: bool) -> bool {
    let (mut known, mut later, mut kernels) = (0, 0, 0);
    for (work, ordinal) in records.iter().zip(ordinals) {
        match ordinal.map(|ordinal| capture.nodes.get(ordinal)) {
            Some(Some(node)) if !has_shape(work, node.shape) => return false,
            Some(Some(node)) => {
                known += 1;
                kernels += usize::from(matches!(node.shape, NodeShape::Kernel { .. }));
            }
            Some(None) => later += 1,
            None => {}
        }
    }
    // Where a capture ended is not known, so a small one fits any graph that starts like it. That is too little to go by.
    let may_go_on = capture.is_cut_short || capture.has_child_graph || capture.has_conditional;
    let all_kernels =
        || capture.nodes.iter().filter(|node| matches!(node.shape, NodeShape::Kernel { .. })).count();
    (may_go_on || later <= known) && (!is_whole || kernels == all_kernels())
}

fn has_shape(work: &WorkRecord, shape: NodeShape) -> bool {
    let (node, is_kernel) = (work.node.unwrap_or_default(), work.kind == ActivityKind::Kernel);
    match shape {
        NodeShape::Kernel { symbol, grid } => {
            is_kernel && symbol.is_none_or(|it| it == node.symbol) && grid.is_none_or(|it| it == node.grid)
        }
        // In a graph that was instantiated before CUPTI came, these are kernels such as `memcpy32_post`.
        NodeShape::CopyOrFill => !is_kernel || work.name.starts_with("mem"),
        NodeShape::Silent => false,
        NodeShape::Other => true,
    }
}
