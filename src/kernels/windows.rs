//! When sampled kernel time records a window. It has no CUDA, threads or clock: the caller passes in what it sees.
//!
//! A window begins and ends at a reading of the exact counts of calls, so its calls and its launches cover the same
//! time. What each one cost decides when the next may start.

use foldhash::HashMap;

use crate::clock::MILLISECOND;
use crate::shared::PathId;

/// The part of the budget that events and counting leave.
const PART_OF_BUDGET: f64 = 0.3;
/// What a program loses while records are on, at most: one that launches each kernel, and one that replays graphs.
const EAGER_SLOWDOWN: f64 = 0.25;
const GRAPH_SLOWDOWN: f64 = 0.4;
const SHORTEST_WINDOW: u64 = 50 * MILLISECOND;
const LONGEST_WINDOW: u64 = 500 * MILLISECOND;
/// A window ends early once it has seen the paths that made this share of the calls since the last one.
const COVERED_CALLS: f64 = 0.95;
/// While calls wait for a first mean, windows may run this far ahead of the budget, counted in windows.
const WINDOWS_AHEAD: u64 = 2;

pub(super) type PathCalls = HashMap<PathId, u64>;

#[derive(Debug, Default)]
pub(super) struct KernelWindows {
    share: f64,
    /// The time by which what has been spent is within the share.
    even_at: u64,
    /// How far the last window moved that.
    pub(super) interval_ns: u64,
    pub(super) count: u64,
    since_last: PathCalls,
    open: Option<KernelWindow>,
}

#[derive(Debug)]
struct KernelWindow {
    start_ns: u64,
    calls: PathCalls,
}

impl KernelWindows {
    /// `budget` is the share of the time that the whole layer may cost.
    pub(super) fn new(budget: f64) -> Self {
        Self { share: PART_OF_BUDGET * budget, ..Self::default() }
    }

    pub(super) fn add_calls(&mut self, calls: &[(PathId, u64)]) {
        let sums = self.open.as_mut().map_or(&mut self.since_last, |window| &mut window.calls);
        for &(path, count) in calls {
            *sums.entry(path).or_default() += count;
        }
    }

    pub(super) fn is_due(&self, now: u64, has_waiting_calls: bool) -> bool {
        let ahead_ns = if has_waiting_calls { WINDOWS_AHEAD * self.interval_ns } else { 0 };
        now.saturating_add(ahead_ns) >= self.even_at
    }

    pub(super) fn open(&mut self, now: u64) {
        self.open = Some(KernelWindow { start_ns: now, calls: PathCalls::default() });
    }

    /// Closes the window if it has seen enough, and gives its calls.
    pub(super) fn close_if_done(&mut self, now: u64) -> Option<PathCalls> {
        let window = self.open.take_if(|window| {
            let seen = self.since_last.iter().filter(|(path, _)| window.calls.contains_key(path));
            let (seen, all): (u64, u64) =
                (seen.map(|(_, calls)| calls).sum(), self.since_last.values().sum());
            let length_ns = now.saturating_sub(window.start_ns);
            length_ns >= LONGEST_WINDOW
                || (length_ns >= SHORTEST_WINDOW && seen as f64 >= COVERED_CALLS * all as f64)
        })?;
        self.since_last.clear();
        self.count += 1;
        Some(window.calls)
    }

    pub(super) fn abandon(&mut self) {
        self.open = None;
    }

    /// Pays for a window, in which CUPTI was in the way for `attached_ns` and took `spent_ns` to attach and detach.
    pub(super) fn pay(&mut self, now: u64, attached_ns: u64, spent_ns: u64, has_graphs: bool) {
        let slowdown = if has_graphs { GRAPH_SLOWDOWN } else { EAGER_SLOWDOWN };
        self.interval_ns = ((slowdown * attached_ns as f64 + spent_ns as f64) / self.share) as u64;
        self.even_at = self.even_at.max(now).saturating_add(self.interval_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::SECOND;

    /// The share of an hour that windows cost, when attaching and detaching take 27 ms.
    fn cost(has_waiting_calls: bool) -> f64 {
        let (mut windows, mut spent_ns, mut now) = (KernelWindows::new(0.01), 0.0, 0);
        while now < 3600 * SECOND {
            now += 10 * MILLISECOND;
            windows.add_calls(&[(1, 400)]);
            if windows.open.is_none() && windows.is_due(now, has_waiting_calls) {
                windows.open(now);
            } else if windows.close_if_done(now).is_some() {
                windows.pay(now, SHORTEST_WINDOW, 27 * MILLISECOND, false);
                spent_ns += 0.25 * SHORTEST_WINDOW as f64 + 27e6;
            }
        }
        spent_ns / now as f64
    }

    #[test]
    fn windows_keep_to_their_part_of_the_budget_even_while_calls_wait() {
        for has_waiting_calls in [false, true] {
            assert!((0.0029..0.0031).contains(&cost(has_waiting_calls)), "{}", cost(has_waiting_calls));
        }
    }

    #[test]
    fn a_window_stays_open_for_a_path_that_it_has_not_seen() {
        let mut windows = KernelWindows::new(0.01);
        windows.add_calls(&[(1, 10), (2, 10)]);
        windows.open(0);
        windows.add_calls(&[(1, 5)]);
        assert_eq!(windows.close_if_done(2 * SHORTEST_WINDOW), None);
        windows.add_calls(&[(2, 1)]);
        assert_eq!(windows.close_if_done(3 * SHORTEST_WINDOW), Some([(1, 5), (2, 1)].into_iter().collect()));
    }
}
