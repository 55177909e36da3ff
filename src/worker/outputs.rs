//! Where an entry goes once it has its time, or is known to get none.

use std::sync::Arc;

use super::collector::Collector;
use super::flight::FlightRecorder;
use super::sums::Sums;
use crate::model::{Entry, EntryId, Fields, GpuTime, Sample, Thread, Untimed, UntimedCounts, Verdict};
use crate::shared::{Kept, Path, PathId};

/// An entry as its thread sent it at enter.
#[derive(Clone, Copy)]
pub(super) struct Opened {
    pub(super) id: EntryId,
    pub(super) parent: Option<EntryId>,
    /// The nearest step, which may be this entry.
    pub(super) step: Option<EntryId>,
    pub(super) path: PathId,
    pub(super) host_ns: u64,
    /// Why it was not started on the GPU.
    pub(super) untimed: Option<Untimed>,
    pub(super) is_step: bool,
    pub(super) is_sample: bool,
    pub(super) kept: Kept,
}

impl Opened {
    pub(super) fn is_timed(&self) -> bool {
        self.untimed.is_none()
    }
}

/// An entry that its thread has exited.
#[derive(Clone)]
pub(super) struct Exited {
    pub(super) entry: Opened,
    pub(super) path: PathId,
    pub(super) host_ns: u64,
    pub(super) fields: Fields,
}

/// What a timeline knows of a timed entry, beyond what users see of it.
pub(super) struct Measurement {
    /// Its total time, and its own timed segments, less the cost of events.
    pub(super) net_ns: u64,
    pub(super) own_ns: f64,
    /// Some entries inside it were not timed.
    pub(super) is_partial: bool,
    pub(super) verdict: Option<Verdict>,
}

pub(super) struct Outputs {
    /// A copy of the shared table, by id.
    pub(super) paths: Vec<Arc<Path>>,
    pub(super) sums: Sums,
    pub(super) collectors: Vec<Collector>,
    pub(super) flight: Option<FlightRecorder>,
    pub(super) timed: u64,
    /// Entries that started on the GPU and got no time.
    pub(super) failed: UntimedCounts,
    /// This pass's calls, on threads with no stream too, for kernel time to be estimated from.
    #[cfg(feature = "cupti")]
    pub(super) calls_by_path: Vec<(PathId, u64)>,
}

impl Outputs {
    #[inline]
    pub(super) fn entry(&self, exited: Exited, thread: &Arc<Thread>, gpu: Result<GpuTime, Untimed>) -> Entry {
        let Exited { entry, path, host_ns, fields } = exited;
        Entry {
            id: entry.id,
            parent: entry.parent,
            is_step: entry.is_step,
            site: Arc::clone(&self.paths[path as usize].series.site),
            thread: Arc::clone(thread),
            fields,
            host_start_ns: entry.host_ns,
            host_ns: host_ns.saturating_sub(entry.host_ns),
            gpu,
        }
    }

    #[inline]
    pub(super) fn finish(
        &mut self,
        exited: Exited,
        thread: &Arc<Thread>,
        gpu: GpuTime,
        measured: Measurement,
    ) {
        let (opened, path) = (exited.entry, exited.path);
        let typical_ns = Some(if opened.is_sample { measured.net_ns } else { gpu.total_ns });
        let entry = self.entry(exited, thread, Ok(gpu));
        self.timed += 1;
        self.keep(&opened, &entry, Some(measured.net_ns));
        let sample =
            Sample { entry, weight: 1.0, scaled_ns: measured.own_ns, typical_ns, verdict: measured.verdict };
        self.sums.add_sample(&self.paths[path as usize], sample, measured.net_ns, measured.is_partial);
    }

    /// For an entry with no time. `reason` counts only if it was started. `own_ns` is its timed segments, if any.
    pub(super) fn give_up(&mut self, exited: Exited, thread: &Arc<Thread>, reason: Untimed, own_ns: f64) {
        let opened = exited.entry;
        self.failed.add(reason, opened.is_timed().into());
        self.sums.add_unsampled(exited.path, opened.is_timed().into(), own_ns);
        if opened.kept.by_any() || self.flight.is_some() {
            let entry = self.entry(exited, thread, Err(opened.untimed.unwrap_or(reason)));
            self.keep(&opened, &entry, None);
        }
    }

    /// Gives an entry to the recordings that want it.
    #[inline]
    fn keep(&mut self, opened: &Opened, entry: &Entry, net_ns: Option<u64>) {
        for collector in &mut self.collectors {
            if collector.wants_exited(opened.kept, entry.host_start_ns, entry.host_end_ns()) {
                collector.push(entry);
            }
        }
        // An entry that was sent only as another's parent has no true host times.
        if let Some((flight, step)) = self.flight.as_mut().zip(opened.step)
            && (opened.is_timed() || opened.kept.by_any())
        {
            flight.push(step, entry, net_ns);
        }
    }
}
