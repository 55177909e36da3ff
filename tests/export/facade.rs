//! The series through the `metrics` crate, as its Prometheus exporter shows them.

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use sim::{Sim, Subprocess};
use tracing_cuda::{Budget, Builder, Handle, Stream, builder, duration_buckets};
use tracing_subscriber::prelude::*;

use crate::problems::{problems, with_blocking_sink};
use crate::{MS, PATIENCE, decode, eventually, value};

fn recorder(builder: PrometheusBuilder) -> PrometheusHandle {
    let builder = builder.set_buckets_for_metric(Matcher::Prefix("gpu_".into()), &duration_buckets());
    builder.unwrap().install_recorder().unwrap()
}

fn install(builder: Builder) -> Handle {
    let (layer, gpu) = builder.metrics().work_field("tokens").build();
    tracing_subscriber::registry().with(layer).init();
    gpu
}

#[test]
fn series_have_the_names_that_the_dashboard_uses() {
    for recommended_naming in [false, true] {
        Subprocess::new().run(|| {
            let sim = Sim::start();
            let prometheus = recorder(PrometheusBuilder::new().with_recommended_naming(recommended_naming));
            let gpu = install(builder().budget(Budget::UNLIMITED).attributes(["model"]));
            decode(&sim, 5);
            assert!(gpu.flush(PATIENCE));

            let page = prometheus.render();
            assert_eq!(value(&page, "gpu_span_calls_total", r#"span_name="decode",hw_id="GPU-"#), 5.0);
            assert_eq!(value(&page, "gpu_span_work_total", r#"model="a \"b\"\n""#), 50.0);
            assert!((value(&page, "gpu_span_time_seconds_total", "") - 0.010).abs() < 1e-5, "{page}");
            assert_eq!(value(&page, "gpu_span_duration_seconds_bucket", r#"le="0.0018""#), 0.0);
            assert_eq!(value(&page, "gpu_span_duration_seconds_bucket", r#"le="0.00224""#), 5.0);
            assert_eq!(value(&page, "gpu_step_host_duration_seconds_count", ""), 5.0);
            assert_eq!(value(&page, "gpu_layer_incidents_total", "fault"), 0.0);
            assert_eq!(value(&page, "gpu_layer_untimed_total", "queue_full"), 0.0);
            assert_eq!(value(&page, "gpu_layer_pending", ""), 0.0);
        });
    }
}

#[test]
fn a_blocked_worker_reaches_the_recorder() {
    Subprocess::new().run(|| {
        let prometheus = recorder(PrometheusBuilder::new());
        let (builder, release) = with_blocking_sink(builder());
        let gpu = install(builder);
        eventually(|| prometheus.render().contains(r#"gpu_layer_problems{kind="worker_stuck"} 1"#));
        drop(release);
        assert!(gpu.flush(PATIENCE));
        assert_eq!(problems(&prometheus.render()), [""; 0]);
    });
}

#[test]
fn a_recorder_installed_late_gets_the_later_samples() {
    Subprocess::new().run(|| {
        let sim = Sim::start();
        let gpu = install(builder().budget(Budget::UNLIMITED));
        decode(&sim, 2);
        assert!(gpu.flush(PATIENCE));
        let prometheus = recorder(PrometheusBuilder::new());
        decode(&sim, 3);
        assert!(gpu.flush(PATIENCE));
        assert_eq!(value(&prometheus.render(), "gpu_span_calls_total", ""), 3.0);
    });
}

#[test]
fn time_per_token_is_right_under_sampling() {
    Subprocess::new().run(|| {
        let sim = Sim::start();
        sim.set_measured_costs(true);
        sim.set_queue_depth(1 << 20);
        let (prometheus, device) = (recorder(PrometheusBuilder::new()), sim.gpu(0));
        let gpu = install(builder());
        let stream = device.stream();
        let _bound = Stream::from(&stream).bind();
        for _ in 0..400 {
            let gate = sim.gate(&stream);
            for tokens in 1..=50_u32 {
                tracing::info_span!("decode", tokens).in_scope(|| device.spin(&stream, tokens * MS / 10));
            }
            gate.open();
            // The host does not see the GPU's clock skip, so it must skip no idle time. The kernels take 127 ms.
            sim.skip(110 * MS);
        }
        sim.skip(10_000 * MS);
        assert!(gpu.flush(PATIENCE));

        let page = prometheus.render();
        assert!(value(&page, "gpu_layer_untimed_total", "sampled_out") > 1000.0, "{}", gpu.status());
        let per_token =
            value(&page, "gpu_span_time_seconds_total", "") / value(&page, "gpu_span_work_total", "");
        assert!((per_token / 1e-4 - 1.0).abs() < 0.01, "{per_token}");
    });
}
