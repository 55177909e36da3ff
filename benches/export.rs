//! What the Prometheus page costs to render, beside metrics-exporter-prometheus with the same series, and whether
//! a launching thread ever waits while it is rendered. It runs on the simulated driver.
//!
//! `cargo bench --features metrics --bench export`

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use sim::Sim;
use tracing::{Span, info_span};
use tracing_cuda::{Budget, Handle, Stream, builder, duration_buckets};
use tracing_subscriber::prelude::*;

const PATIENCE: Duration = Duration::from_secs(10);

fn main() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let _bound = Stream::from(&stream).bind();
    let peer = PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Prefix("gpu_span_duration".into()), &duration_buckets())
        .and_then(PrometheusBuilder::install_recorder)
        .expect("there is no other recorder");
    let with_page = || builder().prometheus().attributes(["a", "b"]);

    // The last size has about as many sets of labels as the layer allows.
    let (layer, gpu) = with_page().metrics().budget(Budget::UNLIMITED).build();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
        for label_sets in [19, 667, 1190] {
            fill(&gpu, label_sets);
            let page = gpu.prometheus_text();
            let lines = || page.lines().filter(|line| !line.starts_with('#'));
            let series = lines().filter(|line| !line.contains("_bucket{") && !line.contains("_sum{")).count();
            let (ours, theirs) = (mean_time(|| gpu.prometheus_text()), mean_time(|| peer.render()));
            println!(
                "{series} series in {} lines, {:.1} MB: {ours:.1?}, {:.2} times the peer's {theirs:.1?}",
                lines().count(),
                page.len() as f64 / 1e6,
                ours.div_duration_f64(theirs),
            );
        }
    });

    let (layer, gpu) = with_page().build();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
        fill(&gpu, 667);
        launch("unread");
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    black_box(gpu.prometheus_text());
                }
            });
            launch("read without pause");
            is_done.store(true, Relaxed);
        });
    });
}

/// Gives the page calls, a time and a histogram for each of `label_sets`.
fn fill(gpu: &Handle, label_sets: u32) {
    let _times_everything = gpu.record();
    for set in 0..label_sets {
        info_span!("step").in_scope(|| info_span!("layer", a = set % 60, b = set / 60).in_scope(|| ()));
        assert!(set % 50 > 0 || gpu.flush(PATIENCE));
    }
    assert!(gpu.flush(PATIENCE));
}

fn mean_time(render: impl Fn() -> String) -> Duration {
    const RUNS: u32 = 20;
    let start = Instant::now();
    for _ in 0..RUNS {
        black_box(render());
    }
    start.elapsed() / RUNS
}

/// A thread that waits for a lock gives up its core, which the kernel counts.
fn launch(page: &str) {
    const STEPS: u32 = 1_000_000;
    let waits = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").expect("this is Linux");
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.and_then(|count| count.trim().parse::<u64>().ok()).expect("it is a number")
    };
    let (step, layer): (Span, Span) = (info_span!("step"), info_span!("layer", a = 0, b = 0));
    let (before, start) = (waits(), Instant::now());
    for _ in 0..STEPS {
        step.in_scope(|| layer.in_scope(|| ()));
    }
    let (time, waits) = (start.elapsed() / (2 * STEPS), waits() - before);
    println!("A launching thread, with the page {page}: {time:?} an entry, {waits} waits");
}
