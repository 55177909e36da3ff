//! The worker's end of what one thread shares: its ring, its counters and its position.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use super::entries::{EnteredEntry, ExitedEntry};
use super::labels::{LabelScope, Labels};
use super::outputs::Outputs;
use super::timeline::{Timeline, TimelineOp};
use crate::cuda::DriverError;
use crate::model::{EntryId, Fields, Problem, Thread, Untimed, UntimedCounts, lock};
use crate::shared::{Counts, Enter, Exit, Message, PathCounts, SharedThread, ThreadPosition};

/// Timelines by the keys of their streams.
pub(super) type Timelines = BTreeMap<u64, Timeline>;

/// Counts since the layer was built.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EntryTotals {
    pub(crate) entered: u64,
    pub(crate) timed: u64,
    pub(crate) untimed: UntimedCounts,
    pub(crate) events: u64,
    pub(super) step_events: u64,
    pub(crate) cost_ns: u64,
    pub(super) waking_ns: u64,
    pub(super) other_cost_ns: u64,
}

impl EntryTotals {
    pub(super) fn add_thread(&mut self, thread: &SharedThread) {
        for (&reason, count) in Untimed::ALL.iter().zip(&thread.untimed) {
            let count = count.get();
            self.untimed.add(reason, count);
            self.entered += count;
        }
        self.entered += thread.started.get();
        self.events += thread.events.get();
        self.step_events += thread.step_events.get();
        self.cost_ns += thread.cost_ns.get();
        self.waking_ns += thread.waking_ns.get();
        self.other_cost_ns += thread.other_cost_ns.get();
    }
}

/// One path's counters, with the values up to which calls and work have been passed on.
struct ReportedCounts {
    counts: Arc<PathCounts>,
    calls: u64,
    work: f64,
}

impl ReportedCounts {
    #[inline]
    fn report_up_to(&mut self, calls: u64, work: f64, labels: &Labels, outputs: &mut Outputs) {
        if calls > self.calls || work > self.work {
            outputs.add_calls(
                &self.counts.path,
                labels,
                calls.saturating_sub(self.calls),
                (work - self.work).max(0.0),
            );
            (self.calls, self.work) = (self.calls.max(calls), self.work.max(work));
        }
    }
}

pub(super) struct ThreadReader {
    pub(super) shared: Arc<SharedThread>,
    /// A copy of the pointer in `shared`, which is on a cache line that the thread keeps writing.
    pub(super) thread: Arc<Thread>,
    ring: Option<rtrb::Consumer<Message>>,
    /// The key of the stream that the ring's messages are about.
    stream: u64,
    /// The sent entries that have not exited, each with the key of the stream that it is timed on.
    pub(super) open: Vec<(EnteredEntry, Option<u64>)>,
    /// The thread has ended, and its ring has been emptied.
    pub(super) has_ended: bool,
    pub(super) position: ThreadPosition,
    /// When the position was last seen to change.
    pub(super) moved_at: u64,
    /// This position has been reported as a stall, or found to be none.
    pub(super) is_position_judged: bool,
    pub(super) stall: Option<Problem>,
    /// The position at which the counters were last read.
    counted_at: ThreadPosition,
    rows: Vec<ReportedCounts>,
}

impl ThreadReader {
    pub(super) fn new(shared: Arc<SharedThread>) -> Self {
        Self {
            thread: Arc::clone(&shared.thread),
            shared,
            ring: None,
            stream: u64::MAX,
            open: Vec::new(),
            has_ended: false,
            position: ThreadPosition::default(),
            moved_at: 0,
            is_position_judged: false,
            stall: None,
            counted_at: ThreadPosition::default(),
            rows: Vec::new(),
        }
    }

    /// Takes in what the thread has sent and counted. Gives its latest driver error.
    pub(super) fn drain(
        &mut self,
        timelines: &mut Timelines,
        outputs: &mut Outputs,
        now: u64,
    ) -> Option<DriverError> {
        // These are read first, so that whatever the thread did before it got there, or ended, is visible.
        self.has_ended = self.shared.closed.load(Acquire);
        let position = self.shared.position();
        if std::mem::replace(&mut self.position, position) != position {
            (self.moved_at, self.is_position_judged, self.stall) = (now, false, None);
        }
        let error = self.take_handover(outputs);
        // The counters are read before the ring. What they have beyond the ring's messages was then counted after the
        // last change of labels that the ring holds.
        let mut counters = Vec::new();
        if std::mem::replace(&mut self.counted_at, position) != position {
            counters.extend(self.rows.iter().map(|row| (row.counts.calls.get(), row.counts.work.get())));
        }
        while let Some(mut ring) = self.ring.take() {
            for message in ring.read_chunk(ring.slots()).into_iter().flatten() {
                self.take(message, timelines, outputs);
            }
            if self.ring.is_none() {
                self.ring = Some(ring);
                break;
            }
        }
        let labels = self.labels().clone();
        for (row, (calls, work)) in self.rows.iter_mut().zip(counters) {
            row.report_up_to(calls, work, &labels, outputs);
        }
        while self.has_ended
            && let Some((EnteredEntry { enter, .. }, _)) = self.open.last()
        {
            let exit = Exit {
                id: enter.id,
                host_ns: now,
                untimed: Some(Untimed::NeverExited),
                fields: enter.fields.clone(),
            };
            self.exit(exit, timelines, outputs);
        }
        error
    }

