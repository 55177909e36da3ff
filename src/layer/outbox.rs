//! A thread's end of its ring to the worker.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::link::{Enter, Exit, Record, Shared, ThreadLink, lock};
use crate::profile::EntryId;

/// Enough for 16 ms of a million entries a second.
const RING_RECORDS: usize = 32 * 1024;
/// The worker wakes by itself too, so this only has to keep a busy thread's ring and event pool small.
const WAKE_EVERY: u32 = 1024;
const IDS_PER_BLOCK: u64 = 1 << 16;

#[derive(Default)]
pub(super) struct Outbox {
    /// Made at first use: most threads of a server never send anything.
    ring: Option<rtrb::Producer<Record>>,
    /// Entries whose exits are still to be sent.
    open: usize,
    sent: u32,
    ids: std::ops::Range<u64>,
}

impl Outbox {
    /// Whether an entry can be sent whole, with room left for the exits already owed.
    #[inline]
    pub(super) fn has_room(&mut self, link: &ThreadLink) -> bool {
        let ring = self.ring.get_or_insert_with(|| {
            let (producer, consumer) = rtrb::RingBuffer::new(RING_RECORDS);
            lock(&link.inbox).ring = Some(consumer);
            producer
        });
        // Unlike `slots`, this reads the worker's position only when the ring looks full.
        ring.write_chunk_uninit(self.open + 2).is_ok()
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

    #[inline]
    pub(super) fn send_enter(&mut self, enter: Enter, shared: &Shared) {
        self.open += 1;
        self.send(Record::Enter(enter), shared);
    }

    #[inline]
    pub(super) fn send_exit(&mut self, exit: Exit, shared: &Shared) {
        self.open -= 1;
        self.send(Record::Exit(exit), shared);
    }

    #[inline]
    fn send(&mut self, record: Record, shared: &Shared) {
        let pushed = self.ring.as_mut().is_some_and(|ring| ring.push(record).is_ok());
        debug_assert!(pushed, "`has_room` reserves a place for every record");
        self.sent = self.sent.wrapping_add(1);
        if self.sent.is_multiple_of(WAKE_EVERY) {
            shared.wake_worker();
        }
    }
}
