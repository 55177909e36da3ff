//! One thread's open spans, and all else that the layer keeps for the thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use tracing::span;

use super::OPEN_STACKS;
use super::counts::{Counts, Parent, RowId};
use super::outbox::Outbox;
use super::plain::TimedBlock;
use super::segments::Measured;
use super::streams::{StreamId, Streams};
use crate::clock;
use crate::cuda::Binding;
use crate::model::{EntryId, Untimed};
use crate::shared::{PathId, Phase, Place, Position, Shared, SharedThread};

const MAX_DEPTH: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// It came by one of the two fast paths, and can leave by the same one.
    Counted,
    Timed,
    Slow,
    /// Hidden by the filter, or entered while the layer was off. It only holds its place.
    Ignored,
}

/// What an entry passes on to the entries inside it.
#[derive(Clone, Copy)]
#[repr(C)] // Its small fields then fill one word, and are copied as one.
pub(super) struct Scope {
    pub(super) binding: Option<Binding>,
    pub(super) stream: Result<StreamId, Untimed>,
    /// Why an entry inside it that is not chosen has no time.
    pub(super) untimed: Untimed,
    /// Set inside a step that a schedule has counted.
    pub(super) phase: Option<Phase>,
}

/// An open entry.
pub(super) struct Frame {
    pub(super) span: span::Id,
    pub(super) children: Parent,
    pub(super) scope: Scope,
    pub(super) row: RowId,
    pub(super) path: PathId,
    /// Its untimed segments that have ended and are not yet in its row.
    pub(super) segments: u32,
    pub(super) kind: Kind,
    /// It has been open for long, so its children are measured on their own.
    pub(super) stays_open: bool,
    /// A recording had it timed, so its exit is held to no limit either.
    pub(super) is_recorded: bool,
    /// Set if the worker knows of the entry.
    pub(super) id: Option<EntryId>,
    /// The number of its first event, or zero if it is not timed.
    pub(super) start: u64,
    #[cfg(feature = "otel-spans")]
    pub(super) in_trace: Option<Box<crate::traces::Place>>,
}

impl Frame {
    #[inline(always)]
    pub(super) fn new(
        span: &span::Id,
        kind: Kind,
        children: Parent,
        scope: Scope,
        row: RowId,
        path: PathId,
    ) -> Self {
        Self {
            span: span.clone(),
            children,
            scope,
            row,
            path,
            segments: 0,
            kind,
            stays_open: false,
            is_recorded: false,
            id: None,
            start: 0,
            #[cfg(feature = "otel-spans")]
            in_trace: None,
        }
    }

    pub(super) fn is_live(&self) -> bool {
        self.kind != Kind::Ignored
    }
}

pub(super) struct Stack {
    pub(super) shared: Arc<Shared>,
    pub(super) thread: Arc<SharedThread>,
    pub(super) frames: Vec<Frame>,
    pub(super) counts: Counts,
    /// How many span boundaries the thread has passed. It wraps.
    pub(super) boundaries: u32,
    /// Plain entries are only counted until `boundaries` gets here, or are timed in this block.
    pub(super) counted_until: u32,
    pub(super) timed_block: Option<TimedBlock>,
    /// Both end when the layer's epoch is another.
    pub(super) epoch: u64,
    /// The time when this thread saw the epoch change: a clock for entries that may not read one.
    pub(super) about_now: u64,
    /// Entries beyond [`MAX_DEPTH`], which are taken to exit in order.
    excess: usize,

    /// `boundaries` after the last one that was more than counted.
    pub(super) uncounted_boundary: u32,
    /// The stream whose segments are in `counts`.
    pub(super) counting_on: Option<StreamId>,
    /// The open entries that are measured, outermost first.
    pub(super) measured: Vec<Measured>,
    /// Until then, a stream's queue is taken to be too full to time everything.
    pub(super) crowded_until: u64,
    pub(super) streams: Streams,
    pub(super) outbox: Outbox,
    pub(super) rng: fastrand::Rng,
}

impl Stack {
    /// `None` if the worker has no room for another thread.
    pub(super) fn new(shared: &Arc<Shared>) -> Option<Self> {
        let (thread, now) = (shared.register_thread()?, clock::now());
        Some(Self {
            shared: Arc::clone(shared),
            frames: Vec::new(),
            counts: Counts::default(),
            boundaries: 0,
            counted_until: 0,
            timed_block: None,
            epoch: shared.epoch(),
            about_now: now,
            excess: 0,
            uncounted_boundary: 0,
            counting_on: None,
            measured: Vec::new(),
            crowded_until: 0,
            streams: Streams::new(Arc::clone(shared), Arc::clone(&thread)),
            outbox: Outbox::default(),
            rng: fastrand::Rng::with_seed(now ^ thread.thread.id.rotate_right(20)),
            thread,
        })
    }

    #[inline(always)]
    pub(super) fn pass_boundary(&mut self, path: Option<PathId>) {
        self.boundaries = self.boundaries.wrapping_add(1);
        self.thread.set_position(Position { boundaries: self.boundaries, path });
    }

    /// Whether another frame fits. If not, the entry is noted, so that its exit is known.
    pub(super) fn has_room(&mut self) -> bool {
        let has_room = self.frames.len() < MAX_DEPTH;
        if !has_room {
            self.excess += 1;
            self.close_fast_path();
        }
        has_room
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame) {
        OPEN_STACKS.set(OPEN_STACKS.get() + usize::from(self.frames.is_empty()));
        if self.frames.len() == self.frames.capacity() {
            // Exactly, since the fast paths take the capacity for the limit.
            self.frames.reserve_exact(self.frames.len().max(16).min(MAX_DEPTH - self.frames.len()));
        }
        self.frames.push(frame);
    }

    #[inline]
    pub(super) fn remove(&mut self, depth: usize) {
        if depth + 1 == self.frames.len() {
            self.frames.truncate(depth);
        } else {
            self.frames.remove(depth);
        }
        OPEN_STACKS.set(OPEN_STACKS.get() - usize::from(self.frames.is_empty()));
    }

    /// Holds the entry's place, so that its exit is not taken for that of an outer entry of the same span.
    pub(super) fn enter_ignored(&mut self, span: &span::Id) {
        if self.has_room() {
            let untimed = Untimed::Unbound;
            let scope = Scope { binding: None, stream: Err(untimed), untimed, phase: None };
            self.push(Frame::new(span, Kind::Ignored, Parent::new(None, Place::Unbound), scope, 0, 0));
            self.close_fast_path();
        }
    }

    /// The depth of the entry that is exiting, if it is one that the layer follows.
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

    /// The depth of the innermost entry that the layer follows.
    #[inline]
    pub(super) fn innermost(&self) -> Option<usize> {
        self.frames.iter().rposition(Frame::is_live)
    }

    /// The depth of the innermost entry on `stream`, which owns the stream's current segment.
    #[inline]
    pub(super) fn innermost_on(&self, stream: StreamId) -> Option<usize> {
        self.frames.iter().rposition(|frame| frame.scope.stream == Ok(stream))
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        OPEN_STACKS.set(OPEN_STACKS.get() - usize::from(!self.frames.is_empty()));
        // In a forked child, the locks may be held for ever.
        if !self.shared.origin.is_forked() {
            self.counts.hand_on_samplers();
        }
        self.thread.closed.store(true, Release);
    }
}
