//! Whether a step was held up by the host or by the GPU.

use std::fmt;

/// An idle GPU takes up to this long to reach an event, so less lag is no sign of a queue.
const LATENCY_NS: u64 = 10_000;
/// With no more work than this queued, the GPU has caught up with the host.
const CAUGHT_UP_NS: u64 = 10_000;
/// A longer interval that ends without lag could be a kernel and a synchronize, so it shows nothing.
const MAX_IDLE_INTERVAL_NS: u64 = 250_000;
/// The share of a step that has to point one way. The rule from kernel records uses the same limit.
pub(crate) const VERDICT_SHARE: f64 = 0.6;
/// An event this much later than those before it had to wait for a kernel. With no kernel before it, none of 440 events
/// on an H100 was 1 us later. A higher limit misses tiny kernels from a slow host, such as a debug build.
const KERNEL_LAG_NS: u64 = 1_500;
/// No shorter interval holds a kernel. Events alone follow each other faster.
const KERNEL_INTERVAL_NS: u64 = 4_000;
/// If the clock's error changes by more than this, the clocks were tied together anew, which moves every lag.
const SAME_TIE_NS: u64 = 100;
/// Fewer events than this are too few to say that a stream is empty.
const ENOUGH_EVENTS: u64 = 32;

/// What to tell the user of a stream that [seems empty](Evidence::seems_empty).
pub(crate) const EMPTY_STREAM: &str = "Nothing seems to run on the bound stream: check the bind, which must name the \
    stream that the kernels are launched on. Spans that each wait for the GPU look the same, and so do kernels \
    that end before their span does.";

/// What held a step up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// The GPU kept running out of work. Fewer launches or less host work would help; faster kernels would not.
    HostBound,
    /// The GPU had work queued for most of the step.
    GpuBound,
    /// The step was not timed, has too few spans inside it, waits for the GPU between them, or is a mix. Or
    /// nothing seems to run on its stream.
    CannotTell,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::HostBound => "host-bound",
            Self::GpuBound => "GPU-bound",
            Self::CannotTell => "cannot tell",
        })
    }
}

/// Running sums over a stream's events. A step is judged by their difference between its ends.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Evidence {
    /// The time that was looked at, and the parts in which the GPU had work queued, or none.
    seen_ns: u64,
    busy_ns: u64,
    caught_up_ns: u64,
    /// The events, and those that had to wait for a kernel, with their intervals.
    events: u64,
    events_after_work: u64,
    work_ns: u64,
    last_lags_ns: [u64; 3],
    last_error_ns: u64,
}

/// The time between two events, and how late the GPU reached the second.
#[derive(Clone, Copy)]
pub(crate) struct TimedInterval {
    pub(crate) ns: u64,
    pub(crate) lag_ns: u64,
    /// The lag may be too high by this much.
    pub(crate) error_ns: u32,
    /// Whether no span boundary in it lacks an event.
    pub(crate) is_timed: bool,
}

impl Evidence {
    #[inline]
    pub(crate) fn add(&mut self, TimedInterval { ns, lag_ns, error_ns, is_timed }: TimedInterval) {
        let error_ns = u64::from(error_ns);
        let queued_ns = lag_ns.saturating_sub(LATENCY_NS + error_ns);
        if is_timed || queued_ns >= ns / 2 {
            self.seen_ns = self.seen_ns.saturating_add(ns);
            self.busy_ns = self.busy_ns.saturating_add(ns.min(queued_ns));
        }
        // With a clock that is too far off, any lag would pass for none.
        let is_sharp = error_ns <= MAX_IDLE_INTERVAL_NS;
        if is_timed && is_sharp && queued_ns <= CAUGHT_UP_NS && ns <= MAX_IDLE_INTERVAL_NS {
            self.caught_up_ns += ns;
        }

        if std::mem::replace(&mut self.last_error_ns, error_ns).abs_diff(error_ns) > SAME_TIE_NS {
            self.last_lags_ns = [u64::MAX; 3];
        }
        // The median passes over an event that waited for a kernel, and over one whose slow record hid its lag.
        let [last, second, third] = self.last_lags_ns;
        let median_ns = third.clamp(last.min(second), last.max(second));
        // An empty stream reaches an event within the clock's error, and the lag can be too high by as much again.
        let empty_lag_ns = median_ns.min(2 * error_ns);
        if self.events >= 2
            && ns >= KERNEL_INTERVAL_NS
            && lag_ns >= empty_lag_ns.saturating_add(KERNEL_LAG_NS)
        {
            self.events_after_work += 1;
        }
        if queued_ns > CAUGHT_UP_NS && ns >= KERNEL_INTERVAL_NS {
            self.work_ns = self.work_ns.saturating_add(ns.min(queued_ns));
        }
        self.events += 1;
        self.last_lags_ns = [lag_ns, last, second];
    }

    /// Whether kernels are seen to run on the stream. An empty one keeps up with the host too.
    pub(crate) fn shows_work(&self) -> bool {
        self.events_after_work > self.events / 50 || self.work_ns > self.seen_ns / 50
    }

    pub(crate) fn seems_empty(&self) -> bool {
        self.events >= ENOUGH_EVENTS && !self.shows_work()
    }

    /// The verdict on the part of this stream between two of its earlier states. `None` if none of it was looked at.
    pub(crate) fn judge(&self, start: &Self, end: &Self) -> Option<Verdict> {
        let seen_ns = end.seen_ns - start.seen_ns;
        let is_most = |ns: u64| self.shows_work() && ns as f64 > VERDICT_SHARE * seen_ns as f64;
        (seen_ns > 0).then(|| {
            if is_most(end.busy_ns - start.busy_ns) {
                Verdict::GpuBound
            } else if is_most(end.caught_up_ns - start.caught_up_ns) {
                Verdict::HostBound
            } else {
                Verdict::CannotTell
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on 200 events that keep up with the host. `event` gives each one's lag and the clock's error.
    fn verdict(event: impl Fn(u64) -> (u64, u32)) -> Verdict {
        let mut evidence = Evidence::default();
        for (lag_ns, error_ns) in (0..200).map(event) {
            evidence.add(TimedInterval { ns: 25_000, lag_ns, error_ns, is_timed: true });
        }
        evidence.judge(&Evidence::default(), &evidence).unwrap()
    }

    #[test]
    fn the_last_2_us_of_a_kernel_are_a_sign_of_work_and_the_jitter_of_an_empty_stream_is_none() {
        for (period, error_ns) in [(2, 6_000), (2, 19_000), (3, 19_000), (10, 6_000), (10, 19_000)] {
            let late_by = |ns| verdict(|n| (6_500 + if n % period == 0 { ns } else { 0 }, error_ns));
            assert_eq!(
                [late_by(2_000), late_by(1_000)],
                [Verdict::HostBound, Verdict::CannotTell],
                "{period}"
            );
        }
    }

    #[test]
    fn a_slow_record_and_a_new_tie_between_the_clocks_are_no_sign_of_work() {
        assert_eq!(verdict(|n| (if n % 5 == 0 { 0 } else { 6_500 }, 6_000)), Verdict::CannotTell);
        let tied_anew = |n| if n / 10 % 2 == 0 { (6_500, 6_000) } else { (12_500, 13_000) };
        assert_eq!(verdict(tied_anew), Verdict::CannotTell);
    }
}
