//! What a thread's ring carries. An entry that is only counted sends nothing.

use std::sync::Arc;

use super::{PathId, SharedStream};
use crate::cuda::EventSlot;
use crate::model::{EntryId, Fields, Untimed};
use crate::sampling::Pause;

#[derive(Debug)]
pub(crate) enum Record {
    /// The ring ends here, and this larger one goes on.
    Ring(Box<rtrb::Consumer<Record>>),
    /// The records that follow are about this stream.
    Stream(Arc<SharedStream>),
    Enter(Enter),
    Exit(Exit),
    Measure(Measure),
    /// Untimed segments of the stream's innermost measured entry.
    Segments {
        path: PathId,
        count: u32,
    },
    Pause(Pause),
}

/// Sent when a timed or recorded entry is entered, and then for each open entry around it that was not sent before.
/// So the worker always has whole stacks.
#[derive(Debug)]
pub(crate) struct Enter {
    pub(crate) id: EntryId,
    pub(crate) path: PathId,
    pub(crate) host_ns: u64,
    pub(crate) event: Option<Event>,
    /// Why the entry gets no GPU time. It can still have an event, which then only ends the segment before it.
    pub(crate) untimed: Option<Untimed>,
    pub(crate) is_on_stream: bool,
    pub(crate) is_step: bool,
    /// It was timed as a sample, and not because everything is.
    pub(crate) is_sample: bool,
    pub(crate) kept: Kept,
}

#[derive(Debug)]
pub(crate) struct Exit {
    pub(crate) id: EntryId,
    /// It differs from that at enter if an attribute was recorded meanwhile.
    pub(crate) path: PathId,
    pub(crate) host_ns: u64,
    pub(crate) event: Result<Event, Untimed>,
    pub(crate) fields: Fields,
}

/// From the last event on, this open entry is measured: its length is split among the segments that are counted in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Measure {
    pub(crate) id: EntryId,
    /// How many entries that are not measured it stands for.
    pub(crate) weight: f32,
    /// The work field of the outermost entry on its stream, or zero.
    pub(crate) work: f32,
    /// Whether it is expected to have untimed segments.
    pub(crate) is_sampled: bool,
}

/// The event at a span boundary, and what is known of the time since the event before.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    /// `None` if the boundary shares the stream's last event.
    pub(crate) slot: Option<EventSlot>,
    /// If that time is one segment: the block that it is in.
    pub(crate) block: Option<u16>,
    /// How long after the boundary's host time the record returned. Lag counts from then, so that a thread that lost
    /// its core in the call shows none.
    pub(crate) took_ns: u32,
    /// All counts have been sent, so the open measured entries can report what they have so far.
    pub(crate) is_checkpoint: bool,
    /// Counts for that time found no room in the ring. They were taken for those of a step that is not measured.
    pub(crate) lacks_counts: bool,
}

/// Which recordings want an entry.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Kept {
    pub(crate) by_unscheduled: bool,
    pub(crate) by_schedule: bool,
}

impl Kept {
    pub(crate) fn by_any(self) -> bool {
        self.by_unscheduled || self.by_schedule
    }
}
