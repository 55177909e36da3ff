//! Judges each step of a profile by how long after the host the GPU reached its events. No evidence, no verdict.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::Profile;
use super::kernel_verdict::KernelVerdicts;
use crate::model::{Entry, Evidence, GpuTime, Interval, Verdict};

/// The GPU reaching an event.
struct Boundary {
    at_ns: u64,
    lag_ns: u64,
    error_ns: u32,
}

/// The evidence up to each event of one stream, so that nested steps cost no more than others.
struct History(Vec<(u64, Evidence)>);

impl Profile {
    /// Every step, in the order of entering, with what held it up. Kernel records decide, where there are any.
    pub fn verdicts(&self) -> impl Iterator<Item = (&Entry, Verdict)> {
        let (streams, kernels) = (self.histories(), KernelVerdicts::new(self));
        self.entries.iter().enumerate().filter(|(_, entry)| entry.is_step).map(move |(index, step)| {
            let gpu = step.timed().filter(|gpu| gpu.lag.is_some());
            let by_events = gpu.and_then(|gpu| streams[&gpu.track.key()].judge(gpu));
            (step, kernels.judge(index, by_events.unwrap_or(Verdict::CannotTell)))
        })
    }

    /// Whether, going by events alone, no kernel ran on any stream that entries were timed on.
    pub(super) fn seem_streams_empty(&self) -> bool {
        let streams = if self.activities.is_empty() { self.histories() } else { HashMap::default() };
        let evidence = || streams.values().filter_map(History::whole);
        evidence().any(Evidence::seems_empty) && !evidence().any(Evidence::shows_work)
    }

    fn histories(&self) -> HashMap<(u32, u64), History> {
        let mut streams: HashMap<_, Vec<Boundary>> = HashMap::default();
        for gpu in self.entries.iter().filter_map(Entry::timed) {
            let Some(lag) = gpu.lag else { continue };
            let boundary = |at_ns, lag_ns| Boundary { at_ns, lag_ns, error_ns: lag.error_ns };
            let ends = [boundary(gpu.start_ns, lag.start_ns), boundary(gpu.end_ns(), lag.end_ns)];
            streams.entry(gpu.track.key()).or_default().extend(ends);
        }
        streams.into_iter().map(|(track, boundaries)| (track, History::new(boundaries))).collect()
    }
}

impl History {
    fn new(mut boundaries: Vec<Boundary>) -> Self {
        // The stable sort is the faster one on what is nearly in order.
        boundaries.sort_by_key(|boundary| (boundary.at_ns, Reverse(boundary.lag_ns)));
        boundaries.dedup_by_key(|boundary| boundary.at_ns);
        let (mut evidence, mut last_ns) = (Evidence::default(), boundaries[0].at_ns);
        let add = |Boundary { at_ns, lag_ns, error_ns }| {
            evidence.add(Interval { ns: at_ns - last_ns, lag_ns, error_ns, is_timed: true });
            last_ns = at_ns;
            (at_ns, evidence)
        };
        Self(boundaries.into_iter().map(add).collect())
    }

    fn whole(&self) -> Option<&Evidence> {
        self.0.last().map(|(_, evidence)| evidence)
    }

    fn judge(&self, step: &GpuTime) -> Option<Verdict> {
        let at = |ns| &self.0[self.0.partition_point(|(at_ns, _)| *at_ns < ns)].1;
        self.whole()?.judge(at(step.start_ns), at(step.end_ns()))
    }
}
