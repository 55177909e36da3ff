//! Logs and traces at INFO, and the GPU layer with no filter, so that it alone sees the model's TRACE spans.

use std::time::Duration;

use anyhow::Result;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::level_filters::LevelFilter;
use tracing_cuda::Handle;
use tracing_cuda::setup::Guard;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::prelude::*;

/// Flushes when it is dropped.
pub struct Telemetry {
    gpu: Option<Guard>,
    traces: Option<SdkTracerProvider>,
    metrics: Metrics,
}

#[derive(Clone)]
pub struct Metrics(PrometheusHandle);

impl Telemetry {
    pub fn install(with_gpu_layer: bool) -> Result<Self> {
        let metrics = Metrics::install()?;
        let exporter =
            has_endpoint("TRACES").then(|| SpanExporter::builder().with_http().build()).transpose()?;
        let traces =
            exporter.map(|exporter| SdkTracerProvider::builder().with_batch_exporter(exporter).build());
        let tracer = traces.as_ref().map(|provider| provider.tracer("server"));

        let mut builder = tracing_cuda::builder().metrics().work_field("tokens");
        if let Some(tracer) = &tracer {
            builder = builder.gpu_spans(tracer.clone());
        }
        let build =
            || if has_endpoint("METRICS") { builder.build_with_otlp() } else { builder.build_from_env() };
        let (gpu_layer, gpu) = with_gpu_layer.then(build).transpose()?.unzip();

        let log_filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env()?;
        let trace_layer = tracer.map(|tracer| tracing_opentelemetry::layer().with_tracer(tracer));
        tracing_subscriber::registry()
            .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_filter(log_filter))
            .with(trace_layer.with_filter(LevelFilter::INFO))
            .with(gpu_layer)
            .try_init()?;
        Ok(Self { gpu, traces, metrics })
    }

    pub fn gpu(&self) -> Option<Handle> {
        self.gpu.as_deref().cloned()
    }

    pub fn metrics(&self) -> Metrics {
        self.metrics.clone()
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        // First, since the last GPU spans go to the tracer.
        drop(self.gpu.take());
        if let Some(Err(error)) = self.traces.take().map(|traces| traces.shutdown()) {
            tracing::warn!("the last spans were not exported: {error}");
        }
    }
}

/// The service pushes a signal only if it has been told where to.
fn has_endpoint(signal: &str) -> bool {
    let is_set = |name: &str| std::env::var(name).is_ok_and(|value| !value.trim().is_empty());
    is_set("OTEL_EXPORTER_OTLP_ENDPOINT") || is_set(&format!("OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"))
}

impl Metrics {
    fn install() -> Result<Self> {
        let handle = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Prefix("gpu_".into()), &tracing_cuda::duration_buckets())?
            .install_recorder()?;
        // The recorder keeps each histogram sample until it is scraped or tidied.
        let tidied = handle.clone();
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(Duration::from_secs(5));
                tidied.run_upkeep();
            }
        });
        Ok(Self(handle))
    }

    pub fn render(&self) -> String {
        // Counters with fractions have to pass through the `metrics` crate as gauges.
        self.0.render().replace("_total gauge\n", "_total counter\n")
    }
}
