//! Which entries are steps, and which are loops whose children stand in for steps.

use std::sync::atomic::Ordering::Relaxed;

use super::frames::{Details, Frame, FrameKind, Frames, owner};
use super::rows::{PathRow, Rows};
use super::streams::StreamId;
use crate::clock::{MILLISECOND, SECOND};
use crate::model::Untimed;
use crate::shared::Shared;

/// A path's first entry is taken for a loop once it has been open this long.
const FIRST_LOOP_NS: u64 = 400 * MILLISECOND;
/// A later entry must be open for far longer, since it is more likely to be a slow step.
pub(super) const LOOP_NS: u64 = 10 * SECOND;

/// Whether a new entry of the path `own` is a step, and what else follows from its place on the stack.
#[inline(never)]
pub(super) fn role(
    frames: &Frames,
    rows: &Rows,
    own: &PathRow,
    stream: Result<StreamId, Untimed>,
    shared: &Shared,
) -> Details {
    let parent = frames.innermost_live();
    let is_outermost = |parent: &Frame| {
        // A loop that was running before a recording began is not in it, so the recording's steps are its children.
        let is_left_out = parent.details.is_loop
            && !parent.details.is_recorded
            && !parent.details.is_scheduled_step
            && rows[parent.row].counts.calls.get() == 0
            && !shared.recordings.running().is_empty();
        // The first bound entry inside an unbound one is outermost as far as the GPU can tell.
        is_left_out || (stream.is_ok() && parent.scope.is_unbound())
    };
    let is_step =
        if shared.settings.steps.is_empty() { parent.is_none_or(is_outermost) } else { own.is_named_step };
    let owner = stream.map_or(parent, |stream| owner(frames, stream));
    // A server's other threads would use a schedule up with their polls.
    let is_scheduled_step = is_step
        && !shared.recordings.running_schedules().is_empty()
        && (own.is_named_step || stream != Err(Untimed::Unbound) || !shared.is_bound.load(Relaxed));
    let is_split = is_step || owner.is_none_or(|owner| owner.details.is_loop);
    Details { is_step, is_split, is_scheduled_step, is_loop: own.was_loop, ..Details::default() }
}

/// Marks the entries that have been open for long as loops.
pub(super) fn mark_loops(frames: &mut Frames, rows: &Rows, now: u64) {
    let mut is_in_loop = false;
    for Frame { details, row, .. } in frames.iter_mut().filter(|frame| frame.scope.stream.is_some()) {
        // The counted path must not lead back to a loop, whose children all need the general one.
        if std::mem::take(&mut is_in_loop) {
            details.kind = FrameKind::General;
        }
        let counts = &rows[*row].counts;
        let longest_ns = if counts.calls.get() == 0 { FIRST_LOOP_NS } else { LOOP_NS };
        if now.saturating_sub(counts.entered_at.get()) >= longest_ns {
            (details.is_loop, details.kind, is_in_loop) = (true, FrameKind::General, true);
        }
    }
}
