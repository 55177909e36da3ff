//! Logs and traces at INFO, and the GPU layer with no filter, so that it alone sees the model's TRACE spans.

use std::net::SocketAddr;

use anyhow::Result;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::level_filters::LevelFilter;
use tracing_cuda::setup::Guard;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::prelude::*;

/// Flushes when it is dropped.
pub struct Telemetry {
    gpu: Option<Guard>,
    traces: Option<SdkTracerProvider>,
}

impl Telemetry {
    pub fn install(with_gpu_layer: bool, port: u16) -> Result<Self> {
        let exporter =
            has_endpoint("TRACES").then(|| SpanExporter::builder().with_http().build()).transpose()?;
        let traces =
            exporter.map(|exporter| SdkTracerProvider::builder().with_batch_exporter(exporter).build());
        let tracer = traces.as_ref().map(|provider| provider.tracer("server"));

        let mut builder = tracing_cuda::builder()
            .listen(port.to_string())
            .attributes(["model", "phase"])
            .work_field("tokens");
        if let Some(tracer) = &tracer {
            builder = builder.gpu_spans(tracer.clone());
        }
        let build =
            || if has_endpoint("METRICS") { builder.build_with_otlp() } else { builder.build_from_env() };
        let (gpu_layer, gpu) = with_gpu_layer.then(build).transpose()?.unzip();

        let log_filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env()?;
        let trace_layer = tracer.map(|tracer| tracing_opentelemetry::layer().with_tracer(tracer));
        let subscriber = tracing_subscriber::registry()
            .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_filter(log_filter))
            .with(trace_layer.with_filter(LevelFilter::INFO))
            .with(gpu_layer);
        tracing::subscriber::set_global_default(subscriber)?;
        Ok(Self { gpu, traces })
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.gpu.as_ref()?.listen_address()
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
