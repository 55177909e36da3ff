//! Where on the host's clock a stream has got to, event by event.

use std::sync::atomic::Ordering::Relaxed;

use super::poller::Reading;
use crate::clock::MICROSECOND;
use crate::model::Lag;
use crate::shared::SharedStream;

/// Inside an entry, the stream's clock is steered towards the host's by at most this share of the time that passes.
const MAX_SLEW: f64 = 1e-4;
/// With more lag than this the GPU had work queued, so an event cost the stream's time rather than the host's.
const BACKLOG_LAG: u64 = 15 * MICROSECOND;

#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    /// The number of the last event.
    pub(super) event: u64,
    pub(super) ns: u64,
    /// What is still to be added to `ns`.
    correction_ns: f64,
    /// How far off `ns` may be after that. `None` if the clocks are not tied together.
    pub(super) error_ns: Option<u32>,
    pub(super) lag_ns: u64,
    host_ns: u64,
    /// How far the stream has fallen behind the host inside the open entries. It needs no tie between the clocks.
    behind_ns: f64,
    /// What all events so far have cost.
    pub(super) cost_ns: f64,
}

impl Position {
    /// The position at the next event, whose record began at `host_ns` and took `took_ns`.
    #[inline]
    pub(super) fn next(
        self,
        reading: Reading,
        host_ns: u64,
        took_ns: u32,
        is_inside: bool,
        stream: &SharedStream,
    ) -> Self {
        let elapsed = reading.elapsed_ns.unwrap_or(0.0);
        let expected = self.ns + (elapsed + 0.5) as u64;
        let (wanted, error_ns) = match reading.placed {
            Some(Some(placed)) => (placed.ns.wrapping_sub(expected) as i64 as f64, Some(placed.error_ns)),
            None if reading.elapsed_ns.is_ok() => (self.correction_ns, self.error_ns),
            _ => (0.0, None),
        };
        // Between timed entries the clock can be set. Inside one, that would change its length.
        let ns = if is_inside && reading.elapsed_ns.is_ok() {
            expected.saturating_add_signed(wanted.clamp(-elapsed * MAX_SLEW, elapsed * MAX_SLEW) as i64)
        } else {
            expected.saturating_add_signed(wanted as i64).max(self.ns).max(host_ns)
        };
        let correction_ns =
            if error_ns.is_some() { wanted - ns.wrapping_sub(expected) as i64 as f64 } else { 0.0 };
        let lag_ns =
            ns.saturating_add_signed(correction_ns as i64).saturating_sub(host_ns + u64::from(took_ns));

        // The slew is taken off so that drift cannot add up.
        let lost_ns = elapsed * (1.0 - MAX_SLEW) - host_ns.saturating_sub(self.host_ns) as f64;
        let behind_ns = if is_inside { (self.behind_ns + lost_ns).max(0.0) } else { 0.0 };
        let has_fallen_behind = behind_ns > (BACKLOG_LAG + u64::from(took_ns)) as f64;

        // With no clock to tell, only what every event costs its stream is taken off.
        let had_backlog =
            has_fallen_behind || error_ns.is_none_or(|error_ns| lag_ns > BACKLOG_LAG + u64::from(error_ns));
        let cost_ns = if had_backlog { &stream.stream_cost_ns } else { &stream.host_cost_ns };
        let cost_ns = self.cost_ns + f64::from(cost_ns.load(Relaxed));
        Self { event: self.event + 1, ns, correction_ns, error_ns, lag_ns, host_ns, behind_ns, cost_ns }
    }

    /// The lag of an entry that began at `start` and ends here.
    pub(super) fn lag_since(&self, start: &Self) -> Option<Lag> {
        Some(Lag {
            start_ns: start.lag_ns,
            end_ns: self.lag_ns,
            error_ns: start.error_ns?.max(self.error_ns?),
        })
    }
}
