//! One thread's open entries.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use tracing::span;

use super::rows::{OUTSIDE_ROW, RowId};
use super::streams::StreamId;
use crate::cuda::Binding;
use crate::model::{EntryId, Untimed};
use crate::sampling::{OUTSIDE, Purpose};
use crate::shared::{Interest, OpenEntries, OpenEntry, PathId};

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
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum FrameKind {
    #[default]
    Counted,
    General,
    /// The span is hidden by the filter, or was entered while the layer was off. The frame only holds its place.
    Ignored,
}

/// What an entry passes on to the entries inside it.
#[derive(Clone, Copy)]
pub(super) struct Scope {
    pub(super) binding: Option<Binding>,
    pub(super) interest: Interest,
    pub(super) stream: Option<StreamId>,
    /// Why an entry inside this one that is only counted has no time. With no stream, it says why there is none.
    pub(super) untimed: Untimed,
}

impl Scope {
    pub(super) fn is_unbound(&self) -> bool {
        self.stream.is_none() && self.untimed == Untimed::Unbound
    }
}

/// What only entries that took the general path have.
#[derive(Clone, Copy, Default)]
pub(super) struct Details {
    /// Set if the worker knows of the entry.
    pub(super) id: Option<EntryId>,
    pub(super) kind: FrameKind,
    /// The enter got an event, so the exit gets one too.
    pub(super) is_timed: bool,
    /// What sampling timed the entry for. `None` if it is timed because everything is, or is not timed.
    pub(super) purpose: Option<Purpose>,
    /// A recording had the entry timed, so its exit is held to no limit either.
    pub(super) is_recorded: bool,
    /// Users know the entry as a step.
    pub(super) is_step: bool,
    /// The entry has a split of its own: it is a step, is outermost on its stream, or is directly in a loop.
    pub(super) is_split: bool,
    /// The entry has used up a step of the running schedules.
    pub(super) is_scheduled_step: bool,
    /// The entry has stayed open for so long that its children are treated as the steps.
    pub(super) is_loop: bool,
}

#[repr(align(64))]
pub(super) struct Frame {
    pub(super) span: span::Id,
    pub(super) scope: Scope,
    pub(super) details: Details,
    /// The row that counts the entry's call and its segments.
    pub(super) row: RowId,
    /// The row and the path that entries inside this one go under. They are the entry's own, until an entry around it
    /// exits out of order.
    pub(super) inner_row: RowId,
    pub(super) path: PathId,
    /// The thread's count of boundaries at the enter.
    pub(super) entered_at: u32,
}

impl Frame {
    pub(super) fn ignored(span: span::Id, entered_at: u32) -> Self {
        let scope =
            Scope { binding: None, interest: Interest::default(), stream: None, untimed: Untimed::Unbound };
        let details = Details { kind: FrameKind::Ignored, ..Details::default() };
        Self { span, scope, details, row: OUTSIDE_ROW, inner_row: OUTSIDE_ROW, path: OUTSIDE, entered_at }
    }

    #[inline(always)]
    pub(super) fn is_live(&self) -> bool {
        self.details.kind != FrameKind::Ignored
    }

    #[inline(always)]
    pub(super) fn observed(&self) -> OpenEntry {
        OpenEntry {
            span: self.span.clone(),
            entered_at: self.entered_at,
            path: self.path,
            id: self.details.id,
            is_timed: self.details.is_timed,
            is_outermost: self.details.is_split,
            is_loop: self.details.is_loop,
            is_recorded: self.details.is_recorded,
            has_stream: self.scope.stream.is_some() || self.scope.untimed == Untimed::Capturing,
        }
    }
}

/// The open entries, outermost first.
#[derive(Default)]
pub(super) struct Frames {
    /// The first `depth` are open. The others are room, so that the counted path has no call that could allocate.
    places: Box<[Frame]>,
    depth: usize,
    /// Entries beyond [`MAX_DEPTH`], which are taken to exit in order.
    excess: usize,
}

impl Frames {
    /// Makes room for another frame, and says whether it could. If not, the entry is noted, so that its exit is known.
    #[inline(always)]
    pub(super) fn make_room(&mut self) -> bool {
        self.depth < self.places.len() || self.grow()
    }

    #[cold]
    fn grow(&mut self) -> bool {
        let mut places = std::mem::take(&mut self.places).into_vec();
        places
            .resize_with((2 * self.depth).clamp(16, MAX_DEPTH), || Frame::ignored(span::Id::from_u64(1), 0));
        self.places = places.into();
        self.excess += usize::from(self.depth == MAX_DEPTH);
        self.depth < MAX_DEPTH
    }

    /// There must be room.
    #[inline(always)]
    pub(super) fn push(&mut self, frame: Frame) {
        if self.depth == 0 {
            LAYERS_IN_SPANS.set(LAYERS_IN_SPANS.get() + 1);
        }
        self.places[self.depth] = frame;
        self.depth += 1;
    }

    /// Removes the innermost frame, which must exist.
    #[inline(always)]
    pub(super) fn pop(&mut self) {
        self.depth -= 1;
        if self.depth == 0 {
            LAYERS_IN_SPANS.set(LAYERS_IN_SPANS.get() - 1);
        }
    }

    /// Pushes the frame that `make` gives for the innermost one, if there is such a frame and room. Says whether it did.
    #[inline(always)]
    pub(super) fn push_inner(&mut self, make: impl FnOnce(&Frame) -> Option<Frame>) -> bool {
        let Some([.., parent, place]) = self.places.get_mut(..=self.depth) else { return false };
        let Some(frame) = make(parent) else { return false };
        *place = frame;
        self.depth += 1;
        true
    }

    /// Pops the innermost frame if it has a parent, and `accept` accepts the two. Says whether it did.
    #[inline(always)]
    pub(super) fn pop_inner(&mut self, accept: impl FnOnce(&Frame, &Frame) -> bool) -> bool {
        let Some([.., parent, frame]) = self.places.get(..self.depth) else { return false };
        let is_accepted = accept(parent, frame);
        self.depth -= usize::from(is_accepted);
        is_accepted
    }

    /// The depth of the entry that is exiting. `None` if the span has no frame, or was beyond the limit on depth.
    #[inline(always)]
    pub(super) fn exiting(&mut self, span: &span::Id) -> Option<usize> {
        if self.excess > 0 {
            self.excess -= 1;
            return None;
        }
        self.iter().rposition(|frame| frame.span == *span)
    }

    /// The innermost entry that the layer follows.
    #[inline(always)]
    pub(super) fn innermost_live(&self) -> Option<&Frame> {
        self.iter().rfind(|frame| frame.is_live())
    }
}

/// The innermost of `frames` that is on `stream`. It owns the stream's current segment.
#[inline(always)]
pub(super) fn owner(frames: &[Frame], stream: StreamId) -> Option<&Frame> {
    frames.iter().rfind(|frame| frame.scope.stream == Some(stream))
}

impl Deref for Frames {
    type Target = [Frame];

    #[inline(always)]
    fn deref(&self) -> &[Frame] {
        &self.places[..self.depth]
    }
}

impl DerefMut for Frames {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Frame] {
        &mut self.places[..self.depth]
    }
}

impl OpenEntries for Frames {
    fn get(&self, depth: usize) -> Option<OpenEntry> {
        self.deref().get(depth).map(Frame::observed)
    }

    fn innermost(&self) -> Option<OpenEntry> {
        self.innermost_live().map(Frame::observed)
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        LAYERS_IN_SPANS.set(LAYERS_IN_SPANS.get() - usize::from(self.depth > 0));
    }
}
