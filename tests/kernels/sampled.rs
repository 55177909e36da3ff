//! Live kernel time from windows, at the default budget.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sim::{RecordedGraph, Subprocess, Workload};
use tracing::info_span;
use tracing_cuda::profile::Measure;
use tracing_cuda::{Batch, Stream};

use crate::rig::*;

type Sums = Arc<Mutex<HashMap<String, Duration>>>;

fn with_windows(test: impl FnOnce(&Rig, &Sums)) {
    Subprocess::new().run(|| {
        let sums = Sums::default();
        let for_sink = Arc::clone(&sums);
        let sink = move |batch: &Batch| {
            for time in batch.kernel_times() {
                *for_sink.lock().unwrap().entry(time.name().to_owned()).or_default() += time.time();
            }
        };
        Rig::new(tracing_cuda::builder().kernels(simulated().sampled(true)).sink(sink))
            .check(|rig| test(rig, &sums));
    });
}

/// Runs steps until there are estimates, and then 30 with CUPTI off. Gives how many it ran.
fn run_past_a_window(rig: &Rig, sums: &Sums, mut step: impl FnMut()) -> u32 {
    let mut steps = 0;
    eventually(|| {
        step();
        steps += 1;
        !sums.lock().unwrap().is_empty() && !rig.sim.cupti().is_recording
    });
    for _ in 0..30 {
        step();
    }
    assert!(rig.handle.flush(PATIENCE));
    steps + 30
}

/// Judges the spans that have 5% of the time.
#[track_caller]
fn assert_within_5_percent(sums: &Sums, truth: &[(&str, Duration)], steps: u32) {
    let (sums, all) = (sums.lock().unwrap(), truth.iter().map(|(_, time)| *time).sum::<Duration>());
    for &(name, time) in truth.iter().filter(|(_, time)| *time > all / 20) {
        assert!(
            sums[name].abs_diff(time * steps) < time * steps / 20,
            "{name}: {time:?} x {steps}, and {sums:?}"
        );
    }
}

#[test]
fn an_eager_model_with_no_bound_stream_gets_its_kernel_time_and_cupti_is_finalized_between_windows() {
    with_windows(|rig, sums| {
        let workload = Workload::minilm();
        let mut on_gpu = workload.on(&rig.stream);
        let steps = run_past_a_window(rig, sums, || replay(&workload, &mut on_gpu, 1));
        let truth: Vec<_> = workload.totals().iter().map(|span| (span.name, span.self_kernel_time)).collect();
        assert_within_5_percent(sums, &truth, steps);
        assert!(!rig.sim.cupti().is_in_driver);
        assert_says(cupti_status(&rig.handle), "off; kernel time is sampled");
        // A plain recording costs no CUPTI.
        let recording = rig.handle.record();
        replay(&workload, &mut on_gpu, 1);
        assert!(!recording.finish().has(Measure::Kernel));
    });
}

#[test]
fn a_replayed_graph_gets_its_spans_kernel_time_and_the_status_says_what_that_costs() {
    with_windows(|rig, sums| {
        let bound = Stream::from(&rig.stream).bind();
        let model = RecordedGraph::llama(&rig.gpu, &rig.stream);
        let graph = model.capture(1, |name| sim::recorded_span!(name).entered());
        drop(bound);
        let steps = run_past_a_window(rig, sums, || {
            info_span!("decode").in_scope(|| graph.replay());
            rig.stream.synchronize().unwrap();
        });
        let truth: Vec<_> = RecordedGraph::totals().map(|(name, _, time)| (name, time)).collect();
        assert_within_5_percent(sums, &truth, steps);
        assert_says(cupti_status(&rig.handle), "graph replays can take 7 to 10% longer");
        assert_eq!(rig.sim.cupti().subscriptions, 1);
    });
}

#[test]
fn a_window_whose_records_lack_times_gives_no_estimate() {
    with_windows(|rig, sums| {
        rig.sim.stage_cupti(sim::CuptiStaging { loses_times: true, ..Default::default() });
        eventually(|| {
            info_span!("a").in_scope(|| (0..20).for_each(|_| rig.spin(10)));
            cupti_status(&rig.handle).contains("s apart")
        });
        assert!(rig.handle.flush(PATIENCE));
        assert_eq!(*sums.lock().unwrap(), HashMap::new());
        assert_says(cupti_status(&rig.handle), "dropped");
    });
}

#[test]
fn an_idle_program_gets_no_window() {
    with_windows(|rig, _| {
        for _ in 0..3 {
            assert!(rig.handle.flush(PATIENCE));
        }
        assert_eq!(rig.sim.cupti().subscriptions, 0);
    });
}

