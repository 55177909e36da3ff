//! Gives kernel time its place in the call tree.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::results::{Amount, Urgency};
use super::tracker::Tracker;
use crate::model::{Batch, KernelTime, Node, lock};
use crate::shared::{KernelNodes, KernelPart, LaunchedWork, PathId};

/// The tracker, as observers may use it during one pass.
pub(super) struct TrackedNodes<'a> {
    pub(super) tracker: &'a Mutex<Tracker>,
    pub(super) urgency: Urgency,
}

impl KernelNodes for TrackedNodes<'_> {
    fn add_exact(&self, work: &[LaunchedWork], batch: &mut Batch) {
        let mut tracker = lock(self.tracker);
        // A launch may have come since the pass began, in an entry that the worker has not heard of.
        tracker.drain();
        let outputs = tracker.outputs();
        let mut sums = HashMap::default();
        for LaunchedWork { thread, at_ns, part, ns, .. } in work {
            let labels = outputs.label_history.as_ref().map_or(&None, |history| history.at(*thread, *at_ns));
            let (_, sum) = sums.entry((labels.as_ref().map(Arc::as_ptr), part)).or_insert((labels, 0u64));
            *sum = sum.saturating_add(*ns);
        }
        for ((_, part), (labels, ns)) in sums {
            outputs.results.add(part.path, labels, None, Amount::Kernel(part.clone(), ns));
        }
        outputs.release(batch, self.urgency);
    }

    fn add_estimates(&self, estimates: Vec<(Node, KernelPart, f64)>, batch: &mut Batch) {
        let mut sums = HashMap::default();
        for (node, part, ns) in estimates {
            sums.entry((node.id(), part)).or_insert((node, 0.0)).1 += ns;
        }
        let mut tracker = lock(self.tracker);
        for ((_, part), (node, ns)) in sums {
            let node = tracker.outputs().tree.with_path(&node, part.path);
            batch.kernel_times.push(KernelTime {
                node,
                device: part.device,
                kernel: part.kernel,
                ns: ns.round() as u64,
            });
        }
    }

    fn nodes_at(&self, moments: &[(u64, u64, PathId)]) -> Vec<Node> {
        let mut tracker = lock(self.tracker);
        tracker.drain();
        let outputs = tracker.outputs();
        let mut nodes = Vec::with_capacity(moments.len());
        for &(thread, at_ns, path) in moments {
            let labels = outputs.label_history.as_ref().map_or(&None, |history| history.at(thread, at_ns));
            let labels = outputs.tree.label_set(labels);
            nodes.push(outputs.tree.node(path, labels));
        }
        nodes
    }
}
