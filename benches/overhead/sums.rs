//! Each span's exported sum in default mode, beside the truth. It fails if one is over 5% off in any 10 s.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sim::{Gpu, Workload};
use tracing_cuda::{Stream, builder};

use crate::judge::{Second, judge};
use crate::models::spans;
use crate::peers::Peer;

/// When each stretch ends. The first is the warm-up.
const ENDS_S: [u64; 3] = [8, 18, 28];
const LIMIT: f64 = 0.05;

/// `gpu_span_time_seconds_total` of a span, from the Prometheus page.
fn exported(page: &str, span: &str) -> f64 {
    let label = format!("span_name=\"{span}\"");
    let lines =
        page.lines().filter(|line| line.starts_with("gpu_span_time_seconds_total{") && line.contains(&label));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

/// Says whether all sums were within the limit.
pub fn run(gpu: &Gpu) -> bool {
    println!(
        "gpu.span.time in default mode: exported / true seconds in each 10 s, for spans with 5% of the time"
    );
    let runs = Workload::all().into_iter().flat_map(|workload| [(workload.clone(), true), (workload, false)]);
    let worst = runs.map(|(workload, waits)| compare(gpu, &workload, waits)).fold(0.0, f64::max);
    println!("The worst error is {:.1}%", 100.0 * worst);
    worst <= LIMIT
}

/// The loads always run on the simulated driver, whose gates make their truth exact.
pub fn varying() {
    println!(
        "{:30}{:>24}{:>24}{:>18}",
        "Loads that vary, SIMULATED", "misplaced in 10 s: worst", "worst span in a minute", "reported error"
    );
    assert_eq!(crate::on_the_driver::run_all(&[]), [""; 0], "these loads did not run");
}

/// One row of [`varying`].
pub fn print_load(load: &str, (misplaced, span): (f64, f64), seconds: &[Second]) {
    let outcome = judge(seconds);
    let [worst, limit, worst_span, span_limit, error] =
        [outcome.worst_misplaced, misplaced, outcome.worst_span, span, outcome.mean_reported_error]
            .map(|it| 100.0 * it);
    println!("{load:30}{worst:17.2}% of {limit}%{worst_span:17.2}% of {span_limit}%{error:17.2}%");
}

/// Gives the worst error.
fn compare(gpu: &Gpu, workload: &Workload, waits: bool) -> f64 {
    let stream = gpu.per_thread();
    let _bound = Stream::from(&stream).bind();
    let peer = Peer::ours("", builder().prometheus());
    let (spans, replay) = (spans(workload, &peer), workload.on(&stream));
    let mut replay = if waits { replay } else { replay.never_waiting() };
    let (start, mut page_before, mut worst) = (Instant::now(), String::new(), 0.0f64);
    let mut rows = BTreeMap::<_, String>::new();
    for end in ENDS_S {
        while start.elapsed() < Duration::from_secs(end) {
            peer.run(|| replay.step(|site| spans[site].enter()));
        }
        stream.synchronize().expect("cuStreamSynchronize");
        peer.flush();
        let page = peer.handle().expect("it is ours").prometheus_text();
        let mut truth = BTreeMap::<_, f64>::new();
        for (site, time) in workload.spans().iter().zip(replay.take_self_times()) {
            *truth.entry(site.name).or_default() += time.as_secs_f64();
        }
        let total: f64 = truth.values().sum();
        for (name, truth) in truth.into_iter().filter(|(_, time)| end != ENDS_S[0] && *time >= total / 20.0) {
            let sum = exported(&page, name) - exported(&page_before, name);
            let error = sum / truth - 1.0;
            *rows.entry(name).or_default() += &format!("{sum:9.3} /{truth:6.3} {:+5.1}%", 100.0 * error);
            worst = worst.max(error.abs());
        }
        page_before = page;
    }
    println!("{}, {}", workload.name(), if waits { "waiting for each step" } else { "never waiting" });
    for (name, row) in rows {
        println!("  {name:12}{row}");
    }
    worst
}