#[test]
fn a_fatal_error_ends_the_estimates() {
    with_windows(|rig, sums| {
        let step = || info_span!("a").in_scope(|| rig.spin(10));
        run_past_a_window(rig, sums, step);
        drop(rig.record(|| rig.sim.fail_cupti()));
        assert!(rig.handle.flush(PATIENCE));
        let before = sums.lock().unwrap().clone();
        step();
        assert!(rig.handle.flush(PATIENCE));
        assert_eq!(*sums.lock().unwrap(), before);
        assert_says(cupti_status(&rig.handle), "not available: it stopped after a fatal error");
    });
}

/// A subprocess is taken to hang after two minutes.
const LONG_RUN: Duration = Duration::from_secs(112);

/// Runs steps for nearly two minutes on a bound stream, and compares each span's kernel time with what it launched. A step
/// gets a function that runs a kernel of so many microseconds in a span, and two evenly spread numbers between 0 and 1.
fn check_for_two_minutes(step: impl Fn(&mut dyn FnMut(&'static str, f64), f64, f64)) {
    with_windows(|rig, sums| {
        let _bound = Stream::from(&rig.stream).bind();
        let (start, mut truth, mut steps) = (Instant::now(), HashMap::<_, Duration>::new(), 0.0);
        while start.elapsed() < LONG_RUN {
            steps += 1.0;
            let mut kernel = |name: &'static str, micros: f64| {
                match name {
                    "norm" => info_span!("norm"),
                    "qkv" => info_span!("qkv"),
                    "attn" => info_span!("attn"),
                    "mlp" => info_span!("mlp"),
                    "all_reduce" => info_span!("all_reduce"),
                    _ => info_span!("head"),
                }
                .in_scope(|| rig.spin(micros as u64));
                *truth.entry(name).or_default() += us(micros as u64);
            };
            info_span!("step")
                .in_scope(|| step(&mut kernel, steps * 0.618_033_99 % 1.0, steps * 0.414_213_56 % 1.0));
            rig.stream.synchronize().unwrap();
        }
        assert!(rig.handle.flush(PATIENCE));
        let (sums, all) = (sums.lock().unwrap(), truth.values().sum::<Duration>());
        let error = |name: &str| sums.get(name).copied().unwrap_or_default().abs_diff(truth[name]);
        let misplaced = truth.keys().map(|name| error(name)).sum::<Duration>().div_duration_f64(all);
        let large = truth.iter().filter(|(_, time)| **time >= all / 20);
        let worst = large.map(|(name, time)| error(name).div_duration_f64(*time)).fold(0.0, f64::max);
        let report = format!("misplaced {misplaced:.3}, worst {worst:.3}; {}", cupti_status(&rig.handle));
        eprintln!("{report}");
        assert!(misplaced <= 0.05 && worst <= 0.1, "{report}: {sums:?} for {truth:?}");
    });
}

fn model(kernel: &mut dyn FnMut(&'static str, f64), layer_scale: f64, all_reduce_scale: f64) {
    for (name, micros) in [("norm", 16.0), ("qkv", 62.0), ("attn", 70.0), ("mlp", 120.0)].repeat(32) {
        kernel(name, micros * layer_scale);
    }
    kernel("all_reduce", 700.0 * all_reduce_scale);
    kernel("head", 730.0);
}

#[test]
#[ignore = "it takes two minutes, and needs a host that keeps ahead of the GPU"]
fn two_minutes_with_a_rare_spike() {
    check_for_two_minutes(|kernel, chance, _| model(kernel, 1.0, if chance < 0.01 { 50.0 } else { 1.0 }));
}

#[test]
#[ignore = "it takes two minutes, and needs a host that keeps ahead of the GPU"]
fn two_minutes_with_prefills() {
    check_for_two_minutes(|kernel, chance, size| {
        model(kernel, if chance < 0.1 { 1.0 + 30.0 * size } else { 1.0 }, 1.0)
    });
}

#[test]
#[ignore = "it takes two minutes, and needs a host that keeps ahead of the GPU"]
fn two_minutes_with_prefills_among_host_bound_decodes() {
    check_for_two_minutes(|kernel, chance, size| {
        let scale = if chance < 0.1 { 2.0 + 30.0 * size } else { 0.2 };
        let mut slow_launch = |name, micros| {
            let start = Instant::now();
            while start.elapsed() < us(60) {}
            kernel(name, micros);
        };
        model(&mut slow_launch, scale, 0.1)
    });
}

#[test]
#[ignore = "it takes two minutes, and needs a host that keeps ahead of the GPU"]
fn two_minutes_of_one_long_span() {
    check_for_two_minutes(|kernel, _, _| kernel("mlp", 140_000.0));
}
