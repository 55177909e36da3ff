//! Ties a context's GPU clock to the host's, and measures what an event costs a stream.

use super::event_cost::EventCost;
use crate::clock::{self, MICROSECOND, MILLISECOND, SECOND};
use crate::cuda::{ContextGuard, DriverError, EventPool, EventSlot, PrivateStream};

/// The clocks drift by under a microsecond in this time.
const RENEW_AFTER: u64 = SECOND;
const RETRY_AFTER: u64 = 50 * MILLISECOND;
const EXPIRES_AFTER: u64 = 10 * SECOND;
/// An idle stream answers within about 6 us, or 13 us on a full GPU.
const GOOD_WINDOW: u64 = 20 * MICROSECOND;
const WIDEST_WINDOW: u64 = 250 * MICROSECOND;
/// Over this many gaps between events, a timer that ticks every microsecond gives their mean within 64 ns.
const BURST_GAPS: usize = 16;

/// A time on the host's clock that is never early, and late by at most `error_ns`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placed {
    pub(super) ns: u64,
    pub(super) error_ns: u32,
}

pub(super) struct GpuClock {
    /// Kept between renewals only in a primary context. A green context's streams would outlive it.
    stream: Option<PrivateStream>,
    /// Two events, which take turns as the probe and as the anchor.
    events: EventPool,
    probe: EventSlot,
    /// When the GPU reached the anchor.
    anchor: Option<Placed>,
    renew_at: u64,
    /// `None` until a burst of events has been timed.
    event_cost: Option<EventCost>,
}

impl GpuClock {
    pub(super) fn new(guard: &ContextGuard) -> Result<Self, DriverError> {
        let events = EventPool::new(guard.context());
        (0..2).try_for_each(|slot| events.create(slot, guard)).inspect_err(|_| events.destroy(guard))?;
        Ok(Self { stream: None, events, probe: 0, anchor: None, renew_at: 0, event_cost: None })
    }

    /// What an event costs a stream, or zero while that is not known.
    pub(super) fn event_cost_ns(&self) -> u32 {
        self.event_cost.map_or(0, EventCost::after_a_kernel_ns)
    }

    /// When the GPU reached an event, which has finished.
    pub(super) fn place(
        &mut self,
        pool: &EventPool,
        slot: EventSlot,
        guard: &ContextGuard,
    ) -> Result<Option<Placed>, DriverError> {
        let now = clock::now();
        if now >= self.renew_at {
            self.renew_at = now + RETRY_AFTER;
            self.renew(guard)?;
        }
        let Some(anchor) = self.anchor.filter(|anchor| now < anchor.ns + EXPIRES_AFTER) else {
            return Ok(None);
        };
        let ns = pool.elapsed_ns(slot, &self.events, 1 - self.probe, guard)?;
        let rounding = ns.abs() * f64::from(f32::EPSILON) + self.event_cost.map_or(0.0, |cost| cost.tick_ns);
        let error_ns = anchor.error_ns.saturating_add((2.0 * rounding) as u32);
        Ok(Some(Placed { ns: anchor.ns.saturating_add_signed((ns + rounding) as i64), error_ns }))
    }

    /// Fails if the context has faulted. Any of its events can say.
    pub(super) fn check_context(&self, guard: &ContextGuard) -> Result<(), DriverError> {
        self.events.is_finished(self.probe, guard).map(drop)
    }

    fn renew(&mut self, guard: &ContextGuard) -> Result<(), DriverError> {
        let stream = self.stream.take().map_or_else(|| PrivateStream::new(guard), Ok)?;
        let result = self.renew_anchor(&stream, guard).and_then(|is_renewed| {
            if !is_renewed {
                return Ok(());
            }
            let burst = EventPool::new(guard.context());
            let result = self.renew_event_cost(&burst, &stream, guard);
            burst.destroy(guard);
            result
        });
        if guard.context().is_primary {
            self.stream = Some(stream);
        } else {
            stream.destroy(guard);
        }
        result
    }

    /// An event on an idle stream is reached between its record and the first query that sees it. Says whether the
    /// stream answered in time.
    fn renew_anchor(&mut self, stream: &PrivateStream, guard: &ContextGuard) -> Result<bool, DriverError> {
        let mut narrowest = WIDEST_WINDOW;
        for _ in 0..4 {
            // The stream can share a hardware queue with a busy one. Piling on more would block this thread.
            if narrowest <= GOOD_WINDOW || !self.events.is_finished(self.probe, guard)? {
                break;
            }
            let before = clock::now();
            let Some(seen) = self.probe(stream, before + WIDEST_WINDOW, guard)? else { continue };
            if seen - before < narrowest {
                narrowest = seen - before;
                self.anchor = Some(Placed { ns: seen, error_ns: narrowest as u32 });
                self.probe = 1 - self.probe;
                self.renew_at = seen + RENEW_AFTER;
            }
        }
        Ok(narrowest < WIDEST_WINDOW)
    }

    /// Times a burst of events on both the host and the GPU. `burst` is an empty pool.
    fn renew_event_cost(
        &mut self,
        burst: &EventPool,
        stream: &PrivateStream,
        guard: &ContextGuard,
    ) -> Result<(), DriverError> {
        let slots = 0..=BURST_GAPS as EventSlot;
        slots.clone().try_for_each(|slot| burst.create(slot, guard))?;
        let (mut before, mut slowest_record_ns) = (clock::now(), 0);
        for slot in slots {
            burst.record_privately(slot, stream, guard)?;
            let after = clock::now();
            slowest_record_ns = slowest_record_ns.max(after - before);
            before = after;
        }
        if self.probe(stream, clock::now() + WIDEST_WINDOW, guard)?.is_none() {
            return Ok(());
        }
        let mut gaps_ns = [0.0; BURST_GAPS];
        for (slot, gap_ns) in (0..).zip(&mut gaps_ns) {
            *gap_ns = burst.elapsed_ns(slot + 1, burst, slot, guard)?;
        }
        self.event_cost.get_or_insert_default().learn(&gaps_ns, slowest_record_ns as f64);
        Ok(())
    }

    /// Records the probe, and gives the time at which it was seen finished, if that was by about `deadline`.
    fn probe(
        &self,
        stream: &PrivateStream,
        deadline: u64,
        guard: &ContextGuard,
    ) -> Result<Option<u64>, DriverError> {
        self.events.record_privately(self.probe, stream, guard)?;
        loop {
            let (is_finished, now) = (self.events.is_finished(self.probe, guard)?, clock::now());
            if is_finished {
                return Ok(Some(now));
            }
            if now > deadline {
                return Ok(None);
            }
        }
    }

    /// Dropping the clock instead leaves its events and its stream to a context that may be dead.
    pub(super) fn destroy(self, guard: &ContextGuard) {
        self.events.destroy(guard);
        if let Some(stream) = self.stream {
            stream.destroy(guard);
        }
    }
}
