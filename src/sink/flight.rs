//! Keeps the last few steps, and the slowest.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::collector::size_of_entry;
use crate::profile::{Coverage, Entry, EntryId, Profile};

const MAX_BYTES: usize = 32 << 20;
/// So that one huge step leaves room for the others.
const MAX_BYTES_PER_STEP: usize = MAX_BYTES / 8;
pub(crate) const MAX_STEPS: usize = 4096;

#[derive(Default)]
struct Step {
    entries: Vec<Entry>,
    bytes: usize,
    over_limit: u64,
    /// How many of the two lists it is on. Zero until it has finished.
    listed: u8,
}

pub(crate) struct FlightRecorder {
    keep_last: usize,
    keep_slowest: usize,
    steps: HashMap<EntryId, Step>,
    last: VecDeque<EntryId>,
    /// Slowest first.
    slowest: Vec<(u64, EntryId)>,
    bytes: usize,
}

impl FlightRecorder {
    pub(crate) fn new((last, slowest): (usize, usize)) -> Self {
        Self {
            keep_last: last.min(MAX_STEPS),
            keep_slowest: slowest.min(MAX_STEPS),
            steps: HashMap::default(),
            last: VecDeque::new(),
            slowest: Vec::new(),
            bytes: 0,
        }
    }

    pub(crate) fn begin(&mut self, step: EntryId) {
        self.steps.insert(step, Step::default());
    }

    /// `net_ns` leaves out the cost of events, so that being timed in full does not make a step the slowest.
    pub(crate) fn push(&mut self, step_id: EntryId, entry: &Entry, net_ns: Option<u64>) {
        let Some(step) = self.steps.get_mut(&step_id) else { return };
        let size = size_of_entry(entry);
        let is_the_step = entry.id == step_id;
        if is_the_step || (step.bytes + size <= MAX_BYTES_PER_STEP && self.bytes + size <= MAX_BYTES) {
            step.entries.push(entry.clone());
            step.bytes += size;
            self.bytes += size;
        } else {
            step.over_limit += 1;
        }
        if !is_the_step {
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
        too_old.into_iter().chain(too_fast.map(|(_, id)| id)).for_each(|id| self.unlist(id));
    }

    fn unlist(&mut self, id: EntryId) {
        let Some(step) = self.steps.get_mut(&id) else { return };
        step.listed -= 1;
        if step.listed == 0 {
            self.bytes -= step.bytes;
            self.steps.remove(&id);
        }
    }

    pub(crate) fn profile(&self, notes: Vec<String>) -> Profile {
        let finished = || self.steps.values().filter(|step| step.listed > 0);
        let over_limit = finished().map(|step| step.over_limit).sum();
        let entries = finished().flat_map(|step| &step.entries).cloned().collect();
        Profile::recorded(entries, Coverage { over_limit, notes, ..Coverage::default() })
    }
}
