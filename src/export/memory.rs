//! The memory report as the values of gauges.

use std::collections::BTreeMap;

use super::instruments::{self as names, Instrument};
use super::series::{OTHER, SeriesLabels, text_label};
use crate::model::{DeviceMemory, MemoryReport};

/// Further names on a device share one series.
const MAX_NAMES: usize = 128;

pub(super) fn each_gauge(report: &MemoryReport, mut set: impl FnMut(&'static Instrument, SeriesLabels, f64)) {
    for memory in &report.devices {
        let device = || text_label("hw.id", memory.device_id);
        if let Some(totals) = memory.totals {
            set(names::MEMORY_LIMIT, vec![device()], totals.total_bytes as f64);
            set(
                names::MEMORY_USAGE,
                vec![device()],
                totals.total_bytes.saturating_sub(totals.free_bytes) as f64,
            );
            let states = [
                ("pool_used", memory.pool_used_bytes),
                ("pool_unused", totals.pool_reserved_bytes.saturating_sub(memory.pool_used_bytes)),
                ("graphs", totals.graph_bytes),
                ("outside_pool", totals.outside_pool_bytes),
                ("free", totals.free_bytes),
            ];
            for (state, bytes) in states {
                set(names::MEMORY_STATE, vec![device(), text_label("state", state)], bytes as f64);
            }
        }
        for (instrument, by_name) in by_span_name(report, memory) {
            for (name, bytes) in by_name {
                set(instrument, vec![text_label("span.name", name), device()], bytes);
            }
        }
    }
}

type BytesByName = BTreeMap<&'static str, f64>;

fn by_span_name(report: &MemoryReport, memory: &DeviceMemory) -> [(&'static Instrument, BytesByName); 3] {
    fn series<'a>(all: &'a mut BytesByName, name: &'static str) -> &'a mut f64 {
        let has_room = all.len() < MAX_NAMES || all.contains_key(name);
        all.entry(if has_room { name } else { OTHER }).or_default()
    }
    let (mut held, mut kept, mut peaks) = (BytesByName::new(), BytesByName::new(), BytesByName::new());
    for holder in &memory.holders {
        *series(&mut held, holder.name) += holder.bytes as f64;
    }
    for span in report.spans.iter().filter(|span| span.device == memory.device) {
        *series(&mut kept, span.name) += span.self_kept_bytes as f64;
        let peak = series(&mut peaks, span.name);
        *peak = peak.max(span.peak_bytes as f64);
    }
    [(names::MEMORY_HELD, held), (names::MEMORY_KEPT, kept), (names::MEMORY_PEAK, peaks)]
}
