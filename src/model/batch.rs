//! What the worker hands to sinks. The built-in exporters use nothing that is not public here.

use std::sync::Arc;
use std::time::Duration;

use super::device::Identity;
use super::entry::Entry;
use super::fields::Value;
use super::incident::Incident;
use super::memory::MemoryReport;
use super::problem::Problem;
use super::step::Step;
use super::tree::Node;
use super::untimed::{Untimed, UntimedCounts};
use super::verdict::Verdict;

/// Receives what the metrics are made from. A closure over `&Batch` is a sink.
///
/// ```
/// use tracing_cuda::Batch;
///
/// let (layer, gpu) = tracing_cuda::builder()
///     .sink(|batch: &Batch| {
///         for span in batch.times() {
///             println!("{}: {:?} more", span.name(), span.time());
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

/// What happened since the last batch. A span can be in each list several times: add those up.
#[derive(Debug, Default)]
pub struct Batch {
    pub(crate) samples: Vec<Sample>,
    pub(crate) calls: Vec<Calls>,
    pub(crate) times: Vec<SpanTime>,
    pub(crate) steps: Vec<Step>,
    pub(crate) incidents: Vec<Incident>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) kernel_times: Vec<KernelTime>,
    /// The calls of spans with no stream. They join `calls` if their spans are seen to launch work.
    pub(crate) unbound_calls: Vec<Calls>,
    pub(crate) kernel_error: Option<f64>,
    pub(crate) memory: Option<Arc<MemoryReport>>,
    pub(crate) untimed: UntimedCounts,
    pub(crate) cost_ns: u64,
    pub(crate) unsampled_ns: u64,
    pub(crate) unattributed_ns: u64,
    pub(crate) split_error: f64,
    pub(crate) pending: u64,
    pub(crate) oldest_pending: Duration,
}

impl Batch {
    /// The entries that got a GPU time. On each stream, children come before their parents.
    pub fn samples(&self) -> &[Sample] {
        &self.samples
    }

    /// How many entries exited on bound threads, timed or not, and their work. Both are exact. With kernel time on,
    /// this also counts the entries on other threads whose spans launch work.
    pub fn calls(&self) -> &[Calls] {
        &self.calls
    }

    /// The self GPU time of all entries, timed or not: `gpu.span.time`.
    pub fn times(&self) -> &[SpanTime] {
        &self.times
    }

    /// The steps whose length was measured, each with its own split.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The time of each span's own kernels, copies and fills: `gpu.span.kernel_time`. It needs the feature `cupti`.
    pub fn kernel_times(&self) -> &[KernelTime] {
        &self.kernel_times
    }

    /// An estimate of the share of recent [kernel time](Self::kernel_times) that is missing or under the wrong span,
    /// from 0 to 1. It is `None` unless kernel time is sampled.
    pub fn kernel_time_error(&self) -> Option<f64> {
        self.kernel_error
    }

    /// How many entries got no GPU time, by reason.
    pub fn untimed(&self) -> impl Iterator<Item = (Untimed, u64)> {
        self.untimed.iter()
    }

    /// What holds the GPU's memory, as of about a second ago. `None` until a span has run on a stream.
    pub fn memory(&self) -> Option<&MemoryReport> {
        self.memory.as_deref()
    }

    /// New faults, stalls and failed calls.
    pub fn incidents(&self) -> &[Incident] {
        &self.incidents
    }

    /// What is wrong now.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// Time on streams that several threads launched on at once, which is in no span's [time](Self::times).
    pub fn unattributed_time(&self) -> Duration {
        Duration::from_nanos(self.unattributed_ns)
    }

    /// What the layer's events cost, each on the host or on its stream, whichever is more.
    pub fn overhead(&self) -> Duration {
        Duration::from_nanos(self.cost_ns)
    }

    /// The part of [`times`](Self::times) that went to spans with no sample yet, or that no two events enclosed.
    pub fn unsampled_time(&self) -> Duration {
        Duration::from_nanos(self.unsampled_ns)
    }

    /// An estimate of the share of recent GPU time that is under the wrong span, from 0 to 1.
    pub fn split_error(&self) -> f64 {
        self.split_error
    }

    /// How many entries the host has exited and the GPU has not, now.
    pub fn pending(&self) -> u64 {
        self.pending
    }

    /// The age of the oldest unfinished event, or how long a thread has been blocked inside a step, now.
    pub fn oldest_pending(&self) -> Duration {
        self.oldest_pending
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.samples.is_empty()
            && self.calls.is_empty()
            && self.times.is_empty()
            && self.kernel_times.is_empty()
            && self.incidents.is_empty()
            && self.untimed.total() == 0
            && self.cost_ns == 0
    }

