//! Starting, stopping, exit and `fork`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sim::{CaptureMode, CuptiStaging, Sim, Subprocess};
use tracing::info_span;
use tracing_cuda::Stream;
use tracing_cuda::profile::Measure;
use tracing_subscriber::prelude::*;

use crate::rig::*;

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
fn a_capture_during_a_recording_survives_its_end_and_rules_out_finalizing() {
    Rig::run(|rig| {
        let recording = rig.handle.record_kernels(simulated());
        let finish = || {
            drop(recording.finish());
            wait_until_off(rig);
        };
        rig.gpu.capture(&rig.stream, CaptureMode::Global, finish).unwrap();
        assert!(rig.sim.cupti().is_in_driver);
        assert_says(cupti_status(&rig.handle), "not finalized");
    });
}

#[test]
fn a_graph_that_was_replayed_during_a_recording_still_runs_after_it() {
    Rig::run(|rig| {
        let graph = rig.gpu.capture(&rig.stream, CaptureMode::Global, || rig.spin(3)).unwrap();
        let profile = rig.record(|| info_span!("a").in_scope(|| graph.replay()));
        assert_eq!(own_time(&profile, "a"), us(3));
        assert_says(
            saved(&profile).1.summary(),
            "CUPTI cannot safely leave this process: for the rest of the run",
        );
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
fn a_hundred_recordings_do_no_harm_to_threads_that_keep_replaying() {
    for pauses in [&[100][..], &[100, 300, 20_000]] {
        Rig::run(|rig| {
            let (is_done, gpu) = (&AtomicBool::new(false), &rig.gpu);
            let replay = |pause| {
                let stream = gpu.stream();
                let _bound = Stream::from(&stream).bind();
                let inside = || info_span!("inside").in_scope(|| gpu.spin(&stream, us(1)));
                let graph = gpu.capture(&stream, CaptureMode::ThreadLocal, inside).unwrap();
                while !is_done.load(Relaxed) {
                    info_span!("decode").in_scope(|| graph.replay());
                    std::thread::sleep(us(pause));
                }
                stream.synchronize().unwrap();
            };
            let profiles: Vec<_> = std::thread::scope(|scope| {
                for &pause in pauses {
                    scope.spawn(move || replay(pause));
                }
                let record = |_| {
                    let profile = rig.record(|| {
                        info_span!("a").in_scope(|| rig.spin(3));
                        std::thread::sleep(us(500));
                    });
                    wait_until_off(rig);
                    profile
                };
                let profiles = (0..100).map(record).collect();
                is_done.store(true, Relaxed);
                profiles
            });
            assert!(profiles.iter().all(|profile| own_time(profile, "a") == us(3)));
            assert!(profiles.iter().any(|profile| calls(profile, "decode/inside") > 0));
        });
    }
}

#[test]
fn attaching_behind_a_hung_kernel_holds_up_neither_launches_nor_the_worker() {
    Rig::run(|rig| {
        let other = rig.gpu.stream();
        let gate = rig.sim.gate(&other);
        let recording = rig.handle.record_kernels(simulated());
        info_span!("early").in_scope(|| rig.spin(1));
        assert!(rig.handle.flush(PATIENCE));
        assert_says(cupti_status(&rig.handle), "attaching");
        gate.open();
        eventually(|| cupti_status(&rig.handle).starts_with("on ("));
        info_span!("late").in_scope(|| rig.spin(2));
        let profile = recording.finish();
        assert_eq!([own_time(&profile, "early"), own_time(&profile, "late")], [us(0), us(2)]);
        assert_says(&profile, "The first kernels are missing");
    });
}

#[test]
fn a_capture_that_fails_to_begin_or_to_end_is_counted_rightly() {
    use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    Rig::run(|rig| {
        drop(rig.record(|| assert!(rig.gpu.legacy().begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).is_err())));
        wait_until_off(rig);
        assert!(!rig.sim.cupti().is_in_driver);

        let other = rig.gpu.stream();
        let profile = rig.record(|| {
            rig.gpu.begin_capture(&rig.stream, CaptureMode::Global);
            assert!(rig.gpu.end_capture(&other).is_err());
            info_span!("a").in_scope(|| rig.spin(3));
            let graph = rig.gpu.end_capture(&rig.stream).unwrap();
            info_span!("replay").in_scope(|| graph.replay());
        });
        assert_eq!(own_time(&profile, "replay/a"), us(3));
    });
}

#[test]
fn after_a_fatal_error_there_is_a_true_status_and_no_numbers() {
    Rig::run(|rig| {
        let profile = rig.record(|| {
            info_span!("a").in_scope(|| rig.spin(3));
            rig.stream.synchronize().unwrap();
            rig.handle.flush(PATIENCE);
            rig.sim.fail_cupti();
            assert_says(
                cupti_status(&rig.handle),
                "not available: it stopped after a fatal error (8: out of memory)",
            );
        });
        for profile in [profile, rig.record(|| info_span!("a").in_scope(|| rig.spin(3)))] {
            assert!(!profile.has(Measure::Kernel));
            assert_says(&profile, "fatal error");
        }
        assert_eq!(rig.sim.cupti().subscriptions, 1);
    });
}

#[test]
fn a_profiler_that_changes_cuptis_clock_gets_it_and_leaves_no_numbers() {
    Rig::run(|rig| {
        let work = || info_span!("a").in_scope(|| rig.spin(3));
        let during = rig.record(|| {
            rig.sim.stage_cupti(CuptiStaging { ticks_per_nanosecond: 3, ..Default::default() });
            work();
        });
        for profile in [during, rig.record(work)] {
            assert!(!profile.has(Measure::Kernel));
            assert_says(&profile, "another profiler in this process, such as PyTorch's");
        }
        assert_says(cupti_status(&rig.handle), "not available: another profiler");
        eventually(|| !rig.sim.cupti().is_subscribed);
        let cupti = rig.sim.cupti();
        assert_eq!((cupti.is_in_driver, cupti.subscriptions), (true, 1));
    });
}

#[test]
fn a_loaded_libtorch_is_warned_of() {
    Rig::run(|rig| {
        assert!(!rig.record(|| rig.spin(1)).to_string().contains("PyTorch"));
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = folder.path().join("libtorch_cpu.so");
        std::fs::copy(sim::library_path().unwrap(), &path).unwrap();
        // SAFETY: it is a copy of the simulated driver, which does nothing until it is called.
        let _library = unsafe { libloading::Library::new(&path) }.unwrap();
        let profile = rig.record(|| assert_says(cupti_status(&rig.handle), "PyTorch is loaded"));
        assert_says(&profile, "PyTorch is loaded");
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
fn records_are_not_switched_during_exit() {
    type Late = Box<dyn FnOnce()>;
    static LATE: std::sync::atomic::AtomicPtr<Late> = std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn after_the_layers_handlers() {
        // SAFETY: it came from `Box::into_raw`, on this thread, and is used once.
        let late = unsafe { Box::from_raw(LATE.load(Relaxed)) };
        late();
    }
    let Some(outcome) = Subprocess::new().output(|| {
        // SAFETY: the handler is a plain function.
        unsafe { libc::atexit(after_the_layers_handlers) };
        let rig = Rig::new(tracing_cuda::builder());
        let recording = rig.handle.record_kernels(simulated());
        let late: Late = Box::new(move || {
            drop(recording);
            // Records are switched on another thread, which needs time to do so.
            std::thread::sleep(us(200_000));
            // SAFETY: no preconditions.
            unsafe { libc::_exit(if rig.sim.cupti().is_recording { 7 } else { 8 }) }
        });
        LATE.store(Box::into_raw(Box::new(late)), Relaxed);
        std::process::exit(0)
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
