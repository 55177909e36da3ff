//! Replays one lane's entries at the GPU's pace, and works out their times.
//!
//! The time between two marks belongs to the innermost entry open across it. Self times are therefore never
//! negative and add up, whatever the nesting or the order of exits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::ledger::{AccountKey, Ledger};
use super::outputs::{Exited, Outputs, Scaling};
use super::paths::{PathId, Paths};
use super::reader::Opened;
use super::timeline::Reading;
use crate::clock::MICROSECOND;
use crate::link::{Boundary, LaneLink, Mark};
use crate::profile::{GpuTime, Lag, Track, Untimed};

/// Inside an entry, the lane's clock is steered towards the host's by at most this share of the time that passes.
const MAX_SLEW: f64 = 1e-4;
/// With more lag than this the GPU had work queued, so an event cost the stream's time rather than the host's.
const BACKLOG_LAG: u64 = 15 * MICROSECOND;

/// A boundary, with the number of its mark and the host's time there.
pub(super) enum Op {
    Enter { mark: u64, entry: Opened },
    Exit { mark: Result<u64, Untimed>, entry: Exited },
}

/// Where the replay has got to.
#[derive(Clone, Copy, Default)]
struct Position {
    mark: u64,
    /// On the host's clock.
    ns: u64,
    /// What is still to be added to `ns`, and how far off the result may be.
    correction: Option<(f64, u32)>,
    lag_ns: u64,
    /// What all events so far have cost.
    cost_ns: f64,
}

pub(super) struct Running {
    pub(super) entry: Opened,
    start: Position,
    self_ns: u64,
    /// Self time less the cost of events.
    own_ns: f64,
    /// An estimate of the steps inside it that sampling skipped, whose time it took for its own.
    skipped_ns: f64,
    /// The `own_ns` of the finished entries in its tree.
    below_ns: f64,
    is_root: bool,
    factor: f64,
    is_broken: bool,
}

pub(super) struct Replay {
    pub(super) link: Arc<LaneLink>,
    pub(super) thread_id: u64,
    track: Arc<Track>,
    pub(super) ops: VecDeque<Op>,
    pub(super) running: Vec<Running>,
    /// Marks that the worker has yet to take.
    pub(super) new_marks: Vec<Arc<Mark>>,
    marks: u64,
    position: Position,
    /// The path of the last entry to finish, and when it did.
    pub(super) last_finished: Option<(PathId, u64)>,
    pub(super) progress_at: u64,
    pub(super) stall_reported: bool,
}

impl Op {
    pub(super) fn host_ns(&self) -> u64 {
        match self {
            Self::Enter { entry, .. } => entry.host_ns,
            Self::Exit { entry, .. } => entry.entry.host_start_ns + entry.entry.host_ns,
        }
    }

    pub(super) fn mark(&self) -> Result<u64, Untimed> {
        match self {
            Self::Enter { mark, .. } => Ok(*mark),
            Self::Exit { mark, .. } => *mark,
        }
    }
}

impl Replay {
    pub(super) fn new(link: Arc<LaneLink>, thread_id: u64) -> Self {
        let device = link.location.device;
        let track = Arc::new(Track {
            stream_id: link.location.stream_id,
            device_index: device.device.index(),
            device_name: device.name.clone(),
            device_id: device.uuid.clone(),
        });
        Self {
            link,
            thread_id,
            track,
            ops: VecDeque::new(),
            running: Vec::new(),
            new_marks: Vec::new(),
            marks: 0,
            position: Position::default(),
            last_finished: None,
            progress_at: 0,
            stall_reported: false,
        }
    }

    /// The number of the boundary's mark.
    pub(super) fn number(&mut self, boundary: Boundary) -> u64 {
        if let Boundary::Fresh(mark) = boundary {
            self.new_marks.push(mark);
            self.marks += 1;
        }
        self.marks
    }

    /// The entries that have exited on the host, oldest first.
    pub(super) fn pending(&self) -> impl Iterator<Item = &Exited> {
        self.ops.iter().filter_map(|op| if let Op::Exit { entry, .. } = op { Some(entry) } else { None })
    }

    /// Plays as far as the readings go.
    pub(super) fn play(
        &mut self,
        mut readings: impl Iterator<Item = Reading>,
        paths: &Paths,
        ledger: &mut Ledger,
        outputs: &mut Outputs,
    ) {
        while let Some(op) = self.ops.front() {
            if op.mark().is_ok_and(|mark| mark > self.position.mark) {
                let Some(reading) = readings.next() else { break };
                self.advance(reading, op.host_ns());
            }
            match self.ops.pop_front() {
                Some(Op::Enter { entry, .. }) => self.enter(entry, paths, ledger),
                Some(Op::Exit { mark, entry }) => self.exit(entry, mark.err(), paths, ledger, outputs),
                None => {}
            }
        }
    }

    /// Gives up on every entry that has exited: the context is dead.
    pub(super) fn fail(&mut self, outputs: &mut Outputs) {
        self.running.clear();
        for op in self.ops.drain(..) {
            if let Op::Exit { entry, .. } = op {
                outputs.fail(entry, Untimed::ContextLost);
            }
        }
    }

