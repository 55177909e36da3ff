//! Holds the entries of one recording, within its memory limit.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::Entry;
use crate::shared::Kept;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CollectorId(u64);

impl CollectorId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// What a recording or the flight recorder holds.
#[derive(Default)]
pub(crate) struct Collected {
    pub(crate) entries: Vec<Entry>,
    /// Entries that had not exited at the end.
    pub(crate) open: u64,
    /// Entries left out for the memory limit.
    pub(crate) over_limit: u64,
    /// Whether `over_limit` includes the entries that were lost on their way to the worker.
    pub(crate) counts_lost: bool,
}

/// How things stood when a recording ended.
#[derive(Clone, Copy)]
struct End {
    at: u64,
    open: u64,
    /// The layer's count of all entries or, with a schedule, of those in its steps that were not sent.
    entered: u64,
}

#[derive(Clone)]
pub(super) struct Collector {
    pub(super) id: CollectorId,
    pub(super) is_scheduled: bool,
    started_at: u64,
    entered_before: u64,
    end: Option<End>,
    room: usize,
    entries: Vec<Entry>,
    refused: u64,
}

pub(super) fn size_of_entry(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.fields.heap_size()
}

impl Collector {
    pub(super) fn new(
        id: CollectorId,
        is_scheduled: bool,
        started_at: u64,
        entered_before: u64,
        room: usize,
    ) -> Self {
        Self {
            id,
            is_scheduled,
            started_at,
            entered_before,
            end: None,
            room,
            entries: Vec::new(),
            refused: 0,
        }
    }

    /// Only the first call counts.
    pub(super) fn stop(&mut self, at: u64, open: u64, entered: u64) {
        self.end.get_or_insert(End { at, open, entered });
    }

    pub(super) fn is_running(&self) -> bool {
        self.end.is_none()
    }

    pub(super) fn is_full(&self) -> bool {
        self.refused > 0
    }

    /// An entry that was already open when the recording began is left out, since only half of it was seen.
    pub(super) fn wants(&self, kept: Kept, entered_at: u64) -> bool {
        entered_at >= self.started_at
            && if self.is_scheduled { kept.by_schedule } else { kept.by_unscheduled }
    }

    pub(super) fn wants_exited(&self, kept: Kept, entered_at: u64, exited_at: u64) -> bool {
        self.wants(kept, entered_at) && self.end.is_none_or(|end| exited_at <= end.at)
    }

    pub(super) fn push(&mut self, entry: &Entry) {
        // Once one is refused so are the rest, so that the profile is whole up to some point.
        match self.room.checked_sub(size_of_entry(entry)).filter(|_| !self.is_full()) {
            Some(room) => {
                self.room = room;
                self.entries.push(entry.clone());
            }
            None => self.refused += 1,
        }
    }

    /// Once it is full, threads stop sending entries. So what it lacks is worked out from their counts.
    pub(super) fn finish(self) -> Collected {
        let End { open, entered, .. } = self.end.unwrap_or(End { at: 0, open: 0, entered: 0 });
        let counts_lost = self.is_full() && !self.is_scheduled;
        let over_limit = if counts_lost {
            entered.saturating_sub(self.entered_before + self.entries.len() as u64 + open).max(self.refused)
        } else if self.is_full() {
            self.refused + entered
        } else {
            0
        };
        Collected { entries: self.entries, open, over_limit, counts_lost }
    }
}
