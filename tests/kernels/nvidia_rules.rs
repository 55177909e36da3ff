//! What NVIDIA's headers and release notes ask of a client of CUPTI. The simulated one counts each breach.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sim::{CaptureMode, CuptiStaging, Graph, Sim, Subprocess};
use tracing::info_span;
use tracing_cuda::Stream;
use tracing_cuda::profile::Measure;
use tracing_subscriber::prelude::*;

use crate::rig::*;

const CUDA_13_0: u32 = 130_000;
const CUDA_13_2: u32 = 130_202;

fn capture(rig: &Rig) -> Graph {
    rig.gpu.capture(&rig.stream, CaptureMode::Global, || rig.spin(3)).unwrap()
}

#[test]
fn no_call_reaches_a_cupti_that_is_newer_than_the_driver() {
    Rig::run(|rig| {
        rig.sim.stage_cupti(CuptiStaging {
            version: CUDA_13_2,
            driver_version: 12_080,
            ..Default::default()
        });
        let profile = rig.record(|| rig.spin(1));
        assert!(!profile.has(Measure::Kernel));
        assert_says(&profile, "it needs a driver for CUDA 13 or later, and this one is for CUDA 12.8");
    });
}

#[test]
fn starting_cupti_does_not_ruin_a_capture_that_cannot_be_seen() {
    Rig::run(|rig| {
        rig.sim.stage_cupti(CuptiStaging { version: CUDA_13_2, ..Default::default() });
        rig.gpu.begin_capture(&rig.stream, CaptureMode::Global);
        let recording = rig.handle.record_kernels(simulated());
        eventually(|| rig.sim.cupti().is_recording);
        rig.spin(1);
        let _graph = rig.gpu.end_capture(&rig.stream).unwrap();
        drop(recording);
        wait_until_off(rig);
        assert!(rig.sim.cupti().is_in_driver);
    });
}

#[test]
fn attaching_waits_for_a_capture_to_end() {
    Rig::run(|rig| {
        let (_bound, handle) = (Stream::from(&rig.stream).bind(), rig.handle.clone());
        let mut starting = None;
        let model = || {
            info_span!("a").in_scope(|| rig.spin(1));
            starting = Some(std::thread::spawn(move || handle.record_kernels(simulated())));
            for _ in 0..50 {
                info_span!("a").in_scope(|| std::thread::sleep(us(1000)));
            }
            assert_eq!(rig.sim.cupti().subscriptions, 0);
        };
        rig.gpu.capture(&rig.stream, CaptureMode::Global, model).unwrap();
        let _recording = starting.unwrap().join().unwrap();
        eventually(|| rig.sim.cupti().is_recording);
    });
}

#[test]
fn attaching_waits_for_a_capture_that_no_span_sees() {
    Rig::run(|rig| {
        let stream = rig.gpu.per_thread();
        rig.gpu.begin_capture(&stream, CaptureMode::Global);
        let _recording = rig.handle.record_kernels(simulated());
        rig.gpu.spin(&stream, us(1));
        let _graph = rig.gpu.end_capture(&stream).unwrap();
        eventually(|| rig.sim.cupti().is_recording);
        assert_eq!(rig.sim.cupti().attaches_beside_captures, 0);
    });
}

#[test]
fn instantiating_or_updating_a_graph_rules_out_finalizing() {
    for is_update in [false, true] {
        Rig::run(|rig| {
            let (graph, other) = (capture(rig), capture(rig));
            let profile =
                rig.record(|| if is_update { graph.update_from(&other) } else { drop(graph.cloned()) });
            assert_says(&profile, "CUPTI cannot safely leave this process");
            wait_until_off(rig);
            assert!(rig.sim.cupti().is_in_driver);
        });
    }
}

/// Leaves CUPTI in `cuptiFinalize` until the gate opens.
fn start_finalizing(rig: &Rig) -> sim::Gate {
    let recording = rig.handle.record_kernels(simulated());
    let gate = rig.sim.gate(&rig.stream);
    drop(recording);
    eventually(|| rig.sim.cupti().is_finalizing);
    gate
}

#[test]
fn finalizing_holds_back_kernels_copies_graph_launches_and_captures() {
    let calls: [fn(&Rig, &Graph); 4] = [
        |rig, _| rig.spin(1),
        |rig, _| rig.gpu.readback(&rig.stream),
        |_, graph| graph.replay(),
        |rig, _| drop(capture(rig)),
    ];
    for call in calls {
        Rig::run(|rig| {
            let graph = capture(rig);
            let gate = start_finalizing(rig);
            std::thread::spawn(move || {
                std::thread::sleep(us(20_000));
                gate.open();
            });
            call(rig, &graph);
            assert!(!rig.sim.cupti().is_in_driver);
        });
    }
}

#[test]
fn finalizing_behind_a_hung_kernel_holds_the_program_only_once() {
    Subprocess::new().run(|| {
        let rig = Rig::new(tracing_cuda::builder());
        let graph = capture(&rig);
        let _gate = start_finalizing(&rig);
        let start = std::time::Instant::now();
        graph.replay();
        (0..100).for_each(|_| rig.spin(1));
        assert!(start.elapsed() < PATIENCE && rig.sim.cupti().is_finalizing);
    });
}

