//! The calls in which the host waited for the GPU, and how long the GPU then had to wait for the host.

use std::ops::Range;

use foldhash::HashMap;

use crate::profile::measure::add;
use crate::profile::roles::Role;
use crate::profile::steps::Steps;
use crate::profile::verdict::Diagnosis;

/// All the waits of one span in one call. The greatest is the one that left the GPU idle longest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WaitSums<'a> {
    /// The idle time right after the waits. The host could have been ahead by at most as long as it waited.
    pub(super) idle_ns: u64,
    pub(super) total_ns: u64,
    pub(super) count: u64,
    pub(super) span: &'a str,
    /// The range that the user named around `span`, if that is one of PyTorch's operators.
    pub(super) around: Option<&'a str>,
    pub(super) call: &'a str,
}

/// Sums the waits in the time that the verdict is about.
///
/// `late` has the gaps in which the GPU waited for the host, in order.
pub(super) fn by_place<'a>(
    steps: &Steps<'a>,
    late: &[Range<u64>],
    diagnosis: &Diagnosis<'_>,
) -> Vec<WaitSums<'a>> {
    let (tree, profile) = (steps.tree, steps.tree.profile);
    let mut places: HashMap<_, WaitSums<'_>> = HashMap::default();
    let mut is_counted = vec![false; late.len()];
    for (index, entry) in profile.entries.iter().enumerate() {
        for wait in profile
            .waits_of(entry)
            .iter()
            .filter(|wait| diagnosis.covers(wait.start_ns.saturating_add(wait.duration_ns / 2)))
        {
            // Users write `item()`, and not the operators that it calls.
            let mut path = std::iter::successors(Some(index), |&index| tree.parent(index)).take(16);
            let span = path.clone().take_while(|&index| profile.roles[index] == Role::TensorOperator).last();
            let span = span.unwrap_or(index);
            let around = path.find(|&index| !profile.roles[index].is_operator());
            let around =
                around.filter(|&around| around != span && profile.roles[around] != Role::ProfilerStep);
            let (span, around, call) =
                (steps.row_name(span), around.map(|around| steps.row_name(around)), &*wait.call);
            let sums = places.entry((span, around, call)).or_insert(WaitSums {
                span,
                around,
                call,
                ..WaitSums::default()
            });

            add(&mut sums.total_ns, wait.duration_ns);
            sums.count += 1;
            let end_ns = wait.start_ns.saturating_add(wait.duration_ns);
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
