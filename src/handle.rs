//! The program's hold on a running layer.

mod exports;
#[cfg(feature = "serve")]
mod listening;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) use self::exports::ExportOptions;
use self::exports::Exports;
#[cfg(feature = "serve")]
pub(crate) use self::listening::Listening;
use crate::profile::Coverage;
use crate::running::RunningLayer;
use crate::shared::Shared;
use crate::slow::{SlowLog, SlowStepSink, SlowSteps};
use crate::worker::{Collected, Worker};
use crate::{MemoryReport, Profile, RecordOptions, Recording, Result, Status};

/// Records, inspects and switches a layer, from any thread. Clones are cheap.
#[derive(Clone)]
pub struct Handle(Arc<HandleParts>);

struct HandleParts {
    worker: Arc<RunningLayer>,
    has_nvtx_tool: bool,
    exports: Exports,
    slow_log: SlowLog,
}

impl Handle {
    pub(crate) fn new(running: RunningLayer, has_nvtx_tool: bool) -> Self {
        let exports = Exports::new(Arc::clone(&running.worker));
        let slow_log = SlowLog::default();
        running.add_sink(Box::new(SlowStepSink::new(slow_log.clone())));
        Self(Arc::new(HandleParts { worker: Arc::new(running), has_nvtx_tool, exports, slow_log }))
    }

    pub(crate) fn worker(&self) -> &Worker {
        &self.0.worker
    }

    pub(crate) fn exports(&self) -> &Exports {
        &self.0.exports
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.worker.shared
    }

    /// Starts timing and keeping every entry, on all threads, whatever the budget. Up to 16 recordings may overlap.
    pub fn record(&self) -> Recording {
        Recording::start(&self.0.worker, &RecordOptions::new())
    }

    /// Starts a recording with a schedule, kernels or both.
    ///
    /// # Errors
    /// If the schedule has no active step, if another scheduled recording is running, or if 16 recordings are.
    pub fn record_with(&self, options: RecordOptions) -> Result<Recording> {
        Recording::try_start(&self.0.worker, &options)
    }

    /// Starts a recording that also has the kernels, copies and fills of each entry, from CUPTI. If that cannot be
    /// used, the profile's footer says why. It is short for [`RecordOptions::kernels`].
    #[cfg(feature = "cupti")]
    pub fn record_kernels(&self, options: crate::cupti::Options) -> Recording {
        Recording::start(&self.0.worker, &RecordOptions::new().kernels(options))
    }

    /// Waits until every entry that has exited so far has finished on the GPU and reached the metrics and sinks.
    /// Returns whether that happened within `timeout`. Call it before the program exits, or destroys or resets a context.
    pub fn flush(&self, timeout: Duration) -> bool {
        crate::layer::send_own_counts(self.shared());
        self.worker().flush(timeout)
    }

    /// What is on, what has been timed and, if nothing has, why. It never waits for the GPU or the driver.
    pub fn status(&self) -> Status {
        Status::new(&self.0.worker, self.0.has_nvtx_tool, self.exports().describe())
    }

    /// What holds the GPU's memory, what is growing, and where the peak was. It waits for no GPU work, and at most half a
    /// second for the driver.
    ///
    /// ```
    /// let (layer, gpu) = tracing_cuda::builder().build();
    /// println!("{}", gpu.memory());
    /// ```
    pub fn memory(&self) -> MemoryReport {
        self.0.worker.memory.report()
    }

    /// Switches the layer on or off. While it is off, new entries get no NVTX range and are neither timed, counted
    /// nor recorded. Those already entered finish as usual.
    pub fn set_enabled(&self, enabled: bool) {
        self.shared().enabled.store(enabled, Relaxed);
    }

    /// The metrics in Prometheus's text format, to serve or to append to a page that the program already serves.
    /// It needs [`Builder::prometheus`](crate::Builder::prometheus); without that it is a comment that says so.
    ///
    /// It waits for neither the GPU nor the worker, and no launching thread waits for it.
    ///
    /// ```
    /// let (layer, gpu) = tracing_cuda::builder().prometheus().build();
    /// # let own_metrics = String::new();
    /// let page = own_metrics + &gpu.prometheus_text();
    /// assert!(page.contains("gpu_layer_pending 0"));
    /// ```
    pub fn prometheus_text(&self) -> String {
        match self.exports().read_page() {
            Some(page) => page.to_string(),
            None => "# No GPU metrics: call Builder::prometheus, in this process.\n".into(),
        }
    }

    /// Exports metrics through `meter` from now on, as [`Builder::meter`](crate::Builder::meter) does from the start.
    #[cfg(feature = "opentelemetry")]
    pub fn add_meter(&self, meter: opentelemetry::metrics::Meter) {
        self.exports().add_meter(&meter);
    }

    /// Where the [endpoints](crate::Builder::listen) are served, if they are.
    #[cfg(feature = "serve")]
    pub fn listen_address(&self) -> Option<std::net::SocketAddr> {
        self.exports().listen_address()
    }

    /// The steps of the last day that took far longer than usual, and what made each slow. They are always kept.
    ///
    /// It does not wait for the GPU, and no launching thread waits for it.
    pub fn slow_steps(&self) -> SlowSteps {
        // In a forked child the steps are the parent's, and their lock may be held for ever.
        if self.shared().origin.is_forked() {
            return SlowSteps::default();
        }
        self.0.slow_log.read(crate::clock::now())
    }

    /// The steps that the [flight recorder](crate::Builder::flight_recorder) holds now. Under sampling, each was
    /// timed at its ends, and some of its entries in between. Of their text fields, only those that the builder lists are kept.
    pub fn flight_record(&self) -> Profile {
        let mut notes = self.status().problems().to_vec();
        let collected =
            self.worker().tracker().and_then(|tracker| Some(tracker.flight_recorder()?.collected()));
        notes.push(match collected {
            Some(_) => {
                "These are the last and the slowest steps. Only the entries that were timed are in them."
                    .into()
            }
            None => "The flight recorder is off: turn it on with Builder::flight_recorder.".into(),
        });
        let Collected { entries, open, over_limit, .. } = collected.unwrap_or_default();
        Profile::recorded(entries, Coverage { open, over_limit, notes, ..Coverage::default() })
    }
}

/// For what must not keep the layer alive.
#[cfg(feature = "serve")]
pub(crate) struct WeakHandle(std::sync::Weak<HandleParts>);

#[cfg(feature = "serve")]
impl WeakHandle {
    pub(crate) fn new(handle: &Handle) -> Self {
        Self(Arc::downgrade(&handle.0))
    }

    pub(crate) fn upgrade(&self) -> Option<Handle> {
        self.0.upgrade().map(Handle)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("enabled", &self.shared().is_on()).finish_non_exhaustive()
    }
}
