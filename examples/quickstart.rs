//! Times real kernels on two streams, then prints the profile and the metrics that were exported.

#[path = "support/gpu.rs"]
mod gpu;

use std::error::Error;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData, ResourceMetrics};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use tracing::info_span;
use tracing_cuda::Stream;
use tracing_subscriber::prelude::*;

use self::gpu::{Gpu, NoGpu};

const ELEMENTS: usize = 4 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let device = match Gpu::open() {
        Err(NoGpu::Neither) => None,
        opened => Some(opened?),
    };
    match &device {
        Some(device) => println!("{device}\n"),
        None => println!("No GPU found, and no simulated driver: only host times are shown.\n"),
    }

    // A service would export to its own backend here.
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();

    let (layer, gpu) = tracing_cuda::builder().meter(provider.meter("quickstart")).build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;

    let recording = gpu.record();
    match &device {
        Some(device) => decode(device)?,
        None => info_span!("decode").in_scope(|| std::thread::sleep(Duration::from_millis(1))),
    }
    println!("{}", recording.finish());

    gpu.flush(Duration::from_secs(5));
    provider.force_flush()?;
    exporter.get_finished_metrics()?.last().into_iter().for_each(print_metrics);
    Ok(())
}

/// Twenty steps of a made-up model, which updates a cache on a second stream meanwhile.
fn decode(device: &Gpu) -> Result<(), Box<dyn Error>> {
    let (main, side) = (device.context().new_stream()?, device.context().new_stream()?);
    let (x, mut cache) = (side.alloc_zeros::<f32>(ELEMENTS)?, side.alloc_zeros::<f32>(ELEMENTS)?);
    let logits = main.alloc_zeros::<f32>(1024)?;

    let _bound = Stream::from(&main).bind();
    for _ in 0..20 {
        let _step = info_span!("decode").entered();
        for _ in 0..4 {
            let _block = info_span!("block").entered();
            info_span!("attention").in_scope(|| device.spin(&main, Duration::from_micros(300)))?;
            info_span!("mlp").in_scope(|| device.spin(&main, Duration::from_micros(500)))?;
        }
        {
            let _bound = Stream::from(&side).bind();
            let _update = info_span!("update_cache").entered();
            (0..8).try_for_each(|_| device.saxpy(&side, 0.5, &x, &mut cache))?;
        }
        info_span!("readback").in_scope(|| main.clone_dtoh(&logits))?;
    }
    Ok(side.synchronize()?)
}

fn print_metrics(exported: &ResourceMetrics) {
    let mut lines = Vec::new();
    for metric in exported.scope_metrics().flat_map(|scope| scope.metrics()) {
        let mut add = |attributes: &mut dyn Iterator<Item = &KeyValue>, value: String| {
            let span = attributes.filter(|attribute| attribute.key.as_str() == "span.name").last();
            lines.extend(
                span.map(|span| format!("{:<24} {:<13} {value}", metric.name(), span.value.as_str())),
            );
        };
        match metric.data() {
            AggregatedMetrics::U64(MetricData::Sum(sum)) => {
                sum.data_points().for_each(|point| add(&mut point.attributes(), point.value().to_string()));
            }
            AggregatedMetrics::F64(MetricData::Sum(sum)) => {
                sum.data_points()
                    .for_each(|point| add(&mut point.attributes(), format!("{:.6} s", point.value())));
            }
            AggregatedMetrics::F64(MetricData::Histogram(histogram)) => {
                for point in histogram.data_points() {
                    let mean = point.sum() / point.count() as f64;
                    add(&mut point.attributes(), format!("{} samples, mean {mean:.6} s", point.count()));
                }
            }
            _ => {}
        }
    }
    lines.sort();
    println!("Exported through OpenTelemetry, by span:");
    lines.iter().for_each(|line| println!("{line}"));
}
