//! Where on the host's clock a stream has got to, event by event.

use super::poller::Reading;
use crate::clock::MICROSECOND;
use crate::model::Lag;
use crate::shared::EventMark;

/// Inside an entry, the stream's clock is steered towards the host's by at most this share of the time that passes.
const MAX_SLEW: f64 = 1e-4;
/// With more lag than this the GPU had work queued, so an event cost the stream's time rather than the host's.
const BACKLOG_LAG: u64 = 15 * MICROSECOND;
/// No shorter interval holds a kernel.
const SHORTEST_WITH_KERNEL_NS: f64 = 4000.0;
/// The layer's work at a boundary takes no longer than this, even with cold caches, unless the thread loses its core.
const LONGEST_OWN_WORK_NS: u32 = 30_000;

#[derive(Clone, Copy, Default)]
pub(super) struct StreamPosition {
    /// The number of the last event.
    pub(super) event: u64,
    pub(super) ns: u64,
    /// What is still to be added to `ns`.
    correction_ns: f64,
    /// How far off `ns` may be once it is corrected. `None` if the clocks are not tied together.
    pub(super) error_ns: Option<u32>,
    pub(super) lag_ns: u64,
    pub(super) host_ns: u64,
    /// How far the stream has fallen behind the host inside the open entries. It needs no tie between the clocks.
    behind_ns: f64,
    /// The same, counted from the end of each record and not from its boundary. A record with cold caches is slow to reach
    /// the stream, which must not look like a stream that is behind.
    behind_record_ns: f64,
    /// How long the record took, and how long the quickest of the last few hundred did.
    record_ns: f64,
    quickest_record_ns: f64,
    /// How much of `behind_record_ns` our own events caused.
    delay_ns: f64,
    /// What all events so far have cost.
    pub(super) cost_ns: f64,
    /// The stream had work queued when the host recorded the event.
    pub(super) has_backlog: bool,
    /// How much later than an empty stream this one is known to have reached the event.
    pub(super) late_ns: u64,
}

