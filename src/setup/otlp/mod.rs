//! An OTLP exporter. It runs on the SDK's reader thread, which no launching thread ever waits for.

mod client;
mod config;

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use opentelemetry::metrics::MeterProvider;
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::{Compression, MetricExporter, Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider, Temporality};

use self::config::{Config, Endpoint};
use super::variables::Variables;
use crate::link::lock;
use crate::profile::Process;
use crate::{Batch, Error, ErrorKind, Handle, Result};

pub(super) struct Exporter {
    provider: SdkMeterProvider,
    backend: Arc<Backend>,
}

struct Backend {
    endpoint: Endpoint,
    /// Why the last export failed, if it did.
    failure: Mutex<Option<String>>,
}

impl Exporter {
    /// `None` if the variables turn exporting off.
    pub(super) fn start(variables: &Variables) -> Result<Option<Self>> {
        let Some(config) = Config::parse(variables)? else { return Ok(None) };
        let mut builder = MetricExporter::builder()
            .with_temporality(config.temporality)
            .with_http()
            .with_http_client(client::build(&config)?)
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(config.endpoint.url.as_str())
            .with_headers(config.headers)
            .with_timeout(config.timeout);
        if config.gzip {
            builder = builder.with_compression(Compression::Gzip);
        }
        let inner = builder.build().map_err(|error| {
            Error::invalid_input(format!("cannot export to {}: {error}", config.endpoint)).with_source(error)
        })?;

        let backend = Arc::new(Backend { endpoint: config.endpoint, failure: Mutex::default() });
        let watched = Watched { inner, backend: Arc::clone(&backend) };
        let reader = PeriodicReader::builder(watched).with_interval(config.interval).build();
        let provider = SdkMeterProvider::builder().with_resource(resource()).with_reader(reader).build();
        Ok(Some(Self { provider, backend }))
    }

    pub(super) fn attach(&self, handle: &Handle) {
        let scope = InstrumentationScope::builder("tracing-cuda").with_version(env!("CARGO_PKG_VERSION"));
        let provider = self.provider.clone();
        handle.add_meter(provider.meter_with_scope(scope.build()));
        // The sink only holds the provider, so that exports last as long as the layer and not just the guard.
        handle.worker().add_sink(Box::new(move |_: &Batch| {
            let _held = &provider;
        }));
    }

    pub(super) fn flush(&self, timeout: Duration) -> Result<()> {
        // The SDK's flush has no deadline, so it gets a thread that can be left behind.
        let (provider, (done, wait)) = (self.provider.clone(), mpsc::channel());
        let thread = std::thread::Builder::new().spawn(move || done.send(provider.force_flush()));
        thread.map_err(|error| Error::io("cannot start a thread for the last export", error))?;

        let (kind, cause) = match (wait.recv_timeout(timeout), lock(&self.backend.failure).clone()) {
            (Ok(Ok(())), _) => return Ok(()),
            (Ok(Err(error)), failure) => (ErrorKind::Io, failure.unwrap_or(error.to_string())),
            (Err(_), failure) => (ErrorKind::TimedOut, failure.unwrap_or("it did not answer in time".into())),
        };
        Err(Error::new(kind, format!("the last metrics did not reach {}: {cause}", self.backend.endpoint)))
    }
}

/// What the `OTEL_*` variables say, and defaults for what tells processes apart. Two processes with one identity
/// would write to the same series, and their counters would not add up.
fn resource() -> Resource {
    let (given, process) = (Resource::builder().build(), Process::current());
    let host = process.host().unwrap_or("unknown").to_owned();
    let rank = process.rank().map(|rank| format!("rank{rank}-")).unwrap_or_default();
    // Containers can share both a host name and a process id.
    let id = format!("{rank}{host}-{}-{:08x}", std::process::id(), fastrand::u32(..));
    Resource::builder_empty()
        .with_attributes([KeyValue::new("service.instance.id", id), KeyValue::new("host.name", host)])
        .with_attributes(given.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone())))
        .build()
}

/// Logs when the backend goes away and when it comes back, once each.
struct Watched {
    inner: MetricExporter,
    backend: Arc<Backend>,
}

impl PushMetricExporter for Watched {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let result = self.inner.export(metrics).await;
        let failure = result.as_ref().err().map(|error| match error {
            OTelSdkError::InternalFailure(cause) => cause.clone(),
            other => other.to_string(),
        });
        let before = std::mem::replace(&mut *lock(&self.backend.failure), failure.clone());
        let endpoint = &self.backend.endpoint;
        match (before, failure) {
            (None, Some(cause)) => tracing::warn!("GPU metrics are not reaching {endpoint}: {cause}"),
            (Some(_), None) => tracing::info!("GPU metrics are reaching {endpoint} again"),
            _ => {}
        }
        result
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.inner.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.inner.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.inner.temporality()
    }
}
