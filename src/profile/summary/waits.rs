//! The call in which waiting for the GPU cost most.
//!
//! A wait at the end of a step, with the GPU kept busy, is how a program gets its result, and is not reported.

use std::ops::Range;

use foldhash::HashMap;

use crate::profile::measure::add;
use crate::profile::names::{TORCH_STEP, is_operator};
use crate::profile::steps::Steps;

/// All the waits of one span in one call.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Waits<'a> {
    /// The idle time right after them. The host could have been ahead by at most as long as it waited.
    pub(super) idle_ns: u64,
    /// The time of those after which their step launched more work.
    pub(super) mid_step_ns: u64,
    pub(super) total_ns: u64,
    pub(super) count: u64,
    pub(super) span: &'a str,
    /// The range that the user named around `span`, if that is one of PyTorch's operators.
    pub(super) around: Option<&'a str>,
    pub(super) call: &'a str,
}

/// `late` has the gaps in which the GPU waited for the host, in order.
pub(super) fn by_place<'a>(steps: &Steps<'a>, late: &[Range<u64>]) -> Vec<Waits<'a>> {
    let (tree, profile) = (steps.tree, steps.tree.profile);
    if profile.waits.is_empty() {
        return Vec::new();
    }
    let mut last_launch_ns: HashMap<Option<usize>, u64> = HashMap::default();
    for (index, _) in profile.work() {
        let last_ns = last_launch_ns.entry(steps.of_activity(index)).or_default();
        *last_ns = tree.launch_ns(index).max(*last_ns);
    }

    let mut places: HashMap<_, Waits<'_>> = HashMap::default();
    let mut is_counted = vec![false; late.len()];
    for (index, entry) in profile.entries.iter().enumerate() {
        for wait in profile.waits_of(entry) {
            // Users write `item()`, and not the operators that it calls.
            let path = std::iter::successors(Some(index), |&index| tree.parent(index)).take(16);
            let path = path.map(|index| &profile.entries[index]);
            let span =
                path.clone().take_while(|entry| entry.name().starts_with("aten::")).last().unwrap_or(entry);
            let around = path.clone().find(|entry| !is_operator(entry)).map(|entry| entry.name());
            let around = around.filter(|&around| around != span.name() && around != TORCH_STEP);
            let (span, call) = (span.name(), &*wait.call);
            let sums = places.entry((span, around, call)).or_insert(Waits {
                span,
                around,
                call,
                ..Waits::default()
            });

            let end_ns = wait.start_ns.saturating_add(wait.duration_ns);
            add(&mut sums.total_ns, wait.duration_ns);
            sums.count += 1;
            if last_launch_ns.get(&steps.of_entry(index)).is_some_and(|&last_ns| last_ns >= end_ns) {
                add(&mut sums.mid_step_ns, wait.duration_ns);
            }
            let next = late.partition_point(|gap| gap.end <= end_ns);
            if let Some(gap) = late.get(next).filter(|gap| gap.start <= end_ns && !is_counted[next]) {
                // Only the part of the call during which the GPU still ran was a wait for it.
                let waited_ns = gap.start.saturating_sub(wait.start_ns);
                is_counted[next] = waited_ns > 0;
                sums.idle_ns += waited_ns.min(gap.end - gap.start);
            }
        }
    }
    places.into_values().collect()
}