    pub(crate) fn clear(&mut self) {
        self.samples.clear();
        self.calls.clear();
        self.unbound_calls.clear();
        self.times.clear();
        self.steps.clear();
        self.kernel_times.clear();
        self.incidents.clear();
    }
}

/// An entry that had an event at each end.
#[derive(Clone, Debug)]
pub struct Sample {
    pub(crate) entry: Entry,
    pub(crate) node: Node,
    pub(crate) typical_ns: Option<u64>,
    pub(crate) verdict: Option<Verdict>,
}

impl Sample {
    /// The entry. If some entries inside it were not timed, its [self time](Entry::self_gpu_time) is an estimate.
    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// The entry's call path and labels.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The GPU time to put in a distribution such as `gpu.span.duration`. Under sampling it leaves out the cost of
    /// the events inside the entry.
    ///
    /// A histogram has no weights. So where some calls of a span are timed more often than others, their surplus
    /// gives `None`, and the rest describe all calls.
    pub fn typical_time(&self) -> Option<Duration> {
        self.typical_ns.map(Duration::from_nanos)
    }

    /// What held a step up, if enough of it was timed to look.
    pub fn verdict(&self) -> Option<Verdict> {
        self.verdict
    }
}

/// The getters that say what a count or a time is of.
macro_rules! node_getters {
    () => {
        /// The call path and the labels.
        pub fn node(&self) -> &Node {
            &self.node
        }

        /// The span's name.
        pub fn name(&self) -> &str {
            self.node.path().name()
        }

        /// The [id](crate::DeviceProperties::uuid) of the bound stream's device, if that is known.
        pub fn device_id(&self) -> Option<&str> {
            self.node.path().device_id()
        }

        /// A field listed in [`Builder::attributes`](crate::Builder::attributes), of this span or of one around it.
        pub fn field(&self, name: &str) -> Option<&Value> {
            self.node.label(name)
        }
    };
}

/// A number of entries of one [`Node`].
#[derive(Clone, Debug)]
pub struct Calls {
    pub(crate) node: Node,
    pub(crate) count: u64,
    pub(crate) work: Option<f64>,
}

impl Calls {
    node_getters!();

    /// How many entries.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The sum of their [work field](crate::Builder::work_field), if the span has one.
    pub fn work(&self) -> Option<f64> {
        self.work
    }
}

/// Self GPU time of one [`Node`].
#[derive(Clone, Debug)]
pub struct SpanTime {
    pub(crate) node: Node,
    pub(crate) time: StreamTime,
}

/// The time of some segments, and the part of both that ran behind queued work.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StreamTime {
    pub(crate) ns: f64,
    pub(crate) segments: u64,
    pub(crate) queued_ns: f64,
    pub(crate) queued_segments: u64,
}

impl StreamTime {
    pub(crate) fn new(ns: f64, segments: u64, was_queued: bool) -> Self {
        let (queued_ns, queued_segments) = if was_queued { (ns, segments) } else { (0.0, 0) };
        Self { ns, segments, queued_ns, queued_segments }
    }
}

impl std::ops::AddAssign for StreamTime {
    fn add_assign(&mut self, more: Self) {
        self.ns += more.ns;
        self.segments += more.segments;
        self.queued_ns += more.queued_ns;
        self.queued_segments += more.queued_segments;
    }
}

impl SpanTime {
    node_getters!();

    /// Elapsed stream time, idle gaps included, less that of the spans inside and the cost of events.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.time.ns as u64)
    }
}

/// The summed kernels, copies and fills that a span's entries launched themselves.
#[derive(Clone, Debug)]
pub struct KernelTime {
    pub(crate) node: Node,
    pub(crate) device: Option<&'static Identity>,
    pub(crate) kernel: Option<Arc<str>>,
    pub(crate) ns: u64,
}

impl KernelTime {
    /// The call path and the labels. In a replayed graph, the path goes on through the spans that were captured.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The span's name.
    pub fn name(&self) -> &str {
        self.node.path().name()
    }

    /// A field listed in [`Builder::attributes`](crate::Builder::attributes), of this span or of one around it.
    pub fn field(&self, name: &str) -> Option<&Value> {
        self.node.label(name)
    }

    /// The [id](crate::DeviceProperties::uuid) of the device that ran them, if that is known.
    pub fn device_id(&self) -> Option<&str> {
        self.device.map(|device| device.uuid.as_str())
    }

    /// The kernel's name, if the options ask for a series for each.
    pub fn kernel(&self) -> Option<&str> {
        self.kernel.as_deref()
    }

    /// Their time, without the gaps between them.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.ns)
    }
}
