//! Joins the exporters to a layer, and keeps what the status says of each.

use std::sync::{Arc, Mutex, OnceLock};

#[cfg(feature = "serve")]
use super::listening::Listening;
use crate::export::{Backend, Delivery, Meters, Page};
use crate::shared::lock;
use crate::worker::Worker;

/// The exporters that a builder was asked for.
#[derive(Default)]
pub(crate) struct ExportOptions {
    pub(crate) has_page: bool,
    #[cfg(feature = "opentelemetry")]
    pub(crate) meter: Option<opentelemetry::metrics::Meter>,
    #[cfg(feature = "metrics")]
    pub(crate) uses_facade: bool,
}

/// The exporters of a running layer.
pub(crate) struct Exports {
    worker: Arc<Worker>,
    deliveries: Mutex<Vec<Delivery>>,
    page: OnceLock<(Page, Delivery)>,
    /// The endpoints, or why they could not be served.
    #[cfg(feature = "serve")]
    pub(crate) server: OnceLock<Result<Listening, String>>,
}

impl Exports {
    pub(crate) fn new(worker: Arc<Worker>) -> Self {
        Self {
            worker,
            deliveries: Mutex::default(),
            page: OnceLock::new(),
            #[cfg(feature = "serve")]
            server: OnceLock::new(),
        }
    }

    pub(crate) fn start(&self, options: ExportOptions) {
        if options.has_page {
            let advice = "serve Handle::prometheus_text(), or scrape /metrics if the layer listens";
            let (page, delivery) = (Page::new(), Delivery::new("a reader of the Prometheus page", advice));
            self.export_to(page.clone(), delivery.clone());
            self.page.get_or_init(|| (page, delivery));
        }
        #[cfg(feature = "opentelemetry")]
        if let Some(meter) = options.meter {
            self.add_meter(&meter);
        }
        #[cfg(feature = "metrics")]
        if options.uses_facade {
            let facade = crate::export::Facade::new();
            let delivery = facade.delivery.clone();
            self.export_to(facade, delivery);
        }
    }

    /// `None` if there is no page, and in a forked child, where its figures are the parent's.
    pub(crate) fn read_page(&self) -> Option<Page> {
        if self.worker.shared.origin.is_forked() {
            return None;
        }
        let (page, delivery) = self.page.get()?;
        delivery.received();
        Some(page.clone())
    }

    #[cfg(feature = "opentelemetry")]
    pub(crate) fn add_meter(&self, meter: &opentelemetry::metrics::Meter) {
        let advice = "its provider needs a reader, which collects once a minute by default, and a meter that was \
                      taken from the global provider before that was set has none";
        let delivery = Delivery::new("the meter's reader", advice);
        let max_series = crate::export::Otel::DEFAULT_MAX_SERIES;
        self.export_to_meter(meter, max_series, delivery.clone(), move || delivery.received());
    }

    #[cfg(feature = "opentelemetry")]
    pub(crate) fn export_to_meter(
        &self,
        meter: &opentelemetry::metrics::Meter,
        max_series: usize,
        delivery: Delivery,
        on_collection: impl Fn() + Send + Sync + 'static,
    ) {
        /// A collection gives the worker this long to pass on what the GPU has finished, so that the collection at
        /// shutdown has the last samples.
        const SETTLE: std::time::Duration = std::time::Duration::from_millis(100);

        let worker = Arc::downgrade(&self.worker);
        let before_collection = move || {
            on_collection();
            if let Some(worker) = worker.upgrade() {
                let now = crate::clock::now();
                worker.wait(SETTLE, |progress| progress.passed_at > now);
            }
        };
        self.export_to(crate::export::Otel::new(meter, max_series, before_collection), delivery);
    }

    fn export_to(&self, backend: impl Backend, delivery: Delivery) {
        self.worker.add_sink(Box::new(Meters::new(backend)));
        lock(&self.deliveries).push(delivery);
    }

    #[cfg(feature = "serve")]
    pub(crate) fn listen_address(&self) -> Option<std::net::SocketAddr> {
        Some(self.server.get()?.as_ref().ok()?.address)
    }

    /// Lines for the status.
    pub(crate) fn describe(&self) -> Vec<String> {
        let not_exported = || "Metrics: not exported; see Builder::prometheus, listen and meter".to_owned();
        // A forked child has no exporters, and their locks may be held for ever.
        if self.worker.shared.origin.is_forked() {
            return vec![not_exported()];
        }
        let mut lines = Vec::from_iter(lock(&self.deliveries).iter().map(|it| format!("Metrics: {it}")));
        if lines.is_empty() {
            lines.push(not_exported());
        }
        #[cfg(feature = "serve")]
        lines.extend(self.server.get().map(|server| match server {
            Ok(listening) => format!("Endpoints: {listening}"),
            Err(error) => format!("Endpoints: {error}"),
        }));
        lines
    }
}
