//! Judges each step of a profile by how long after the host the GPU reached its events. No evidence, no verdict.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::model::{Entry, Evidence, GpuTime, TimedInterval, Verdict};
use crate::profile::data::Profile;

/// The GPU reaching an event.
struct EventReached {
    at_ns: u64,
    lag_ns: u64,
    error_ns: u32,
    is_of_step: bool,
}

/// What the events of one stream show.
#[derive(Default)]
struct StreamHistory {
    whole: Evidence,
    /// The evidence up to each start and end of a step, so that nested steps cost no more than others.
    until: Vec<(u64, Evidence)>,
}

/// What the events of each stream show, by device and stream.
pub(super) struct EventVerdicts(HashMap<(u32, u64), StreamHistory>);

impl Profile {
    /// Whether, going by events alone, no kernel ran on any stream that entries were timed on.
    pub(crate) fn seem_streams_empty(&self) -> bool {
        let streams = if self.activities.is_empty() { EventVerdicts::of(self).0 } else { HashMap::default() };
        let evidence = || streams.values().map(|history| &history.whole);
        evidence().any(Evidence::seems_empty) && !evidence().any(Evidence::shows_work)
    }
}

impl EventVerdicts {
    pub(super) fn of(profile: &Profile) -> Self {
        let mut streams: HashMap<_, Vec<EventReached>> = HashMap::default();
        for entry in &profile.entries {
            let Some(gpu @ GpuTime { lag: Some(lag), .. }) = entry.timed() else { continue };
            let boundary = |at_ns, lag_ns| EventReached {
                at_ns,
                lag_ns,
                error_ns: lag.error_ns,
                is_of_step: entry.is_step,
            };
            let ends = [boundary(gpu.start_ns, lag.start_ns), boundary(gpu.end_ns(), lag.end_ns)];
            streams.entry(gpu.track.key()).or_default().extend(ends);
        }
        Self(streams.into_iter().map(|(track, boundaries)| (track, StreamHistory::new(boundaries))).collect())
    }

    pub(super) fn judge(&self, step: &Entry) -> Verdict {
        let gpu = step.timed().filter(|gpu| step.is_step && gpu.lag.is_some());
        gpu.and_then(|gpu| self.0[&gpu.track.key()].judge(gpu)).unwrap_or(Verdict::CannotTell)
    }
}

impl StreamHistory {
    fn new(mut boundaries: Vec<EventReached>) -> Self {
        // The stable sort is the faster one on what is nearly in order.
        boundaries.sort_by_key(|boundary| (boundary.at_ns, Reverse(boundary.lag_ns)));
        let (mut history, mut last_ns) = (Self::default(), boundaries[0].at_ns);
        for shared in boundaries.chunk_by(|a, b| a.at_ns == b.at_ns) {
            let EventReached { at_ns, lag_ns, error_ns, .. } = shared[0];
            history.whole.add(TimedInterval { ns: at_ns - last_ns, lag_ns, error_ns, is_timed: true });
            last_ns = at_ns;
            if shared.iter().any(|boundary| boundary.is_of_step) {
                history.until.push((at_ns, history.whole));
            }
        }
        history
    }

    fn judge(&self, step: &GpuTime) -> Option<Verdict> {
        let at = |ns| &self.until[self.until.partition_point(|(at_ns, _)| *at_ns < ns)].1;
        self.whole.judge(at(step.start_ns), at(step.end_ns()))
    }
}
