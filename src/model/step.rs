//! A step whose length was measured, with its own split among the spans in it.

use std::time::Duration;

use super::entry::Entry;
use super::tree::{CallPath, Node};
use super::verdict::Verdict;

/// A step that had an event at each end. The children of a span that never exits, such as a server's loop, count too.
#[derive(Clone, Debug)]
pub struct Step {
    pub(crate) entry: Entry,
    pub(crate) node: Node,
    pub(crate) split: StepSplit,
}

/// What the stream showed of a step.
#[derive(Clone, Debug)]
pub(crate) struct StepSplit {
    pub(crate) ns: u64,
    pub(crate) idle_before_ns: Option<u64>,
    pub(crate) work: Option<f64>,
    pub(crate) verdict: Option<Verdict>,
    pub(crate) spans: Vec<StepSpan>,
}

impl Step {
    /// The step's entry. Its fields are only the numbers, the booleans and those that the builder lists.
    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// The step's call path and labels.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The step's GPU time, less the cost of the events in it. The times of its [spans](Self::spans) add up to this.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.split.ns)
    }

    /// How long the stream was in no step before this one. `None` if the step before it was not measured.
    pub fn idle_before(&self) -> Option<Duration> {
        self.split.idle_before_ns.map(Duration::from_nanos)
    }

    /// The step's [work field](crate::Builder::work_field).
    pub fn work(&self) -> Option<f64> {
        self.split.work
    }

    /// What held the step up, if enough of it was timed to look.
    pub fn verdict(&self) -> Option<Verdict> {
        self.split.verdict
    }

    /// The self time of each call path in the step, its own included.
    pub fn spans(&self) -> &[StepSpan] {
        &self.split.spans
    }
}

/// One call path's part of one [`Step`].
#[derive(Clone, Debug)]
pub struct StepSpan {
    pub(crate) path: CallPath,
    pub(crate) ns: f64,
    pub(crate) error_ns: f64,
    pub(crate) queued_ns: f64,
}

impl StepSpan {
    /// The call path.
    pub fn path(&self) -> &CallPath {
        &self.path
    }

    /// The self GPU time of all its entries in the step.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.ns as u64)
    }

    /// About how far [`Self::time`] may be off. It is zero if all of the path's time was measured on its own, and
    /// large if the step's samples do not show whose an excess is.
    pub fn error(&self) -> Duration {
        Duration::from_nanos(self.error_ns as u64)
    }

    /// The part of [`Self::time`] for which the host is known to have been ahead of the GPU.
    pub fn queued_time(&self) -> Duration {
        Duration::from_nanos(self.queued_ns as u64)
    }
}
