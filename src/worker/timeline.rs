//! Follows one thread's entries on one stream at the GPU's pace, and works out their times.
//!
//! The time between two events is either one timed segment, which belongs to the innermost open entry, or part of the
//! untimed length of the innermost measured entry. So times add up, whatever the nesting or the order of exits.

use std::collections::VecDeque;
use std::sync::Arc;

use super::outputs::{Exited, Measurement, Opened, Outputs};
use super::poller::Reading;
use super::position::Position;
use crate::cuda::EventSlot;
use crate::model::{Evidence, GpuTime, Interval, Thread, Track, Untimed};
use crate::sampling::{Pause, Piece, Segment, Skipped};
use crate::shared::{Event, Measure, PathId, SharedStream, TICK_NS};

/// A long entry reports at the first checkpoint after this much time.
const PIECE_NS: u64 = 5 * TICK_NS / 2;

/// What the thread sent, waiting for the GPU to get there.
pub(super) enum Op {
    Enter(Opened, Option<Event>),
    Exit(Exited, Result<Event, Untimed>),
    Measure(Measure),
    Segments(PathId, u32),
    Pause(Pause),
}

impl Op {
    /// The new event that it waits for, and the host's time there.
    pub(super) fn new_event(&self) -> Option<(Event, u64)> {
        self.event().filter(|(event, _)| event.slot.is_some())
    }

    fn event(&self) -> Option<(Event, u64)> {
        match self {
            Self::Enter(entry, Some(event)) => Some((*event, entry.host_ns)),
            Self::Exit(entry, Ok(event)) => Some((*event, entry.host_ns)),
            _ => None,
        }
    }
}

/// An entry that the GPU is in.
pub(super) struct Running {
    pub(super) entry: Opened,
    start: Position,
    /// The stream's evidence at its start, for a step.
    evidence: Option<Box<Evidence>>,
    /// The time for which it was the innermost timed entry, and whether that holds other entries' time.
    self_ns: u64,
    is_partial: bool,
    /// Its timed segments, less the cost of events, and how many its measured entry had before them.
    own_ns: f64,
    first_segment: usize,
    failure: Option<Untimed>,
}

/// What a measured entry has yet to report.
struct Measuring {
    entry: Measure,
    piece: Piece,
    /// Timed segments in the pieces that it has already reported.
    reported_segments: usize,
    began_at: u64,
    is_broken: bool,
}

pub(super) struct Timeline {
    pub(super) stream: Arc<SharedStream>,
    pub(super) thread: Arc<Thread>,
    track: Arc<Track>,
    pub(super) ops: VecDeque<Op>,
    /// Events that the poller has yet to take.
    pub(super) new_events: Vec<EventSlot>,
    /// Timed entries in `ops` that have exited.
    pub(super) pending: u64,
    pub(super) running: Vec<Running>,
    measuring: Vec<Measuring>,
    /// Emptied pieces, kept for their memory.
    spare: Vec<Piece>,
    pub(super) position: Position,
    pub(super) evidence: Evidence,
    /// The path of the last entry to finish, and when it did.
    pub(super) last_finished: Option<(PathId, u64)>,
    /// When the worker last saw an event finish, and since when it has seen one unfinished.
    pub(super) moved_at: u64,
    pub(super) stuck_since: Option<u64>,
    pub(super) is_stall_reported: bool,
}

impl Timeline {
    pub(super) fn new(stream: Arc<SharedStream>, thread: Arc<Thread>) -> Self {
        let device = stream.location.device;
        let track = Arc::new(Track {
            stream_id: stream.location.stream_id,
            device_index: device.device.index(),
            device_name: device.name.clone(),
            device_id: device.uuid.clone(),
        });
        Self {
            stream,
            thread,
            track,
            ops: VecDeque::new(),
            new_events: Vec::new(),
            pending: 0,
            running: Vec::new(),
            measuring: Vec::new(),
            spare: Vec::new(),
            position: Position::default(),
            evidence: Evidence::default(),
            last_finished: None,
            moved_at: 0,
            stuck_since: None,
            is_stall_reported: false,
        }
    }

    #[inline]
    pub(super) fn push(&mut self, op: Op) {
        self.new_events.extend(op.event().and_then(|(event, _)| event.slot));
        self.pending += u64::from(matches!(&op, Op::Exit(exited, _) if exited.entry.is_timed()));
        self.ops.push_back(op);
    }

    /// The entries that have exited on the host, oldest first.
    pub(super) fn exited(&self) -> impl Iterator<Item = &Exited> {
        self.ops.iter().filter_map(|op| if let Op::Exit(exited, _) = op { Some(exited) } else { None })
    }

