//! Each thread's open entries, where a launch callback can see the innermost.

use std::cell::{Cell, RefCell};

use tracing::span;

use crate::profile::EntryId;

/// Tells the layers of a process apart. Zero is none.
pub(super) type TracerId = u64;

/// The entry around a launch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scope {
    pub(super) name: &'static str,
    /// Set if it is timed or recorded.
    pub(super) entry: Option<EntryId>,
    /// CUPTI's id of the stream that it is timed on.
    pub(super) stream: Option<u32>,
}

struct Frame {
    tracer: TracerId,
    span: span::Id,
    scope: Scope,
}

thread_local! {
    /// No deeper than the layers' own stacks, since only what they accept is pushed.
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
    /// Their number, so that an exit with CUPTI off costs one load.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

fn with_frames<T>(work: impl FnOnce(&mut Vec<Frame>) -> Option<T>) -> Option<T> {
    let run = |frames: &RefCell<Vec<Frame>>| {
        let mut frames = frames.try_borrow_mut().ok()?;
        let result = work(&mut frames);
        DEPTH.set(frames.len());
        result
    };
    FRAMES.try_with(run).ok()?
}

pub(super) fn enter(tracer: TracerId, span: &span::Id, scope: Scope) {
    with_frames(|frames| {
        frames.push(Frame { tracer, span: span.clone(), scope });
        Some(())
    });
}

#[inline]
pub(super) fn exit(tracer: TracerId, span: &span::Id) {
    if DEPTH.get() > 0 {
        with_frames(|frames| {
            let position = frames.iter().rposition(|frame| frame.span == *span && frame.tracer == tracer)?;
            Some(frames.remove(position))
        });
    }
}

pub(super) fn innermost(tracer: TracerId) -> Option<Scope> {
    (DEPTH.get() > 0).then_some(())?;
    with_frames(|frames| Some(frames.iter().rfind(|frame| frame.tracer == tracer)?.scope))
}
