//! The worker's end of what one thread shares: its ring, its counts and its position.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use super::outputs::{Exited, Opened, Outputs};
use super::timeline::{Op, Timeline};
use crate::cuda::DriverError;
use crate::model::{Calls, Fields, Thread, Untimed, UntimedCounts};
use crate::sampling::Skipped;
use crate::shared::{Enter, Exit, PathCounts, PathId, Position, Record, Shared, SharedThread, lock};

/// By the keys of their streams.
pub(super) type Timelines = BTreeMap<u64, Timeline>;

/// Counts since the layer was built.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) entered: u64,
    pub(crate) timed: u64,
    pub(crate) untimed: UntimedCounts,
    pub(crate) events: u64,
    pub(crate) cost_ns: u64,
}

impl Totals {
    pub(super) fn add_thread(&mut self, thread: &SharedThread) {
        for (&reason, count) in Untimed::ALL.iter().zip(&thread.untimed) {
            let count = count.get();
            self.untimed.add(reason, count);
            self.entered += count;
        }
        self.entered += thread.started.get();
        self.events += thread.events.get();
        self.cost_ns += thread.cost_ns.get();
    }
}

/// One path's counters, with the values that were last reported to the sinks.
struct Reported {
    counts: Arc<PathCounts>,
    timed: u64,
    untimed: u64,
    skipped: Skipped,
    work: f64,
}

/// How much a counter has risen since it was last reported.
fn since<T: Copy + std::ops::Sub<Output = T>>(reported: &mut T, now: T) -> T {
    now - std::mem::replace(reported, now)
}

pub(super) struct Reader {
    pub(super) shared: Arc<SharedThread>,
    /// The pointer in `shared` is on a cache line that its thread keeps writing.
    pub(super) thread: Arc<Thread>,
    ring: Option<rtrb::Consumer<Record>>,
    /// The key of the stream that the ring's records are about.
    stream: u64,
    /// The sent entries that have not exited, each with the key of its stream.
    pub(super) open: Vec<(Opened, Option<u64>)>,
    /// The thread has ended, and its ring has been emptied.
    pub(super) has_ended: bool,
    pub(super) position: Position,
    /// When the position was last seen to change.
    pub(super) moved_at: u64,
    /// This position has been reported as a stall, or found to be none.
    pub(super) is_position_judged: bool,
    has_new_counts: bool,
    paths: Vec<Reported>,
}

impl Reader {
    pub(super) fn new(shared: Arc<SharedThread>) -> Self {
        Self {
            thread: Arc::clone(&shared.thread),
            shared,
            ring: None,
            stream: u64::MAX,
            open: Vec::new(),
            has_ended: false,
            position: Position::default(),
            moved_at: 0,
            is_position_judged: false,
            has_new_counts: false,
            paths: Vec::new(),
        }
    }

    /// Takes in what the thread has sent. Gives its latest driver error.
    pub(super) fn drain(
        &mut self,
        shared: &Shared,
        timelines: &mut Timelines,
        outputs: &mut Outputs,
        now: u64,
    ) -> Option<DriverError> {
        // Read first: whatever the thread did before it got there, or ended, is then visible.
        self.has_ended = self.shared.closed.load(Acquire);
        let position = self.shared.position();
        if std::mem::replace(&mut self.position, position) != position {
            (self.moved_at, self.is_position_judged, self.has_new_counts) = (now, false, true);
        }
        let mut inbox = lock(&self.shared.inbox);
        let reported =
            |counts| Reported { counts, timed: 0, untimed: 0, skipped: Skipped::default(), work: 0.0 };
        let (known, error) = (self.paths.len(), inbox.error.take());
        self.paths.extend(inbox.paths.drain(..).map(reported));
        let mut next_ring = self.ring.take().or_else(|| inbox.ring.take());
        drop(inbox);
        if self.paths.len() > known {
            shared.paths.copy_new(&mut outputs.paths);
        }

        while let Some(mut ring) = next_ring.take() {
            if let Some(records) = ring.read_chunk(ring.slots()).ok().filter(|records| !records.is_empty()) {
                shared.paths.copy_new(&mut outputs.paths);
                for record in records {
                    next_ring = self.take(record, timelines, outputs).or(next_ring);
                }
            }
            self.ring = (next_ring.is_none() && !self.has_ended).then_some(ring);
        }
        while let Some(&(Opened { id, path, .. }, _)) = self.open.last().filter(|_| self.has_ended) {
            let exit =
                Exit { id, path, host_ns: now, event: Err(Untimed::NeverExited), fields: Fields::default() };
            self.exit(exit, timelines, outputs);
        }
        error
    }

