//! Keeps the entries of the last few steps, and of the slowest steps of the last day.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::collector::{Collected, size_of_entry};
use crate::clock::SECOND;
use crate::model::{Entry, EntryId, Step};
use crate::slow::{KEPT_FOR_NS, StepJudge};

const MAX_BYTES: usize = 32 << 20;
/// One step may take only this much, so that a huge one leaves room for the others.
const MAX_BYTES_PER_STEP: usize = MAX_BYTES / 8;
const MAX_STEPS: usize = 4096;
/// A step that has not reached a batch after this long has been withheld, and will never be judged.
const LONGEST_WAIT: u64 = 10 * SECOND;

#[derive(Default)]
struct FlightStep {
    entries: VecDeque<Entry>,
    bytes: usize,
    over_limit: u64,
    /// Whether the step is in the list `last`, `unjudged` or `slowest`. It is in none until it has finished.
    is_recent: bool,
    is_unjudged: bool,
    is_slow: bool,
}

struct RankedStep {
    id: EntryId,
    severity: f64,
    judged_at: u64,
}

pub(crate) struct FlightRecorder {
    keep_last: usize,
    keep_slowest: usize,
    steps: HashMap<EntryId, FlightStep>,
    last: VecDeque<EntryId>,
    /// The steps whose labels are not known yet, each with the time at which it finished.
    unjudged: VecDeque<(EntryId, u64)>,
    /// Worst first.
    slowest: Vec<RankedStep>,
    judge: StepJudge,
    bytes: usize,
}

impl FlightRecorder {
    pub(super) fn new((last, slowest): (usize, usize)) -> Self {
        Self {
            keep_last: last.min(MAX_STEPS),
            keep_slowest: slowest.min(MAX_STEPS),
            steps: HashMap::default(),
            last: VecDeque::new(),
            unjudged: VecDeque::new(),
            slowest: Vec::new(),
            judge: StepJudge::default(),
            bytes: 0,
        }
    }

    pub(super) fn begin(&mut self, step: EntryId) {
        self.steps.insert(step, FlightStep::default());
    }

    /// Adds an entry to its step. A step's own entry comes last, and finishes it. If that entry `has_split`, the step
    /// is held until it comes to [`Self::judge`].
    pub(super) fn push(&mut self, step_id: EntryId, entry: Entry, has_split: bool, now: u64) {
        let Some(step) = self.steps.get_mut(&step_id) else { return };
        let (size, is_step) = (size_of_entry(&entry), entry.id == step_id);
        // The oldest entries go, so that a step that never ends, such as a server's loop, shows its latest.
        while (step.bytes + size > MAX_BYTES_PER_STEP || self.bytes + size > MAX_BYTES)
            && let Some(oldest) = step.entries.pop_front()
        {
            step.bytes -= size_of_entry(&oldest);
            self.bytes -= size_of_entry(&oldest);
            step.over_limit += 1;
        }
        step.entries.push_back(entry);
        step.bytes += size;
        self.bytes += size;
        if !is_step {
            return;
        }

        step.is_recent = true;
        self.last.push_back(step_id);
        if has_split && self.keep_slowest > 0 {
            step.is_unjudged = true;
            self.unjudged.push_back((step_id, now));
        }
        if self.last.len() > self.keep_last
            && let Some(oldest) = self.last.pop_front()
        {
            self.change(oldest, |step| step.is_recent = false);
        }
    }

    /// Keeps the worst of the batch's slow steps, and lets go of the steps that are too old.
    pub(super) fn judge(&mut self, steps: &[Step], now: u64) {
        let expired = self.slowest.extract_if(.., |ranked| ranked.judged_at + KEPT_FOR_NS < now);
        for ranked in Vec::from_iter(expired) {
            self.change(ranked.id, |step| step.is_slow = false);
        }
        for step in steps {
            let id = step.entry().id;
            let Some(index) = self.unjudged.iter().position(|&(other, _)| other == id) else { continue };
            self.unjudged.remove(index);
            let severity = self.judge.severity(step);
            self.change(id, |step| (step.is_unjudged, step.is_slow) = (false, severity.is_some()));
            if let Some(severity) = severity {
                self.rank(RankedStep { id, severity, judged_at: now });
            }
        }
        while let Some(&(id, finished_at)) = self.unjudged.front()
            && (finished_at + LONGEST_WAIT < now || self.unjudged.len() > MAX_STEPS)
        {
            self.unjudged.pop_front();
            self.change(id, |step| step.is_unjudged = false);
        }
    }

    fn rank(&mut self, step: RankedStep) {
        self.slowest.insert(self.slowest.partition_point(|other| other.severity >= step.severity), step);
        if self.slowest.len() > self.keep_slowest
            && let Some(mildest) = self.slowest.pop()
        {
            self.change(mildest.id, |step| step.is_slow = false);
        }
    }

    /// Changes which lists a finished step is in, and frees the step if that leaves none.
    fn change(&mut self, id: EntryId, change: impl FnOnce(&mut FlightStep)) {
        let Some(step) = self.steps.get_mut(&id) else { return };
        change(step);
        if !(step.is_recent || step.is_unjudged || step.is_slow) {
            self.bytes -= step.bytes;
            self.steps.remove(&id);
        }
    }

    pub(crate) fn collected(&self) -> Collected {
        let is_shown = |step: &&FlightStep| !step.entries.is_empty() && (step.is_recent || !step.is_unjudged);
        let steps = || self.steps.values().filter(is_shown);
        Collected {
            entries: steps().flat_map(|step| &step.entries).cloned().collect(),
            open: steps().filter(|step| !step.is_recent && !step.is_slow).count() as u64,
            over_limit: steps().map(|step| step.over_limit).sum(),
        }
    }
}
