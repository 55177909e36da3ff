//! Which entries are steps, and which are loops whose children stand in for steps.

use std::sync::atomic::Ordering::Relaxed;

use super::frames::{Details, Frame, FrameKind, Frames};
use super::rows::{RowId, Rows};
use super::streams::StreamId;
use crate::clock::{MILLISECOND, SECOND};
use crate::model::Untimed;
use crate::shared::Shared;

/// A path's first entry is taken for a loop once it has been open this long.
const FIRST_LOOP_NS: u64 = 400 * MILLISECOND;
/// A later entry must be open for far longer, since it is more likely to be a slow step.
pub(super) const LOOP_NS: u64 = 10 * SECOND;

/// Whether a new entry is a step, and what follows from its place on the stack.
#[inline]
pub(super) fn role(
    frames: &Frames,
    rows: &Rows,
    row: RowId,
    stream: Result<StreamId, Untimed>,
    shared: &Shared,
) -> (bool, Details) {
    let (parent, is_named) = (frames.innermost_live(), rows[row].path().is_named_step);
    let is_outermost = |parent: &Frame| {
        // A loop that was running before a recording began is not in it, so the recording's steps are its children.
        let is_left_out = parent.details.is_loop
            && !parent.details.is_recorded
            && !parent.details.is_scheduled_step
            && rows[parent.row].counts.calls.get() == 0
            && !shared.recordings.running().is_empty();
        // The first bound entry inside an unbound one is outermost as far as the GPU can tell.
        is_left_out || (stream.is_ok() && parent.scope.stream == Err(Untimed::Unbound))
    };
    let is_step = if shared.settings.steps.is_empty() { parent.is_none_or(is_outermost) } else { is_named };
    let owner = stream.map_or(parent, |stream| frames.innermost_on(stream));
    // A server's other threads would use a schedule up with their polls.
    let is_scheduled_step = is_step
        && !shared.recordings.running_schedules().is_empty()
        && (is_named || stream != Err(Untimed::Unbound) || !shared.is_bound.load(Relaxed));
    let is_split = is_step || owner.is_none_or(|owner| owner.details.is_loop);
    (is_step, Details { is_split, is_scheduled_step, is_loop: rows[row].was_loop, ..Details::default() })
}

/// Marks the entries that have been open for long as loops.
pub(super) fn mark_loops(frames: &mut Frames, rows: &Rows, now: u64) {
    let mut is_in_loop = false;
    for frame in frames.iter_mut().filter(|frame| frame.scope.stream.is_ok()) {
        // The counted path must not lead back to a loop, whose children all need the general one.
        if std::mem::take(&mut is_in_loop) {
            frame.kind = FrameKind::General;
        }
        let counts = &rows[frame.row].counts;
        let longest_ns = if counts.calls.get() == 0 { FIRST_LOOP_NS } else { LOOP_NS };
        if now.saturating_sub(counts.entered_at.get()) >= longest_ns {
            (frame.details.is_loop, frame.kind, is_in_loop) = (true, FrameKind::General, true);
        }
    }
}
