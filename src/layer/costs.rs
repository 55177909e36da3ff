//! Measures what the layer costs a thread apart from events, so that the budget can be charged for it on any host.

use std::cell::Cell;

use crate::shared::SharedThread;

/// The registry and the dispatch to the layer cost a boundary about as much again as counting it does.
const COUNTED_BOUNDARY: f64 = 2.0;
/// These cost about this many times what counting an enter does, going by their numbers of instructions.
const GENERAL_BOUNDARY: f64 = 6.0;
const KEEPING_FIELDS: f64 = 20.0;

thread_local! {
    static KEPT_FIELDS: Cell<u32> = const { Cell::new(0) };
}

/// Notes that this thread has kept the fields of a span.
pub(super) fn note_kept_fields() {
    KEPT_FIELDS.set(KEPT_FIELDS.get().saturating_add(1));
}

pub(super) struct Costs {
    /// What counting an enter takes. One enter is timed at each tick, in the middle of the program's own work.
    counting_ns: f64,
    /// The thread's count of boundaries at the last charge, and how many since then took the general path with no event.
    charged_boundaries: u32,
    general_boundaries: u32,
}

impl Costs {
    pub(super) fn new() -> Self {
        Self { counting_ns: 20.0, charged_boundaries: 0, general_boundaries: 0 }
    }

    /// A thread that loses its core in the middle must not look slow for long.
    pub(super) fn note_counting(&mut self, ns: u64) {
        self.counting_ns += ((ns as f64).min(4.0 * self.counting_ns + 10.0) - self.counting_ns) / 16.0;
    }

    pub(super) fn note_general_boundary(&mut self) {
        self.general_boundaries = self.general_boundaries.saturating_add(1);
    }

    /// Tells the worker what has been spent since the last call, and gives the number of boundaries in that time.
    pub(super) fn charge(&mut self, boundaries: u32, thread: &SharedThread) -> u32 {
        let counted = boundaries.wrapping_sub(std::mem::replace(&mut self.charged_boundaries, boundaries));
        let enters = COUNTED_BOUNDARY * f64::from(counted)
            + GENERAL_BOUNDARY * f64::from(std::mem::take(&mut self.general_boundaries))
            + KEEPING_FIELDS * f64::from(KEPT_FIELDS.take());
        thread.other_cost_ns.add((enters * self.counting_ns) as u64);
        counted
    }
}
