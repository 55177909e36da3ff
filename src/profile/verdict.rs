//! Whether a step was held up by the host or by the GPU.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::kernel_verdict::KernelVerdicts;
use super::{Entry, GpuTime, Profile, Verdict};

/// An idle GPU takes up to this long to reach an event, so less lag is no sign of work.
const LATENCY_NS: u64 = 10_000;
/// With no more work than this queued, the GPU has caught up with the host.
const CAUGHT_UP_NS: u64 = 10_000;
/// A longer interval that ends without lag could be a kernel and a synchronize, so it shows nothing.
const MAX_IDLE_INTERVAL_NS: u64 = 250_000;
/// The share of a step that has to point one way.
const MAJORITY: f64 = 0.6;

impl Profile {
    /// Every step, in the order of entering, with what held it up. Kernel records decide, where there are any.
    pub fn verdicts(&self) -> impl Iterator<Item = (&Entry, Verdict)> {
        let mut streams: HashMap<_, Vec<Boundary>> = HashMap::default();
        for gpu in self.entries.iter().filter_map(Entry::timed) {
            let Some(lag) = gpu.lag else { continue };
            let boundary = |at_ns, lag_ns: u64| Boundary {
                at_ns,
                queued_ns: lag_ns.saturating_sub(LATENCY_NS + u64::from(lag.error_ns)),
                error_ns: lag.error_ns,
            };
            let ends = [boundary(gpu.start_ns, lag.start_ns), boundary(gpu.end_ns(), lag.end_ns)];
            streams.entry(gpu.track.key()).or_default().extend(ends);
        }
        let streams: HashMap<_, _> = streams.into_iter().map(|(track, all)| (track, evidence(all))).collect();
        let kernels = KernelVerdicts::new(self);
        self.entries.iter().enumerate().filter(|(_, entry)| entry.is_step).map(move |(index, step)| {
            let gpu = step.timed().filter(|gpu| gpu.lag.is_some());
            let by_events = gpu.map_or(Verdict::CannotTell, |gpu| judge(gpu, &streams[&gpu.track.key()]));
            (step, kernels.judge(index, by_events))
        })
    }
}

/// The GPU reaching an event.
struct Boundary {
    at_ns: u64,
    /// For how long before that the GPU surely had work.
    queued_ns: u64,
    /// How much longer it may have had work.
    error_ns: u32,
}

/// Running sums over a stream, so that nested steps cost no more than others.
#[derive(Clone, Copy, Default)]
struct Evidence {
    until_ns: u64,
    busy_ns: u64,
    caught_up_ns: u64,
}

fn evidence(mut boundaries: Vec<Boundary>) -> Vec<Evidence> {
    // The stable sort is the faster one on what is nearly in order.
    boundaries.sort_by_key(|boundary| (boundary.at_ns, Reverse(boundary.queued_ns)));
    let mut sums = Evidence::default();
    let advance = |boundary: Boundary| {
        let interval_ns = boundary.at_ns - std::mem::replace(&mut sums.until_ns, boundary.at_ns);
        sums.busy_ns += interval_ns.min(boundary.queued_ns);
        // With a clock that is too far off, any lag would pass for none.
        let sharp = u64::from(boundary.error_ns) <= MAX_IDLE_INTERVAL_NS;
        if sharp && boundary.queued_ns <= CAUGHT_UP_NS && interval_ns <= MAX_IDLE_INTERVAL_NS {
            sums.caught_up_ns += interval_ns;
        }
        sums
    };
    boundaries.into_iter().map(advance).collect()
}

fn judge(step: &GpuTime, stream: &[Evidence]) -> Verdict {
    let at = |ns| stream[stream.partition_point(|sums| sums.until_ns < ns)];
    let (start, end) = (at(step.start_ns), at(step.end_ns()));
    let most = |ns: u64| ns as f64 > MAJORITY * step.total_ns as f64;
    if most(end.busy_ns - start.busy_ns) {
        Verdict::GpuBound
    } else if most(end.caught_up_ns - start.caught_up_ns) {
        Verdict::HostBound
    } else {
        Verdict::CannotTell
    }
}