#[test]
fn nothing_is_submitted_during_finalizing_beside_threads_that_launch_and_wait() {
    Rig::run(|rig| {
        let (is_done, gpu) = (AtomicBool::new(false), &rig.gpu);
        let launch = || {
            let stream = gpu.stream();
            while !is_done.load(Relaxed) {
                (0..10).for_each(|_| gpu.spin(&stream, us(100)));
                gpu.readback(&stream);
            }
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|_| _ = scope.spawn(launch));
            for _ in 0..5 {
                drop(rig.record(|| rig.spin(1)));
                wait_until_off(rig);
            }
            is_done.store(true, Relaxed);
        });
        assert!(!rig.sim.cupti().is_in_driver);
    });
}

#[test]
fn a_cupti_that_hangs_while_it_is_switched_off_holds_up_nothing_else() {
    Rig::run(|rig| {
        let staging = CuptiStaging { version: CUDA_13_0, ..Default::default() };
        rig.sim.stage_cupti(staging);
        let profile = rig.record(|| {
            info_span!("a").in_scope(|| rig.spin(3));
            rig.sim.stage_cupti(CuptiStaging { hangs_in_disable: true, ..staging });
        });
        assert_eq!(own_time(&profile, "a"), us(3));
        eventually(|| rig.sim.cupti().disables > 0);

        let _bound = Stream::from(&rig.stream).bind();
        let recording = rig.handle.record_kernels(simulated());
        info_span!("b").in_scope(|| rig.spin(3));
        assert!(rig.handle.flush(PATIENCE));
        assert_says(cupti_status(&rig.handle), "attaching");
        assert!(recording.finish().has(Measure::Gpu));
        assert_eq!(rig.sim.cupti().disables, 1);
        rig.sim.stage_cupti(staging);
        wait_until_off(rig);
    });
}

#[test]
fn an_old_cupti_is_switched_off_once_for_a_recording_and_seldom_flushed() {
    Rig::run(|rig| {
        rig.sim.stage_cupti(CuptiStaging { version: CUDA_13_0, ..Default::default() });
        let start = std::time::Instant::now();
        let profile = rig.record(|| info_span!("a").in_scope(|| rig.spin(300_000)));
        assert_eq!(own_time(&profile, "a"), us(300_000));
        // The recording and the worker each flush at most ten times a second.
        let flushes = rig.sim.cupti().flushes;
        assert!(u128::from(flushes) <= 3 + start.elapsed().as_millis() / 50, "{flushes}");
        wait_until_off(rig);
        assert_eq!(rig.sim.cupti().disables, 1);
    });
}

#[test]
fn a_program_with_graphs_keeps_its_subscription_so_that_correlation_ids_stay_right() {
    Rig::run(|rig| {
        let graph = capture(rig);
        for _ in 0..3 {
            let profile = rig.record(|| info_span!("a").in_scope(|| graph.replay()));
            assert_eq!(own_time(&profile, "a"), us(3));
            assert!(!profile.to_string().contains("under the wrong replay"), "{profile}");
            wait_until_off(rig);
        }
        assert_eq!(rig.sim.cupti().replays_after_restart, 0);
    });
}

#[test]
fn a_later_layer_is_warned_of_wrong_correlation_ids_although_nothing_was_finalized() {
    Subprocess::new().run(|| {
        let sim = Sim::start();
        let gpu = sim.gpu(0);
        let stream = gpu.stream();
        let graph = gpu.capture(&stream, CaptureMode::Global, || gpu.spin(&stream, us(3))).unwrap();
        for is_restarted in [false, true] {
            let (layer, handle) = tracing_cuda::builder().build();
            let subscriber = tracing_subscriber::registry().with(layer).set_default();
            let recording = handle.record_kernels(simulated());
            graph.replay();
            let text = recording.finish_within(PATIENCE).to_string();
            assert_eq!(text.contains("under the wrong replay"), is_restarted, "{text}");
            drop((subscriber, handle));
            eventually(|| !sim.cupti().is_subscribed);
        }
    });
}

#[test]
fn known_faults_of_a_cupti_are_mentioned_where_they_apply() {
    for (version, is_faulty) in [(130_001, true), (130_500, false)] {
        Subprocess::new().run(|| {
            let sim = Sim::start();
            sim.stage_cupti(CuptiStaging { version, ..Default::default() });
            let (gpu, handle) = (sim.gpu(0), install(tracing_cuda::builder().kernels(simulated())));
            let rig = Rig { stream: gpu.stream(), handle, gpu, sim };
            eventually(|| cupti_status(&rig.handle).starts_with("on ("));
            assert_eq!(cupti_status(&rig.handle).contains("CPU use grows"), is_faulty);
            rig.handle.set_enabled(false);
            wait_until_off(&rig);
            rig.handle.set_enabled(true);
            let graph = rig.gpu.capture(&rig.stream, CaptureMode::Global, || rig.spin(3)).unwrap();
            let profile = rig.record(|| info_span!("a").in_scope(|| graph.replay()));
            assert_eq!(profile.to_string().contains("under the wrong replay"), is_faulty, "{profile}");
        });
    }
}
