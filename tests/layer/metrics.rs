//! What reaches an OpenTelemetry exporter.

use std::collections::BTreeMap;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use sim::CaptureMode;
use tracing::field::Empty;
use tracing::info_span;
use tracing_cuda::{Budget, Device};

use crate::rig::*;

struct Backend(SdkMeterProvider, InMemoryMetricExporter);

#[derive(Debug)]
struct Point {
    attributes: BTreeMap<String, String>,
    /// A histogram's sum.
    value: f64,
    buckets: Vec<u64>,
}

impl Backend {
    fn new() -> Self {
        let exporter = InMemoryMetricExporter::default();
        Self(SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build(), exporter)
    }

    fn meter(&self) -> Meter {
        self.0.meter("test")
    }

    fn points(&self, name: &str) -> Vec<Point> {
        fn point<'a>(attributes: impl Iterator<Item = &'a KeyValue>, value: f64) -> Point {
            let attributes = attributes.map(|pair| (pair.key.to_string(), pair.value.to_string())).collect();
            Point { attributes, value, buckets: Vec::new() }
        }
        self.0.force_flush().unwrap();
        let exported = self.1.get_finished_metrics().unwrap();
        let mut metrics = exported.last().unwrap().scope_metrics().flat_map(|scope| scope.metrics());
        let Some(metric) = metrics.find(|metric| metric.name() == name) else { return Vec::new() };
        use {AggregatedMetrics::*, MetricData::*};
        match metric.data() {
            U64(Sum(all)) => all.data_points().map(|p| point(p.attributes(), p.value() as f64)).collect(),
            F64(Sum(all)) => all.data_points().map(|p| point(p.attributes(), p.value())).collect(),
            U64(Gauge(all)) => all.data_points().map(|p| point(p.attributes(), p.value() as f64)).collect(),
            F64(Gauge(all)) => all.data_points().map(|p| point(p.attributes(), p.value())).collect(),
            F64(Histogram(all)) => all
                .data_points()
                .map(|p| Point { buckets: p.bucket_counts().collect(), ..point(p.attributes(), p.sum()) })
                .collect(),
            other => panic!("{other:?}"),
        }
    }

    /// Values by one attribute.
    fn by(&self, name: &str, key: &str) -> BTreeMap<String, f64> {
        let mut sums = BTreeMap::new();
        for point in self.points(name) {
            *sums.entry(point.attributes.get(key).cloned().unwrap_or_default()).or_default() += point.value;
        }
        sums
    }
}

fn rig(builder: tracing_cuda::Builder) -> (Rig, Backend) {
    let backend = Backend::new();
    (Rig::with(builder.meter(backend.meter())), backend)
}

#[track_caller]
fn assert_seconds(actual: f64, expected: f64) {
    assert!((actual / expected - 1.0).abs() < 0.01, "{actual} is not {expected}");
}

#[test]
fn each_span_has_calls_durations_and_self_time_on_its_device() {
    let (rig, backend) = rig(tracing_cuda::builder().work_field("tokens"));
    rig.gated(|| {
        for _ in 0..3 {
            let _step = info_span!("step", tokens = 8).entered();
            rig.spin(ms(2));
            (0..2).for_each(|_| info_span!("inner").in_scope(|| rig.spin(ms(5))));
        }
    });
    drop(rig.flushed());
    let by_span = |name| backend.by(name, "span.name");
    assert_eq!(by_span("gpu.span.calls"), [("inner".into(), 6.0), ("step".into(), 3.0)].into());
    assert_seconds(by_span("gpu.span.duration")["step"], 0.036);
    assert_seconds(by_span("gpu.span.time")["step"], 0.006);
    assert_seconds(by_span("gpu.span.time")["inner"], 0.030);
    assert_eq!(by_span("gpu.span.work"), [("step".into(), 24.0)].into());
    assert!(by_span("gpu.step.lag")["step"] >= 0.072 * 0.99);
    assert_eq!(by_span("gpu.step.host_duration").keys().collect::<Vec<_>>(), ["step"]);
    assert_seconds(
        backend.points("gpu.layer.overhead")[0].value,
        rig.handle.status().overhead().as_secs_f64(),
    );

    let uuid = Device::new(0).properties().unwrap().uuid;
    assert!(uuid.starts_with("GPU-") && uuid.len() == 40, "{uuid}");
    for name in ["gpu.span.calls", "gpu.span.duration", "gpu.span.time"] {
        for point in backend.points(name) {
            assert_eq!(point.attributes.keys().collect::<Vec<_>>(), ["hw.id", "span.name"]);
            assert_eq!(point.attributes["hw.id"], uuid);
        }
    }
}

#[test]
fn buckets_tell_microseconds_from_seconds_and_a_15_percent_regression() {
    let (rig, backend) = rig(tracing_cuda::builder());
    let times = [us(20), ms(1), us(1150), ms(2000)];
    rig.gated(|| times.iter().for_each(|&time| info_span!("work").in_scope(|| rig.spin(time))));
    drop(rig.flushed());
    let buckets = &backend.points("gpu.span.duration")[0].buckets;
    assert_eq!(buckets.iter().filter(|&&count| count == 1).count(), 4);
    assert_eq!((buckets[0], buckets[buckets.len() - 1]), (0, 0));
}

