//! The layer's timed events. A launching thread records them and the worker reads them, both by number.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::context;
use super::context_id::{ContextGuard, ContextId};
use super::driver::{self, DriverResult, RawHandle, if_ready};
use super::private_stream::PrivateStream;
use super::stream::Stream;

const CHUNK: usize = 256;

/// An event's place in its pool.
pub(crate) type EventSlot = u16;

/// Dropping a pool calls nothing, since its context may be dead. [`Self::destroy`] frees the events.
#[derive(Debug)]
pub(crate) struct EventPool {
    context: ContextId,
    /// Handles, or zero. Chunks let the pool grow while the worker reads it.
    chunks: [OnceLock<Box<[AtomicUsize; CHUNK]>>; Self::CAPACITY / CHUNK],
}

impl EventPool {
    pub(crate) const CAPACITY: usize = 40 * 1024;

    pub(crate) fn new(context: ContextId) -> Self {
        Self { context, chunks: [const { OnceLock::new() }; Self::CAPACITY / CHUNK] }
    }

    /// Null for an empty slot, which the driver refuses.
    #[inline]
    fn handle(&self, slot: EventSlot) -> RawHandle {
        let chunk = self.chunks[usize::from(slot) / CHUNK].get();
        RawHandle(chunk.map_or(0, |chunk| chunk[usize::from(slot) % CHUNK].load(Relaxed)))
    }

    /// Fills an empty slot.
    #[cold]
    pub(crate) fn create(&self, slot: EventSlot, guard: &ContextGuard) -> DriverResult {
        guard.covers(&self.context)?;
        let _relaxed = context::Relaxed::enter();
        let mut raw = RawHandle::default();
        // SAFETY: the call takes no handle.
        self.context.handle.enter(|| unsafe { driver::event_create(&mut raw, 0) })?;
        let empty = || Box::new([const { AtomicUsize::new(0) }; CHUNK]);
        let chunk = self.chunks[usize::from(slot) / CHUNK].get_or_init(empty);
        chunk[usize::from(slot) % CHUNK].store(raw.0, Relaxed);
        Ok(())
    }

    /// After `false` the stream is being captured, and the event must not be queried until it has been recorded again.
    #[inline(always)]
    pub(crate) fn record(
        &self,
        slot: EventSlot,
        stream: &Stream,
        guard: &ContextGuard,
    ) -> DriverResult<bool> {
        guard.covers(&self.context)?;
        stream.record_outside_capture(self.handle(slot))
    }

    pub(crate) fn record_privately(
        &self,
        slot: EventSlot,
        stream: &PrivateStream,
        guard: &ContextGuard,
    ) -> DriverResult {
        guard.covers(&self.context).and(guard.covers(&stream.context))?;
        // SAFETY: the event and the stream are owned, and the guard holds their context.
        unsafe { driver::event_record(self.handle(slot), stream.raw) }
    }

    /// Whether the GPU has reached the event. Outside [`context::Relaxed`], this ruins another thread's capture.
    pub(crate) fn is_finished(&self, slot: EventSlot, guard: &ContextGuard) -> DriverResult<bool> {
        guard.covers(&self.context)?;
        // SAFETY: the pool owns the event, and the guard holds its context.
        Ok(if_ready(unsafe { driver::event_query(self.handle(slot)) })?.is_some())
    }

    /// How many of `count` events the GPU has reached. `slot` gives them in the order of their records on one stream.
    pub(crate) fn count_finished(
        &self,
        count: usize,
        slot: impl Fn(usize) -> EventSlot,
        guard: &ContextGuard,
    ) -> DriverResult<usize> {
        // An idle GPU has reached all of them and a busy one none, so the ends are tried first.
        if count == 0 || self.is_finished(slot(count - 1), guard)? {
            return Ok(count);
        }
        let (mut reached, mut first_unreached, mut probe) = (0, count - 1, 0);
        while reached < first_unreached {
            if self.is_finished(slot(probe), guard)? {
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
    pub(crate) fn elapsed_ns(
        &self,
        slot: EventSlot,
        from: &Self,
        start: EventSlot,
        guard: &ContextGuard,
    ) -> DriverResult<f64> {
        guard.covers(&self.context).and(guard.covers(&from.context))?;
        let mut ms = 0.0;
        // SAFETY: the pools own the events, and the guard holds their context.
        unsafe { driver::event_elapsed(&mut ms, from.handle(start), self.handle(slot)) }?;
        Ok(f64::from(ms) * 1e6)
    }

    /// Call once no other thread uses the pool.
    pub(crate) fn destroy(&self, guard: &ContextGuard) {
        if guard.covers(&self.context).is_err() {
            return;
        }
        for handle in self.chunks.iter().filter_map(OnceLock::get).flat_map(|chunk| chunk.iter()) {
            let raw = RawHandle(handle.swap(0, Relaxed));
            if raw != RawHandle::default() {
                // SAFETY: the pool owned the event, and the guard holds its context.
                let _ = unsafe { driver::event_destroy(raw) };
            }
        }
    }
}
