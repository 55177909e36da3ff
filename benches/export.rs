//! What the Prometheus page costs to render, beside metrics-exporter-prometheus with the same series; how soon a
//! large call tree is served; and whether a launching thread ever waits for a reader. It runs on the simulated driver.
//!
//! `cargo bench --features metrics,serve --bench export`

use std::hint::black_box;
use std::io::{Read, Write};
use std::net::TcpStream;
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

    // The last size has about as many sets of labels as histograms keep.
    let (layer, gpu) = with_page().metrics().budget(Budget::UNLIMITED).build();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
        for label_sets in [19, 200, 490] {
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
        fill(&gpu, 490);
        launch("nothing is read");
        launch_while_reading("the page is read without pause", || gpu.prometheus_text());
    });

    let (layer, gpu) = with_page().listen("0").budget(Budget::UNLIMITED).build();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
        fill_tree(&gpu);
        let nodes = String::from_utf8_lossy(&get(&gpu, "/tree")).matches("self_ns").count();
        let page_time = mean_time(|| get(&gpu, "/metrics"));
        for path in ["/tree", "/debug/pprof/gpu"] {
            let (time, bytes) = (mean_time(|| get(&gpu, path)), get(&gpu, path).len());
            println!(
                "{path} with {nodes} nodes, {:.2} MB: {time:.1?}, {:.2} times the {page_time:.1?} of /metrics",
                bytes as f64 / 1e6,
                time.div_duration_f64(page_time),
            );
        }
    });

    let (layer, gpu) = with_page().listen("0").build();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
        fill_tree(&gpu);
        launch_while_reading("pprof is read without pause", || get(&gpu, "/debug/pprof/gpu"));
    });
}

/// Gives the call tree 10,000 nodes: ten nested paths for each of 1,000 sets of labels.
fn fill_tree(gpu: &Handle) {
    fn nest(levels: u32) {
        if levels > 0 {
            info_span!("layer").in_scope(|| nest(levels - 1));
        }
    }
    let _times_everything = gpu.record();
    for set in 0..1000 {
        info_span!("step", a = set % 200, b = set / 200).in_scope(|| nest(9));
        assert!(set % 10 < 9 || gpu.flush(PATIENCE));
    }
}

fn get(gpu: &Handle, path: &str) -> Vec<u8> {
    let mut socket = TcpStream::connect(gpu.listen_address().expect("it listens")).expect("it accepts");
    let mut answer = Vec::new();
    write!(socket, "GET {path} HTTP/1.0\r\n\r\n")
        .and_then(|()| socket.read_to_end(&mut answer))
        .expect("it answers");
    assert!(answer.starts_with(b"HTTP/1.1 200"));
    answer
}

fn launch_while_reading<T>(condition: &str, read: impl Fn() -> T + Sync) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                black_box(read());
            }
        });
        launch(condition);
        is_done.store(true, Relaxed);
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

fn mean_time<T>(render: impl Fn() -> T) -> Duration {
    const RUNS: u32 = 20;
    let start = Instant::now();
    for _ in 0..RUNS {
        black_box(render());
    }
    start.elapsed() / RUNS
}

/// A thread that waits for a lock gives up its core, which the kernel counts.
fn launch(condition: &str) {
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
    println!("A launching thread, while {condition}: {time:?} an entry, {waits} waits");
}
