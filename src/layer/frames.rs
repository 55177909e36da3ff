//! One thread's open entries.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use tracing::span;

use super::rows::{ChildKey, RowId};
use super::streams::StreamId;
use crate::cuda::Binding;
use crate::model::{EntryId, Untimed};
use crate::sampling::Purpose;
use crate::shared::{Interest, OpenEntries, OpenEntry};

const MAX_DEPTH: usize = 4096;

thread_local! {
    /// How many layers have a span open on this thread, so that a layer that is off can leave after one load.
    static LAYERS_IN_SPANS: Cell<usize> = const { Cell::new(0) };
}

#[inline(always)]
pub(super) fn is_any_span_open() -> bool {
    LAYERS_IN_SPANS.get() > 0
}

/// Which path an entry's exit may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FrameKind {
    Counted,
    General,
    /// The span is hidden by the filter, or was entered while the layer was off. The frame only holds its place.
    Ignored,
}

/// What an entry passes on to the entries inside it.
#[derive(Clone, Copy)]
pub(super) struct Scope {
    pub(super) binding: Option<Binding>,
    pub(super) stream: Result<StreamId, Untimed>,
    /// Why an entry inside this one that is only counted has no time.
    pub(super) untimed: Untimed,
}

/// What only entries that took the general path have.
#[derive(Clone, Copy, Default)]
pub(super) struct Details {
    /// Set if the worker knows of the entry.
    pub(super) id: Option<EntryId>,
    /// The low bits of the number of the event at the enter, if the entry is timed.
    pub(super) first_event: Option<u32>,
    /// What sampling timed the entry for. `None` if it is timed because everything is, or is not timed.
    pub(super) purpose: Option<Purpose>,
    /// A recording had the entry timed, so its exit is held to no limit either.
    pub(super) is_recorded: bool,
    /// The entry has a split of its own: it is a step, is outermost on its stream, or is directly in a loop.
    pub(super) is_split: bool,
    /// The entry has used up a step of the running schedules.
    pub(super) is_scheduled_step: bool,
    /// The entry has stayed open for so long that its children are treated as the steps.
    pub(super) is_loop: bool,
}

pub(super) struct Frame {
    pub(super) span: span::Id,
    pub(super) children: ChildKey,
    pub(super) scope: Scope,
    pub(super) interest: Interest,
    pub(super) row: RowId,
    /// The thread's count of boundaries at the enter.
    pub(super) entered_at: u32,
    pub(super) kind: FrameKind,
    pub(super) details: Details,
}

impl Frame {
    pub(super) fn is_live(&self) -> bool {
        self.kind != FrameKind::Ignored
    }

    pub(super) fn observed(&self) -> OpenEntry {
        OpenEntry {
            span: self.span.clone(),
            entered_at: self.entered_at,
            path: self.children.path(),
            id: self.details.id,
            is_timed: self.details.first_event.is_some(),
            is_outermost: self.details.is_split,
            is_loop: self.details.is_loop,
            is_recorded: self.details.is_recorded,
            has_stream: matches!(self.scope.stream, Ok(_) | Err(Untimed::Capturing)),
        }
    }
}

/// The open entries, outermost first.
#[derive(Default)]
pub(super) struct Frames {
    frames: Vec<Frame>,
    /// Entries beyond [`MAX_DEPTH`], which are taken to exit in order.
    excess: usize,
}

impl Frames {
    /// Whether another frame fits. If not, the entry is noted, so that its exit is known.
    pub(super) fn has_room(&mut self) -> bool {
        let has_room = self.frames.len() < MAX_DEPTH;
        self.excess += usize::from(!has_room);
        has_room
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame) {
        LAYERS_IN_SPANS.set(LAYERS_IN_SPANS.get() + usize::from(self.frames.is_empty()));
        if self.frames.len() == self.frames.capacity() {
            // The counted path takes the capacity for the limit on depth, so it must not be rounded up.
            self.frames.reserve_exact(self.frames.len().max(16).min(MAX_DEPTH - self.frames.len()));
        }
        self.frames.push(frame);
    }

    /// The innermost frame, if one more fits inside it without allocating.
    #[inline(always)]
    pub(super) fn parent_with_room(&self) -> Option<&Frame> {
        if self.frames.len() == self.frames.capacity() { None } else { self.frames.last() }
    }

    /// Call after [`Self::parent_with_room`].
    #[inline(always)]
    pub(super) fn push_inner(&mut self, frame: Frame) {
        self.frames.push(frame);
    }

    /// Removes the innermost frame, which must not be the only one.
    #[inline(always)]
    pub(super) fn pop_inner(&mut self) {
        self.frames.pop();
    }

    #[inline]
    pub(super) fn remove(&mut self, depth: usize) -> Frame {
        let frame = self.frames.remove(depth);
        LAYERS_IN_SPANS.set(LAYERS_IN_SPANS.get() - usize::from(self.frames.is_empty()));
        frame
    }

    #[inline]
    pub(super) fn may_hold(&self, span: &span::Id) -> bool {
        self.excess > 0 || self.frames.iter().rev().any(|frame| frame.span == *span)
    }

    /// The depth of the entry that is exiting, if it is one that the layer follows. An ignored one is removed here.
    #[inline]
    pub(super) fn exiting(&mut self, span: &span::Id) -> Option<usize> {
        if self.excess > 0 {
            self.excess -= 1;
            return None;
        }
        let depth = self.frames.iter().rposition(|frame| frame.span == *span)?;
        if !self.frames[depth].is_live() {
            self.remove(depth);
            return None;
        }
        Some(depth)
    }

    /// The innermost entry that the layer follows.
    #[inline]
    pub(super) fn innermost_live(&self) -> Option<&Frame> {
        self.frames.iter().rfind(|frame| frame.is_live())
    }

    /// The innermost entry on `stream`, which owns the stream's current segment.
    #[inline]
    pub(super) fn innermost_on(&self, stream: StreamId) -> Option<&Frame> {
        self.frames.iter().rfind(|frame| frame.scope.stream == Ok(stream))
    }
}

impl Deref for Frames {
    type Target = [Frame];

    #[inline(always)]
    fn deref(&self) -> &[Frame] {
        &self.frames
    }
}

impl DerefMut for Frames {
    fn deref_mut(&mut self) -> &mut [Frame] {
        &mut self.frames
    }
}

impl OpenEntries for Frames {
    fn get(&self, depth: usize) -> Option<OpenEntry> {
        self.frames.get(depth).map(Frame::observed)
    }

    fn innermost(&self) -> Option<OpenEntry> {
        self.innermost_live().map(Frame::observed)
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        LAYERS_IN_SPANS.set(LAYERS_IN_SPANS.get() - usize::from(!self.frames.is_empty()));
    }
}
