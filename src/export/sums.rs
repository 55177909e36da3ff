//! The running sums of each node of the call tree, which `/tree` and pprof are made from.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::model::{Batch, Node, Sink};
use crate::shared::lock;

/// Clones share their sums. A reader holds the lock only to copy them, and no launching thread ever takes it.
#[derive(Clone, Default)]
pub(crate) struct NodeSums(Arc<Mutex<Vec<Option<NodeSum>>>>);

#[derive(Clone)]
pub(crate) struct NodeSum {
    pub(crate) node: Node,
    pub(crate) calls: u64,
    pub(crate) work: f64,
    pub(crate) time: Duration,
    pub(crate) kernel_time: Duration,
}

impl NodeSums {
    /// The sums since the layer started.
    pub(crate) fn read(&self) -> Vec<NodeSum> {
        lock(&self.0).iter().flatten().cloned().collect()
    }
}

fn sum_of<'a>(sums: &'a mut Vec<Option<NodeSum>>, node: &Node) -> &'a mut NodeSum {
    if sums.len() <= node.id() {
        sums.resize(node.id() + 1, None);
    }
    sums[node.id()].get_or_insert_with(|| NodeSum {
        node: node.clone(),
        calls: 0,
        work: 0.0,
        time: Duration::ZERO,
        kernel_time: Duration::ZERO,
    })
}

impl Sink for NodeSums {
    fn consume(&mut self, batch: &Batch) {
        let mut sums = lock(&self.0);
        for calls in batch.calls() {
            let sum = sum_of(&mut sums, calls.node());
            sum.calls += calls.count();
            sum.work += calls.work().unwrap_or(0.0);
        }
        for time in batch.times() {
            sum_of(&mut sums, time.node()).time += time.time();
        }
        for time in batch.kernel_times() {
            sum_of(&mut sums, time.node()).kernel_time += time.time();
        }
    }
}
