//! Joins the exporters to a layer, and keeps what the status says of each.

use std::sync::{Mutex, OnceLock};

#[cfg(feature = "serve")]
use super::serve;
use crate::export::{Backend, Delivery, Meters, Page};
use crate::shared::lock;
use crate::{Builder, Handle};

/// The exporters that a builder was asked for.
#[derive(Default)]
pub(crate) struct Options {
    has_page: bool,
    #[cfg(feature = "opentelemetry")]
    meter: Option<opentelemetry::metrics::Meter>,
    #[cfg(feature = "metrics")]
    uses_facade: bool,
    #[cfg(feature = "serve")]
    pub(super) serve: serve::Options,
}

/// The exporters of a running layer.
#[derive(Default)]
pub(crate) struct Exports {
    deliveries: Mutex<Vec<Delivery>>,
    page: OnceLock<(Page, Delivery)>,
    #[cfg(feature = "serve")]
    pub(super) server: OnceLock<Result<serve::Server, String>>,
}

impl Builder {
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
}

impl Options {
    pub(crate) fn start(self, handle: &Handle) {
        if self.has_page {
            let advice = "serve Handle::prometheus_text(), or scrape /metrics if the layer listens";
            let (page, delivery) = (Page::new(), Delivery::new("a reader of the Prometheus page", advice));
            handle.export_to(page.clone(), delivery.clone());
            handle.exports().page.get_or_init(|| (page, delivery));
        }
        #[cfg(feature = "opentelemetry")]
        if let Some(meter) = self.meter {
            handle.add_meter(meter);
        }
        #[cfg(feature = "metrics")]
        if self.uses_facade {
            let facade = crate::export::Facade::new();
            let delivery = facade.delivery.clone();
            handle.export_to(facade, delivery);
        }
        #[cfg(feature = "serve")]
        if let Err(error) = self.serve.start(handle) {
            super::guard::warn(error);
        }
    }
}

impl Handle {
    /// The metrics in Prometheus's text format, to serve or to append to a page that the program already serves.
    /// It needs [`Builder::prometheus`]; without that it is a comment that says so.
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
        match self.read_page() {
            Some(page) => page.to_string(),
            None => "# No GPU metrics: call Builder::prometheus, in this process.\n".into(),
        }
    }

    /// `None` also in a forked child, where the figures are the parent's.
    pub(super) fn read_page(&self) -> Option<Page> {
        let (page, delivery) = self.exports().page.get().filter(|_| !self.shared().origin.is_forked())?;
        delivery.received();
        Some(page.clone())
    }

    /// Exports metrics through `meter` from now on, as [`Builder::meter`] does from the start.
    #[cfg(feature = "opentelemetry")]
    pub fn add_meter(&self, meter: opentelemetry::metrics::Meter) {
        let advice = "its provider needs a reader, which collects once a minute by default, and a meter that was \
                      taken from the global provider before that was set has none";
        let delivery = Delivery::new("the meter's reader", advice);
        self.export_to_meter(&meter, delivery.clone(), move || delivery.received());
    }

    #[cfg(feature = "opentelemetry")]
    pub(super) fn export_to_meter(
        &self,
        meter: &opentelemetry::metrics::Meter,
        delivery: Delivery,
        on_collection: impl Fn() + Send + Sync + 'static,
    ) {
        /// A collection gives the worker this long to pass on what the GPU has finished, so that the one made at
        /// shutdown has the last samples.
        const SETTLE: std::time::Duration = std::time::Duration::from_millis(100);

        let handle = crate::handle::WeakHandle::new(self);
        let before_collection = move || {
            on_collection();
            if let Some(handle) = handle.upgrade() {
                let now = crate::clock::now();
                handle.worker().wait(SETTLE, |progress| progress.passed_at > now);
            }
        };
        self.export_to(crate::export::Otel::new(meter, before_collection), delivery);
    }

    fn export_to(&self, backend: impl Backend, delivery: Delivery) {
        self.worker().add_sink(Box::new(Meters::new(backend, &self.shared().settings.attributes)));
        lock(&self.exports().deliveries).push(delivery);
    }

    /// Lines for the status. A forked child has no exporters, and their locks may be held for ever.
    pub(crate) fn describe_exports(&self) -> Vec<String> {
        let none = Exports::default();
        let exports = if self.shared().origin.is_forked() { &none } else { self.exports() };
        let mut lines = Vec::from_iter(lock(&exports.deliveries).iter().map(|it| format!("Metrics: {it}")));
        if lines.is_empty() {
            lines.push("Metrics: not exported; see Builder::prometheus, listen and meter".into());
        }
        #[cfg(feature = "serve")]
        lines.extend(exports.server.get().map(|server| match server {
            Ok(server) => format!("Endpoints: {}", server.describe()),
            Err(error) => format!("Endpoints: {error}"),
        }));
        lines
    }
}
