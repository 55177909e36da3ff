//! Lets the calls of spans with no stream into a batch only if those spans launch work.
//!
//! A server's other spans are not the GPU's business. Whether a path launches shows only once its records have come,
//! so its calls are held back until then.

use foldhash::{HashMap, HashSet};

use crate::model::{Batch, Calls};

#[derive(Default)]
pub(super) struct UnboundCalls {
    /// The ids of the paths with kernel time, and of the paths around them.
    launching: HashSet<usize>,
    /// By the id of their node.
    held: HashMap<usize, Calls>,
}

impl UnboundCalls {
    /// Takes the batch's calls with no stream, and adds those of launching paths to its other calls.
    pub(super) fn release(&mut self, batch: &mut Batch) {
        let known = self.launching.len();
        for time in &batch.kernel_times {
            for path in time.node.path().ancestors() {
                if !self.launching.insert(path.id()) {
                    break;
                }
            }
        }
        if self.launching.len() > known {
            let launches = |_: &usize, calls: &mut Calls| self.launching.contains(&calls.node.path().id());
            batch.calls.extend(self.held.extract_if(launches).map(|(_, calls)| calls));
        }
        for calls in batch.unbound_calls.drain(..) {
            if self.launching.contains(&calls.node.path().id()) {
                batch.calls.push(calls);
            } else {
                self.held
                    .entry(calls.node.id())
                    .and_modify(|held| held.count += calls.count)
                    .or_insert(calls);
            }
        }
    }
}
