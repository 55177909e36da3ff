//! A thread's end of its ring to the worker. Room for an entry's exit is kept from its enter on.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::EntryId;
use crate::shared::{Message, Shared, SharedStream, SharedThread, lock};

/// A thread's first ring. Most threads never need more.
const FIRST_MESSAGES: usize = 512;
/// Enough for 16 ms of a million timed entries a second.
const MAX_MESSAGES: usize = 96 * 1024;
/// What an exit needs if the entry's last segment is all that has been counted: its stream, counts, event and exit.
const FOR_AN_EXIT: usize = 4;
/// The worker wakes by itself too, so this only has to keep a busy thread's ring and event pool small.
const WAKE_EVERY: usize = 3072;
const IDS_PER_BLOCK: u64 = 1 << 16;

pub(super) struct Outbox {
    shared: Arc<Shared>,
    thread: Arc<SharedThread>,
    /// The ring is made at first use, since most threads of a server never send anything.
    ring: Option<rtrb::Producer<Message>>,
    /// The key of the stream that the last messages were about.
    stream: Option<u64>,
    /// Entries whose exits are still to be sent.
    open: usize,
    /// How many more messages the ring is known to have room for.
    room: usize,
    /// The messages since the worker was last woken, counting those that there is room for.
    sent: usize,
    ids: std::ops::Range<u64>,
}

impl Outbox {
    pub(super) fn new(shared: Arc<Shared>, thread: Arc<SharedThread>) -> Self {
        Self { shared, thread, ring: None, stream: None, open: 0, room: 0, sent: 0, ids: 0..0 }
    }

    /// Whether there is room for the counts of this many paths, an event, and a new entry with its exit.
    #[inline]
    pub(super) fn has_room(&mut self, paths: usize) -> bool {
        self.fits(paths + 3 + FOR_AN_EXIT) && !self.shared.is_saturated()
    }

    /// Whether the exit of an entry that was sent has room for the counts of this many paths, and an event.
    #[inline]
    pub(super) fn has_room_at_exit(&mut self, paths: usize) -> bool {
        self.fits(paths.saturating_sub(1))
    }

    #[inline]
    fn fits(&mut self, messages: usize) -> bool {
        // The last place is for the message that leads to a larger ring.
        let needed = messages + FOR_AN_EXIT * self.open + 1;
        needed <= self.room || self.make_room(needed)
    }

    /// This reads the worker's position in the ring, which is a cache miss. So it is called seldom.
    #[cold]
    fn make_room(&mut self, needed: usize) -> bool {
        self.sent -= std::mem::take(&mut self.room);
        if self.sent >= WAKE_EVERY {
            self.shared.backlog.fetch_add(std::mem::take(&mut self.sent), Relaxed);
            self.shared.wake_worker();
        }
        let free = |outbox: &Self| outbox.ring.as_ref().map_or(0, rtrb::Producer::slots);
        if free(self) < needed {
            self.grow(needed);
        }
        self.room = free(self).min(needed + WAKE_EVERY / 8);
        self.sent += self.room;
        needed <= self.room
    }

    fn grow(&mut self, needed: usize) {
        let capacity = self.ring.as_ref().map_or(0, |ring| ring.buffer().capacity());
        if capacity == MAX_MESSAGES || needed > MAX_MESSAGES {
            return;
        }
        let larger = (4 * capacity).max(needed).clamp(FIRST_MESSAGES, MAX_MESSAGES);
        let (producer, consumer) = rtrb::RingBuffer::new(larger);
        match self.ring.replace(producer) {
            Some(mut old) => drop(old.push(Message::Ring(Box::new(consumer)))),
            None => lock(&self.thread.handover).ring = Some(consumer),
        }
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

    /// Makes the messages that follow be about `stream`.
    #[inline]
    pub(super) fn select(&mut self, stream: &Arc<SharedStream>) {
        if self.stream != Some(stream.key) {
            self.select_another(stream);
        }
    }

    #[cold]
    fn select_another(&mut self, stream: &Arc<SharedStream>) {
        self.stream = Some(stream.key);
        self.send(Message::Stream(Arc::clone(stream)));
    }

    #[inline(always)]
    pub(super) fn send(&mut self, message: Message) {
        match message {
            Message::Enter(_) => self.open += 1,
            Message::Exit(_) => self.open -= 1,
            _ => {}
        }
        self.room -= 1;
        // With no `push` and no code to drop the message, the compiler builds it in its place in the ring.
        let message = ManuallyDrop::new(message);
        let place = self.ring.as_mut().and_then(|ring| ring.write_chunk_uninit(1).ok());
        debug_assert!(place.is_some(), "`has_room` keeps a place for every message");
        if let Some(place) = place {
            place.fill_from_iter(std::iter::once_with(|| ManuallyDrop::into_inner(message)));
        }
    }
}