    /// Gives the next ring, if the record leads to one.
    #[inline]
    fn take(
        &mut self,
        record: Record,
        timelines: &mut Timelines,
        outputs: &mut Outputs,
    ) -> Option<rtrb::Consumer<Record>> {
        let op = match record {
            Record::Ring(ring) => return Some(*ring),
            Record::Stream(stream) => {
                self.stream = stream.key;
                timelines
                    .entry(stream.key)
                    .or_insert_with(|| Timeline::new(stream, Arc::clone(&self.thread)));
                return None;
            }
            Record::Exit(exit) => {
                self.exit(exit, timelines, outputs);
                return None;
            }
            Record::Enter(enter) => self.enter(enter, outputs)?,
            Record::Measure(measure) => Op::Measure(measure),
            Record::Segments { path, count } => Op::Segments(path, count),
            Record::Pause(pause) => Op::Pause(pause),
        };
        timelines.get_mut(&self.stream)?.push(op);
        None
    }

    #[inline]
    fn enter(&mut self, enter: Enter, outputs: &mut Outputs) -> Option<Op> {
        let Enter { id, path, host_ns, event, untimed, is_on_stream, is_step, is_sample, kept } = enter;
        let outer = self.open.last().map(|(outer, _)| outer);
        let step = if is_step { Some(id) } else { outer.and_then(|outer| outer.step) };
        let entry = Opened {
            id,
            parent: outer.map(|it| it.id),
            step,
            path,
            host_ns,
            untimed,
            is_step,
            is_sample,
            kept,
        };
        self.open.push((entry, is_on_stream.then_some(self.stream)));
        if let Some(flight) = outputs.flight.as_mut().filter(|_| is_step && entry.is_timed()) {
            flight.begin(id);
        }
        is_on_stream.then_some(Op::Enter(entry, event))
    }

    #[inline]
    fn exit(
        &mut self,
        Exit { id, path, host_ns, event, fields }: Exit,
        timelines: &mut Timelines,
        outputs: &mut Outputs,
    ) {
        let Some(depth) = self.open.iter().rposition(|(entry, _)| entry.id == id) else { return };
        let (entry, stream) = self.open.remove(depth);
        let exited = Exited { entry, path, host_ns, fields };
        match stream.and_then(|key| timelines.get_mut(&key)) {
            Some(timeline) => timeline.push(Op::Exit(exited, event)),
            None => outputs.give_up(exited, &self.thread, Untimed::ContextLost, 0.0),
        }
    }

    /// Passes on what has been counted since the last call.
    pub(super) fn collect_counts(&mut self, outputs: &mut Outputs, calls: &mut Vec<Calls>) {
        if !std::mem::take(&mut self.has_new_counts) {
            return;
        }
        for reported in &mut self.paths {
            let (counts, path) = (&reported.counts, &reported.counts.path);
            let timed = since(&mut reported.timed, counts.timed.get());
            let untimed = since(&mut reported.untimed, counts.untimed.get());
            #[cfg(feature = "cupti")]
            if timed + untimed > 0 {
                outputs.calls_by_path.push((path.without_values, timed + untimed));
            }
            if !path.key.place.is_bound() {
                continue;
            }
            let work = since(&mut reported.work, counts.work.get());
            let skipped = Skipped {
                segments: since(&mut reported.skipped.segments, counts.skipped_segments.get()),
                work: since(&mut reported.skipped.work, counts.skipped_work.get()),
            };
            outputs.sums.add_skipped(path.id, skipped);
            if timed + untimed > 0 || work > 0.0 {
                outputs.sums.add_calls(path, timed, untimed);
                calls.push(Calls {
                    series: path.series.clone(),
                    count: timed + untimed,
                    work: path.has_work.then_some(work),
                });
            }
        }
    }

    /// The thread's counters for every path that it has entered.
    pub(super) fn counts(&self) -> impl Iterator<Item = &PathCounts> {
        self.paths.iter().map(|reported| &*reported.counts)
    }

    pub(super) fn counts_of(&self, path: PathId) -> Option<&PathCounts> {
        self.counts().find(|counts| counts.path.id == path)
    }
}
