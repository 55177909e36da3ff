//! What the simulation takes on trust. These run on it always, and on a real GPU with NVIDIA's CUPTI if there is one.

use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use sim::{CaptureMode, Gpu, RecordedGraph, Sim, Subprocess, Workload};
use tracing::info_span;
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::{GroupBy, Measure};
use tracing_cuda::{Handle, Profile, Stream};

use crate::rig::*;

fn on_each_gpu(test: impl Fn(&Gpu, &Handle, Options)) {
    // Processes that share a GPU take turns on it, which would spoil their times.
    static TURN: Mutex<()> = Mutex::new(());
    Subprocess::new().run(|| {
        let sim = Sim::start();
        test(&sim.gpu(0), &install(tracing_cuda::builder()), simulated());
    });
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let outcome = Subprocess::new().output(|| {
        if sim::real_gpu_present() {
            test(&Gpu::open(0), &install(tracing_cuda::builder()), Options::new());
            print!("ran");
        }
    });
    let Some(outcome) = outcome else { return };
    assert!(outcome.status.success(), "on the real GPU:\n{}{}", outcome.stdout, outcome.stderr);
    if outcome.stdout.contains("ran") {
        // Past the test runner's capture.
        let line = format!("{} ran on a real GPU\n", std::thread::current().name().unwrap());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
}

fn record(handle: &Handle, options: &Options, work: impl FnOnce()) -> Profile {
    let recording = handle.record_kernels(options.clone());
    work();
    recording.finish_within(PATIENCE)
}

#[track_caller]
fn assert_within_3_percent(actual: Duration, expected: Duration) {
    assert!(actual.abs_diff(expected) <= expected * 3 / 100, "{actual:?} is not {expected:?}");
}

#[test]
fn every_launch_of_the_recorded_models_is_tied_to_a_span() {
    on_each_gpu(|gpu, handle, options| {
        let _bound = Stream::per_thread().bind();
        for workload in Workload::all() {
            let mut on_gpu = workload.on(&gpu.per_thread());
            let profile = record(handle, &options, || replay(&workload, &mut on_gpu, 2));
            assert_says(&profile, "(100.00%) tied to a span");
            assert_eq!(profile.caveats(), [""; 0]);
            if workload.name() == "bert" {
                let linear = workload.totals().iter().find(|span| span.name == "linear").unwrap();
                let times =
                    *profile.report(GroupBy::Name).row("linear").unwrap().times(Measure::Kernel).unwrap();
                assert_within_3_percent(times.total(), linear.kernel_time * 2);
            }
        }
    });
}

#[test]
fn each_kind_of_bound_stream_is_recognised_in_the_records() {
    on_each_gpu(|gpu, handle, options| {
        let (own, other) = (gpu.stream(), gpu.stream());
        let kinds = [
            (Stream::from(&own), own),
            (Stream::per_thread(), gpu.per_thread()),
            (Stream::legacy(), gpu.legacy()),
        ];
        for (bound, stream) in kinds {
            let _bound = bound.bind();
            let profile = record(handle, &options, || {
                info_span!("right").in_scope(|| gpu.spin(&stream, us(2_000)));
                info_span!("wrong").in_scope(|| gpu.spin(&other, us(2_000)));
            });
            assert_says(&profile, "can miss them: wrong (1 of 1).");
            assert_within_3_percent(own_time(&profile, "wrong"), us(2_000));
        }
    });
}

#[test]
fn graphs_and_memory_are_followed_again_after_each_detach() {
    on_each_gpu(|gpu, handle, options| {
        let stream = gpu.stream();
        let graph =
            gpu.capture(&stream, CaptureMode::Global, || (0..4).for_each(|_| gpu.spin(&stream, us(500))));
        let (graph, options) = (graph.unwrap(), options.memory(true));
        for _ in 0..3 {
            let profile = record(handle, &options, || {
                info_span!("replay").in_scope(|| graph.replay());
                let memory = info_span!("allocate").in_scope(|| stream.alloc_zeros::<u8>(1 << 20).unwrap());
                info_span!("free").in_scope(|| drop(memory));
            });
            assert_within_3_percent(own_time(&profile, "replay"), us(2_000));
            let report = profile.report(GroupBy::Name);
            let memory = ["allocate", "free"].map(|name| report.row(name).unwrap().memory());
            assert_eq!(memory, [Some(1 << 20), Some(-1 << 20)]);
            eventually(|| cupti_status(handle).starts_with("off"));
        }
    });
}

#[test]
fn a_graph_from_before_cupti_came_has_its_spans_in_every_recording() {
    on_each_gpu(|gpu, handle, options| {
        let stream = gpu.stream();
        let (_bound, model) = (Stream::from(&stream).bind(), RecordedGraph::llama(gpu, &stream));
        let graph = model.capture(1, |name| sim::recorded_span!(name).entered());
        for _ in 0..3 {
            let profile = record(handle, &options, || info_span!("decode").in_scope(|| graph.replay()));
            assert_eq!(calls(&profile, "decode/block/attn/attn-rot/rope_bf16"), 60, "{profile}");
            assert!(!profile.to_string().contains("left under their replay"), "{profile}");
            eventually(|| cupti_status(handle).starts_with("off"));
            graph.replay();
            stream.synchronize().unwrap();
        }
    });
}
