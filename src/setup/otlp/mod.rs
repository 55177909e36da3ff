//! An OTLP exporter. It runs on the SDK's reader thread, which no launching thread ever waits for.

mod client;
mod config;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use opentelemetry::metrics::MeterProvider;
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::{Compression, MetricExporter, Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{
    Instrument, InstrumentKind, PeriodicReader, SdkMeterProvider, Stream, Temporality,
};
use opentelemetry_sdk::resource::{SdkProvidedResourceDetector, TelemetryResourceDetector};

use self::client::OtlpClient;
use self::config::{Endpoint, OtlpConfig};
use super::variables::{Variables, items};
use crate::export::Delivery;
use crate::profile::Process;
use crate::shared::lock;
use crate::{Batch, Error, ErrorKind, Handle, Result};

/// How many series a counter may have. The SDK's default is too few for 1,000 values of a field on several spans.
const MAX_COUNTER_SERIES: usize = 32_000;

pub(crate) struct OtlpExporter {
    provider: SdkMeterProvider,
    endpoint: Endpoint,
    delivery: Delivery,
}

impl OtlpExporter {
    /// `None` if the variables turn exporting off.
    pub(crate) fn start(variables: &Variables) -> Result<Option<Self>> {
        let Some(config) = OtlpConfig::parse(variables)? else { return Ok(None) };
        let (resource, client) = (resource(variables)?, Arc::new(OtlpClient::new(&config)?));
        let mut builder = MetricExporter::builder()
            .with_temporality(config.temporality)
            .with_http()
            .with_shared_http_client(Arc::clone(&client) as _)
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(config.endpoint.url.as_str())
            .with_headers(config.headers)
            .with_timeout(config.timeout);
        if config.gzip {
            builder = builder.with_compression(Compression::Gzip);
        }
        let inner = builder.build().map_err(|error| {
            Error::invalid_input(format!("cannot export to {}: {error}", config.endpoint))
        })?;

        let waiting = format!("the first export comes {:?} after the start", config.interval);
        let (endpoint, delivery) =
            (config.endpoint.clone(), Delivery::new(config.endpoint.to_string(), waiting));
        let watched =
            WatchedExporter { inner, client, endpoint: config.endpoint, delivery: delivery.clone() };
        let reader = PeriodicReader::builder(watched).with_interval(config.interval).build();
        let large_counters = |instrument: &Instrument| match instrument.kind() {
            InstrumentKind::Counter if !instrument.name().starts_with("gpu.layer.") => {
                Stream::builder().with_cardinality_limit(MAX_COUNTER_SERIES).build().ok()
            }
            _ => None,
        };
        let provider = SdkMeterProvider::builder()
            .with_resource(resource)
            .with_reader(reader)
            .with_view(large_counters)
            .build();
        Ok(Some(Self { provider, endpoint, delivery }))
    }

    pub(super) fn attach(&self, handle: &Handle) {
        let scope = InstrumentationScope::builder("tracing-cuda").with_version(env!("CARGO_PKG_VERSION"));
        let provider = self.provider.clone();
        handle.exports().export_to_meter(
            &provider.meter_with_scope(scope.build()),
            MAX_COUNTER_SERIES,
            self.delivery.clone(),
            || (),
        );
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

        let (kind, cause) = match (wait.recv_timeout(timeout), self.delivery.failure()) {
            (Ok(Ok(())), _) => return Ok(()),
            (Ok(Err(error)), failure) => (ErrorKind::Io, failure.unwrap_or(error.to_string())),
            (Err(_), failure) => (ErrorKind::TimedOut, failure.unwrap_or("it did not answer in time".into())),
        };
        Err(Error::new(kind, format!("the last metrics did not reach {}: {cause}", self.endpoint)))
    }
}

/// What the `OTEL_*` variables say, and defaults for what tells processes apart. Two processes with one identity
/// would write to the same series, and their counters would not add up.
fn resource(variables: &Variables) -> Result<Resource> {
    // The SDK's own reading of these neither decodes the values nor lets the service's name win.
    let attribute = |item: &str| {
        let (key, value) = item.split_once('=')?;
        let value = percent_encoding::percent_decode_str(value.trim()).decode_utf8_lossy();
        Some(KeyValue::new(key.trim().to_owned(), value.into_owned()))
    };
    let given = variables.read("OTEL_RESOURCE_ATTRIBUTES", "UTF-8", |list| {
        Some(Vec::from_iter(items(list).filter_map(attribute)))
    })?;
    let name = variables.read("OTEL_SERVICE_NAME", "UTF-8", |name| Some(name.to_owned()))?;

    let process = Process::current();
    let host = process.host().unwrap_or("unknown").to_owned();
    let rank = process.rank().map(|rank| format!("rank{rank}-")).unwrap_or_default();
    // Containers can share both a host name and a process id.
    let id = format!("{rank}{host}-{}-{:08x}", std::process::id(), fastrand::u32(..));
    Ok(Resource::builder_empty()
        .with_detectors(&[Box::new(SdkProvidedResourceDetector), Box::new(TelemetryResourceDetector)])
        .with_attributes([KeyValue::new("service.instance.id", id), KeyValue::new("host.name", host)])
        .with_attributes(given.unwrap_or_default())
        .with_attributes(name.map(|name| KeyValue::new("service.name", name)))
        .build())
}

/// Keeps the status true, and logs when the backend goes away and when it comes back, once each.
struct WatchedExporter {
    inner: MetricExporter,
    client: Arc<OtlpClient>,
    endpoint: Endpoint,
    delivery: Delivery,
}

impl PushMetricExporter for WatchedExporter {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let result = self.inner.export(metrics).await;
        let failure = lock(&self.client.problem).take().or(result.err().map(|error| match error {
            OTelSdkError::InternalFailure(cause) => cause,
            other => other.to_string(),
        }));
        let (endpoint, was_failing) = (&self.endpoint, self.delivery.failure().is_some());
        match failure {
            Some(cause) => {
                self.delivery.failed(cause.clone());
                if !was_failing {
                    tracing::warn!("GPU metrics are not reaching {endpoint}: {cause}");
                }
                Err(OTelSdkError::InternalFailure(cause))
            }
            None => {
                self.delivery.received();
                if was_failing {
                    tracing::info!("GPU metrics are reaching {endpoint} again");
                }
                Ok(())
            }
        }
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
