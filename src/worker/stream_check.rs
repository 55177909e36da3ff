//! Two checks on each stream, over all the threads that use it: that work runs on it, and that its time is counted once.
//!
//! Events on a stream that the program does not launch on read the host's times, which look plausible. Such a stream
//! never falls behind the host. But nor does one whose spans each wait for their kernels, so before its times are
//! withheld, the worker also asks the driver many times whether the stream is busy.

use foldhash::HashMap;

use crate::clock::{MILLISECOND, SECOND};

/// An empty stream reaches each event equally soon after its record, to within a tick of its timer. It is a little late
/// now and then all the same, so that is a sign of work only if it happens often, or takes up much of the time.
const A_LITTLE_LATE_NS: u64 = 1_500;
const VERY_LATE_NS: u64 = 100_000;
/// With fewer events than this, or over less time, the lack of a sign of work means nothing.
const ENOUGH_EVENTS: u32 = 32;
const ENOUGH_TIME: u64 = 100 * MILLISECOND;
/// How long a stream is trusted after its events have shown work, and after the driver has found it busy.
const TRUST_IN_EVENTS: u64 = 3 * SECOND;
const TRUST_IN_DRIVER: u64 = 60 * SECOND;
/// A stream that is busy for 5% of the time passes this many questions unnoticed once in 170 times.
const ENOUGH_IDLE_ANSWERS: u32 = 100;
/// After this many answers, a stream is asked only now and then.
const MANY_IDLE_ANSWERS: u32 = 1000;
/// How long a new stream's times wait for a verdict.
const LONGEST_WAIT: u64 = 5 * SECOND;
/// Spans with less time than this for each event are too short to launch a kernel and wait for it.
const TOO_SHORT_TO_WAIT_NS: u64 = 10_000;
const KEEP_UNUSED: u64 = 60 * SECOND;
const MAX_STREAMS: usize = 4096;

