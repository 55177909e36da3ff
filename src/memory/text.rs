//! The memory report as one screen of text, and as JSON.

use std::fmt::{self, Write};

use serde::Serialize;

use crate::model::{DeviceMemory, HolderKind, MemoryHolder, MemoryReport, SpanMemory};
use crate::profile::text::escape::{Printable, printable};
use crate::profile::text::format::format_bytes;

const JSON_VERSION: u32 = 1;
const MAX_HOLDERS: usize = 6;
const MAX_SPANS: usize = 12;
/// Slower growth than this, in bytes per second, is not worth a line.
const LEAST_GROWTH: f64 = 1024.0;

const NOTHING_READ: &str =
    "No GPU memory has been read yet: that starts with the first span on a bound stream.";
const POOL_UNUSED: &str = "Nothing was allocated from the pool, so no memory can be tied to a span. Memory from cuMemAlloc \
    or cuMemCreate, which burn and llama.cpp use, shows only as \"outside the pool\".";
const KEY: &str =
    "Kept is allocated less freed since the start, so it counts results that an outer span then frees.";

impl MemoryReport {
    /// The report as one JSON object, with a `version` and this type's fields.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct VersionedReport<'a> {
            version: u32,
            #[serde(flatten)]
            report: &'a MemoryReport,
        }
        serde_json::to_string(&VersionedReport { version: JSON_VERSION, report: self })
            .expect("the report holds only numbers and text")
    }
}

fn size(bytes: u64) -> String {
    format_bytes(bytes as i64)
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = String::new();
        if let Some(reason) = &self.off_reason {
            writeln!(out, "GPU memory is not followed, because {reason}. Times are not affected.")?;
        } else if self.devices.is_empty() {
            writeln!(out, "{NOTHING_READ}")?;
        }
        for device in &self.devices {
            write_device(&mut out, device)?;
            write_spans(&mut out, self.spans.iter().filter(|span| span.device == device.device).collect())?;
            writeln!(out)?;
        }
        if self.failed_allocations > 0 {
            writeln!(out, "Failed allocations so far: {}", self.failed_allocations)?;
        }
        f.write_str(out.trim_end())
    }
}

fn write_device(out: &mut String, memory: &DeviceMemory) -> fmt::Result {
    write!(out, "{}: {} in use in the pool", memory.device, size(memory.pool_used_bytes))?;
    if let Some(totals) = memory.totals {
        let [reserved, graphs, outside, free, total] = [
            totals.pool_reserved_bytes,
            totals.graph_bytes,
            totals.outside_pool_bytes,
            totals.free_bytes,
            totals.total_bytes,
        ]
        .map(size);
        write!(out, ", which has reserved {reserved}\n  {graphs} held by graphs, ")?;
        write!(out, "{outside} outside the pool, {free} free of {total}")?;
    }
    writeln!(out)?;
    if memory.pool_peak_bytes == 0 {
        return writeln!(out, "{POOL_UNUSED}");
    }
    if !memory.holders.is_empty() {
        writeln!(out, "Held now (this assumes that the program frees its newest memory first):")?;
    }
    for holder in memory.holders.iter().take(MAX_HOLDERS) {
        write_holder(out, holder)?;
    }
    if let Some(rest) = memory.holders.get(MAX_HOLDERS..).filter(|rest| !rest.is_empty()) {
        writeln!(out, "{:>12}  {} others", size(rest.iter().map(|holder| holder.bytes).sum()), rest.len())?;
    }
    let growth = memory.growth_bytes_per_second();
    if let Some(available) = memory.available_bytes()
        && growth >= LEAST_GROWTH
    {
        writeln!(out, "At this growth, the device is full in {}.", rough_time(available as f64 / growth))?;
    }
    write!(out, "The peak was {}", size(memory.pool_peak_bytes))?;
    match &memory.peak_path {
        Some(path) => writeln!(out, ", in {}.", Printable(path)),
        None => writeln!(out, ", and cannot be tied to one span."),
    }
}

fn write_holder(out: &mut String, holder: &MemoryHolder) -> fmt::Result {
    let name = holder.inner_path.as_deref().or(holder.path.as_deref()).unwrap_or(holder.name);
    write!(out, "{:>12}  {}", size(holder.bytes), Printable(name))?;
    if holder.kind == HolderKind::RunningStep {
        write!(out, ", in the step that is running")?;
    }
    if holder.growth_bytes_per_second >= LEAST_GROWTH {
        write!(out, ", growing by {} a second", size(holder.growth_bytes_per_second as u64))?;
    }
    writeln!(out)
}

fn rough_time(seconds: f64) -> String {
    match seconds {
        ..1.0 => "under a second".into(),
        ..120.0 => format!("about {seconds:.0} s"),
        ..7200.0 => format!("about {:.0} minutes", seconds / 60.0),
        _ => format!("about {:.0} hours", seconds / 3600.0),
    }
}

/// Shows the spans that kept the most and those with the largest temporaries, in the order of the call tree.
fn write_spans(out: &mut String, spans: Vec<&SpanMemory>) -> fmt::Result {
    let ranked = |amount: fn(&SpanMemory) -> u64| {
        let mut order: Vec<_> = (0..spans.len()).filter(|&index| amount(spans[index]) > 0).collect();
        order.sort_by_key(|&index| std::cmp::Reverse(amount(spans[index])));
        order.into_iter().enumerate()
    };
    let kept = ranked(|span| span.kept_bytes.unsigned_abs().max(span.self_kept_bytes.unsigned_abs()));
    let mut by_rank: Vec<_> = kept.chain(ranked(|span| span.temporary_bytes)).collect();
    by_rank.sort_unstable();
    let mut shown = std::collections::BTreeSet::new();
    for (_, index) in by_rank {
        if shown.len() < MAX_SPANS {
            shown.insert(index);
        }
    }
    if shown.is_empty() {
        return Ok(());
    }
    writeln!(out, "\n{:>12}{:>12}{:>12}{:>12}  Span", "Kept", "Self kept", "Temporary", "Peak")?;
    for span in shown.iter().map(|&index| spans[index]) {
        let [kept, own] = [span.kept_bytes, span.self_kept_bytes].map(format_bytes);
        let [temporary, peak] = [span.temporary_bytes, span.peak_bytes].map(size);
        write!(out, "{kept:>12}{own:>12}{temporary:>12}{peak:>12}  {}", printable(&span.path))?;
        if span.unsplit_bytes != 0 {
            write!(out, " ({} of it cannot be tied to one span inside)", format_bytes(span.unsplit_bytes))?;
        }
        writeln!(out)?;
    }
    writeln!(out, "{KEY}")
}
