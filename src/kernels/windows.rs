//! When a window of sampled kernel time has seen enough, and what it cost. The caller passes in the time.

use foldhash::{HashMap, HashSet};

use super::steps::WindowPiece;
use crate::clock::{MICROSECOND, MILLISECOND, SECOND};
use crate::shared::PathId;

/// What a program loses while records are on, at most: one that launches each kernel, and one that replays graphs.
const EAGER_SLOWDOWN: f64 = 0.25;
const GRAPH_SLOWDOWN: f64 = 0.4;
/// A window that waited for an idle program cost less than that. A record is charged no more than this.
const MOST_FOR_RECORD: u64 = 10 * MICROSECOND;
const SHORTEST_WINDOW: u64 = 50 * MILLISECOND;
/// Until it is this long, a window waits for the paths that made [`COVERED_CALLS`] of the calls since the last one.
const LONG_WINDOW: u64 = 500 * MILLISECOND;
const COVERED_CALLS: f64 = 0.95;
/// A few long prefills fill that time. So a window that lacks a common kind of step also waits until it has had this many.
const ENOUGH_STEPS: usize = 12;
/// A window that has seen no whole step in this time has the threads cut their steps, and again as often.
const CUT_EVERY: u64 = 2 * SECOND;
const LONGEST_WINDOW: u64 = 10 * SECOND;
const MAX_PIECES: usize = 16 * 1024;

#[derive(Debug, Default)]
pub(super) struct KernelWindows {
    pub(super) count: u64,
    start_ns: u64,
    calls_since_last: HashMap<PathId, u64>,
}

impl KernelWindows {
    pub(super) fn add_calls(&mut self, calls: &[(PathId, u64)]) {
        for &(path, count) in calls {
            *self.calls_since_last.entry(path).or_default() += count;
        }
    }

    pub(super) fn open(&mut self, now: u64) {
        self.start_ns = now;
    }

    /// The number for the threads' [`WindowSignal`](super::steps::WindowSignal) while the window is open.
    pub(super) fn signal(&self, now: u64) -> u64 {
        1 + now.saturating_sub(self.start_ns) / CUT_EVERY
    }

    /// Closes the window if it has seen enough, and says whether it did. Each piece says whether it launched anything.
    /// `lacks_steps` says that it has yet to see a kind of step that is common.
    pub(super) fn close_if_done(
        &mut self,
        pieces: &[(WindowPiece, bool)],
        lacks_steps: bool,
        now: u64,
    ) -> bool {
        let length_ns = now.saturating_sub(self.start_ns);
        let has_step =
            pieces.iter().any(|(piece, has_launch)| *has_launch && (piece.step.is_some() || piece.is_cut));
        let steps = pieces.iter().filter(|(piece, _)| piece.step.is_some()).count();
        let is_long = length_ns >= LONG_WINDOW && (!lacks_steps || steps >= ENOUGH_STEPS);
        let is_done = length_ns >= LONGEST_WINDOW
            || pieces.len() >= MAX_PIECES
            || (has_step
                && length_ns >= SHORTEST_WINDOW
                && (is_long || (self.is_covered_by(pieces) && !lacks_steps)));
        if is_done {
            self.calls_since_last.clear();

            self.count += 1;
        }
        is_done
    }

    fn is_covered_by(&self, pieces: &[(WindowPiece, bool)]) -> bool {
        let paths: HashSet<_> = pieces.iter().flat_map(|(piece, _)| piece.calls.keys()).collect();
        let seen = self.calls_since_last.iter().filter(|(path, _)| paths.contains(path));
        let (seen, all): (u64, u64) =
            (seen.map(|(_, calls)| calls).sum(), self.calls_since_last.values().sum());
        seen as f64 >= COVERED_CALLS * all as f64
    }
}

/// What a window cost the program. Records were on for `recorded_ns`, and attaching and detaching took `spent_ns`.
pub(super) fn window_cost_ns(recorded_ns: u64, records: u64, spent_ns: u64, has_graphs: bool) -> f64 {
    let slowdown = if has_graphs { GRAPH_SLOWDOWN } else { EAGER_SLOWDOWN };
    (slowdown * recorded_ns as f64).min((records * MOST_FOR_RECORD) as f64) + spent_ns as f64
}