/// A stream's device and the driver's id for it.
pub(super) type DeviceStream = (u32, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StreamState {
    Undecided,
    Working,
    Empty,
}

pub(super) struct StreamCheck {
    state: StreamState,
    first_seen_at: u64,
    used_at: u64,
    /// No question is asked before this time.
    trusted_until: u64,
    /// Since the last sign of work: the events, those that the stream reached late and by how much, and the time in spans.
    events: u32,
    late_events: u32,
    late_ns: u64,
    span_ns: u64,
    idle_answers: u32,
    /// Where the stream's time in any thread's spans ends.
    covered_until: u64,
    /// The part of that time that has no owner and has not been reported, now and at the end of the last pass.
    unclaimed_ns: i64,
    unclaimed_before_ns: i64,
    /// When an interval last held another thread's work.
    shared_at: Option<u64>,
}

impl StreamCheck {
    fn new(now: u64) -> Self {
        Self {
            state: StreamState::Undecided,
            first_seen_at: now,
            used_at: now,
            trusted_until: now + ENOUGH_TIME,
            events: 0,
            late_events: 0,
            late_ns: 0,
            span_ns: 0,
            idle_answers: 0,
            covered_until: 0,
            unclaimed_ns: 0,
            unclaimed_before_ns: 0,
            shared_at: None,
        }
    }

    /// Adds an interval in some thread's spans. `late_ns` is how long the event at its end waited for work.
    pub(super) fn add_interval(
        &mut self,
        start_ns: u64,
        end_ns: u64,
        late_ns: u64,
        is_disturbed: bool,
        now: u64,
    ) {
        self.unclaimed_ns += end_ns.saturating_sub(start_ns.max(self.covered_until)) as i64;
        self.covered_until = self.covered_until.max(end_ns);
        if is_disturbed {
            self.shared_at = Some(now);
        } else {
            self.unclaimed_ns -= (end_ns - start_ns) as i64;
        }
        self.used_at = now;
        self.events += 1;
        if late_ns > A_LITTLE_LATE_NS {
            (self.late_events, self.late_ns) = (self.late_events + 1, self.late_ns + late_ns);
        }
        self.span_ns += end_ns - start_ns;
        let is_much = self.late_events * 50 > self.events || self.late_ns * 20 > self.span_ns;
        if late_ns > VERY_LATE_NS || (self.late_events >= 2 && is_much) {
            self.trust(now + TRUST_IN_EVENTS);
        } else if self.events >= 512 {
            (self.events, self.late_events) = (self.events / 2, self.late_events / 2);
            (self.late_ns, self.span_ns) = (self.late_ns / 2, self.span_ns / 2);
        }
    }

    /// Whether threads have lately launched on the stream at once.
    pub(super) fn is_shared(&self, now: u64) -> bool {
        self.shared_at.is_some_and(|at| now < at + SECOND)
    }

    fn trust(&mut self, until: u64) {
        (self.state, self.trusted_until) = (StreamState::Working, self.trusted_until.max(until));
        (self.events, self.late_events, self.late_ns, self.span_ns, self.idle_answers) = (0, 0, 0, 0, 0);
    }

    /// Whether the driver should be asked about the stream now. An idle stream means little while no thread is in a step.
    pub(super) fn wants_question(&self, is_in_step: bool, is_moving: bool, now: u64) -> bool {
        let cannot_be_waiting = self.span_ns < TOO_SHORT_TO_WAIT_NS * u64::from(self.events);
        self.events >= ENOUGH_EVENTS
            && now >= self.trusted_until
            && (is_in_step || (is_moving && cannot_be_waiting))
    }

    /// A stream that cannot be asked counts as busy.
    pub(super) fn add_answer(&mut self, is_busy: bool, now: u64) {
        if is_busy {
            return self.trust(now + TRUST_IN_DRIVER);
        }
        self.idle_answers = self.idle_answers.saturating_add(1);
        if self.idle_answers >= ENOUGH_IDLE_ANSWERS {
            self.state = StreamState::Empty;
        }
        if self.idle_answers >= MANY_IDLE_ANSWERS {
            self.trusted_until = now + SECOND / 2;
        }
    }
}

#[derive(Default)]
pub(super) struct StreamChecks {
    streams: HashMap<DeviceStream, StreamCheck>,
    /// These two fade together.
    recent_ns: f64,
    recent_unattributed_ns: f64,
}

impl StreamChecks {
    pub(super) fn of(&mut self, stream: DeviceStream, now: u64) -> &mut StreamCheck {
        self.streams.entry(stream).or_insert_with(|| StreamCheck::new(now))
    }

    pub(super) fn state(&self, stream: DeviceStream, now: u64) -> StreamState {
        match self.streams.get(&stream) {
            Some(check)
                if check.state != StreamState::Undecided || now < check.first_seen_at + LONGEST_WAIT =>
            {
                check.state
            }
            _ => StreamState::Working,
        }
    }

    /// Gives the time since the last call that was in some thread's span and could be given to none. Forgets old streams.
    pub(super) fn take_unattributed_ns(&mut self, now: u64) -> u64 {
        let (keep_for, mut sum) =
            (if self.streams.len() > MAX_STREAMS { SECOND / 10 } else { KEEP_UNUSED }, 0);
        self.streams.retain(|_, check| {
            // The threads' intervals arrive in any order, so an owner has until the next pass to claim its time.
            let ns = check.unclaimed_ns.min(check.unclaimed_before_ns).max(0);
            // Turns that arrive out of order claim more than they cover. That surplus must not hide later sharing.
            check.unclaimed_ns = (check.unclaimed_ns - ns).max(0);
            check.unclaimed_before_ns = check.unclaimed_ns;
            sum += ns as u64;
            now < check.used_at + keep_for
        });
        sum
    }

    /// Keeps the share of the last ten seconds of GPU time that was under no span.
    pub(super) fn note_times(&mut self, attributed_ns: f64, unattributed_ns: f64) {
        let kept = (-(attributed_ns + unattributed_ns) / 10e9).exp();
        self.recent_ns = self.recent_ns * kept + attributed_ns + unattributed_ns;
        self.recent_unattributed_ns = self.recent_unattributed_ns * kept + unattributed_ns;
    }

    pub(super) fn is_much_unattributed(&self) -> bool {
        self.recent_unattributed_ns > 0.05 * self.recent_ns + 1e7
    }

    pub(super) fn is_any_empty(&self) -> bool {
        self.streams.values().any(|check| check.state == StreamState::Empty)
    }

    pub(super) fn is_any_working(&self) -> bool {
        self.streams.values().any(|check| check.state == StreamState::Working)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_kernel_among_hundreds_of_empty_spans_shows_work_but_a_little_jitter_does_not() {
        for (late_ns, state) in [(90_000, StreamState::Working), (3_000, StreamState::Undecided)] {
            let (mut check, mut at_ns) = (StreamCheck::new(0), 0);
            for event in 0..2000 {
                let late_ns = if event % 200 == 0 { late_ns } else { 0 };
                check.add_interval(at_ns, at_ns + 1500 + late_ns, late_ns, false, 0);
                at_ns += 1500 + late_ns;
            }
            assert_eq!(check.state, state);
        }
    }

    #[test]
    fn turns_that_arrive_out_of_order_do_not_hide_later_sharing() {
        let (mut checks, stream) = (StreamChecks::default(), (0, 1));
        for (start_ns, end_ns) in [(0, 20), (40, 60), (20, 40)] {
            checks.of(stream, 0).add_interval(start_ns, end_ns, 0, false, 0);
        }
        assert_eq!(checks.take_unattributed_ns(0), 0);
        checks.of(stream, 0).add_interval(60, 75, 0, true, 0);
        assert_eq!([(); 3].map(|()| checks.take_unattributed_ns(0)), [0, 15, 0]);
    }
}
