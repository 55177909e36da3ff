//! One thread's open entries.

use std::sync::Arc;

use tracing::span;

use super::timer::{Frame, Timer};
use super::{FRAMES, Spans};
use crate::link::Shared;
use crate::profile::{EntryId, Untimed};

const MAX_DEPTH: usize = 4096;

/// Frames are filled in and read where they lie: moving one costs as much as the rest of an untimed entry.
pub(super) struct Stack {
    frames: Vec<Frame>,
    /// Entries beyond [`MAX_DEPTH`], which are taken to exit in order.
    excess: usize,
    timer: Timer,
}

impl Stack {
    pub(super) fn new(timer: Timer) -> Self {
        Self { frames: Vec::new(), excess: 0, timer }
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.timer.shared
    }

    /// Gives the entry's id if the worker was told of it, and whether it is timed.
    #[inline]
    pub(super) fn enter(
        &mut self,
        span: &span::Id,
        spans: &impl Spans,
    ) -> Result<(Option<EntryId>, bool), Untimed> {
        let has_room = self.push(span);
        let (frame, outer) = self.frames.split_last_mut().filter(|_| has_room).ok_or(Untimed::TooDeep)?;
        Ok(self.timer.enter(frame, outer.last(), spans))
    }

    /// Holds the entry's place, so that its exit is not taken for that of an outer entry of the same span.
    pub(super) fn enter_while_off(&mut self, span: &span::Id) {
        if !self.frames.is_empty() {
            self.push(span);
        }
    }

    #[inline]
    fn push(&mut self, span: &span::Id) -> bool {
        if self.frames.len() == MAX_DEPTH {
            self.excess += 1;
            return false;
        }
        // Unlike `push`, this makes room first, so that the frame is built in its place.
        self.frames.extend(std::iter::once_with(|| Frame::new(span)));
        FRAMES.set(FRAMES.get() + 1);
        true
    }

    #[inline]
    pub(super) fn exit(&mut self, span: &span::Id, spans: &impl Spans) {
        if self.excess > 0 {
            self.excess -= 1;
            return;
        }
        let Some(depth) = self.frames.iter().rposition(|frame| frame.span == *span) else { return };
        self.timer.exit(&self.frames[depth], spans);
        FRAMES.set(FRAMES.get() - 1);
        if depth + 1 == self.frames.len() {
            self.frames.truncate(depth);
        } else {
            self.frames.remove(depth);
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        FRAMES.set(FRAMES.get() - self.frames.len());
    }
}
