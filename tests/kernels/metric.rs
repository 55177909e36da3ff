//! `gpu.span.kernel_time`.

use std::collections::BTreeMap;
use std::time::Duration;

use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use sim::{Subprocess, Workload};
use tracing::info_span;
use tracing_cuda::cupti::Options;
use tracing_cuda::{Device, Stream};

use crate::rig::*;

type Labels = BTreeMap<String, String>;

fn exported(options: Options, work: impl FnOnce(&Rig)) -> Vec<(Labels, Duration)> {
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    Rig::new(tracing_cuda::builder().kernels(options).meter(provider.meter("test"))).check(|rig| {
        // CUPTI has started once this returns.
        assert!(rig.handle.flush(PATIENCE));
        work(rig);
        assert!(rig.handle.flush(PATIENCE));
        provider.force_flush().unwrap();
    });
    let all = exporter.get_finished_metrics().unwrap();
    let mut metrics = all.last().unwrap().scope_metrics().flat_map(|scope| scope.metrics());
    let metric = metrics.find(|metric| metric.name() == "gpu.span.kernel_time").unwrap();
    let AggregatedMetrics::F64(MetricData::Sum(sum)) = metric.data() else { panic!("it is no sum") };
    let points = sum.data_points().map(|point| {
        let labels = point.attributes().map(|label| (label.key.to_string(), label.value.to_string()));
        (labels.collect(), Duration::from_nanos((point.value() * 1e9).round() as u64))
    });
    points.collect()
}

#[test]
fn it_is_exact_for_each_span_although_events_are_sampled() {
    Subprocess::new().run(|| {
        let workload = Workload::llama();
        let points = exported(simulated(), |rig| {
            let _bound = Stream::per_thread().bind();
            replay(&workload, &mut workload.on(&rig.gpu.per_thread()), 30);
            assert!(rig.handle.status().timed() < rig.handle.status().entered());
        });
        assert_eq!(points.len(), workload.totals().len());
        let device = Device::new(0).properties().unwrap().uuid;
        for span in workload.totals() {
            let labels = [("hw.id".into(), device.clone()), ("span.name".into(), span.name.into())].into();
            assert!(points.contains(&(labels, span.self_kernel_time * 30)), "{span:?} in {points:?}");
        }
    });
}

#[test]
fn kernel_names_are_attributes_on_request() {
    Subprocess::new().run(|| {
        let points = exported(simulated().kernel_names(true), |rig| {
            info_span!("a").in_scope(|| rig.spin(5));
            rig.stream.synchronize().unwrap();
        });
        let [(labels, time)] = &points[..] else { panic!("{points:?}") };
        assert_eq!((&*labels["kernel.name"], *time), ("spin", us(5)));
    });
}

#[test]
fn sampled_kernel_time_has_a_gauge_for_its_error() {
    Subprocess::new().run(|| {
        Rig::new(tracing_cuda::builder().kernels(simulated().sampled(true)).prometheus()).check(|rig| {
            eventually(|| {
                info_span!("a").in_scope(|| rig.spin(5));
                rig.handle.prometheus_text().contains("\ngpu_span_kernel_time_seconds_total{")
            });
            assert!(rig.handle.flush(PATIENCE));
            assert_says(rig.handle.prometheus_text(), "\ngpu_layer_kernel_time_error ");
        });
    });
}
