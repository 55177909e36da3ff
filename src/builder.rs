//! Sets up a layer and joins its parts.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tracing_subscriber::filter::Targets;

use crate::export::usable_attributes;
use crate::nvtx::{self, Annotator};
use crate::settings::Settings;
use crate::setup::ExportOptions;
use crate::shared::Shared;
use crate::worker::{IncidentLog, Worker};
use crate::{Batch, Budget, CudaLayer, Handle, Incident, Sink, Stream};

/// Starts setting up a layer.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// let (layer, gpu) = tracing_cuda::builder().build();
/// tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
/// println!("{}", gpu.status());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn builder() -> Builder {
    Builder::default()
}

/// The settings of a layer. [`builder`] makes one.
#[derive(Default)]
#[must_use]
pub struct Builder {
    pub(crate) settings: Settings,
    pub(crate) starts_off: bool,
    nvtx: nvtx::Options,
    sinks: Vec<Box<dyn Sink>>,
    pub(crate) exports: ExportOptions,
    #[cfg(feature = "otel-spans")]
    pub(crate) traces: crate::traces::Config,
}

impl Builder {
    /// Adds a sink, which receives the same samples as the metrics.
    pub fn sink(mut self, sink: impl Sink) -> Self {
        self.sinks.push(Box::new(sink));
        self
    }

    /// Makes these span fields attributes of the metrics. Each keeps its first 64 values; later ones become
    /// `(other)`. A field belongs to its own span: children do not inherit it. One whose label is taken,
    /// such as `span.name` or `le`, is left out, and one that would replace the process's identity, such as `job`
    /// or `instance`, gets `exported_` before its name.
    pub fn attributes(mut self, fields: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.attributes = usable_attributes(fields.into_iter().map(Into::into));
        self
    }

    /// Sums this span field, such as `tokens`, as `gpu.span.work`. The sum is exact, and entries of different
    /// sizes are sampled apart.
    pub fn work_field(mut self, field: impl Into<String>) -> Self {
        self.settings.work_field = Some(field.into());
        self
    }

    /// Hides from this layer the spans that `targets` does not enable. Other layers still see them.
    pub fn filter(mut self, targets: Targets) -> Self {
        self.settings.filter = Some(targets);
        self
    }

    /// Keeps CUPTI on, so that every recording has kernels and the metrics have `gpu.span.kernel_time`.
    /// That slows a host-bound model by 20 to 40%. [`Options::sampled`](crate::cupti::Options::sampled) estimates the
    /// metric within the budget instead.
    #[cfg(feature = "cupti")]
    pub fn kernels(mut self, options: crate::cupti::Options) -> Self {
        self.settings.kernels = Some(options);
        self
    }

    /// The stream of threads that have a CUDA context and have bound none.
    pub fn default_stream(mut self, stream: Stream) -> Self {
        self.settings.default_stream = Some(stream);
        self
    }

    /// The ceiling on what timing may cost outside a recording. The default is 1%.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.settings.budget = budget;
        self
    }

    /// Makes the spans with these names the steps, wherever they are nested, in place of the outermost entries.
    pub fn steps(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.steps = names.into_iter().map(Into::into).collect();
        self
    }

    /// Whether the layer starts switched on, as it does by default. See [`Handle::set_enabled`].
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.starts_off = !enabled;
        self
    }

    /// Whether span boundaries within 600 ns of each other share one event, as they do by default.
    ///
    /// No launch fits in that time, but a `cuStreamWaitEvent` made outside this crate does, and so does another
    /// thread's launch on the same stream. Their time can then go to the neighbouring span.
    pub fn share_events(mut self, share: bool) -> Self {
        self.settings.share_events = share;
        self
    }

    /// A debug mode that times every entry and **waits for the GPU** at each enter and exit, so that a fault or a
    /// hang names the one guilty span. It is slow, and its times include the waits.
    pub fn synchronize(mut self, synchronize: bool) -> Self {
        self.settings.synchronize = synchronize;
        self
    }

    /// How long a stream may make no progress before that is reported. The default is 30 seconds.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.settings.stall_timeout = timeout;
        self
    }

    /// Calls `report` on the worker's thread for each fault and stall. They are logged through `tracing` too.
    pub fn on_incident(self, mut report: impl FnMut(&Incident) + Send + 'static) -> Self {
        self.sink(move |batch: &Batch| batch.incidents().iter().for_each(&mut report))
    }

    /// Keeps the `last` timed steps and the `slowest` ones, up to 4,096 of each and 32 MiB in all, for
    /// [`Handle::flight_record`].
    pub fn flight_recorder(mut self, last: usize, slowest: usize) -> Self {
        self.settings.flight_recorder = Some((last, slowest));
        self
    }

    /// The memory that one recording's entries may take. The default, 128 MiB, holds about a million.
    pub fn recording_limit(mut self, bytes: usize) -> Self {
        self.settings.recording_limit = bytes;
        self
    }

    /// What to send to an NVTX tool such as Nsight Systems.
    pub fn nvtx(mut self, options: nvtx::Options) -> Self {
        self.nvtx = options;
        self
    }

    /// Makes the layer and starts its worker thread. This makes no CUDA call.
    ///
    /// The handle may be dropped: the layer and its metrics go on without it.
    pub fn build(self) -> (CudaLayer, Handle) {
        let (shared, new_threads) = Shared::new(self.settings, !self.starts_off);
        let worker = Worker::start(Arc::clone(&shared), new_threads);
        let dispatch = Arc::new(OnceLock::new());
        worker.add_sink(Box::new(IncidentLog(Arc::clone(&dispatch))));
        for sink in self.sinks {
            worker.add_sink(sink);
        }

        let nvtx = Annotator::new(self.nvtx);
        let handle = Handle::new(worker, nvtx.is_attached());
        self.exports.start(&handle);
        let layer = CudaLayer {
            #[cfg(feature = "otel-spans")]
            traces: self.traces.build(&shared).map(|(linker, sink)| {
                handle.worker().add_sink(sink);
                linker
            }),
            #[cfg(feature = "cupti")]
            kernels: Arc::clone(&handle.worker().kernels),
            shared,
            nvtx,
            dispatch,
            handle: Box::new(handle.clone()),
        };
        (layer, handle)
    }
}

#[cfg(feature = "otel-spans")]
impl Builder {
    /// Adds timed entries to distributed traces, as spans with the GPU's start and end.
    ///
    /// Each goes under the nearest span entered on its thread that `tracing-opentelemetry` has put in a trace, if
    /// that trace is sampled. Take `tracer` from the same provider as that layer's.
    pub fn gpu_spans<T>(mut self, tracer: T) -> Self
    where
        T: opentelemetry::trace::Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static,
    {
        self.traces.tracer = Some(opentelemetry::global::BoxedTracer::new(Box::new(tracer)));
        self
    }

    /// How deep [GPU spans](Self::gpu_spans) nest under a host span, up to 64, and how many one thread adds to one
    /// trace. The defaults are 3 and 256.
    pub fn gpu_span_limits(mut self, depth: u32, per_trace: u32) -> Self {
        self.traces.limits = crate::traces::Limits { depth: depth.min(64), per_trace };
        self
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