#[test]
fn only_listed_fields_become_attributes_even_if_recorded_late() {
    let (rig, backend) =
        rig(tracing_cuda::builder().attributes(["model", "batch", "model", "le", "span_name"]));
    let span = info_span!("work", model = "a\"\n<b>", batch = Empty, user = 5, le = 1, span_name = 2);
    span.in_scope(|| _ = span.record("batch", 4));
    drop(rig.flushed());
    for name in ["gpu.span.calls", "gpu.span.duration", "gpu.span.time"] {
        let [Point { attributes, .. }] = &backend.points(name)[..] else { panic!("not one series") };
        assert_eq!(attributes.keys().collect::<Vec<_>>(), ["batch", "hw.id", "model", "span.name"]);
        assert_eq!([&attributes["batch"], &attributes["model"]], ["4", "a\"\n<b>"]);
    }
}

#[test]
fn a_late_attribute_gets_the_time_that_a_long_step_has_not_yet_reported() {
    let (rig, backend) = rig(tracing_cuda::builder().attributes(["batch"]));
    info_span!("step").in_scope(|| {
        (0..20).for_each(|_| info_span!("before").in_scope(|| rig.spin(us(10))));
        let work = info_span!("work", batch = Empty).entered();
        rig.spin(ms(400));
        std::thread::sleep(ms(300));
        info_span!("checkpoint").in_scope(|| rig.spin(ms(1)));
        rig.spin(ms(500));
        work.record("batch", 4);
    });
    drop(rig.flushed());
    let seconds = backend.by("gpu.span.time", "batch");
    assert!(seconds.get("4").is_some_and(|&seconds| seconds > 0.495), "{seconds:?}");
}

#[test]
fn a_field_with_endless_values_is_capped_and_loses_no_call() {
    let (rig, backend) = rig(tracing_cuda::builder().attributes(["id"]));
    (0..100_000).for_each(|id| info_span!("work", id).in_scope(|| ()));
    drop(rig.flushed());
    let calls = backend.by("gpu.span.calls", "id");
    assert!((1001..=1002).contains(&calls.len()) && calls["(other)"] > 10_000.0, "{calls:?}");
    assert_eq!(calls.values().sum::<f64>(), 100_000.0);
}

#[test]
fn labels_are_given_up_before_the_sdk_would_merge_series_and_that_is_a_problem() {
    let (rig, backend) = rig(tracing_cuda::builder().attributes(["id"]));
    assert_eq!(backend.by("gpu.layer.problems", "kind")["label_limit"], 0.0);
    for id in 0..900 {
        let _step = info_span!("step", id).entered();
        info_span!("attn").in_scope(|| ());
        info_span!("mlp").in_scope(|| ());
    }
    drop(rig.flushed());
    let expected = ["attn", "mlp", "step"].map(|name| (name.to_owned(), 900.0));
    assert_eq!(backend.by("gpu.span.calls", "span.name"), expected.into());
    assert_eq!(backend.by("gpu.layer.problems", "kind")["label_limit"], 1.0);
}

#[test]
fn every_call_is_in_the_histogram_or_counted_as_untimed() {
    let (rig, backend) = rig(tracing_cuda::builder().budget(Budget::new(0.05).unwrap()));
    let step = || info_span!("step").in_scope(|| info_span!("inner").in_scope(|| ()));
    rig.gpu.capture(&rig.stream, CaptureMode::Global, step).unwrap();
    (0..20_000).for_each(|_| step());
    drop(rig.flushed());
    let untimed = backend.by("gpu.layer.untimed", "reason");
    assert!(untimed["capturing"] == 2.0 && untimed["sampled_out"] > 0.0, "{untimed:?}");
    let timed: u64 = backend.points("gpu.span.duration").iter().flat_map(|point| &point.buckets).sum();
    assert_eq!(timed as f64 + untimed.values().sum::<f64>(), 40_002.0);
}

#[test]
fn a_stall_shows_as_pending_age_and_an_incident() {
    let (rig, backend) = rig(tracing_cuda::builder().stall_timeout(ms(100)));
    rig.gated(|| {
        info_span!("hung").in_scope(|| ());
        eventually(|| backend.by("gpu.layer.incidents", "kind")["stall"] == 1.0);
        assert_eq!(backend.points("gpu.layer.pending")[0].value, 1.0);
        assert!(backend.points("gpu.layer.pending_age")[0].value >= 0.1);
    });
    drop(rig.flushed());
    assert_eq!(backend.points("gpu.layer.pending_age")[0].value, 0.0);
}

#[test]
fn a_meter_attached_late_exports_the_last_sample_at_shutdown() {
    let rig = Rig::new();
    assert!(rig.handle.status().to_string().contains("Metrics: not exported"));
    let backend = Backend::new();
    rig.handle.add_meter(backend.meter());
    info_span!("last").in_scope(|| ());
    backend.0.shutdown().unwrap();
    let exported = backend.1.get_finished_metrics().unwrap();
    let mut metrics = exported.last().unwrap().scope_metrics().flat_map(|scope| scope.metrics());
    assert!(metrics.any(|metric| metric.name() == "gpu.span.duration"));
}
