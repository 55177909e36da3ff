//! Which labels each thread had at each recent moment, so that a kernel's record can get those of its launch.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::labels::{Labels, is_same_scope};
use crate::clock::SECOND;

/// Work that ends later than this after its labels changed, or after more changes than this, has no labels.
const KEPT_FOR: u64 = 60 * SECOND;
const MAX_CHANGES: usize = 32 * 1024;

/// By thread id, the labels from each time on.
#[derive(Default)]
pub(super) struct LabelHistory(HashMap<u64, VecDeque<(u64, Labels)>>);

impl LabelHistory {
    pub(super) fn note(&mut self, thread: u64, at_ns: u64, labels: &Labels) {
        let changes = self.0.entry(thread).or_default();
        let (last_ns, last) = changes.back().map_or((0, &None), |(at_ns, labels)| (*at_ns, labels));
        if is_same_scope(last, labels) {
            return;
        }
        if changes.len() == MAX_CHANGES {
            changes.pop_front();
        }
        changes.push_back((at_ns.max(last_ns), labels.clone()));
    }

    pub(super) fn at(&self, thread: u64, at_ns: u64) -> &Labels {
        let Some(changes) = self.0.get(&thread) else { return &None };
        let after = changes.partition_point(|(from_ns, _)| *from_ns <= at_ns);
        after.checked_sub(1).map_or(&None, |index| &changes[index].1)
    }

    pub(super) fn forget_old(&mut self, now: u64) {
        self.0.retain(|_, changes| {
            while changes.get(1).is_some_and(|(next_ns, _)| next_ns + KEPT_FOR < now) {
                changes.pop_front();
            }
            changes.len() > 1 || changes.front().is_some_and(|(_, labels)| labels.is_some())
        });
    }
}
