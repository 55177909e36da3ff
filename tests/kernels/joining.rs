//! Which entry gets a kernel, and what is said of those that none gets.

use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use sim::{CaptureMode, CuptiStaging, Subprocess};
use tracing::info_span;
use tracing_cuda::profile::{GroupBy, Measure};
use tracing_cuda::{Schedule, Stream};

use crate::rig::*;

#[test]
fn threads_streams_and_devices_keep_their_own_kernels() {
    Rig::run(|rig| {
        let gpus = [rig.gpu.clone(), rig.sim.gpu(1)];
        let profile = rig.record(|| {
            std::thread::scope(|scope| {
                for (gpu, thread) in gpus.iter().cycle().zip(1..=4) {
                    scope.spawn(move || {
                        let streams = [gpu.stream(), gpu.per_thread(), gpu.legacy()];
                        for stream in streams.iter().cycle().take(300) {
                            info_span!("work", thread).in_scope(|| gpu.spin(stream, us(thread)));
                        }
                    });
                }
            });
        });
        let report = profile.report(GroupBy::Field("thread".into()));
        for thread in 1..=4 {
            let row = report.row(&format!("work{{thread={thread}}}")).unwrap();
            assert_eq!(row.times(Measure::Kernel).unwrap().total(), us(300 * thread));
        }
    });
}

#[test]
fn crossed_exits_and_recursion_give_kernels_to_the_innermost_open_entry() {
    Rig::run(|rig| {
        let (a, b) = (info_span!("a"), info_span!("b"));
        let profile = rig.record(|| {
            let (in_a, in_b) = (a.enter(), b.enter());
            rig.spin(1);
            drop(in_a);
            rig.spin(2);
            b.in_scope(|| rig.spin(4));
            rig.spin(8);
            drop(in_b);
            rig.spin(16);
        });
        assert_eq!(
            ["a", "a/b", "a/b/b", "spin"].map(|path| own_time(&profile, path)),
            [0, 11, 4, 16].map(us)
        );
        assert_says(&profile, "31.000us in all; 4 of 5 (80.00%) tied to a span");
        assert_says(
            cupti_status(&rig.handle),
            "4 kernels, copies and fills tied to a span, 1 outside any span",
        );
    });
}

#[test]
fn any_order_of_enters_exits_and_launches_gives_each_entry_its_own_kernels() {
    Rig::run(|rig| {
        let streams = [rig.stream.clone(), rig.gpu.stream(), rig.gpu.per_thread()];
        let config = Config { cases: 60, failure_persistence: None, ..Config::default() };
        let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
        let programs = (any::<u64>(), 1..20usize, vec((0..4u8, 0..1000usize), 0..200));
        let check = |(seed, records_per_buffer, ops): (_, _, Vec<(u8, usize)>)| {
            rig.sim.stage_cupti(CuptiStaging { seed, records_per_buffer, ..Default::default() });
            let (mut expected, mut open) = (Vec::new(), Vec::new());
            let profile = rig.record(|| {
                for (op, pick) in ops {
                    match op {
                        0 => {
                            open.push((
                                expected.len(),
                                info_span!("entry", number = expected.len()).entered(),
                            ));
                            expected.push(us(0));
                        }
                        1 if !open.is_empty() => drop(open.remove(pick % open.len())),
                        _ => {
                            rig.gpu.spin(&streams[pick % 3], us(pick as u64 / 100));
                            open.last().inspect(|(number, _)| expected[*number] += us(pick as u64 / 100));
                        }
                    }
                }
                open.clear();
            });
            let report = profile.report(GroupBy::Field("number".into()));
            for (number, expected) in expected.into_iter().enumerate() {
                let times = report.row(&format!("entry{{number={number}}}")).unwrap().times(Measure::Kernel);
                prop_assert_eq!(times.map_or(us(0), |times| times.self_total()), expected);
            }
            Ok(())
        };
        runner.run(&programs, check).unwrap();
    });
}

#[test]
fn a_graphs_kernels_go_under_each_replay_and_not_to_the_entries_of_its_capture() {
    Rig::run(|rig| {
        let _bound = Stream::from(&rig.stream).bind();
        for mode in CaptureMode::ALL {
            rig.sim.stage_cupti(CuptiStaging { records_per_buffer: 4, ..Default::default() });
            let profile = rig.record(|| {
                let captured = || {
                    (1..=20).for_each(|micros| info_span!("captured").in_scope(|| rig.spin(micros * 10)));
                    // The worker flushes meanwhile.
                    rig.handle.flush(PATIENCE);
                };
                let graph = rig.gpu.capture(&rig.stream, mode, captured).unwrap();
                assert_eq!(graph.nodes(), 20);
                (0..3).for_each(|_| info_span!("replay").in_scope(|| graph.replay()));
            });
            let times = ["captured", "replay", "replay/captured"].map(|path| own_time(&profile, path));
            assert_eq!(times, [0, 0, 3 * 2100].map(us));
            assert_says(&profile, "Launches without a kernel record: 20 (");
        }
    });
}

#[test]
fn finishing_waits_for_all_of_a_graph_on_an_unbound_stream() {
    Rig::run(|rig| {
        rig.sim.stage_cupti(CuptiStaging { records_per_buffer: 1, ..Default::default() });
        let graph =
            rig.gpu.capture(&rig.stream, CaptureMode::Global, || [1, 200_000].map(|us| rig.spin(us))[0]);
        let profile = rig.record(|| info_span!("replay").in_scope(|| graph.unwrap().replay()));
        assert_eq!(own_time(&profile, "replay"), us(200_001));
        assert_eq!(rig.sim.calls().synchronising(), 0);
    });
}

