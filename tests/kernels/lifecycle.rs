//! Starting, stopping, exit and `fork`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sim::{CaptureMode, CuptiStaging, Sim, Subprocess};
use tracing::info_span;
use tracing_cuda::profile::Measure;
use tracing_subscriber::prelude::*;

use crate::rig::*;

fn wait_until_off(rig: &Rig) {
    eventually(|| {
        rig.handle.flush(PATIENCE);
        cupti_status(&rig.handle).starts_with("off")
    });
}

#[test]
fn cupti_is_untouched_until_it_is_asked_for() {
    Rig::run(|rig| {
        let recording = rig.handle.record();
        info_span!("a").in_scope(|| rig.spin(1));
        assert!(!recording.finish().has(Measure::Kernel));
        assert_eq!((rig.sim.cupti(), cupti_status(&rig.handle)), (Default::default(), "off".into()));
    });
}

#[test]
fn each_of_many_recordings_is_right_and_leaves_nothing_behind() {
    Rig::run(|rig| {
        for round in 1..=30 {
            let profile = rig.record(|| info_span!("a").in_scope(|| rig.spin(round)));
            assert_eq!(own_time(&profile, "a"), us(round));
            wait_until_off(rig);
            let after = rig.sim.cupti();
            assert_eq!((after.is_in_driver, after.buffers_held, after.subscriptions), (false, 0, round));
            rig.spin(1);
            assert_eq!(rig.sim.cupti(), after);
        }
    });
}

#[test]
fn starting_and_stopping_is_safe_while_other_threads_launch() {
    Rig::run(|rig| {
        let (is_done, gpu) = (AtomicBool::new(false), &rig.gpu);
        let in_background = || {
            let stream = gpu.stream();
            while !is_done.load(Relaxed) {
                info_span!("background").in_scope(|| gpu.spin(&stream, us(1)));
                std::thread::sleep(us(20));
            }
        };
        let profiles: Vec<_> = std::thread::scope(|scope| {
            (0..2).for_each(|_| _ = scope.spawn(in_background));
            let record = |round| {
                let profile = rig.record(|| info_span!("a").in_scope(|| rig.spin(round)));
                // Every other one starts before CUPTI has been detached.
                (round % 2 == 0).then(|| wait_until_off(rig));
                profile
            };
            let profiles = (1..=40).map(record).collect();
            is_done.store(true, Relaxed);
            profiles
        });
        (1..).zip(&profiles).for_each(|(round, profile)| assert_eq!(own_time(profile, "a"), us(round)));
        assert!(!rig.sim.cupti().is_in_driver);
    });
}

#[test]
fn a_dropped_recording_detaches_once_its_work_has_ended() {
    Rig::run(|rig| {
        let recording = rig.handle.record_kernels(simulated());
        rig.spin(50_000);
        drop(recording);
        wait_until_off(rig);
        assert!(!rig.sim.cupti().is_in_driver);
    });
}

#[test]
fn detaching_waits_for_a_graph_capture_to_end() {
    Rig::run(|rig| {
        let recording = rig.handle.record_kernels(simulated());
        let finish = || {
            drop(recording.finish());
            (0..3).for_each(|_| assert!(rig.handle.flush(PATIENCE)));
            assert_eq!(cupti_status(&rig.handle), "detaching");
        };
        rig.gpu.capture(&rig.stream, CaptureMode::Global, finish).unwrap();
        wait_until_off(rig);
        assert!(!rig.sim.cupti().is_in_driver);
    });
}

#[test]
fn a_graph_that_was_replayed_during_a_recording_still_runs_after_it() {
    Rig::run(|rig| {
        let graph = rig.gpu.capture(&rig.stream, CaptureMode::Global, || rig.spin(3)).unwrap();
        let profile = rig.record(|| info_span!("a").in_scope(|| graph.replay()));
        assert_eq!(own_time(&profile, "a"), us(3));
        wait_until_off(rig);
        graph.replay();
        // A later recording that sees no replay must not finalize either.
        drop(rig.record(|| rig.spin(1)));
        wait_until_off(rig);
        graph.replay();
        rig.stream.synchronize().unwrap();
        assert_says(cupti_status(&rig.handle), "not finalized");
    });
}

#[test]
fn a_cupti_before_12_6_is_not_finalized() {
    Rig::run(|rig| {
        rig.sim.stage_cupti(CuptiStaging { version: 23, ..Default::default() });
        for _ in 0..2 {
            assert_eq!(own_time(&rig.record(|| info_span!("a").in_scope(|| rig.spin(3))), "a"), us(3));
            wait_until_off(rig);
            assert_says(cupti_status(&rig.handle), "not finalized");
            assert!(rig.sim.cupti().is_in_driver && !rig.sim.cupti().is_subscribed);
        }
    });
}

#[test]
fn the_builders_use_follows_the_switch() {
    Subprocess::new().run(|| {
        Rig::new(tracing_cuda::builder().kernels(simulated())).check(|rig| {
            for _ in 0..2 {
                eventually(|| cupti_status(&rig.handle).starts_with("on ("));
                let recording = rig.handle.record();
                info_span!("a").in_scope(|| rig.spin(3));
                assert_eq!(own_time(&recording.finish(), "a"), us(3));
                rig.handle.set_enabled(false);
                wait_until_off(rig);
                assert!(!rig.sim.cupti().is_in_driver);
                rig.handle.set_enabled(true);
            }
        });
    });
}

#[test]
fn a_second_layer_steps_aside_until_the_first_is_gone() {
    Subprocess::new().run(|| {
        let sim = Sim::start();
        let gpu = sim.gpu(0);
        let first = tracing_cuda::builder().kernels(simulated()).build();
        assert!(first.1.flush(PATIENCE));
        let (layer, second) = tracing_cuda::builder().build();
        tracing_subscriber::registry().with(layer).init();
        assert_says(second.record_kernels(simulated()).finish(), "another tracing-cuda layer");

        drop(first);
        eventually(|| !sim.cupti().is_in_driver);
        let recording = second.record_kernels(simulated());
        info_span!("a").in_scope(|| gpu.spin(&gpu.legacy(), us(3)));
        assert_eq!(own_time(&recording.finish(), "a"), us(3));
    });
}

#[test]
fn exit_with_records_pending_keeps_the_programs_own_code() {
    let Some(outcome) = Subprocess::new().output(|| {
        let rig = Rig::new(tracing_cuda::builder().kernels(simulated()));
        let _recording = rig.handle.record();
        info_span!("a").in_scope(|| rig.spin(60_000_000));
        rig.handle.flush(us(10_000));
        std::process::exit(7)
    }) else {
        return;
    };
    assert_eq!((outcome.status.code(), &*outcome.stderr), (Some(7), ""));
}

#[test]
fn a_forked_child_leaves_cupti_alone() {
    Rig::run(|rig| {
        let recording = rig.handle.record_kernels(simulated());
        info_span!("a").in_scope(|| rig.spin(3));
        // SAFETY: the child takes no lock that another thread could hold, which is what is tested.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let _ = recording.finish();
            let is_refused = rig.handle.record_kernels(simulated()).finish().to_string().contains("forked");
            // SAFETY: no preconditions.
            unsafe { libc::_exit(i32::from(!is_refused || cupti_status(&rig.handle) != "off")) };
        }
        let mut status = -1;
        // SAFETY: it is this process's child.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!((status, own_time(&recording.finish(), "a")), (0, us(3)));
    });
}
