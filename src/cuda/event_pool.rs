//! The layer's timed events. A launching thread records them and the worker reads them, both by number.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::driver::{self, DriverResult, Raw, if_ready};
use super::{Alive, Life, Stream, context};

const CHUNK: usize = 256;

/// An event's place in its pool.
pub(crate) type Slot = u16;

/// Dropping a pool calls nothing, since its context may be dead. [`Self::destroy`] frees the events.
#[derive(Debug)]
pub(crate) struct EventPool {
    life: Life,
    /// Handles, or zero. Chunks let the pool grow while the worker reads it.
    chunks: [OnceLock<Box<[AtomicUsize; CHUNK]>>; Self::CAPACITY / CHUNK],
}

impl EventPool {
    pub(crate) const CAPACITY: usize = 40 * 1024;

    pub(crate) fn new(life: Life) -> Self {
        Self { life, chunks: [const { OnceLock::new() }; Self::CAPACITY / CHUNK] }
    }

    /// Null for an empty slot, which the driver refuses.
    #[inline]
    fn handle(&self, slot: Slot) -> Raw {
        let chunk = self.chunks[usize::from(slot) / CHUNK].get();
        Raw(chunk.map_or(0, |chunk| chunk[usize::from(slot) % CHUNK].load(Relaxed)))
    }

    /// Fills an empty slot.
    pub(crate) fn create(&self, slot: Slot, _: Alive) -> DriverResult {
        let _relaxed = context::Relaxed::enter();
        let mut raw = Raw::default();
        // SAFETY: the call takes no handle.
        self.life.context.enter(|| unsafe { driver::event_create(&mut raw, 0) })?;
        let empty = || Box::new([const { AtomicUsize::new(0) }; CHUNK]);
        let chunk = self.chunks[usize::from(slot) / CHUNK].get_or_init(empty);
        chunk[usize::from(slot) % CHUNK].store(raw.0, Relaxed);
        Ok(())
    }

    #[inline]
    pub(crate) fn record(&self, slot: Slot, stream: &Stream, _: Alive) -> DriverResult {
        // SAFETY: the pool owns the event, its context is alive, and `stream` is a live stream.
        stream.call(|| unsafe { driver::event_record(self.handle(slot), stream.raw) })
    }

    /// Whether the GPU has reached the event. Outside [`context::Relaxed`], this ruins another thread's capture.
    pub(crate) fn is_finished(&self, slot: Slot, _: Alive) -> DriverResult<bool> {
        // SAFETY: the pool owns the event, and its context is alive.
        Ok(if_ready(unsafe { driver::event_query(self.handle(slot)) })?.is_some())
    }

    /// How many of `count` events the GPU has reached. `slot` gives them in the order of their records on one stream.
    pub(crate) fn count_finished(
        &self,
        count: usize,
        slot: impl Fn(usize) -> Slot,
        alive: Alive,
    ) -> DriverResult<usize> {
        // An idle GPU has reached all of them and a busy one none, so the ends are tried first.
        if count == 0 || self.is_finished(slot(count - 1), alive)? {
            return Ok(count);
        }
        let (mut reached, mut first_unreached, mut probe) = (0, count - 1, 0);
        while reached < first_unreached {
            if self.is_finished(slot(probe), alive)? {
                reached = probe + 1;
            } else {
                first_unreached = probe;
            }
            probe = (reached + first_unreached) / 2;
        }
        Ok(reached)
    }

    /// Nanoseconds from an event of `from`, a pool of the same context, to `slot`. Both must have finished.
    #[inline]
    pub(crate) fn elapsed_ns(&self, slot: Slot, from: &Self, start: Slot, _: Alive) -> DriverResult<f64> {
        let mut ms = 0.0;
        // SAFETY: the pools own the events, and their context is alive.
        unsafe { driver::event_elapsed(&mut ms, from.handle(start), self.handle(slot)) }?;
        Ok(f64::from(ms) * 1e6)
    }

    /// Call once no other thread uses the pool.
    pub(crate) fn destroy(&self, _: Alive) {
        for handle in self.chunks.iter().filter_map(OnceLock::get).flat_map(|chunk| chunk.iter()) {
            let raw = Raw(handle.swap(0, Relaxed));
            if raw != Raw::default() {
                // SAFETY: the pool owned the event, and its context is alive.
                let _ = unsafe { driver::event_destroy(raw) };
            }
        }
    }
}
