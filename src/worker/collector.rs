//! Holds the entries of one recording, within its memory limit.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::Entry;
use crate::settings::Settings;
use crate::shared::{Enter, RecordingMask, Schedule};

/// What a recording or the flight recorder holds.
#[derive(Default)]
pub(crate) struct Collected {
    pub(crate) entries: Vec<Entry>,
    /// Entries that had not exited at the end.
    pub(crate) open: u64,
    /// Entries left out for the memory limit.
    pub(crate) over_limit: u64,
}

#[derive(Clone)]
pub(crate) struct CollectorOptions {
    pub(crate) schedule: Option<Schedule>,
    /// Whether text fields that the builder does not list are kept.
    pub(crate) keeps_text: bool,
    /// The bytes that the recording may still take. Its kernel records come out of the same room.
    pub(crate) room: Arc<AtomicUsize>,
}

pub(super) struct Collector {
    recording: RecordingMask,
    options: CollectorOptions,
    started_at: u64,
    /// When the recording ended, and how many of its entries were open then.
    end: Option<(u64, u64)>,
    entries: Vec<Entry>,
    refused: u64,
}

pub(super) fn size_of_entry(entry: &Entry) -> usize {
    size_of::<Entry>() + entry.fields.heap_size()
}

impl Collector {
    pub(super) fn new(recording: RecordingMask, options: CollectorOptions, started_at: u64) -> Self {
        Self { recording, options, started_at, end: None, entries: Vec::new(), refused: 0 }
    }

    pub(super) fn recording(&self) -> RecordingMask {
        self.recording
    }

    /// Only the first call counts.
    pub(super) fn stop(&mut self, at: u64, open: u64) {
        self.end.get_or_insert((at, open));
    }

    pub(super) fn is_full(&self) -> bool {
        self.refused > 0
    }

    /// An entry that began earlier may carry the mask of the recording that had this one's slot before.
    pub(super) fn wants(&self, enter: &Enter) -> bool {
        enter.kept_by.overlaps(self.recording) && enter.host_ns >= self.started_at
    }

    pub(super) fn wants_exited(&self, enter: &Enter, exited_at: u64) -> bool {
        self.wants(enter) && self.end.is_none_or(|(ended_at, _)| exited_at <= ended_at)
    }

    fn copy(&self, entry: &Entry, settings: &Settings) -> Entry {
        let fields = if self.options.keeps_text {
            entry.fields.clone()
        } else {
            settings.public_fields(&entry.fields)
        };
        Entry { fields, ..entry.clone() }
    }

    pub(super) fn push(&mut self, entry: &Entry, settings: &Settings) {
        let take_room = |room: usize| room.checked_sub(size_of_entry(entry));
        // Once one entry is refused so are the rest, so that the profile is whole up to some point.
        if !self.is_full() && self.options.room.fetch_update(Relaxed, Relaxed, take_room).is_ok() {
            self.entries.push(self.copy(entry, settings));
        } else {
            self.refused += 1;
        }
    }

    /// The entries so far, followed by `pending`. `open` counts only while the recording has not ended.
    pub(super) fn collected(
        &mut self,
        is_last: bool,
        pending: Vec<Entry>,
        open: u64,
        settings: &Settings,
    ) -> Collected {
        let mut entries = if is_last { std::mem::take(&mut self.entries) } else { self.entries.clone() };
        let mut over_limit = self.refused;
        if self.is_full() {
            over_limit += pending.len() as u64;
        } else {
            entries.extend(pending.iter().map(|entry| self.copy(entry, settings)));
        }
        Collected { entries, open: self.end.map_or(open, |(_, open)| open), over_limit }
    }
}
