//! The status says `exported` only of what something has received.

use tracing_cuda::{Handle, builder};

pub fn metrics_line(gpu: &Handle) -> String {
    let status = gpu.status().to_string();
    status.lines().find(|line| line.starts_with("Metrics: ")).unwrap().to_owned()
}

#[track_caller]
pub fn assert_not_exported(gpu: &Handle, advice: &str) {
    let line = metrics_line(gpu);
    assert!(!line.contains("exported") && line.contains(advice), "{line}");
}

#[track_caller]
pub fn assert_exported(gpu: &Handle) {
    assert!(metrics_line(gpu).starts_with("Metrics: exported to "), "{}", gpu.status());
}

#[test]
fn a_page_is_exported_once_it_has_been_read() {
    let _sim = sim::Sim::start();
    let (_layer, gpu) = builder().prometheus().build();
    assert_not_exported(&gpu, "prometheus_text");
    assert!(!gpu.prometheus_text().is_empty());
    assert_exported(&gpu);
}

#[test]
#[cfg(feature = "opentelemetry")]
fn a_meter_is_exported_once_a_reader_has_collected_it() {
    use opentelemetry::metrics::MeterProvider;
    use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};

    let _sim = sim::Sim::start();
    let (_layer, too_early) = builder().meter(opentelemetry::global::meter("test")).build();
    let provider =
        SdkMeterProvider::builder().with_periodic_exporter(InMemoryMetricExporter::default()).build();
    let (_layer, gpu) = builder().meter(provider.meter("test")).build();
    assert_not_exported(&gpu, "reader");
    provider.force_flush().unwrap();
    assert_exported(&gpu);
    assert_not_exported(&too_early, "global provider");
}

#[test]
#[cfg(feature = "metrics")]
fn the_facade_is_exported_once_its_own_version_has_a_recorder() {
    let installers: [fn(); 2] = [
        || drop(metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap()),
        // A recorder may have no size, as the crate's stand-in has none.
        || metrics::set_global_recorder(metrics::NoopRecorder).unwrap(),
    ];
    for install in installers {
        sim::Subprocess::new().run(|| {
            let sim = sim::Sim::start();
            let (layer, gpu) = builder().metrics().build();
            crate::under(layer, || {
                crate::decode(&sim, 1);
                assert!(gpu.flush(crate::PATIENCE));
                assert_not_exported(&gpu, "another version");
                install();
                crate::decode(&sim, 1);
                assert!(gpu.flush(crate::PATIENCE));
                assert_exported(&gpu);
            });
        });
    }
}
