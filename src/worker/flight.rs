//! Keeps the last few steps, and the slowest.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::collector::{Collected, size_of_entry};
use crate::model::{Entry, EntryId};

const MAX_BYTES: usize = 32 << 20;
/// So that one huge step leaves room for the others.
const MAX_BYTES_PER_STEP: usize = MAX_BYTES / 8;
const MAX_STEPS: usize = 4096;

#[derive(Default)]
struct FlightStep {
    entries: VecDeque<Entry>,
    bytes: usize,
    over_limit: u64,
    /// How many of the two lists it is on. Zero until it has finished.
    listed: u8,
}

pub(crate) struct FlightRecorder {
    keep_last: usize,
    keep_slowest: usize,
    steps: HashMap<EntryId, FlightStep>,
    last: VecDeque<EntryId>,
    /// Slowest first.
    slowest: Vec<(u64, EntryId)>,
    bytes: usize,
}

impl FlightRecorder {
    pub(super) fn new((last, slowest): (usize, usize)) -> Self {
        Self {
            keep_last: last.min(MAX_STEPS),
            keep_slowest: slowest.min(MAX_STEPS),
            steps: HashMap::default(),
            last: VecDeque::new(),
            slowest: Vec::new(),
            bytes: 0,
        }
    }

    pub(super) fn begin(&mut self, step: EntryId) {
        self.steps.insert(step, FlightStep::default());
    }

    /// `net_ns` leaves out the cost of events, so that being timed in full does not make a step the slowest.
    pub(super) fn push(&mut self, step_id: EntryId, entry: Entry, net_ns: Option<u64>) {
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

        step.listed = 1 + u8::from(net_ns.is_some());
        self.last.push_back(step_id);
        if let Some(net_ns) = net_ns {
            self.slowest
                .insert(self.slowest.partition_point(|&(other, _)| other >= net_ns), (net_ns, step_id));
        }
        let too_old = (self.last.len() > self.keep_last).then(|| self.last.pop_front()).flatten();
        let too_fast = (self.slowest.len() > self.keep_slowest).then(|| self.slowest.pop()).flatten();
        for id in too_old.into_iter().chain(too_fast.map(|(_, id)| id)) {
            self.unlist(id);
        }
    }

    fn unlist(&mut self, id: EntryId) {
        let Some(step) = self.steps.get_mut(&id) else { return };
        step.listed -= 1;
        if step.listed == 0 {
            self.bytes -= step.bytes;
            self.steps.remove(&id);
        }
    }

    pub(crate) fn collected(&self) -> Collected {
        let steps = || self.steps.values().filter(|step| !step.entries.is_empty());
        Collected {
            entries: steps().flat_map(|step| &step.entries).cloned().collect(),
            open: steps().filter(|step| step.listed == 0).count() as u64,
            over_limit: steps().map(|step| step.over_limit).sum(),
        }
    }
}
