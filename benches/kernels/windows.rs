//! What sampled kernel time costs over a minute, attaching and finalizing included, and how right its sums are.
//!
//! The cost is what the steps that a window touched took beyond the mean of the others, as a share of the whole run.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sim::{RecordedGraph, Workload};
use tracing_cuda::{Batch, Handle, Stream};
use tracing_subscriber::prelude::*;

use crate::Setup;

const RUN: Duration = Duration::from_secs(60);

pub fn run(setup: &Setup) {
    let stream = setup.gpu.stream();
    let _bound = Stream::from(&stream).bind();
    println!(
        "\n{:<25} {:>9} {:>9} {:>9} {:>9}",
        "Sampled kernel time", "step", "windows", "cost", "worst sum"
    );
    for workload in [Workload::minilm(), Workload::llama()] {
        let truth: Vec<_> = workload.totals().iter().map(|span| (span.name, span.self_kernel_time)).collect();
        let mut replay = workload.on(&stream);
        measure(setup, workload.name(), &truth, || {
            let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
            move || replay.step(|site| spans[site].enter())
        });
    }
    let model = RecordedGraph::llama(&setup.gpu, &stream);
    let truth: Vec<_> = RecordedGraph::totals().map(|(name, _, time)| (name, time)).collect();
    measure(setup, "llama-graph, CUPTI idle", &truth, || {
        let graph = model.capture(1, |name| sim::recorded_span!(name).entered());
        let stream = &stream;
        move || {
            let _step = tracing::info_span!("decode").entered();
            graph.replay();
            stream.synchronize().expect("the graph runs");
        }
    });
}

#[derive(Clone, Copy, Default)]
struct Steps {
    count: u32,
    time: Duration,
}

/// `prepare` runs under the subscriber, and gives the step. `truth` is each span's own kernel time in one step.
fn measure<Step: FnMut()>(
    setup: &Setup,
    name: &str,
    truth: &[(&str, Duration)],
    prepare: impl FnOnce() -> Step,
) {
    let sums = Arc::new(Mutex::new(HashMap::<String, Duration>::new()));
    let for_sink = Arc::clone(&sums);
    let sink = move |batch: &Batch| {
        for time in batch.kernel_times() {
            *for_sink.lock().unwrap().entry(time.name().to_owned()).or_default() += time.time();
        }
    };
    let (layer, handle) =
        tracing_cuda::builder().kernels(setup.options.clone().sampled(true)).sink(sink).build();
    let _installed = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let mut step = prepare();

    let (mut plain, mut touched, mut windows, mut was_on) = (Steps::default(), Steps::default(), 0, false);
    while plain.time + touched.time < RUN {
        let start = Instant::now();
        step();
        let (time, is_on) = (start.elapsed(), is_cupti_on(&handle));
        let steps = if was_on || is_on { &mut touched } else { &mut plain };
        *steps = Steps { count: steps.count + 1, time: steps.time + time };
        windows += u32::from(is_on && !was_on);
        was_on = is_on;
    }
    handle.flush(Duration::from_secs(5));

    let (mean, steps) = (plain.time / plain.count, plain.count + touched.count);
    let cost = (plain.time + touched.time).div_duration_f64(mean * steps) - 1.0;
    let (sums, all) = (sums.lock().unwrap(), truth.iter().map(|(_, time)| *time).sum::<Duration>());
    let error = |&(span, time): &(&str, Duration)| {
        (sums.get(span).copied().unwrap_or_default().div_duration_f64(time * steps) - 1.0).abs()
    };
    let worst = truth.iter().filter(|(_, time)| *time > all / 20).map(error).fold(0.0, f64::max);
    println!("{name:<25} {mean:>9.2?} {windows:>9} {:>+8.2}% {:>8.2}%", cost * 100.0, worst * 100.0);
}

fn is_cupti_on(handle: &Handle) -> bool {
    !handle.status().to_string().contains("CUPTI: off")
}
