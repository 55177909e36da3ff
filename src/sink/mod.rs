//! Where samples go.

mod collector;
#[cfg(feature = "metrics")]
mod facade;
mod flight;
mod incident_log;
#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
mod instruments;
#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
mod meters;
#[cfg(feature = "opentelemetry")]
mod otel;
#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
mod series;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use collector::{Collector, CollectorId};
#[cfg(feature = "metrics")]
pub(crate) use facade::Facade;
pub(crate) use flight::FlightRecorder;
pub(crate) use incident_log::IncidentLog;
#[cfg(feature = "metrics")]
pub use instruments::duration_buckets;
#[cfg(any(feature = "opentelemetry", feature = "metrics"))]
pub(crate) use meters::{Backend, Meters};
#[cfg(feature = "opentelemetry")]
pub(crate) use otel::Otel;
#[cfg(feature = "otel-spans")]
pub(crate) use otel::attribute;

use crate::Incident;
use crate::cuda::Identity;
use crate::profile::{Entry, Fields, Site, Untimed, UntimedCounts, Value};

/// What stands for names and values beyond a limit.
pub(crate) const OTHER: &str = "(other)";

/// Receives what the metrics are made from. A closure over `&Batch` is a sink.
///
/// ```
/// use tracing_cuda::Batch;
///
/// let (layer, gpu) = tracing_cuda::builder()
///     .sink(|batch: &Batch| {
///         for sample in batch.samples() {
///             println!("{}: {:?}", sample.entry().name(), sample.entry().gpu_time());
///         }
///     })
///     .build();
/// ```
pub trait Sink: Send + 'static {
    /// Called on the worker's thread whenever there is news, and about once a second otherwise.
    ///
    /// A slow sink never holds up the program: entries then go untimed, as [`Untimed::Backlog`]. A sink that
    /// panics is dropped.
    fn consume(&mut self, batch: &Batch);
}

impl<F: FnMut(&Batch) + Send + 'static> Sink for F {
    fn consume(&mut self, batch: &Batch) {
        self(batch);
    }
}

/// What happened since the last batch.
#[derive(Debug, Default)]
pub struct Batch {
    pub(crate) samples: Vec<Sample>,
    pub(crate) calls: Vec<Calls>,
    pub(crate) incidents: Vec<Incident>,
    pub(crate) kernel_times: Vec<KernelTime>,
    pub(crate) untimed: UntimedCounts,
    pub(crate) cost_ns: u64,
    pub(crate) pending: u64,
    pub(crate) oldest_pending: Duration,
}

impl Batch {
    /// The entries that got a GPU time. On each stream, children come before their parents.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// How many entries exited on bound threads, timed or not.
    pub fn calls(&self) -> &[Calls] {
        &self.calls
    }

    /// How many entries got no GPU time, by reason.
    pub fn untimed(&self) -> impl Iterator<Item = (Untimed, u64)> {
        self.untimed.iter()
    }

    /// New faults and stalls.
    pub fn incidents(&self) -> &[Incident] {
        &self.incidents
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.samples.is_empty()
            && self.kernel_times.is_empty()
            && self.calls.is_empty()
            && self.incidents.is_empty()
            && self.untimed.total() == 0
            && self.cost_ns == 0
    }

    pub(crate) fn clear(&mut self) {
        self.samples.clear();
        self.calls.clear();
        self.kernel_times.clear();
        self.incidents.clear();
    }
}

/// A timed entry, and how to scale it up for sampling.
#[derive(Clone, Debug)]
pub struct Sample {
    pub(crate) entry: Entry,
    pub(crate) scaling: Scaling,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scaling {
    pub(crate) weight: f64,
    /// Self time, less the cost of events, times the weight.
    pub(crate) scaled_ns: f64,
    /// Total time, less the cost of events.
    pub(crate) net_ns: f64,
    pub(crate) typical_ns: Option<u64>,
}

impl Sample {
    /// The entry, as it was measured.
    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// How many entries this one stands for in sums. Zero for a step that was timed at its ends only: the steps
    /// that were timed in full stand for it.
    pub fn weight(&self) -> f64 {
        self.scaling.weight
    }

    /// Self GPU time, less the cost of its events, times the weight. `gpu.span.time` is the sum of these.
    pub fn scaled_self_time(&self) -> Duration {
        Duration::from_nanos(self.scaling.scaled_ns as u64)
    }

    /// The GPU time to put in a distribution such as `gpu.span.duration`.
    ///
    /// Timing its whole tree slows a step. Once the starting allowance is spent, such a step gives `None` if
    /// steps that were not slowed stand for it, and otherwise its time less the cost of its events.
    pub fn typical_time(&self) -> Option<Duration> {
        self.scaling.typical_ns.map(Duration::from_nanos)
    }
}

/// A number of entries of one span, on one device, with the same values of the listed attributes.
#[derive(Clone, Debug)]
pub struct Calls {
    pub(crate) site: Arc<Site>,
    pub(crate) device: Option<&'static Identity>,
    pub(crate) fields: Fields,
    pub(crate) count: u64,
}

impl Calls {
    /// The span's name.
    pub fn name(&self) -> &str {
        &self.site.name
    }

    /// `GPU-<uuid>` of the bound stream's device, if that is known.
    pub fn device_id(&self) -> Option<&str> {
        self.device.map(|device| device.uuid.as_str())
    }

    /// A field listed in [`Builder::attributes`](crate::Builder::attributes). Any other is that of just one entry.
    pub fn field(&self, name: &str) -> Option<&Value> {
        self.fields.get(name)
    }

    /// How many entries.
    pub fn count(&self) -> u64 {
        self.count
    }
}

/// The summed kernels, copies and fills that a span's entries launched themselves.
#[derive(Debug)]
#[cfg_attr(
    not(all(feature = "cupti", any(feature = "opentelemetry", feature = "metrics"))),
    allow(dead_code)
)]
pub(crate) struct KernelTime {
    pub(crate) span: &'static str,
    /// `GPU-<uuid>`.
    pub(crate) device_id: Option<&'static str>,
    /// Set if the user asked for kernel names as attributes.
    pub(crate) kernel: Option<Arc<str>>,
    pub(crate) ns: u64,
}
