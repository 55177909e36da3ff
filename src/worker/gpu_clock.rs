//! Ties a context's GPU clock to the host's, and measures what an event costs a stream.

use crate::clock::{self, MICROSECOND, MILLISECOND, SECOND};
use crate::cuda::{Alive, DriverError, EventPool, Life, PrivateStream, Slot};

/// The clocks drift by under a microsecond in this time.
const RENEW_AFTER: u64 = SECOND;
const RETRY_AFTER: u64 = 50 * MILLISECOND;
const EXPIRES_AFTER: u64 = 10 * SECOND;
/// An idle stream answers within about 6 us, or 13 us on a full GPU.
const GOOD_WINDOW: u64 = 20 * MICROSECOND;
const WIDEST_WINDOW: u64 = 250 * MICROSECOND;
/// An event costs a stream 2.0 us after a kernel, against the 1.3 us after another event that can be measured.
const AFTER_A_KERNEL: f64 = 1.5;

/// A time on the host's clock that is never early, and late by at most `error_ns`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placed {
    pub(super) ns: u64,
    pub(super) error_ns: u32,
}

pub(super) struct GpuClock {
    life: Life,
    stream: PrivateStream,
    /// Two events, which take turns as the probe and as the anchor.
    events: EventPool,
    probe: Slot,
    /// When the GPU reached the anchor.
    anchor: Option<Placed>,
    renew_at: u64,
    pub(super) event_cost_ns: Option<u32>,
}

impl GpuClock {
    pub(super) fn new(life: Life, alive: Alive) -> Result<Self, DriverError> {
        let events = EventPool::new(life);
        let made = (0..2)
            .try_for_each(|slot| events.create(slot, alive))
            .and_then(|()| PrivateStream::new(life, alive));
        let stream = made.inspect_err(|_| events.destroy(alive))?;
        Ok(Self { life, stream, events, probe: 0, anchor: None, renew_at: 0, event_cost_ns: None })
    }

    /// When the GPU reached an event, which has finished.
    pub(super) fn place(
        &mut self,
        pool: &EventPool,
        slot: Slot,
        alive: Alive,
    ) -> Result<Option<Placed>, DriverError> {
        let now = clock::now();
        if now >= self.renew_at {
            self.renew_at = now + RETRY_AFTER;
            self.renew(alive)?;
        }
        let Some(anchor) = self.anchor.filter(|anchor| now < anchor.ns + EXPIRES_AFTER) else {
            return Ok(None);
        };
        let ns = pool.elapsed_ns(slot, &self.events, 1 - self.probe, alive)?;
        let rounding = ns.abs() * f64::from(f32::EPSILON);
        let error_ns = anchor.error_ns.saturating_add((2.0 * rounding) as u32);
        Ok(Some(Placed { ns: anchor.ns.saturating_add_signed((ns + rounding) as i64), error_ns }))
    }

    /// Fails if the context has faulted. Any of its events can say.
    pub(super) fn check_context(&self, alive: Alive) -> Result<(), DriverError> {
        self.events.is_finished(self.probe, alive).map(drop)
    }

    /// An event on an idle stream is reached between its record and the first query that sees it.
    fn renew(&mut self, alive: Alive) -> Result<(), DriverError> {
        let mut narrowest = WIDEST_WINDOW;
        for _ in 0..4 {
            // The stream can share a hardware queue with a busy one. Piling on more would block this thread.
            if narrowest <= GOOD_WINDOW || !self.events.is_finished(self.probe, alive)? {
                break;
            }
            let before = clock::now();
            let Some(seen) = self.probe(before + WIDEST_WINDOW, alive)? else { continue };
            if seen - before < narrowest {
                narrowest = seen - before;
                self.anchor = Some(Placed { ns: seen, error_ns: narrowest as u32 });
                self.probe = 1 - self.probe;
                self.renew_at = seen + RENEW_AFTER;
            }
        }
        if narrowest < WIDEST_WINDOW && self.event_cost_ns.is_none() {
            let events = EventPool::new(self.life);
            let cost = self.measure_event_cost(&events, alive);
            events.destroy(alive);
            self.event_cost_ns = cost?;
        }
        Ok(())
    }

    fn measure_event_cost(&self, events: &EventPool, alive: Alive) -> Result<Option<u32>, DriverError> {
        const EVENTS: Slot = 8;
        for slot in 0..EVENTS {
            events.create(slot, alive)?;
        }
        for slot in 0..EVENTS {
            events.record(slot, self.stream.stream(), alive)?;
        }
        if self.probe(clock::now() + WIDEST_WINDOW, alive)?.is_none() {
            return Ok(None);
        }
        let mut least = f64::MAX;
        for slot in 1..EVENTS {
            least = least.min(events.elapsed_ns(slot, events, slot - 1, alive)?);
        }
        Ok(Some((least * AFTER_A_KERNEL) as u32))
    }

    /// Records the probe, and gives the time at which it was seen finished, if that was by about `deadline`.
    fn probe(&self, deadline: u64, alive: Alive) -> Result<Option<u64>, DriverError> {
        self.events.record(self.probe, self.stream.stream(), alive)?;
        loop {
            let (is_finished, now) = (self.events.is_finished(self.probe, alive)?, clock::now());
            if is_finished || now > deadline {
                return Ok(is_finished.then_some(now));
            }
        }
    }

    /// Dropping the clock instead leaves its events and its stream to a context that may be dead.
    pub(super) fn destroy(self, alive: Alive) {
        self.events.destroy(alive);
        self.stream.destroy(alive);
    }
}
