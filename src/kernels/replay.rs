//! Makes entries of the spans inside one replay of a graph, so that every report has them like any other.
//!
//! The host did not enter them, so they take no host time. Where the replay was timed, each has the GPU time from the
//! start of its first kernel to the end of its last.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::collected::GraphReplay;
use crate::model::{Entry, EntryId, Fields, GpuTime, Thread, Untimed};
use crate::profile::FIRST_GRAPH_ENTRY_ID;

/// Events resolve to about this, so kernels can seem to outlast the entry around them by as much.
const EVENT_ERROR_NS: u64 = 2_000;

/// One entry for each of the replay's spans, in their order.
pub(super) fn entries(replayed: &GraphReplay, parent: Option<&Entry>, clock_offset: i64) -> Vec<Entry> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(FIRST_GRAPH_ENTRY_ID);
    let GraphReplay { launch, spans, .. } = replayed;
    let first_id = NEXT_ID.fetch_add(spans.len() as u64, Relaxed);
    let id = |position: u32| EntryId::MIN.saturating_add(first_id + u64::from(position));
    let thread = parent.map(|parent| &parent.thread).or(launch.thread.as_ref());
    let thread = thread.cloned().unwrap_or_else(|| Arc::new(Thread { id: 0, name: None }));
    let host_start_ns =
        parent.map_or(launch.at_ns, |parent| launch.at_ns.clamp(parent.host_start_ns, parent.host_end_ns()));
    let gpu_times =
        parent.and_then(Entry::timed).and_then(|around| gpu_times(replayed, around, clock_offset));
    let mut gpu_times = gpu_times.into_iter().flatten();
    (spans.iter().zip(0..))
        .map(|(span, position)| Entry {
            id: id(position),
            parent: span.parent.map(id).or(parent.map(|parent| parent.id)),
            is_step: false,
            site: Arc::clone(&span.named.site),
            thread: Arc::clone(&thread),
            fields: Fields::default(),
            host_start_ns,
            host_ns: 0,
            gpu: gpu_times.next().ok_or(Untimed::InGraph),
        })
        .collect()
}

/// `None` if the replay does not fit in the time `around` it, and so ran on another stream.
fn gpu_times(replayed: &GraphReplay, around: &GpuTime, clock_offset: i64) -> Option<Vec<GpuTime>> {
    let spans = &replayed.spans;
    let (mut whole, mut extents) = (None, vec![None; spans.len()]);
    for (work, place) in &replayed.nodes {
        let start_ns = work.start_ns.saturating_add_signed(clock_offset);
        let ran = start_ns..start_ns + work.duration_ns;
        cover(&mut whole, &ran);
        if let Ok(Some(span)) = place {
            cover(&mut extents[*span as usize], &ran);
        }
    }
    let whole = whole.filter(|whole| whole.end - whole.start <= around.total_ns + EVENT_ERROR_NS)?;
    let mut children_ns = vec![0; spans.len()];
    for (position, span) in spans.iter().enumerate().rev() {
        if let (Some(parent), Some(extent)) = (span.parent, extents[position].clone()) {
            cover(&mut extents[parent as usize], &extent);
            children_ns[parent as usize] += extent.end - extent.start;
        }
    }

    // Events and CUPTI have separate clocks, so the replay is moved to lie inside the entry around it.
    let start_ns =
        whole.start.min(around.end_ns().saturating_sub(whole.end - whole.start)).max(around.start_ns);
    let mut times: Vec<GpuTime> = Vec::with_capacity(spans.len());
    for ((span, extent), children_ns) in spans.iter().zip(extents).zip(children_ns) {
        let parent_start_ns = span.parent.map_or(start_ns, |parent| times[parent as usize].start_ns);
        let total_ns = extent.as_ref().map_or(0, |extent| extent.end - extent.start);
        times.push(GpuTime {
            track: Arc::clone(&around.track),
            start_ns: extent.map_or(parent_start_ns, |extent| start_ns + (extent.start - whole.start)),
            total_ns,
            self_ns: total_ns.saturating_sub(children_ns),
            lag: None,
        });
    }
    Some(times)
}

fn cover(extent: &mut Option<Range<u64>>, more: &Range<u64>) {
    let extent = extent.get_or_insert_with(|| more.clone());
    *extent = extent.start.min(more.start)..extent.end.max(more.end);
}
