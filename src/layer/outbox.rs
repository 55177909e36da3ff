//! A thread's end of its ring to the worker. Room for an entry's exit is kept from its enter on.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::EntryId;
use crate::shared::{Record, Shared, SharedStream, SharedThread, lock};

/// A thread's first ring. Most threads never need more.
const FIRST_RECORDS: usize = 512;
/// Enough for 16 ms of a million entries a second.
const MAX_RECORDS: usize = 32 * 1024;
/// The worker wakes by itself too, so this only has to keep a busy thread's ring and event pool small.
const WAKE_EVERY: u32 = 1024;
const IDS_PER_BLOCK: u64 = 1 << 16;

#[derive(Default)]
pub(super) struct Outbox {
    /// Made at first use: most threads of a server never send anything.
    ring: Option<rtrb::Producer<Record>>,
    /// The key of the stream that the last records were about.
    stream: Option<u64>,
    /// Entries whose exits are still to be sent.
    open: usize,
    sent: u32,
    ids: std::ops::Range<u64>,
}

impl Outbox {
    /// Whether this many more records can be sent. Changing the stream takes one, so an entry takes four in all.
    #[inline]
    pub(super) fn has_room(&mut self, records: usize, thread: &SharedThread) -> bool {
        // The last place is for the record that leads to a larger ring.
        let needed = records + 2 * self.open + 1;
        // Unlike `slots`, this reads the worker's position only when the ring looks full.
        self.ring.as_mut().is_some_and(|ring| ring.write_chunk_uninit(needed).is_ok())
            || self.grow(needed, thread)
    }

    #[cold]
    fn grow(&mut self, needed: usize, thread: &SharedThread) -> bool {
        let capacity = self.ring.as_ref().map_or(0, |ring| ring.buffer().capacity());
        if capacity == MAX_RECORDS || needed > MAX_RECORDS {
            return false;
        }
        let larger = (4 * capacity).max(needed).clamp(FIRST_RECORDS, MAX_RECORDS);
        let (producer, consumer) = rtrb::RingBuffer::new(larger);
        match self.ring.replace(producer) {
            Some(mut old) => drop(old.push(Record::Ring(Box::new(consumer)))),
            None => lock(&thread.inbox).ring = Some(consumer),
        }
        true
    }

    #[inline]
    pub(super) fn next_id(&mut self) -> EntryId {
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(0);
        if self.ids.is_empty() {
            let first = NEXT_BLOCK.fetch_add(IDS_PER_BLOCK, Relaxed);
            self.ids = first..first + IDS_PER_BLOCK;
        }
        self.ids.start += 1;
        EntryId::new(self.ids.start).unwrap_or(EntryId::MAX)
    }

    /// Sends a record that is about `stream`, or about none.
    #[inline(always)]
    pub(super) fn send(&mut self, record: Record, stream: Option<&Arc<SharedStream>>, shared: &Shared) {
        match record {
            Record::Enter(_) => self.open += 1,
            Record::Exit(_) => self.open -= 1,
            _ => {}
        }
        if let Some(stream) = stream.filter(|stream| self.stream != Some(stream.key)) {
            self.stream = Some(stream.key);
            self.push(Record::Stream(Arc::clone(stream)));
        }
        self.push(record);
        self.sent = self.sent.wrapping_add(1);
        if self.sent.is_multiple_of(WAKE_EVERY) {
            shared.backlog.fetch_add(WAKE_EVERY as usize, Relaxed);
            shared.wake_worker();
        }
    }

    #[inline(always)]
    fn push(&mut self, record: Record) {
        let is_pushed = self.ring.as_mut().is_some_and(|ring| ring.push(record).is_ok());
        debug_assert!(is_pushed, "`has_room` keeps a place for every record");
    }
}
