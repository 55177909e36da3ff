//! The GPU's clock, and moments on it.
//!
//! Nothing runs: when a command is queued, its end is worked out, and it has finished once the clock passes
//! that. Behind a closed gate the end is not known yet, so the sum is kept and done when the gate opens.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The time of a moment that is not known yet.
pub const NEVER: u64 = u64::MAX;

/// Nanoseconds on the monotonic clock, which all processes share.
pub fn host_now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The later of a known time and, if there is one, a time that is filled in when a gate opens.
#[derive(Clone, Default)]
pub struct Moment {
    known: u64,
    deferred: Option<Arc<AtomicU64>>,
}

impl Moment {
    pub fn at(time: u64) -> Self {
        Self { known: time, deferred: None }
    }

    /// A moment for [`Timeline::settle`] to fill in.
    pub fn unknown() -> Self {
        Self { known: 0, deferred: Some(Arc::new(AtomicU64::new(NEVER))) }
    }

    pub fn time(&self) -> u64 {
        self.deferred.as_ref().map_or(self.known, |time| time.load(Relaxed).max(self.known))
    }

    fn is_unknown(&self) -> bool {
        self.deferred.as_ref().is_some_and(|time| time.load(Relaxed) == NEVER)
    }

    fn fill(&self, time: u64) {
        if let Some(deferred) = &self.deferred {
            deferred.store(time, Relaxed);
        }
    }
}

/// `result` is `delay` after the later of `inputs`.
struct Sum {
    inputs: [Moment; 2],
    delay: u64,
    result: Moment,
}

#[derive(Default)]
pub struct Timeline {
    /// A host time, and what the GPU's clock read then.
    origin: (u64, u64),
    /// GPU seconds gained per host second.
    drift: f64,
    /// In the order made, so that each depends only on earlier ones.
    sums: Vec<Sum>,
}

impl Timeline {
    pub fn now(&self) -> u64 {
        self.at_host_time(host_now())
    }

    fn at_host_time(&self, host: u64) -> u64 {
        let elapsed = host - self.origin.0;
        (self.origin.1 + elapsed).saturating_add_signed((elapsed as f64 * self.drift) as i64)
    }

    pub fn skip(&mut self, nanos: u64) {
        self.origin.1 += nanos;
    }

    pub fn set_drift(&mut self, drift: f64) {
        let host = host_now();
        self.origin = (host, self.at_host_time(host));
        self.drift = drift;
    }

    pub fn later(&mut self, a: &Moment, b: &Moment) -> Moment {
        match (a.is_unknown(), b.is_unknown()) {
            (false, false) => Moment::at(a.time().max(b.time())),
            // No new sum, so that other streams can run for ever beside one that is stuck.
            (true, false) => Moment { known: a.known.max(b.time()), deferred: a.deferred.clone() },
            (false, true) => self.later(b, a),
            (true, true) => self.defer([a.clone(), b.clone()], 0),
        }
    }

    pub fn after(&mut self, start: &Moment, delay: u64) -> Moment {
        if start.is_unknown() {
            self.defer([start.clone(), Moment::default()], delay)
        } else {
            Moment::at(start.time().saturating_add(delay))
        }
    }

    fn defer(&mut self, inputs: [Moment; 2], delay: u64) -> Moment {
        let result = Moment::unknown();
        self.sums.push(Sum { inputs, delay, result: result.clone() });
        result
    }

    /// Gives an unknown moment its time, and with it all that waited for nothing else.
    pub fn settle(&mut self, moment: &Moment, time: u64) {
        moment.fill(time);
        self.sums.retain(|Sum { inputs: [a, b], delay, result }| {
            let unknown = a.is_unknown() || b.is_unknown();
            if !unknown {
                result.fill(a.time().max(b.time()).saturating_add(*delay).min(NEVER - 1));
            }
            unknown
        });
    }
}
