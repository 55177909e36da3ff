//! Measures what the layer costs a thread, so that the budget can be charged for it on any host.

use std::cell::Cell;

use crate::shared::{FIRST_GUESS_AT_COST_NS, SharedThread};

/// With the registry and the dispatch to the layer, a boundary costs about this many times what counting an enter does.
const COUNTED_BOUNDARY: u64 = 2;
/// Going by the numbers of instructions, keeping a span's fields costs about this many times as much.
const KEEPING_FIELDS: u64 = 20;
/// A general boundary with no stream reads no clock, so its cost is also taken from its instructions.
const WITHOUT_STREAM: u64 = 6;
/// Even with many threads contending for the driver, a boundary that takes longer has waited for something else.
const LONGEST_BOUNDARY_NS: u64 = 50_000;

thread_local! {
    static KEPT_FIELDS: Cell<u32> = const { Cell::new(0) };
}

/// Notes that this thread has kept the fields of a span.
pub(super) fn note_kept_fields() {
    KEPT_FIELDS.set(KEPT_FIELDS.get().saturating_add(1));
}

/// The mean of about the last 32 lengths, kept as their sum so that it needs no conversions.
struct RunningMean(u64);

impl RunningMean {
    fn of(ns: u64) -> Self {
        Self(32 * ns)
    }

    #[inline]
    fn ns(&self) -> u64 {
        self.0 / 32
    }

    #[inline]
    fn add(&mut self, ns: u64) {
        self.0 = self.0 - self.ns() + ns;
    }

    /// A thread that loses its core in the middle must not look slow for long.
    #[inline]
    fn add_capped(&mut self, ns: u64) {
        self.add(ns.min(4 * self.ns() + 10));
    }
}

pub(super) struct Costs {
    /// What a boundary with a new event costs the host, the layer's own work included.
    event: RunningMean,
    /// How much more the first event of a step costs. After a wait for the GPU, cold caches can make it twenty times as
    /// dear, and that must not set the price of samples.
    waking: RunningMean,
    /// What counting an enter takes. One enter is timed in each tick, in the middle of the program's own work.
    counting: RunningMean,
    /// The thread's count of boundaries at the last charge, and what general ones with no new event have taken since.
    charged_boundaries: u32,
    general_ns: u64,
}

impl Costs {
    pub(super) fn new() -> Self {
        let [event, waking, counting] = [FIRST_GUESS_AT_COST_NS.into(), 0, 20].map(RunningMean::of);
        Self { event, waking, counting, charged_boundaries: 0, general_ns: 0 }
    }

    #[inline]
    pub(super) fn event_ns(&self) -> u64 {
        self.event.ns()
    }

    #[inline]
    pub(super) fn waking_ns(&self) -> u64 {
        self.waking.ns()
    }

    pub(super) fn note_counting(&mut self, ns: u64) {
        self.counting.add_capped(ns);
    }

    /// A record that blocks on a full queue, or loses its core, is no sign of what events cost.
    #[inline]
    pub(super) fn note_event(&mut self, ns: u64) {
        if ns < LONGEST_BOUNDARY_NS {
            self.event.add_capped(ns);
        }
    }

    /// `charged_ns` is what the budget is charged for any other event.
    pub(super) fn note_first_event_of_step(&mut self, ns: u64, charged_ns: u64) {
        if ns < LONGEST_BOUNDARY_NS {
            self.waking.add(ns.saturating_sub(charged_ns));
        }
    }

    #[inline]
    pub(super) fn note_general_boundary(&mut self, ns: u64) {
        if ns < LONGEST_BOUNDARY_NS {
            self.general_ns += ns;
        }
    }

    #[inline]
    pub(super) fn note_boundary_without_stream(&mut self) {
        self.general_ns += WITHOUT_STREAM * self.counting.ns();
    }

    /// Tells the worker what has been spent apart from events since the last call, and gives the number of boundaries
    /// in that time.
    pub(super) fn charge(&mut self, boundaries: u32, thread: &SharedThread) -> u32 {
        let passed = boundaries.wrapping_sub(std::mem::replace(&mut self.charged_boundaries, boundaries));
        let enters = COUNTED_BOUNDARY * u64::from(passed) + KEEPING_FIELDS * u64::from(KEPT_FIELDS.take());
        thread.other_cost_ns.add(enters * self.counting.ns() + std::mem::take(&mut self.general_ns));
        passed
    }
}