impl StreamPosition {
    /// The position at the next event. `is_inside` says that the stream has been in a span since this one. The last
    /// argument is what an event usually costs the host and the stream.
    #[inline]
    pub(super) fn next(
        self,
        reading: Reading,
        &EventMark { host_ns, took_ns, own_work_ns, .. }: &EventMark,
        is_inside: bool,
        [on_host_ns, on_stream_ns]: [f64; 2],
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
        let has_backlog =
            has_fallen_behind || error_ns.is_none_or(|error_ns| lag_ns > BACKLOG_LAG + u64::from(error_ns));

        // The record's own length is the best guide to its cost, unless the thread lost its core in it.
        let record_ns = f64::from(took_ns).min(4.0 * on_host_ns);
        let on_host_ns = record_ns + f64::from(own_work_ns.min(LONGEST_OWN_WORK_NS));
        let behind_record_ns = if is_inside {
            (self.behind_record_ns + lost_ns + self.record_ns - record_ns).max(0.0)
        } else {
            0.0
        };
        let quickest_record_ns =
            if self.event == 0 { record_ns } else { record_ns.min(1.002 * self.quickest_record_ns + 1.0) };
        // While a kernel is still running, the extra time of a slow record holds up nothing on the stream.
        let added_delay_ns = (on_stream_ns - (record_ns - quickest_record_ns)).max(0.0);
        let (cost_ns, delay_ns) = match has_backlog {
            // An event right behind another costs less than one behind a kernel: just the time between them.
            true => (on_stream_ns.min(elapsed), on_stream_ns),
            false => cost_when_host_bound(on_host_ns, added_delay_ns, behind_record_ns, self.delay_ns),
        };
        let cost_ns = self.cost_ns + cost_ns;
        // Events alone can queue up too, but they follow each other faster than any kernel allows.
        let queued_ns = match error_ns {
            Some(error_ns) if elapsed >= SHORTEST_WITH_KERNEL_NS => {
                lag_ns.saturating_sub(4 * BACKLOG_LAG + u64::from(error_ns))
            }
            _ => 0,
        };
        Self {
            event: self.event + 1,
            ns,
            correction_ns,
            error_ns,
            lag_ns,
            host_ns,
            behind_ns,
            behind_record_ns,
            record_ns,
            quickest_record_ns,
            delay_ns,
            cost_ns,
            has_backlog,
            late_ns: (lost_ns - f64::from(took_ns)).max(queued_ns as f64) as u64,
        }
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

/// What an event adds to the segment that it ends, and how late the events have left the stream.
///
/// One that is behind a short kernel is late by its cost on the stream too, until the stream is idle again.
fn cost_when_host_bound(
    on_host_ns: f64,
    on_stream_ns: f64,
    behind_ns: f64,
    delay_before_ns: f64,
) -> (f64, f64) {
    let delay_ns = behind_ns.min((delay_before_ns - on_host_ns).max(0.0) + on_stream_ns);
    (on_host_ns + delay_ns - delay_before_ns, delay_ns)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::Company;
    use crate::worker::gpu_clock::Placed;

    /// The net time of each interval between records that take this long. Each record reaches the stream 500 ns before it
    /// returns, and the program then takes 8 us to the next boundary. The last interval launches a kernel at once.
    fn net_times(records_ns: &[u32], last_kernel_ns: u64) -> Vec<f64> {
        let (mut position, mut host_ns, mut stamp_ns) = (StreamPosition::default(), 1_000_000, 0);
        let mut times = Vec::new();
        for (index, &took_ns) in records_ns.iter().enumerate() {
            let kernel_ends_at = if index + 1 == records_ns.len() { stamp_ns + last_kernel_ns } else { 0 };
            let (before, stamp_before_ns) = (position, stamp_ns);
            stamp_ns = kernel_ends_at.max(host_ns + u64::from(took_ns) - 500);
            let elapsed_ns = (stamp_ns - stamp_before_ns) as f64;
            let placed = Some(Some(Placed { ns: stamp_ns, error_ns: 0 }));
            let mark = EventMark {
                slot: Some(0),
                host_ns,
                took_ns,
                own_work_ns: 0,
                pause_ns: 0,
                pause_path: 0,
                is_pause_between_steps: false,
                is_extra: false,
                company: Company::Alone,
            };
            position = position.next(
                Reading { elapsed_ns: Ok(elapsed_ns), placed },
                &mark,
                index > 0,
                [1000.0, 2000.0],
            );
            times.push(elapsed_ns - (position.cost_ns - before.cost_ns));
            host_ns += u64::from(took_ns) + 8000;
        }
        times.split_off(1)
    }

    #[test]
    fn a_record_that_is_slow_to_reach_an_idle_stream_adds_nothing_to_the_sample_that_follows() {
        let times = net_times(&[1000, 1000, 2500, 1000, 1000, 2900, 1200], 0);
        assert!(times.iter().all(|ns| (ns - 8000.0).abs() < 5.0), "{times:?}");
    }

    #[test]
    fn a_slow_record_behind_a_running_kernel_takes_nothing_off_that_kernel() {
        let [quick, slow] = [1000, 2500].map(|took_ns| net_times(&[1000, 1000, took_ns], 16_000)[1]);
        assert!((slow - quick).abs() < 5.0, "{slow} after a slow record, and {quick} after a quick one");
    }

    #[test]
    fn an_event_behind_a_short_kernel_lengthens_its_segment_and_shortens_the_next() {
        assert_eq!(cost_when_host_bound(1000.0, 2000.0, 0.0, 0.0), (1000.0, 0.0));
        assert_eq!(cost_when_host_bound(1000.0, 2000.0, 9000.0, 0.0), (3000.0, 2000.0));
        assert_eq!(cost_when_host_bound(1000.0, 2000.0, 0.0, 2000.0), (-1000.0, 0.0));
    }
}