#[test]
fn a_kernel_that_never_ends_is_counted_and_hides_no_other() {
    Rig::run(|rig| {
        let other = rig.gpu.stream();
        let recording = rig.handle.record_kernels(simulated());
        std::mem::forget(rig.sim.gate(&other));
        info_span!("stuck").in_scope(|| (0..10).for_each(|_| rig.gpu.spin(&other, us(1))));
        info_span!("done").in_scope(|| (0..10).for_each(|_| rig.spin(1)));
        assert_says(recording.snapshot(), "Launches without a kernel record: ");

        let start = Instant::now();
        let profile = recording.finish_within(Duration::from_millis(100));
        assert!(start.elapsed() < PATIENCE);
        assert_eq!(own_time(&profile, "done"), us(10));
        assert_says(&profile, "Kernel records without a time: 10 (not finished at the deadline");
        // Finalizing could wait for it.
        eventually(|| cupti_status(&rig.handle).starts_with("off, but not finalized"));
        assert!(rig.sim.cupti().is_in_driver && !rig.sim.cupti().is_subscribed);
    });
}

#[test]
fn a_record_finds_its_launch_after_very_many_later_ones() {
    Rig::run(|rig| {
        let other = rig.gpu.stream();
        let profile = rig.record(|| {
            let _gate = rig.sim.gate(&other);
            info_span!("late").in_scope(|| rig.gpu.spin(&other, us(7)));
            let _many = info_span!("many").entered();
            for _ in 0..6 {
                (0..40_000).for_each(|_| rig.gpu.spin(&rig.stream, Duration::from_nanos(100)));
                rig.handle.flush(PATIENCE);
            }
        });
        assert_eq!([own_time(&profile, "late"), own_time(&profile, "many")], [us(7), us(24_000)]);
    });
}

#[test]
fn records_that_cupti_drops_are_counted() {
    Rig::run(|rig| {
        rig.sim.stage_cupti(CuptiStaging { records_to_drop: 3, ..Default::default() });
        let profile = rig.record(|| info_span!("a").in_scope(|| (0..10).for_each(|_| rig.spin(1))));
        assert_eq!(own_time(&profile, "a"), us(7));
        assert_says(&profile, "Kernel records dropped: 3 (CUPTI or the worker had no room");
        assert_says(cupti_status(&rig.handle), "3 dropped");
    });
}

#[test]
fn a_stuck_worker_holds_up_no_launch_and_the_overflow_is_counted() {
    Subprocess::new().run(|| {
        let (entered, is_stuck) = std::sync::mpsc::channel();
        let (release, released) = std::sync::mpsc::channel::<()>();
        let sink = move |_: &tracing_cuda::Batch| _ = entered.send(()).map(|()| released.recv());
        Rig::new(tracing_cuda::builder().sink(sink)).check(|rig| {
            is_stuck.recv().unwrap();
            let recording = rig.handle.record_kernels(simulated());
            info_span!("a").in_scope(|| (0..200_000).for_each(|_| rig.spin(0)));
            let profile = recording.finish();
            drop(release);
            assert_says(&profile, "Kernel records dropped: ");
            let kept = profile.report(GroupBy::Name).row("spin").unwrap().calls();
            let dropped = profile.caveats().into_iter().find_map(|caveat| {
                caveat.strip_prefix("Kernel records dropped: ")?.split(' ').next()?.parse::<u64>().ok()
            });
            assert_eq!(kept + dropped.unwrap(), 200_000, "{profile}");
        });
    });
}

#[test]
fn a_recording_keeps_to_its_memory_limit() {
    Subprocess::new().run(|| {
        Rig::new(tracing_cuda::builder().recording_limit(10_000)).check(|rig| {
            let profile = rig.record(|| info_span!("a").in_scope(|| (0..1000).for_each(|_| rig.spin(1))));
            let kept = own_time(&profile, "a").as_micros();
            assert!((50..200).contains(&kept), "{kept}");
            assert_says(
                &profile,
                &format!("dropped: {} (the recording had reached its memory limit)", 1000 - kept),
            );
        });
    });
}

#[test]
fn overlapping_recordings_each_get_what_was_launched_during_them() {
    Rig::run(|rig| {
        let work = |micros| info_span!("a").in_scope(|| rig.spin(micros));
        work(1);
        let first = rig.handle.record_kernels(simulated());
        work(2);
        let (second, plain) = (rig.handle.record_kernels(simulated()), rig.handle.record());
        work(4);
        let first = first.finish();
        work(8);
        let second = second.finish();
        assert_eq!([own_time(&first, "a"), own_time(&second, "a")], [us(6), us(12)]);
        assert_says(&second, "2 of 2 (100.00%)");
        assert!(!plain.finish().has(Measure::Kernel));
    });
}

#[test]
fn a_scheduled_recording_has_only_the_kernels_of_its_steps() {
    Subprocess::new().run(|| {
        Rig::new(tracing_cuda::builder().kernels(simulated())).check(|rig| {
            let _bound = Stream::from(&rig.stream).bind();
            let recording = rig
                .handle
                .record_with(tracing_cuda::RecordOptions::new().schedule(Schedule::new(1, 1, 2)))
                .unwrap();
            [1, 2, 4, 8, 16].into_iter().for_each(|micros| info_span!("step").in_scope(|| rig.spin(micros)));
            let profile = recording.finish();
            assert_eq!(own_time(&profile, "step"), us(12));
            assert_says(&profile, "2 of 2 (100.00%)");
        });
    });
}