    /// Goes on as far as the readings do.
    pub(super) fn advance(&mut self, mut readings: impl Iterator<Item = Reading>, outputs: &mut Outputs) {
        while let Some(op) = self.ops.front() {
            let event = op.event();
            match event {
                Some((event @ Event { slot: Some(_), .. }, host_ns)) => {
                    let Some(reading) = readings.next() else { break };
                    self.reach(event, reading, host_ns);
                }
                Some((Event { block: Some(block), .. }, _)) => self.add_empty_segment(block),
                _ => {}
            }
            match (self.ops.pop_front(), self.measuring.last_mut()) {
                (Some(Op::Enter(entry, _)), _) => self.enter(entry),
                (Some(Op::Exit(exited, event)), _) => self.exit(exited, event.err(), outputs),
                (Some(Op::Measure(entry)), _) => self.measure(entry),
                (Some(Op::Segments(path, count)), Some(open)) => open.piece.counts.push((path, count)),
                (Some(Op::Pause(pause)), Some(open)) => open.piece.pause = Some(pause),
                _ => {}
            }
            if event.is_some_and(|(event, _)| event.is_checkpoint) {
                self.checkpoint(outputs);
            }
        }
        // A burst leaves a queue that is seldom needed again.
        if self.ops.capacity() > 4096 && self.ops.len() < self.ops.capacity() / 16 {
            self.ops.shrink_to(self.ops.capacity() / 2);
        }
    }

    /// Gives up on every entry that has exited: the context is dead.
    pub(super) fn fail(&mut self, outputs: &mut Outputs) {
        self.running.clear();
        self.measuring.clear();
        self.pending = 0;
        for op in self.ops.drain(..) {
            if let Op::Exit(exited, _) = op {
                outputs.give_up(exited, &self.thread, Untimed::ContextLost, 0.0);
            }
        }
    }

    /// Moves on to a new event, and gives the time since the last one to its owners.
    #[inline]
    fn reach(&mut self, event: Event, reading: Reading, host_ns: u64) {
        let timed = self.running.iter().rposition(|running| running.entry.is_timed());
        let before = self.position;
        self.position = before.next(reading, host_ns, event.took_ns, timed.is_some(), &self.stream);
        let elapsed_ns = match reading.elapsed_ns {
            Ok(ns) => ns,
            Err(reason) => return self.break_off(reason),
        };
        if let Some(error_ns) = self.position.error_ns.filter(|_| timed.is_some()) {
            let (ns, lag_ns) = (elapsed_ns as u64, self.position.lag_ns);
            self.evidence.add(Interval { ns, lag_ns, error_ns, is_timed: event.block.is_some() });
        }
        if let Some(depth) = timed {
            let is_own = event.block.is_some() && depth + 1 == self.running.len();
            self.running[depth].self_ns += self.position.ns - before.ns;
            self.running[depth].is_partial |= !is_own;
        }
        let Some(Measuring { piece, .. }) = self.measuring.last_mut() else { return };
        let ns = elapsed_ns - (self.position.cost_ns - before.cost_ns);
        match event.block.zip(self.running.last_mut()) {
            Some((block, owner)) => {
                owner.own_ns += ns;
                piece.timed.push(Segment { key: owner.entry.path, block: block.into(), ns });
            }
            None if event.lacks_counts => {}
            None => piece.untimed_ns += ns,
        }
    }

    /// A segment whose ends share an event. Untimed ones like it are counted, so it belongs in its path's mean.
    #[inline]
    fn add_empty_segment(&mut self, block: u16) {
        if let Some((measuring, owner)) = self.measuring.last_mut().zip(self.running.last()) {
            measuring.piece.timed.push(Segment { key: owner.entry.path, block: block.into(), ns: 0.0 });
        }
    }

    #[cold]
    fn break_off(&mut self, reason: Untimed) {
        for running in &mut self.running {
            running.failure = Some(reason);
        }
        if let Some(measuring) = self.measuring.last_mut() {
            measuring.is_broken = true;
        }
    }

    #[inline]
    fn enter(&mut self, entry: Opened) {
        self.running.push(Running {
            entry,
            start: self.position,
            evidence: entry.is_step.then(|| Box::new(self.evidence)),
            self_ns: 0,
            is_partial: false,
            own_ns: 0.0,
            first_segment: self.measuring.last().map_or(0, |it| it.reported_segments + it.piece.timed.len()),
            failure: None,
        });
    }

