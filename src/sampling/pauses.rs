//! Learns what it means when the host stays in one call path for long.
//!
//! Either the stream falls idle meanwhile, and the time is that path's. Or the host is waiting for the kernels of the spans
//! before, as a readback does, and the time is theirs. The length of an interval with both cannot tell, but a pause that
//! happens to have an event at each end can.

use foldhash::HashMap;

use super::plan::Key;
use super::stretch::Pause;

/// A shorter pause is the sum of ordinary gaps between steps, and those are predicted like any other segment.
pub(super) const LONG_PAUSE_NS: f64 = 10e6;
/// What a path's earlier pauses count for, each time that another is measured.
const FADE: f64 = 0.95;

#[derive(Debug, Default)]
pub(super) struct PauseHistory {
    /// By path: the host's time in the measured pauses, and the stream's.
    paths: HashMap<Key, (f64, f64)>,
}

impl PauseHistory {
    /// The stream took `ns` for a segment in which the host made a long pause.
    pub(super) fn learn(&mut self, pause: Pause, ns: f64) {
        let (on_host_ns, on_stream_ns) = self.paths.entry(pause.key).or_default();
        (*on_host_ns, *on_stream_ns) =
            (FADE * *on_host_ns + pause.ns, FADE * *on_stream_ns + ns.min(pause.ns));
    }

    /// How much of a long pause is likely to have been a wait for the kernels of other segments.
    pub(super) fn waiting_ns(&self, pause: Pause) -> f64 {
        self.paths
            .get(&pause.key)
            .map_or(0.0, |(on_host_ns, on_stream_ns)| pause.ns * (1.0 - on_stream_ns / on_host_ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_a_wait_only_in_a_path_whose_measured_pauses_took_the_stream_no_time() {
        let [readback, sleep, unknown] = [1, 2, 3].map(|key| Pause { key, ns: 200e6 });
        let mut history = PauseHistory::default();
        history.learn(readback, 60e3);
        history.learn(sleep, 201e6);
        assert!(history.waiting_ns(readback) > 199e6);
        assert_eq!([sleep, unknown].map(|pause| history.waiting_ns(pause)), [0.0; 2]);

        (0..100).for_each(|_| history.learn(readback, 200e6));
        assert!(history.waiting_ns(readback) < 1e6, "a path that has stopped waiting is believed again");
    }
}
