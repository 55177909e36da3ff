//! Ties a context's GPU clock to the host's, and measures what an event costs a stream.

use crate::clock::{self, MICROSECOND, MILLISECOND, SECOND};
use crate::cuda::{Context, DriverError, PrivateStream, RawEvent};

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
    context: Context,
    stream: Option<PrivateStream>,
    anchor: Option<(RawEvent, Placed)>,
    probe: RawEvent,
    renew_at: u64,
    pub(super) used_at: u64,
    pub(super) event_cost_ns: Option<u32>,
}

impl GpuClock {
    pub(super) fn new(context: Context) -> Result<Self, DriverError> {
        let probe = RawEvent::timed(context)?;
        let stream = Some(PrivateStream::new(context)?);
        Ok(Self { context, stream, anchor: None, probe, renew_at: 0, used_at: 0, event_cost_ns: None })
    }

    /// When the GPU reached `event`, which has finished.
    pub(super) fn place(&mut self, event: &RawEvent) -> Result<Option<Placed>, DriverError> {
        self.used_at = clock::now();
        if self.used_at >= self.renew_at {
            self.renew_at = self.used_at + RETRY_AFTER;
            self.renew()?;
        }
        let Some((anchor, at)) = self.anchor.as_ref().filter(|(_, at)| self.used_at < at.ns + EXPIRES_AFTER)
        else {
            return Ok(None);
        };
        Ok(event.ms_since(anchor)?.map(|ms| {
            let ns = f64::from(ms) * 1e6;
            let rounding = ns.abs() * f64::from(f32::EPSILON);
            let error_ns = at.error_ns.saturating_add((2.0 * rounding) as u32);
            Placed { ns: at.ns.saturating_add_signed((ns + rounding) as i64), error_ns }
        }))
    }

    /// What killed the context, if it is dead. Any of its events can say.
    pub(super) fn context_failure(&self) -> Option<DriverError> {
        self.probe.is_finished().err().filter(|error| error.kills_context())
    }

    /// An event on an idle stream is reached between its record and the first query that sees it.
    fn renew(&mut self) -> Result<(), DriverError> {
        let mut narrowest = WIDEST_WINDOW;
        for _ in 0..4 {
            // The stream can share a hardware queue with a busy one. Piling on more would block this thread.
            if narrowest <= GOOD_WINDOW || !self.probe.is_finished()? {
                break;
            }
            let before = clock::now();
            self.record(&self.probe)?;
            let Some(seen) = poll(&self.probe, before + WIDEST_WINDOW)? else { continue };
            if seen - before < narrowest {
                narrowest = seen - before;
                let spare =
                    self.anchor.take().map_or_else(|| RawEvent::timed(self.context), |(old, _)| Ok(old))?;
                let placed = Placed { ns: seen, error_ns: narrowest as u32 };
                self.anchor = Some((std::mem::replace(&mut self.probe, spare), placed));
            }
        }
        if narrowest < WIDEST_WINDOW {
            self.renew_at = self.used_at + RENEW_AFTER;
            if self.event_cost_ns.is_none() {
                self.event_cost_ns = self.measure_event_cost()?;
            }
        }
        Ok(())
    }

    fn measure_event_cost(&self) -> Result<Option<u32>, DriverError> {
        let events = (0..8).map(|_| RawEvent::timed(self.context)).collect::<Result<Vec<_>, _>>()?;
        events.iter().chain([&self.probe]).try_for_each(|event| self.record(event))?;
        if poll(&self.probe, clock::now() + WIDEST_WINDOW)?.is_none() {
            return Ok(None);
        }
        let mut least = f32::MAX;
        for pair in events.windows(2) {
            least = least.min(pair[1].ms_since(&pair[0])?.unwrap_or(least));
        }
        Ok(Some((f64::from(least) * 1e6 * AFTER_A_KERNEL) as u32))
    }

    fn record(&self, event: &RawEvent) -> Result<(), DriverError> {
        self.stream.as_ref().map_or(Ok(()), |stream| stream.record(event))
    }

    /// Leaves everything to a dead context, so that dropping this calls nothing.
    pub(super) fn abandon(&mut self) {
        self.probe.abandon();
        self.anchor.iter().for_each(|(anchor, _)| anchor.abandon());
        self.stream.take().into_iter().for_each(PrivateStream::abandon);
    }
}

/// The time at which `event` was seen finished, if that was by about `deadline`.
fn poll(event: &RawEvent, deadline: u64) -> Result<Option<u64>, DriverError> {
    loop {
        let (finished, now) = (event.is_finished()?, clock::now());
        if finished || now > deadline {
            return Ok(finished.then_some(now));
        }
    }
}