    fn measure(&mut self, entry: Measure) {
        let Some(running) = self.running.iter_mut().rfind(|running| running.entry.id == entry.id) else {
            return;
        };
        running.first_segment = 0;
        let (key, weight, is_sampled) = (running.entry.path, entry.weight.into(), entry.is_sampled);
        let piece = Piece {
            key,
            weight,
            work: entry.work.into(),
            is_sampled,
            ..self.spare.pop().unwrap_or_default()
        };
        self.measuring.push(Measuring {
            entry,
            piece,
            reported_segments: 0,
            began_at: self.position.ns,
            is_broken: false,
        });
    }

    fn checkpoint(&mut self, outputs: &mut Outputs) {
        for (index, measuring) in self.measuring.iter_mut().enumerate() {
            // A skipped step is measured from its first checkpoint on, so a sampled one stands for it only until then.
            let stands_for_others = index == 0 && measuring.piece.weight > 0.0;
            if stands_for_others || self.position.ns - measuring.began_at >= PIECE_NS {
                measuring.report(outputs);
                measuring.began_at = self.position.ns;
            }
        }
    }

    #[inline]
    fn exit(&mut self, exited: Exited, no_event: Option<Untimed>, outputs: &mut Outputs) {
        self.pending -= u64::from(exited.entry.is_timed());
        let Some(depth) = self.running.iter().rposition(|running| running.entry.id == exited.entry.id) else {
            return outputs.give_up(exited, &self.thread, Untimed::ContextLost, 0.0);
        };
        let done = self.running.remove(depth);
        if exited.path != done.entry.path {
            self.rename_segments(&done, exited.path);
        }
        if let Some(index) = self.measuring.iter().rposition(|measuring| measuring.entry.id == done.entry.id)
        {
            self.end_measuring(index, no_event.is_none(), outputs);
        }
        if let Some(reason) = done.entry.untimed.or(no_event).or(done.failure) {
            // Its time is its parent's, like that of any other untimed child.
            if let Some(outer) = self.running[..depth].iter_mut().rfind(|outer| outer.entry.is_timed()) {
                outer.self_ns += done.self_ns;
                outer.is_partial |= done.self_ns > 0;
            }
            return outputs.give_up(exited, &self.thread, reason, done.own_ns);
        }

        let (start, end) = (&done.start, &self.position);
        let total_ns = end.ns - start.ns;
        let gpu = GpuTime {
            track: Arc::clone(&self.track),
            start_ns: start.ns.max(done.entry.host_ns),
            total_ns,
            self_ns: done.self_ns,
            lag: end.lag_since(start),
        };
        let measurement = Measurement {
            net_ns: (total_ns as f64 - (end.cost_ns - start.cost_ns)).max(0.0) as u64,
            own_ns: done.own_ns.max(0.0),
            is_partial: done.is_partial,
            verdict: done.evidence.and_then(|start| self.evidence.judge(&start, &self.evidence)),
        };
        self.last_finished = Some((exited.path, end.ns));
        outputs.finish(exited, &self.thread, gpu, measurement);
    }

    /// An attribute that was recorded inside the entry has moved it to another path.
    #[cold]
    fn rename_segments(&mut self, done: &Running, path: PathId) {
        let Some(measuring) = self.measuring.last_mut() else { return };
        let first = done.first_segment.saturating_sub(measuring.reported_segments);
        for segment in
            measuring.piece.timed.iter_mut().skip(first).filter(|segment| segment.key == done.entry.path)
        {
            segment.key = path;
        }
    }

    fn end_measuring(&mut self, index: usize, has_event: bool, outputs: &mut Outputs) {
        let mut done = self.measuring.remove(index);
        if !has_event {
            // Its length is unknown. What it has goes to the entry around it or, with none, counts as a skipped step.
            let piece = &mut done.piece;
            match self.measuring.last_mut() {
                Some(Measuring { piece: outer, .. }) => {
                    outer.counts.append(&mut piece.counts);
                    outer.untimed_ns += piece.untimed_ns;
                }
                None => {
                    for (path, count) in piece.counts.drain(..) {
                        outputs.sums.add_skipped(
                            path,
                            Skipped { segments: count.into(), work: f64::from(count) * piece.work },
                        );
                    }
                }
            }
            (piece.untimed_ns, piece.weight) = (0.0, 0.0);
        }
        done.report(outputs);
        self.spare.push(done.piece);
    }
}

impl Measuring {
    fn report(&mut self, outputs: &mut Outputs) {
        self.reported_segments += self.piece.timed.len();
        if !std::mem::take(&mut self.is_broken) {
            outputs.sums.add_piece(&mut self.piece);
        }
        self.piece.clear();
    }
}
