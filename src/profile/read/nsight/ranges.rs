//! What is particular to NVTX ranges: figures in their names, and ranges that need not nest.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use foldhash::HashMap;

use crate::model::text::bounded;
use crate::model::{Entry, Site, Value};
use crate::profile::data::Profile;
use crate::profile::numbered::NumberedNames;
use crate::profile::roles::NUMBER_FIELD;

/// Splits a range's text into its name and its input shapes.
///
/// PyTorch's `emit_nvtx` writes an operator as `aten::mm, seq = 3, op_id = 7, sizes = [[2, 3], [3, 4]]`.
pub(super) fn name_and_shapes(text: &str) -> (&str, Option<&str>) {
    const DETAILS: [&str; 5] =
        [", op_id = ", ", seq = ", ", stashed seq = ", ", sizes = ", ", input_op_ids = "];
    let is_detail = |&at: &usize| DETAILS.iter().any(|detail| text[at..].starts_with(detail));
    let Some(end) = memchr::memchr_iter(b',', text.as_bytes()).find(is_detail) else { return (text, None) };
    let sizes = text[end..].split_once(", sizes = ").map(|(_, rest)| rest);
    (&text[..end], sizes.map(|rest| rest.split_once(", input_op_ids").map_or(rest, |(sizes, _)| sizes)))
}

/// Gives one name to the ranges whose numbers count calls, such as `Compute 30`, so that they make one row. Each keeps
/// its own text in the field `text`.
pub(super) fn fold_counters(profile: &mut Profile) {
    let names = NumberedNames::of([&*profile]);
    let mut sites: HashMap<(&str, &str), Arc<Site>> = HashMap::default();
    let mut folded = Vec::new();
    for (index, entry) in profile.entries.iter().enumerate() {
        if let Some(label) = names.without_counter(entry.name()) {
            let new = || Arc::new(Site { name: bounded(label), ..Site::clone(&entry.site) });
            let site = sites.entry((label, entry.target())).or_insert_with(new);
            folded.push((index, Arc::clone(site), names.number(entry.name())));
        }
    }
    for (index, site, number) in folded {
        let entry = &mut profile.entries[index];
        let own = std::mem::replace(&mut entry.site, site);
        entry.fields.set("text".into(), Value::Text(own.name.as_str().into()));
        if let Some(number) = number {
            entry.fields.set(NUMBER_FIELD.into(), Value::Int(number));
        }
        entry.fields.shrink();
    }
}

/// A range made by start and end calls, and not by push and pop. It may overlap others in any way.
pub(super) struct FreeRange {
    /// Its position among the entries.
    pub(super) entry: usize,
    pub(super) ends_on_other_thread: bool,
}

/// Finds the free ranges that do not nest with the other slices of their thread, and would tear their nesting apart.
/// Each is returned with a lane, counted from 0, in which it overlaps no other.
pub(super) fn set_aside(entries: &[Entry], free: &[FreeRange]) -> Vec<(usize, usize)> {
    if free.is_empty() {
        return Vec::new();
    }
    let (mut is_free, mut is_aside) = (vec![false; entries.len()], vec![false; entries.len()]);
    for range in free {
        (is_free[range.entry], is_aside[range.entry]) = (true, range.ends_on_other_thread);
    }
    let mut order: Vec<_> = (0..entries.len()).collect();
    order.sort_by_key(|&index| (entries[index].host_start_ns, Reverse(entries[index].host_ns)));
    let mut stacks: HashMap<u64, Vec<usize>> = HashMap::default();
    for &index in &order {
        let (entry, stack) = (&entries[index], stacks.entry(entries[index].thread.id).or_default());
        while !is_aside[index]
            && let Some(&top) = stack.last()
        {
            let top_end_ns = entries[top].host_end_ns();
            let is_open = top_end_ns > entry.host_start_ns;
            if is_open && entry.host_end_ns() <= top_end_ns {
                break;
            } else if is_open && is_free[index] {
                is_aside[index] = true;
            } else {
                is_aside[top] = is_open && is_free[top];
                stack.pop();
            }
        }
        if !is_aside[index] {
            stack.push(index);
        }
    }

    // Each lane, with the end of its last range. The lane that is free first is on top.
    let mut lanes: BinaryHeap<Reverse<(u64, usize)>> = BinaryHeap::new();
    let place = |index: usize| {
        let is_vacant =
            lanes.peek().is_some_and(|&Reverse((end_ns, _))| end_ns <= entries[index].host_start_ns);
        let reused = if is_vacant { lanes.pop() } else { None };
        let lane = reused.map_or(lanes.len(), |Reverse((_, lane))| lane);
        lanes.push(Reverse((entries[index].host_end_ns(), lane)));
        (index, lane)
    };
    order.into_iter().filter(|&index| is_aside[index]).map(place).collect()
}
