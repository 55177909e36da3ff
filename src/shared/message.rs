//! What a thread's ring carries to the worker. An entry that is only counted sends nothing of its own.

use std::sync::Arc;

use super::paths::PathId;
use super::recordings::RecordingMask;
use super::stream::SharedStream;
use crate::cuda::EventSlot;
use crate::model::{EntryId, Fields, Untimed};
use crate::sampling::{CursorId, Decision, SlotRange};

/// At a span boundary, a thread sends its counts first, then the event, and then the enter or the exit.
///
/// With the tag in a word of its own, a message is written field by field and not copied in odd pieces.
#[derive(Debug)]
#[repr(u64)]
pub(crate) enum Message {
    /// The ring ends here, and this larger one goes on.
    Ring(Box<rtrb::Consumer<Message>>),
    /// The messages that follow are about this stream.
    Stream(Arc<SharedStream>),
    Counts(Counts),
    Event(EventMark),
    Enter(Enter),
    /// A field of an open entry has been recorded.
    Fields(EntryId, Fields),
    Exit(Exit),
}

/// What one call path has done since it was last sent.
#[derive(Debug)]
pub(crate) struct Counts {
    /// The path's place in the thread's list of [`PathCounts`](super::PathCounts).
    pub(crate) row: CursorId,
    pub(crate) slots: SlotRange,
    /// The values of the path's counters now. They tell the worker which calls belong under the present labels.
    pub(crate) calls: u64,
    pub(crate) work: f64,
}

/// The event at a span boundary. It ends one interval of its stream, and begins the next.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EventMark {
    /// `None` if the boundary shares the stream's last event.
    pub(crate) slot: Option<EventSlot>,
    pub(crate) host_ns: u64,
    /// How long after `host_ns` the record returned. Lag counts from then, so that a thread that lost its core in the
    /// call shows none.
    pub(crate) took_ns: u32,
    /// The layer's own work in the interval, from the last record until it had finished with that event's boundaries.
    pub(crate) own_work_ns: u32,
    /// Time in the interval that the host spent in one path with nothing launched, as far as it knows.
    pub(crate) pause_ns: u64,
    pub(crate) pause_path: PathId,
    /// The pause is the sum of the gaps between steps, and not one long last segment.
    pub(crate) is_pause_between_steps: bool,
    /// The interval was timed because it was expected to be unusual.
    pub(crate) is_extra: bool,
    pub(crate) company: Company,
}

/// What other threads did on a stream during one thread's interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Company {
    Alone,
    /// Another thread had a turn while this one was in no span. The interval's length then says nothing of its spans.
    TookTurns,
    /// Another thread passed a span boundary while this one was in a span, or some of the interval's counts were lost.
    Disturbed,
}

/// The start of an entry that is timed, that a recording keeps, or that has a listed field.
#[derive(Clone, Debug)]
pub(crate) struct Enter {
    pub(crate) id: EntryId,
    pub(crate) parent: Option<EntryId>,
    pub(crate) path: PathId,
    pub(crate) host_ns: u64,
    /// Why the entry gets no GPU time. If it gets one, it begins at the stream's last event.
    pub(crate) untimed: Option<Untimed>,
    pub(crate) kept_by: RecordingMask,
    /// Users know the entry as a step.
    pub(crate) is_step: bool,
    /// The entry is a step, or is treated like one because it is outermost on its stream or in a loop.
    pub(crate) is_split: bool,
    /// Set if sampling chose the entry.
    pub(crate) decision: Option<Decision>,
    /// Empty unless the span has a listed field.
    pub(crate) fields: Fields,
}

#[derive(Clone, Debug)]
pub(crate) struct Exit {
    pub(crate) id: EntryId,
    pub(crate) host_ns: u64,
    /// Why the exit has no event. If it has one, that is the stream's last.
    pub(crate) untimed: Option<Untimed>,
    pub(crate) fields: Fields,
}
