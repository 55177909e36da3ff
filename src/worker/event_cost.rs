//! Works out what an event costs its stream, from a burst of events on an idle one.
//!
//! The time between two events of the burst is their cost only if the host recorded them faster than the stream took
//! them. Otherwise it is the host's pace, which says no more than that the cost is lower.

/// What an event costs right behind another on an H100 or H200. It stands in until a burst has shown the cost.
const TYPICAL_NS: f64 = 1300.0;
/// An event costs a stream 2.0 us after a kernel, against the 1.3 us after another event that can be measured.
const AFTER_A_KERNEL: f64 = 1.5;
/// The steps of the GPU timers that are coarse enough to matter.
const COARSE_TICKS_NS: [f64; 2] = [1024.0, 1000.0];

#[derive(Clone, Copy, Debug)]
pub(super) struct EventCost {
    back_to_back_ns: f64,
    /// The step of the GPU's timer, or zero if it is fine.
    pub(super) tick_ns: f64,
}

impl Default for EventCost {
    fn default() -> Self {
        Self { back_to_back_ns: TYPICAL_NS, tick_ns: 0.0 }
    }
}

impl EventCost {
    /// `gaps_ns` are the GPU's times between the events of a burst. No record took the host over `slowest_record_ns`.
    pub(super) fn learn(&mut self, gaps_ns: &[f64], slowest_record_ns: f64) {
        let is_tick = |tick: &f64| gaps_ns.iter().all(|gap| (gap - (gap / tick).round() * tick).abs() < 0.5);
        self.tick_ns = COARSE_TICKS_NS.into_iter().find(is_tick).unwrap_or(0.0);

        let (count, total_ns) = (gaps_ns.len() as f64, gaps_ns.iter().sum::<f64>());
        let shortest_ns = gaps_ns.iter().copied().fold(f64::MAX, f64::min);
        // A coarse timer makes single gaps too short by up to a tick, but hardly changes their mean.
        let at_most_ns = (total_ns / count).min(shortest_ns + self.tick_ns);
        let is_paced_by_stream = total_ns - self.tick_ns > (count + 1.0) * slowest_record_ns;
        self.back_to_back_ns =
            if is_paced_by_stream { at_most_ns } else { at_most_ns.min(self.back_to_back_ns) };
    }

    pub(super) fn after_a_kernel_ns(self) -> u32 {
        (self.back_to_back_ns * AFTER_A_KERNEL) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Learns from a burst on a stream where an event costs `cost_ns`, and gives the cost that is then believed.
    fn learn(known: &mut EventCost, cost_ns: u64, record_ns: u64, tick_ns: u64) -> f64 {
        let read = |event: u64| (777 + event * cost_ns.max(record_ns)) / tick_ns * tick_ns;
        let gaps: Vec<_> = (0..16).map(|event| (read(event + 1) - read(event)) as f64).collect();
        known.learn(&gaps, record_ns as f64);
        known.back_to_back_ns
    }

    #[test]
    fn a_quick_host_shows_the_cost_whatever_the_timer() {
        for (cost_ns, tick_ns) in [(900, 1), (1400, 1), (3300, 32), (1400, 1024), (900, 1024), (3300, 1000)] {
            let mut known = EventCost::default();
            let learnt = learn(&mut known, cost_ns, 700, tick_ns);
            assert!((learnt - cost_ns as f64).abs() <= 64.0, "{learnt} for {cost_ns} at {tick_ns}");
            assert_eq!(known.tick_ns, if tick_ns < 1000 { 0.0 } else { tick_ns as f64 });
        }
    }

    #[test]
    fn a_slow_hosts_pace_is_never_taken_for_the_cost() {
        let mut known = EventCost::default();
        assert_eq!(learn(&mut known, 2500, 4600, 1), TYPICAL_NS);
        assert_eq!(learn(&mut known, 2500, 1000, 1), 2500.0);
        assert_eq!(learn(&mut known, 2500, 10_600, 1024), 2500.0);
        assert_eq!(learn(&mut known, 300, 900, 1), 900.0);
    }
}
