//! Turns a device's ledger into its part of the report.

use std::collections::BTreeMap;

use super::holdings::Holder;
use super::ledger::Ledger;
use crate::model::{
    DeviceMemory, HolderKind, Identity, MemoryHolder, MemoryReport, MemoryTotals, SpanMemory,
};
use crate::shared::{PathId, Shared};

/// Paths as the names of their spans. In this order, the paths inside one follow it directly.
type SpanTree = BTreeMap<Vec<&'static str>, SpanMemory>;

/// Deeper spans count as their ancestor at this depth, so that a runaway recursion does not make the report grow with its square.
const MAX_DEPTH: usize = 64;

fn names(shared: &Shared, path: PathId) -> Vec<&'static str> {
    let innermost = shared.paths.get(path);
    let ancestors = std::iter::successors(Some(innermost), |path| Some(shared.paths.get(path.key.parent?)));
    let mut names: Vec<_> = ancestors.map(|path| path.name).collect();
    names.reverse();
    names.truncate(MAX_DEPTH);
    names
}

pub(super) fn add_device(
    report: &mut MemoryReport,
    shared: &Shared,
    identity: &'static Identity,
    mut ledger: Ledger,
    totals: Option<MemoryTotals>,
    now: u64,
) {
    ledger.close_for_report();
    let tree = if ledger.peak.0 > 0 { span_tree(shared, identity, &ledger) } else { SpanTree::new() };
    let mut holders: Vec<MemoryHolder> = Vec::new();
    for (holder, bytes, growth_bytes_per_second) in ledger.holdings.each(now) {
        let (kind, step) = match holder {
            Holder::Step(path) => (HolderKind::Span, Some(names(shared, path))),
            Holder::RunningStep(path) => (HolderKind::RunningStep, Some(names(shared, path))),
            Holder::Outside => (HolderKind::OutsideSpans, None),
            Holder::SeveralThreads => (HolderKind::SeveralThreads, None),
            Holder::Unread => (HolderKind::UnreadSteps, None),
        };
        let name = match kind {
            HolderKind::Span | HolderKind::RunningStep => {
                step.as_ref().and_then(|names| names.last().copied()).unwrap_or_default()
            }
            HolderKind::OutsideSpans => "(outside any span)",
            HolderKind::SeveralThreads => "(no one span: several threads had steps open)",
            HolderKind::UnreadSteps => "(no one span: steps that were not read one by one)",
        };
        let path = step.as_ref().map(|names| names.join("/"));
        // Spans of one name may be written in several places.
        match holders.iter_mut().find(|other| other.kind == kind && other.path == path) {
            Some(same) => {
                same.bytes += bytes;
                same.growth_bytes_per_second += growth_bytes_per_second;
            }
            None => {
                let inner_path = match step {
                    Some(step) if kind == HolderKind::Span => sole_keeper(&tree, &step),
                    _ => None,
                };
                holders.push(MemoryHolder { kind, name, path, inner_path, bytes, growth_bytes_per_second });
            }
        }
    }
    holders.sort_by(|a, b| b.bytes.cmp(&a.bytes).then_with(|| a.path.cmp(&b.path)));
    report.devices.push(DeviceMemory {
        device: identity.device,
        device_id: &identity.uuid,
        pool_used_bytes: ledger.last.used,
        pool_peak_bytes: ledger.peak.0,
        peak_path: ledger.peak.1.map(|path| names(shared, path).join("/")),
        totals,
        holders,
    });
    report.spans.extend(tree.into_values());
}

fn span_tree(shared: &Shared, identity: &Identity, ledger: &Ledger) -> SpanTree {
    let mut tree = SpanTree::new();
    for (&path, own) in &ledger.paths {
        let names = names(shared, path);
        for depth in 1..=names.len() {
            let span = tree.entry(names[..depth].to_vec()).or_insert_with(|| SpanMemory {
                path: names[..depth].join("/"),
                name: names[depth - 1],
                device: identity.device,
                kept_bytes: 0,
                self_kept_bytes: 0,
                unsplit_bytes: 0,
                peak_bytes: 0,
                temporary_bytes: 0,
            });
            span.kept_bytes += own.self_kept + own.unsplit;
            span.peak_bytes = span.peak_bytes.max(own.peak);
            if depth == names.len() {
                span.self_kept_bytes += own.self_kept;
                span.unsplit_bytes += own.unsplit;
                span.temporary_bytes = span.temporary_bytes.max(own.temporary);
            }
        }
    }
    tree
}

/// The deepest span inside `step` that kept what the step did, while everything else in the step kept or freed next to
/// nothing. Where spans free each other's results, any of them could hold the memory, and none is named.
fn sole_keeper(tree: &SpanTree, step: &[&'static str]) -> Option<String> {
    let inside: Vec<_> =
        tree.range(step.to_vec()..).take_while(|(names, _)| names.starts_with(step)).collect();
    let kept = inside.first()?.1.kept_bytes;
    let moved = |span: &SpanMemory| span.self_kept_bytes.abs() + span.unsplit_bytes.abs();
    let is_sole = |candidate: &[&str]| {
        let others = inside.iter().filter(|(names, _)| !names.starts_with(candidate));
        others.map(|(_, span)| moved(span)).sum::<i64>() <= kept / 10
    };
    let large = inside[1..].iter().filter(|(_, span)| kept > 0 && span.kept_bytes >= kept - kept / 10);
    large
        .filter(|(names, _)| is_sole(names))
        .max_by_key(|(names, _)| names.len())
        .map(|(_, span)| span.path.clone())
}
