//! Tells the worker of labels that it did not get with their entry's enter.

use tracing::span;

use super::frames::Frames;
use super::rows::Rows;
use super::span_fields::Registry;
use super::timer::Timer;
use crate::shared::{Enter, Message};

/// Sends a listed field that was recorded while its span was open on this thread.
pub(super) fn send_recorded_field(
    span: &span::Id,
    frames: &Frames,
    rows: &Rows,
    timer: &mut Timer,
    registry: &impl Registry,
) {
    if let Some(frame) = frames.iter().rfind(|frame| frame.span == *span && frame.is_live())
        && let Some(id) = frame.details.id
        && rows[frame.row].has_listed_field()
        && timer.outbox.has_room(0)
    {
        timer.outbox.send(Message::Fields(id, registry.fields(span)));
    }
}

/// Sends the open entries with listed fields that had no stream at their enter, since bound ones inherit their labels.
/// Says whether the ring had room for all of them.
#[cold]
pub(super) fn send_ancestors(
    frames: &mut Frames,
    rows: &Rows,
    timer: &mut Timer,
    registry: &impl Registry,
) -> bool {
    for frame in frames.iter_mut().filter(|frame| frame.is_live() && frame.details.id.is_none()) {
        let own = &rows[frame.row];
        if !own.has_listed_field() {
            continue;
        }
        // Counts from before the entry must not get its labels.
        timer.count_on(None, rows);
        if !timer.outbox.has_room(0) {
            return false;
        }
        let id = *frame.details.id.insert(timer.outbox.next_id());
        timer.outbox.send(Message::Enter(Enter {
            id,
            parent: None,
            path: own.id,
            host_ns: own.counts.entered_at.get(),
            untimed: Some(frame.scope.untimed),
            kept_by: Default::default(),
            is_step: false,
            is_split: false,
            decision: None,
            fields: registry.fields(&frame.span),
        }));
    }
    true
}
