//! Where an entry goes once its fate is known.

use crate::link::Kept;
use crate::profile::{Entry, EntryId, GpuTime, Untimed, UntimedCounts};
use crate::sink::{Collector, FlightRecorder, Sample};

pub(super) struct Scaling {
    pub(super) weight: f64,
    pub(super) scaled_ns: f64,
    pub(super) net_ns: f64,
    pub(super) typical_ns: Option<u64>,
}

/// An entry that its thread has exited.
pub(crate) struct Exited {
    pub(super) entry: Entry,
    pub(super) kept: Kept,
    pub(super) step: Option<EntryId>,
}

#[derive(Default)]
pub(super) struct Outputs {
    pub(super) samples: Vec<Sample>,
    pub(super) collectors: Vec<Collector>,
    pub(super) flight: Option<FlightRecorder>,
    pub(super) timed: u64,
    /// Entries that started on the GPU and got no time.
    pub(super) failed: UntimedCounts,
}

impl Outputs {
    pub(super) fn finish(&mut self, mut exited: Exited, gpu: GpuTime, scaling: Scaling) {
        self.timed += 1;
        exited.entry.gpu = Ok(gpu);
        self.keep(&exited, Some(scaling.net_ns as u64));
        let Scaling { weight, scaled_ns, typical_ns, .. } = scaling;
        self.samples.push(Sample { entry: exited.entry, weight, scaled_ns, typical_ns, verdict: None });
    }

    pub(super) fn fail(&mut self, mut exited: Exited, reason: Untimed) {
        self.failed.add(reason, 1);
        exited.entry.gpu = Err(reason);
        self.keep(&exited, None);
    }

    /// Gives an entry to the recordings that want it.
    pub(super) fn keep(&mut self, Exited { entry, kept, step }: &Exited, net_ns: Option<u64>) {
        for collector in self.collectors.iter_mut().filter(|collector| collector.wants_exited(*kept, entry)) {
            collector.push(entry);
        }
        if let (Some(flight), Some(step)) = (&mut self.flight, step) {
            flight.push(*step, entry, net_ns);
        }
    }
}
