//! Sets up a layer and joins its parts.

use std::ffi::OsString;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tracing_subscriber::filter::Targets;

use crate::export::usable_attributes;
use crate::handle::ExportOptions;
use crate::nvtx::{self, Annotator};
use crate::running::RunningLayer;
use crate::settings::Settings;
use crate::setup::{Guard, ProfileFile, Variables, environment};
use crate::shared::{Observer, Shared};
use crate::worker::{Log, Worker};
use crate::{Batch, Budget, CudaLayer, Handle, Incident, RecordOptions, Result, Sink, Stream};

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
    settings: Settings,
    starts_off: bool,
    nvtx: nvtx::Options,
    sinks: Vec<Box<dyn Sink>>,
    exports: ExportOptions,
    #[cfg(feature = "serve")]
    serve: crate::setup::ServeOptions,
    #[cfg(feature = "otel-spans")]
    traces: crate::traces::Config,
}

impl Builder {
    /// Adds a sink, which receives the same samples as the metrics.
    pub fn sink(mut self, sink: impl Sink) -> Self {
        self.sinks.push(Box::new(sink));
        self
    }

    /// Makes these span fields attributes of the metrics. Every span inside the one that has a field inherits it.
    /// Each field keeps its first 1,000 values, and later ones become `(other)`. A field whose label is taken,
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
    ///
    /// An outermost span that has never exited may be a loop that waits for requests, so it is reported only if its stream
    /// has unfinished work. On a default stream, the layer can tell that only while no other thread uses the GPU. Name the
    /// span in [`Self::steps`] to have any silence in it reported.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.settings.stall_timeout = timeout;
        self
    }

    /// Calls `report` on the worker's thread for each fault and stall. They are logged through `tracing` too.
    pub fn on_incident(self, mut report: impl FnMut(&Incident) + Send + 'static) -> Self {
        self.sink(move |batch: &Batch| batch.incidents().iter().for_each(&mut report))
    }

    /// Keeps the `last` timed steps and the `slowest` ones, up to 4,096 of each and 32 MiB in all, for
    /// [`Handle::flight_record`]. The slowest are the worst of the last day by the rule of [`SlowSteps`](crate::SlowSteps).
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

    /// Keeps the metrics for [`Handle::prometheus_text`].
    pub fn prometheus(mut self) -> Self {
        self.exports.has_page = true;
        self
    }

    /// Exports metrics through `meter`. [`Handle::add_meter`] does so later.
    ///
    /// A meter taken from OpenTelemetry's global provider before that was set never exports anything.
    #[cfg(feature = "opentelemetry")]
    pub fn meter(mut self, meter: opentelemetry::metrics::Meter) -> Self {
        self.exports.meter = Some(meter);
        self
    }

    /// Exports metrics to the global recorder of the `metrics` crate, version 0.25. Install that first, or it misses
    /// the earlier samples and help texts. [`duration_buckets`](crate::duration_buckets) are the bounds to give it.
    ///
    /// That crate's counters are whole numbers, so sums of time and work pass through it as gauges that only rise.
    /// Replace `_total gauge` by `_total counter` in the exporter's page to give them their true type.
    #[cfg(feature = "metrics")]
    pub fn metrics(mut self) -> Self {
        self.exports.uses_facade = true;
        self
    }

    /// Serves `GET /metrics`, `/status` and `/flight`, and `POST /profile`, for as long as the layer lives.
    ///
    /// `address` is `PORT`, which is on loopback, or `HOST:PORT`. With `+rank` after it, the process's rank is added
    /// to the port. Port 0 takes any free one. `TRACING_CUDA_LISTEN` overrides it.
    ///
    /// This turns on [`prometheus`](Self::prometheus), and a [flight recorder](Self::flight_recorder) of the last 16
    /// steps and the 16 slowest unless you set another. If the address cannot be used,
    /// [`build_from_env`](Self::build_from_env) returns the error; [`build`](Self::build) prints it and goes on.
    ///
    /// ```
    /// let (layer, gpu) = tracing_cuda::builder().listen("0").build();
    /// assert!(gpu.listen_address().unwrap().ip().is_loopback());
    /// ```
    #[cfg(feature = "serve")]
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.serve.address = Some(address.into());
        self.settings.flight_recorder.get_or_insert((16, 16));
        self.prometheus()
    }

    /// Whether an address other than loopback serves more than `/metrics`. There is no authentication: whoever can
    /// connect can then slow the program with a recording, and read the values of all span fields.
    #[cfg(feature = "serve")]
    pub fn expose_profiles(mut self, expose: bool) -> Self {
        self.serve.exposes_profiles = expose;
        self
    }

    /// Adds timed entries to distributed traces, as spans with the GPU's start and end.
    ///
    /// Each goes under the nearest span entered on its thread that `tracing-opentelemetry` has put in a trace, if
    /// that trace is sampled. Take `tracer` from the same provider as that layer's.
    #[cfg(feature = "otel-spans")]
    pub fn gpu_spans<T>(mut self, tracer: T) -> Self
    where
        T: opentelemetry::trace::Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static,
    {
        self.traces.tracer = Some(opentelemetry::global::BoxedTracer::new(Box::new(tracer)));
        self
    }

    /// How deep [GPU spans](Self::gpu_spans) nest under a host span, up to 64, and how many one thread adds to one
    /// trace. The defaults are 3 and 256.
    #[cfg(feature = "otel-spans")]
    pub fn gpu_span_limits(mut self, depth: u32, per_trace: u32) -> Self {
        self.traces.limits = crate::traces::Limits { depth: depth.min(64), per_trace };
        self
    }

    /// Makes the layer and starts its worker thread. This makes no CUDA call.
    ///
    /// The handle may be dropped: the layer and its metrics go on without it.
    pub fn build(self) -> (CudaLayer, Handle) {
        let (shared, new_threads) = Shared::new(self.settings, !self.starts_off);
        let dispatch = Arc::new(OnceLock::new());
        let memory = crate::memory::MemoryObserver::new(&shared, &dispatch);
        #[allow(unused_mut, reason = "only some features add to these")]
        let (mut observers, mut sinks) = (vec![Arc::clone(&memory) as Arc<dyn Observer>], self.sinks);
        #[cfg(feature = "cupti")]
        let kernels = crate::kernels::Kernels::new(&shared);
        #[cfg(feature = "cupti")]
        observers.push(Arc::clone(&kernels) as _);
        #[cfg(feature = "otel-spans")]
        if let Some((linker, sink)) = self.traces.build(&shared, &dispatch) {
            observers.push(Arc::new(linker));
            sinks.push(sink);
        }
        let worker = Worker::start(Arc::clone(&shared), new_threads, observers.clone());
        memory.worker.get_or_init(|| Arc::downgrade(&worker));
        worker.add_sink(Box::new(Log::new(Arc::clone(&dispatch))));
        for sink in sinks {
            worker.add_sink(sink);
        }

        let nvtx = Annotator::new(self.nvtx);
        let running = RunningLayer {
            worker,
            memory,
            #[cfg(feature = "cupti")]
            kernels,
        };
        let handle = Handle::new(running, nvtx.is_attached());
        handle.exports().start(self.exports);
        #[cfg(feature = "serve")]
        if let Err(error) = self.serve.start(&handle) {
            crate::setup::warn(error);
        }
        let layer = CudaLayer { shared, nvtx, observers, dispatch, handle: Box::new(handle.clone()) };
        (layer, handle)
    }

    /// Builds the layer with the [`TRACING_CUDA_*` variables](crate::setup) applied on top of the builder's settings.
    ///
    /// ```
    /// use tracing_subscriber::prelude::*;
    ///
    /// let (layer, gpu) = tracing_cuda::builder().build_from_env()?;
    /// tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    /// println!("{}", gpu.status());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If a value is not allowed. The error names the variable, the value and what is allowed. Also if the
    /// address to listen on cannot be used.
    pub fn build_from_env(self) -> Result<(CudaLayer, Guard)> {
        self.build_from_vars(std::env::vars_os())
    }

    /// Like [`build_from_env`](Self::build_from_env), with names and values from elsewhere, such as a file.
    pub fn build_from_vars(
        self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<(CudaLayer, Guard)> {
        self.build_with(&Variables::new(variables))
    }

    /// Like [`build_from_env`](Self::build_from_env), and pushes the metrics over OTLP/HTTP as the standard
    /// `OTEL_*` variables say. It needs no async runtime, and may be called inside one.
    ///
    /// ```no_run
    /// use tracing_subscriber::prelude::*;
    ///
    /// let (layer, _guard) = tracing_cuda::builder().build_with_otlp()?;
    /// tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If a value is not allowed or asks for what is not supported, such as gRPC. A backend that is down is no
    /// error: that is logged, and the next export that succeeds makes the totals right.
    #[cfg(feature = "otlp")]
    pub fn build_with_otlp(self) -> Result<(CudaLayer, Guard)> {
        let variables = Variables::new(std::env::vars_os());
        let exporter = crate::setup::OtlpExporter::start(&variables)?;
        let (layer, guard) = self.build_with(&variables)?;
        Ok((layer, guard.with_exporter(exporter)))
    }

    fn build_with(mut self, variables: &Variables) -> Result<(CudaLayer, Guard)> {
        environment::warn_of_unused(variables)?;
        self = self.apply(variables)?;
        let (file, options) = (environment::profile(variables)?, self.record_options(variables)?);
        // `build` would only print the error of an address that cannot be used.
        #[cfg(feature = "serve")]
        let endpoints = std::mem::take(&mut self.serve);
        let (layer, handle) = self.build();
        #[cfg(feature = "serve")]
        endpoints.start(&handle)?;
        let profile = file.map(|file| ProfileFile::start(handle.record_with(options)?, file)).transpose()?;
        Ok((layer, Guard::new(handle, profile)))
    }

    /// Overrides each setting whose variable is set.
    fn apply(mut self, variables: &Variables) -> Result<Self> {
        if let Some(enabled) = environment::enabled(variables)? {
            self = self.enabled(enabled);
        }
        if let Some(budget) = environment::budget(variables)? {
            self = self.budget(budget);
        }
        if let Some(stream) = environment::default_stream(variables)? {
            self.settings.default_stream = stream;
        }
        if let Some(filter) = environment::filter(variables)? {
            self = self.filter(filter);
        }
        if let Some(fields) = environment::attributes(variables)? {
            self = self.attributes(fields);
        }
        #[cfg(feature = "cupti")]
        if let Some(mode) = environment::kernels(variables)? {
            use environment::KernelMode::*;
            let options = self.settings.kernels.clone().unwrap_or_default();
            match mode {
                Off => self.settings.kernels = None,
                Profile => {}
                Sampled | Always => self = self.kernels(options.sampled(mode == Sampled)),
            }
        }
        #[cfg(feature = "serve")]
        if let Some(address) = environment::listen(variables)? {
            self = self.listen(address.to_string());
        }
        #[cfg(feature = "serve")]
        if let Some(expose) = environment::expose_profiles(variables)? {
            self = self.expose_profiles(expose);
        }
        Ok(self)
    }

    /// What the recording of `TRACING_CUDA_PROFILE` keeps.
    fn record_options(&self, variables: &Variables) -> Result<RecordOptions> {
        let mut options = RecordOptions::new();
        if let Some(schedule) = environment::schedule(variables)? {
            options = options.schedule(schedule);
        }
        #[cfg(feature = "cupti")]
        if environment::kernels(variables)? == Some(environment::KernelMode::Profile) {
            options = options.kernels(self.settings.kernels.clone().unwrap_or_default());
        }
        Ok(options)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