    fn advance(&mut self, reading: Reading, host_ns: u64) {
        let Position { mark, ns: before, mut correction, cost_ns, .. } = self.position;
        let elapsed = reading.elapsed_ns.unwrap_or(0.0);
        let expected = before + elapsed.round() as u64;
        if let Some(placed) = reading.placed {
            correction =
                placed.map(|placed| (placed.ns.wrapping_sub(expected) as i64 as f64, placed.error_ns));
        } else if reading.elapsed_ns.is_none() {
            correction = None;
        }

        // Between entries the clock can be set. Inside one, that would change its length.
        let wanted = correction.map_or(0.0, |(ns, _)| ns);
        let ns = if self.running.is_empty() || reading.elapsed_ns.is_none() {
            expected.saturating_add_signed(wanted as i64).max(before).max(host_ns)
        } else {
            expected.saturating_add_signed(wanted.clamp(-elapsed * MAX_SLEW, elapsed * MAX_SLEW) as i64)
        };
        let left = wanted - ns.wrapping_sub(expected) as i64 as f64;
        let correction = correction.map(|(_, error_ns)| (left, error_ns));
        let lag_ns = ns.saturating_add_signed(left as i64).saturating_sub(reading.recorded_at);

        let had_backlog = correction.is_some_and(|(_, error_ns)| lag_ns > BACKLOG_LAG + u64::from(error_ns));
        let cost = if had_backlog { &self.link.stream_cost_ns } else { &self.link.host_cost_ns };
        let cost = f64::from(cost.load(Relaxed));
        self.position = Position { mark: mark + 1, ns, correction, lag_ns, cost_ns: cost_ns + cost };

        if reading.elapsed_ns.is_none() {
            self.running.iter_mut().for_each(|running| running.is_broken = true);
        } else if let Some(innermost) = self.running.last_mut() {
            innermost.self_ns += ns - before;
            innermost.own_ns += elapsed - cost;
        }
    }

    fn account(&self, entry: &Opened, paths: &Paths) -> AccountKey {
        (Arc::as_ptr(paths.site(entry.path)).addr(), self.track.device_index)
    }

    fn enter(&mut self, entry: Opened, paths: &Paths, ledger: &Ledger) {
        let parent = self.running.last().filter(|_| !entry.role.is_root);
        let factor =
            parent.map_or_else(|| ledger.factor(self.account(&entry, paths)), |parent| parent.factor);
        self.running.push(Running {
            entry,
            start: self.position,
            self_ns: 0,
            own_ns: 0.0,
            skipped_ns: 0.0,
            below_ns: 0.0,
            is_root: parent.is_none(),
            factor,
            is_broken: false,
        });
    }

    fn exit(
        &mut self,
        exited: Exited,
        failure: Option<Untimed>,
        paths: &Paths,
        ledger: &mut Ledger,
        outputs: &mut Outputs,
    ) {
        let Some(depth) = self.running.iter().rposition(|running| running.entry.id == exited.entry.id) else {
            return outputs.fail(exited, Untimed::ContextLost);
        };
        let done = self.running.remove(depth);
        let account = self.account(&done.entry, paths);
        let mut outer = depth.checked_sub(1).and_then(|outer| self.running.get_mut(outer));
        if let Some(reason) = failure.or(done.is_broken.then_some(Untimed::DriverError)) {
            // Its time is its parent's, like that of any other untimed child.
            if let Some(outer) = &mut outer {
                outer.self_ns += done.self_ns;
                outer.own_ns += done.own_ns;
                outer.skipped_ns += done.skipped_ns;
            }
            return outputs.fail(exited, reason);
        }

        let (start, end, role) = (done.start, self.position, done.entry.role);
        let total_ns = end.ns - start.ns;
        let net_ns = (total_ns as f64 - (end.cost_ns - start.cost_ns)).max(0.0);
        let own_ns = done.own_ns.max(0.0) - done.skipped_ns;
        if done.is_root {
            ledger.book(account, role.weights, done.factor, own_ns + done.below_ns);
        }
        match outer {
            Some(outer) if done.is_root => outer.skipped_ns += (f64::from(role.weights.ends) - 1.0) * net_ns,
            Some(outer) => outer.below_ns += own_ns + done.below_ns,
            None => {}
        }

        let was_slowed = role.is_root && role.past_allowance && end.mark - start.mark > 1;
        let typical_ns = match was_slowed {
            // Steps that were timed at their ends stand for it.
            true if role.weights.tree > role.weights.ends => None,
            true => Some(net_ns as u64),
            false => Some(total_ns),
        };
        let weight = f64::from(role.weights.tree) * done.factor;
        let scaled_ns = ledger.settle(account, own_ns * weight);
        let lag = start.correction.zip(end.correction).map(|((_, start_error), (_, end_error))| Lag {
            start_ns: start.lag_ns,
            end_ns: end.lag_ns,
            error_ns: start_error.max(end_error),
        });
        let start_ns = start.ns.max(exited.entry.host_start_ns);
        let gpu = GpuTime { track: Arc::clone(&self.track), start_ns, total_ns, self_ns: done.self_ns, lag };
        self.last_finished = Some((done.entry.path, end.ns));
        outputs.finish(exited, gpu, Scaling { weight, scaled_ns, net_ns, typical_ns });
    }
}
