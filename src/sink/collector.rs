//! Holds the entries of one recording.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::link::Kept;
use crate::profile::Entry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CollectorId(u64);

impl CollectorId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

#[derive(Clone)]
pub(crate) struct Collector {
    pub(crate) id: CollectorId,
    pub(crate) is_scheduled: bool,
    started_at: u64,
    pub(crate) stopped_at: u64,
    room: usize,
    pub(crate) entries: Vec<Entry>,
    pub(crate) over_limit: u64,
}

pub(super) fn size_of_entry(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.fields.heap_size()
}

impl Collector {
    pub(crate) fn new(id: CollectorId, is_scheduled: bool, started_at: u64, limit: usize) -> Self {
        Self {
            id,
            is_scheduled,
            started_at,
            stopped_at: u64::MAX,
            room: limit,
            entries: Vec::new(),
            over_limit: 0,
        }
    }

    /// An entry that was already open when the recording began is left out, since only half of it was seen.
    pub(crate) fn wants(&self, kept: Kept, entered_at: u64) -> bool {
        entered_at >= self.started_at && if self.is_scheduled { kept.by_schedule } else { kept.by_plain }
    }

    pub(crate) fn wants_exited(&self, kept: Kept, entry: &Entry) -> bool {
        self.wants(kept, entry.host_start_ns) && entry.host_start_ns + entry.host_ns <= self.stopped_at
    }

    pub(crate) fn push(&mut self, entry: &Entry) {
        // Once one is refused so are the rest, so that the profile is whole up to some point.
        match self.room.checked_sub(size_of_entry(entry)).filter(|_| self.over_limit == 0) {
            Some(room) => {
                self.room = room;
                self.entries.push(entry.clone());
            }
            None => self.over_limit += 1,
        }
    }
}