    fn take_handover(&mut self, outputs: &mut Outputs) -> Option<DriverError> {
        let mut handover = lock(&self.shared.handover);
        let (new_rows, error) = (std::mem::take(&mut handover.paths), handover.error.take());
        self.ring = self.ring.take().or(handover.ring.take());
        drop(handover);
        self.add_rows(new_rows, outputs);
        error
    }

    fn add_rows(&mut self, rows: Vec<Arc<PathCounts>>, outputs: &mut Outputs) {
        if !rows.is_empty() {
            self.rows.extend(rows.into_iter().map(|counts| ReportedCounts { counts, calls: 0, work: 0.0 }));
            outputs.tree.add_new_paths();
        }
    }

    /// The labels of the thread's innermost sent entry.
    #[inline]
    fn labels(&self) -> &Labels {
        self.open.last().map_or(&None, |(entry, _)| &entry.labels)
    }

    #[inline]
    fn take(&mut self, message: Message, timelines: &mut Timelines, outputs: &mut Outputs) {
        let op = match message {
            Message::Ring(ring) => return self.ring = Some(*ring),
            Message::Stream(stream) => {
                self.stream = stream.key;
                timelines
                    .entry(stream.key)
                    .or_insert_with(|| Timeline::new(stream, Arc::clone(&self.thread)));
                return;
            }
            Message::Counts(counts) => self.count(counts, outputs),
            Message::Event(mark) => Some(TimelineOp::Event(mark)),
            Message::Enter(enter) => self.enter(enter, outputs),
            Message::Fields(id, fields) => return self.set_fields(id, fields, outputs),
            Message::Exit(exit) => return self.exit(exit, timelines, outputs),
        };
        if let Some((op, timeline)) = op.zip(timelines.get_mut(&self.stream)) {
            timeline.push(op);
        }
    }

    #[inline]
    fn count(
        &mut self,
        Counts { row, slots, calls, work }: Counts,
        outputs: &mut Outputs,
    ) -> Option<TimelineOp> {
        if row as usize >= self.rows.len() {
            let new_rows = std::mem::take(&mut lock(&self.shared.handover).paths);
            self.add_rows(new_rows, outputs);
        }
        let labels = self.labels().clone();
        let row = &mut self.rows[row as usize];
        row.report_up_to(calls, work, &labels, outputs);
        (slots.count() > 0).then(|| TimelineOp::Segments(row.counts.path.id, slots, labels))
    }

    #[inline]
    fn enter(&mut self, enter: Enter, outputs: &mut Outputs) -> Option<TimelineOp> {
        let (declared, mut labels) = (outputs.tree.path(enter.path).attributes, self.labels().clone());
        if declared > 0 {
            let attributes = &outputs.shared.settings.attributes;
            labels
                .insert(LabelScope::new(labels.clone(), declared, enter.host_ns, attributes))
                .set_fields(&enter.fields, attributes);
        }
        let step =
            if enter.is_step { Some(enter.id) } else { self.open.last().and_then(|(outer, _)| outer.step) };
        let entry = EnteredEntry { enter, step, labels };
        if let Some(flight) = outputs.flight.as_mut()
            && entry.enter.is_step
            && entry.is_timed()
        {
            flight.begin(entry.enter.id);
        }
        let op = entry.is_timed().then(|| TimelineOp::Enter(entry.clone()));
        if let Some(history) = &mut outputs.label_history {
            history.note(self.thread.id, entry.enter.host_ns, &entry.labels);
        }
        self.open.push((entry, op.is_some().then_some(self.stream)));
        op
    }

    fn set_fields(&mut self, id: EntryId, fields: Fields, outputs: &mut Outputs) {
        let Some((entry, _)) = self.open.iter_mut().rfind(|(entry, _)| entry.enter.id == id) else { return };
        if let Some(scope) = &entry.labels
            && outputs.tree.path(entry.enter.path).attributes > 0
        {
            scope.set_fields(&fields, &outputs.shared.settings.attributes);
        }
        entry.enter.fields = fields;
    }

    #[inline]
    fn exit(&mut self, exit: Exit, timelines: &mut Timelines, outputs: &mut Outputs) {
        let Some(depth) = self.open.iter().rposition(|(entry, _)| entry.enter.id == exit.id) else { return };
        let (entered, stream) = self.open.remove(depth);
        if let Some(scope) = &entered.labels
            && outputs.tree.path(entered.enter.path).attributes > 0
        {
            scope.close(&exit.fields);
        }
        if let Some(history) = &mut outputs.label_history {
            history.note(self.thread.id, exit.host_ns, self.labels());
        }
        let exited = ExitedEntry { entered, exit };
        match stream.and_then(|key| timelines.get_mut(&key)) {
            Some(timeline) => timeline.push(TimelineOp::Exit(exited)),
            None => outputs.give_up(exited, &self.thread, Untimed::ContextLost),
        }
    }

    /// The thread's counters for every path that it has entered.
    pub(super) fn counts(&self) -> impl Iterator<Item = &PathCounts> {
        self.rows.iter().map(|row| &*row.counts)
    }
}
