//! Spans inside replayed graphs.

use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use sim::{CaptureMode, CuptiStaging, Graph, RecordedGraph, Subprocess};
use tracing::info_span;
use tracing_cuda::profile::{GroupBy, Measure, Verdict};
use tracing_cuda::{Profile, Stream};

use crate::rig::*;

const LEFT: &str = "Kernels of graphs left under their replay: ";

fn capture(rig: &Rig, work: impl FnOnce()) -> Graph {
    let _bound = Stream::from(&rig.stream).bind();
    rig.gpu.capture(&rig.stream, CaptureMode::Global, work).unwrap()
}

fn replayed(rig: &Rig, graph: &Graph) -> Profile {
    rig.record(|| info_span!("replay").in_scope(|| graph.replay()))
}

/// A kernel that differs from others by its grid.
fn kernel(rig: &Rig, blocks: u32, micros: u64) {
    rig.gpu.spin_blocks(&rig.stream, blocks, us(micros));
}

fn two_spans(rig: &Rig, blocks: u32, micros: u64) {
    info_span!("a").in_scope(|| kernel(rig, blocks, micros));
    info_span!("b").in_scope(|| kernel(rig, blocks, 2 * micros));
}

#[track_caller]
fn assert_times<const N: usize>(profile: &Profile, paths: [&str; N], micros: [u64; N]) {
    assert_eq!(paths.map(|path| own_time(profile, path)), micros.map(us), "{profile}");
}

#[test]
fn a_graph_that_was_captured_long_before_gives_each_span_its_recorded_time() {
    Rig::run(|rig| {
        let bound = Stream::from(&rig.stream).bind();
        let model = RecordedGraph::llama(&rig.gpu, &rig.stream);
        let graph = model.capture(1, |name| sim::recorded_span!(name).entered());
        assert_eq!((graph.nodes(), rig.sim.cupti().subscriptions), (2712, 0));
        let decode = || {
            for _ in 0..10 {
                let _step = info_span!("decode").entered();
                graph.replay();
                rig.stream.synchronize().unwrap();
            }
        };
        let timed = rig.record(decode);
        drop(bound);
        for profile in [&timed, &rig.record(decode)] {
            let report = profile.report(GroupBy::Name);
            for (name, entries, time) in RecordedGraph::totals() {
                let (name, entries) =
                    if name == RecordedGraph::OUTSIDE { ("decode", 1) } else { (name, entries) };
                let row = report.row(name).unwrap();
                assert_eq!(
                    (row.calls(), row.times(Measure::Kernel).unwrap().self_total()),
                    (10 * entries, 10 * time)
                );
            }
            assert_eq!(calls(profile, "decode/block/attn/linear"), 1200);
            assert!(!profile.to_string().contains(LEFT), "{profile}");
            assert!(saved(profile).1 == *profile);
        }

        // Reports that go by GPU time have the spans too, and count no time twice.
        let mut folded = Vec::new();
        timed.write_folded_stacks(&mut folded, Measure::Gpu).unwrap();
        assert_says(String::from_utf8(folded).unwrap(), "decode;block;attn;linear ");
        let own: std::time::Duration = timed.entries().iter().filter_map(|entry| entry.self_gpu_time()).sum();
        assert_eq!(
            own,
            timed.report(GroupBy::Name).row("decode").unwrap().times(Measure::Gpu).unwrap().total()
        );
        assert!(saved(&timed).0.iter().any(|event| event["cat"] == "gpu" && event["name"] == "linear"));
    });
}

#[test]
fn graph_decode_is_gpu_bound() {
    Rig::run(|rig| {
        let graph = capture(rig, || two_spans(rig, 1, 200_000));
        let profile = replayed(rig, &graph);
        assert_eq!(profile.verdicts().map(|(_, verdict)| verdict).collect::<Vec<_>>(), [Verdict::GpuBound]);
        assert_says(&profile, "Step replay: GPU-bound in 1 of 1.");
    });
}

#[test]
fn graphs_for_eight_batch_sizes_each_have_their_own_spans() {
    Rig::run(|rig| {
        // The larger batches take another way through the model, with the same kernel names.
        let model = |batch| match batch {
            ..=4 => two_spans(rig, batch, batch.into()),
            _ => info_span!("c").in_scope(|| two_spans(rig, batch, batch.into())),
        };
        let graphs: Vec<_> = (1..=8).map(|batch| capture(rig, || model(batch))).collect();
        let profile = rig.record(|| {
            for graph in &graphs {
                info_span!("replay").in_scope(|| graph.replay());
            }
        });
        assert_times(
            &profile,
            ["replay", "replay/a", "replay/b", "replay/c/a", "replay/c/b"],
            [0, 10, 20, 26, 52],
        );
    });
}

#[test]
fn where_captures_with_the_same_kernels_disagree_a_kernel_stays_under_the_replay() {
    Rig::run(|rig| {
        let graph = capture(rig, || two_spans(rig, 1, 1));
        let _twin = capture(rig, || {
            info_span!("a").in_scope(|| kernel(rig, 1, 1));
            info_span!("other").in_scope(|| kernel(rig, 1, 2));
        });
        let profile = replayed(rig, &graph);
        assert_times(&profile, ["replay", "replay/a"], [2, 1]);
        assert_eq!([calls(&profile, "replay/b"), calls(&profile, "replay/other")], [0, 0]);
        assert_says(&profile, &format!("{LEFT}1 (several captures have the same kernels"));
        assert_says(cupti_status(&rig.handle), "1 of them in graphs whose captured spans are not known");
    });
}

#[test]
fn a_fork_to_a_side_stream_keeps_its_spans_and_has_an_idle_share() {
    Rig::run(|rig| {
        let side = rig.gpu.stream();
        let graph = capture(rig, || {
            side.join(&rig.stream).unwrap();
            info_span!("side").in_scope(|| rig.gpu.spin(&side, us(5)));
            info_span!("main").in_scope(|| rig.spin(7));
            rig.stream.join(&side).unwrap();
        });
        let _bound = Stream::from(&rig.stream).bind();
        let profile = replayed(rig, &graph);
        assert_times(&profile, ["replay", "replay/side", "replay/main"], [0, 5, 7]);
        assert!(profile.report(GroupBy::Name).row("side").unwrap().idle_share().is_some());
    });
}

#[test]
fn a_clone_and_an_update_have_the_spans_of_what_they_run() {
    Rig::run(|rig| {
        let graph = capture(rig, || two_spans(rig, 1, 1));
        assert_times(&replayed(rig, &graph.cloned()), ["replay/a", "replay/b"], [1, 2]);
        graph.update_from(&capture(rig, || info_span!("c").in_scope(|| two_spans(rig, 2, 10))));
        assert_times(&replayed(rig, &graph), ["replay", "replay/c/a", "replay/c/b"], [0, 10, 20]);
    });
}

#[test]
fn a_child_graphs_kernels_stay_under_the_replay() {
    Rig::run(|rig| {
        let child = capture(rig, || two_spans(rig, 1, 10));
        let graph = capture(rig, || {
            info_span!("x").in_scope(|| kernel(rig, 2, 1));
            info_span!("y").in_scope(|| child.add_as_child(&rig.stream));
            info_span!("z").in_scope(|| kernel(rig, 2, 2));
        });
        let profile = replayed(rig, &graph);
        assert_times(&profile, ["replay", "replay/x", "replay/y", "replay/z"], [30, 1, 0, 2]);
        assert_says(&profile, &format!("{LEFT}2 (they are in a child graph"));

        let _only_a_child = capture(rig, || info_span!("y").in_scope(|| child.add_as_child(&rig.stream)));
        let after_an_allocation = capture(rig, || {
            let _memory = rig.stream.alloc_zeros::<u8>(4).unwrap().leak();
            two_spans(rig, 3, 1);
        });
        assert_times(&replayed(rig, &after_an_allocation), ["replay/a", "replay/b"], [1, 2]);
    });
}

#[test]
fn a_graph_built_by_hand_gets_no_spans_from_captures_that_start_like_it() {
    Rig::run(|rig| {
        let _others = [capture(rig, || two_spans(rig, 2, 1)), capture(rig, || two_spans(rig, 1, 1))];
        for nodes in [1, 5] {
            let profile = replayed(rig, &Graph::by_hand(&rig.gpu, &rig.stream, &vec![us(1); nodes]));
            assert_eq!((own_time(&profile, "replay"), profile.entries().len()), (us(nodes as u64), 1));
            assert_says(&profile, &format!("{LEFT}{nodes} (no capture with spans fits the graph"));
        }
    });
}

#[test]
fn a_loop_has_all_its_passes_or_a_footer_that_says_why_not() {
    Rig::run(|rig| {
        let body = capture(rig, || rig.spin(1000));
        let with_loop = || capture(rig, || info_span!("a").in_scope(|| body.add_as_loop(&rig.stream, 10)));
        let before = with_loop();
        let profile = rig.record(|| {
            let _step = info_span!("replay").entered();
            before.replay();
            rig.stream.synchronize().unwrap();
        });
        assert_eq!(calls(&profile, "replay/spin"), 1);
        assert_says(&profile, "CUPTI may record only one pass of a loop");
        assert!(profile.verdicts().all(|(_, verdict)| verdict != Verdict::HostBound));
        assert_eq!(calls(&replayed(rig, &with_loop()), "replay/spin"), 10);
    });
}

#[test]
fn spans_that_straddle_a_capture_take_no_kernel_that_may_not_be_theirs() {
    Rig::run(|rig| {
        let _bound = Stream::from(&rig.stream).bind();
        info_span!("begin").in_scope(|| rig.gpu.begin_capture(&rig.stream, CaptureMode::Global));
        two_spans(rig, 1, 1);
        let graph = info_span!("end").in_scope(|| {
            rig.spin(8);
            rig.gpu.end_capture(&rig.stream).unwrap()
        });
        let profile = replayed(rig, &graph);
        assert_times(&profile, ["replay", "replay/a", "replay/b"], [8, 1, 2]);
        assert_says(&profile, &format!("{LEFT}1 (a span was still open"));
    });
}

#[test]
fn a_capture_that_begins_deep_in_an_old_loop_puts_nothing_under_a_wrong_span() {
    Rig::run(|rig| {
        let _bound = Stream::from(&rig.stream).bind();
        let (block, linear) = (info_span!("block"), info_span!("linear"));
        let model = |launch: &dyn Fn(u64)| {
            for _ in 0..200 {
                let _block = block.enter();
                launch(1);
                linear.in_scope(|| launch(2));
            }
        };
        // Each pass has its own entry: the children of one that stayed open would count as steps, and notice at once.
        let step = info_span!("step");
        for _ in 0..60 {
            step.in_scope(|| model(&|_| ()));
        }
        let graph = step.in_scope(|| {
            rig.gpu.capture(&rig.stream, CaptureMode::Global, || model(&|micros| rig.spin(micros))).unwrap()
        });
        let profile = replayed(rig, &graph);
        let report = profile.report(GroupBy::Path);
        let mut placed = 0;
        for (path, micros) in [("replay/block/spin", 1), ("replay/block/linear/spin", 2)] {
            let times = *report.row(path).unwrap().times(Measure::Kernel).unwrap();
            assert_eq!(times.total(), us(micros * times.count()));
            placed += times.count();
        }
        assert_eq!(placed + calls(&profile, "replay/spin"), 400);
        assert_says(&profile, &format!("{LEFT}{} (the capture began deep", 400 - placed));
    });
}

#[test]
fn a_capture_during_a_recording_needs_no_bound_stream() {
    Rig::run(|rig| {
        let profile = rig.record(|| {
            let graph = rig.gpu.capture(&rig.stream, CaptureMode::Global, || two_spans(rig, 1, 1)).unwrap();
            graph.replay();
        });
        let replayed = profile.entries().iter().filter(|entry| entry.host_time().is_zero());
        assert_eq!(replayed.map(|entry| entry.name()).collect::<Vec<_>>(), ["a", "b"]);
        assert_times(&profile, ["a", "b"], [1, 2]);
    });
}

/// Enters a span on another thread that has the stream bound, and says whether that thread read a graph.
fn bystander_reads_the_graph(rig: &Rig) -> bool {
    let (stream, before) = (Stream::from(&rig.stream), rig.sim.calls().of("cuGraphGetNodes"));
    let enter = move || {
        let _bound = stream.bind();
        info_span!("bystander").in_scope(|| ());
    };
    std::thread::spawn(enter).join().unwrap();
    rig.sim.calls().of("cuGraphGetNodes") > before
}

#[test]
fn a_second_thread_on_a_capturing_stream_leaves_the_graph_unread_and_its_kernels_under_the_replay() {
    Rig::run(|rig| {
        let between_spans = capture(rig, || {
            two_spans(rig, 1, 1);
            assert!(!bystander_reads_the_graph(rig));
            two_spans(rig, 1, 1);
        });
        let in_a_span = info_span!("capture").in_scope(|| {
            capture(rig, || {
                assert!(!bystander_reads_the_graph(rig));
                two_spans(rig, 2, 2);
            })
        });
        for graph in [between_spans, in_a_span] {
            let profile = replayed(rig, &graph);
            assert_eq!((own_time(&profile, "replay"), profile.entries().len()), (us(6), 1));
            assert_says(&profile, "let no other thread have a span open on it");
        }
    });
}

/// One thread enters spans on a stream, while another that has no span makes captures of this length on it.
fn check_captures_without_spans(length: Duration) {
    Rig::run(|rig| {
        if length.is_zero() {
            // A whole capture can fit between the layer's looks before and after a record. The query of that event then
            // fails, which harms nothing. One can also begin before the layer has seen any, so it meets the stream first.
            rig.sim.allow_misuse();
            let _bound = Stream::from(&rig.stream).bind();
            info_span!("warm_up").in_scope(|| ());
        }
        let (gpu, stream) = (&rig.gpu, &rig.stream);
        std::thread::scope(|scope| {
            let capturer = scope.spawn(|| {
                let start = Instant::now();
                while start.elapsed() < Duration::from_secs(1) {
                    let begun = Instant::now();
                    let work = || {
                        gpu.spin(stream, us(1));
                        while begun.elapsed() < length {}
                    };
                    drop(gpu.capture(stream, CaptureMode::Global, work));
                }
            });
            while !capturer.is_finished() {
                let _bound = Stream::from(stream).bind();
                info_span!("bystander").in_scope(|| ());
            }
        });
        assert!(rig.sim.calls().of("cuStreamGetCaptureInfo_v2") > 0, "no span met a capture");
        assert_eq!(
            (rig.sim.calls().of("cuGraphGetNodes"), rig.sim.counters().uses_of_destroyed_handles),
            (0, 0)
        );
    });
}

#[test]
fn short_captures_of_a_thread_without_spans_are_not_read() {
    check_captures_without_spans(Duration::ZERO);
}

#[test]
fn long_captures_of_a_thread_without_spans_are_not_read() {
    check_captures_without_spans(Duration::from_millis(300));
}

#[test]
fn a_capture_that_cupti_saw_begin_keeps_its_spans_beside_a_second_thread() {
    Rig::run(|rig| {
        let _recording = rig.handle.record_kernels(simulated());
        let graph = capture(rig, || {
            assert!(!bystander_reads_the_graph(rig));
            two_spans(rig, 1, 1);
        });
        assert_times(&replayed(rig, &graph), ["replay", "replay/a", "replay/b"], [0, 1, 2]);
    });
}

#[test]
fn a_capture_on_the_default_stream_keeps_its_spans_while_other_threads_have_none_open_on_it() {
    Subprocess::new().run(|| {
        let sim = sim::Sim::start();
        let gpu = sim.gpu(0);
        let stream = gpu.stream();
        let handle = install(tracing_cuda::builder().default_stream(Stream::from(&stream)));
        Rig { handle, stream, gpu, sim }.check(|rig| {
            let (gpu, stream, barrier) = (&rig.gpu, &rig.stream, &std::sync::Barrier::new(4));
            let pause = || [(); 2].map(|()| barrier.wait());
            let graph = std::thread::scope(|scope| {
                scope.spawn(|| {
                    let _bound = Stream::from(stream).bind();
                    info_span!("warm_up").in_scope(|| gpu.spin(stream, us(1)));
                    pause();
                });
                scope.spawn(|| info_span!("without_a_context").in_scope(pause));
                scope.spawn(|| {
                    let _bound = Stream::from(gpu.stream()).bind();
                    info_span!("on_another_stream").in_scope(pause);
                });
                barrier.wait();
                let graph = gpu.capture(stream, CaptureMode::Global, || two_spans(rig, 1, 1));
                barrier.wait();
                graph.unwrap()
            });
            assert_times(&replayed(rig, &graph), ["replay", "replay/a", "replay/b"], [0, 1, 2]);
        });
    });
}

#[test]
fn a_stream_or_context_that_ends_during_its_capture_is_not_used_again() {
    for resets_the_device in [false, true] {
        Rig::run(|rig| {
            let _recording = rig.handle.record_kernels(simulated());
            let gpu = rig.sim.gpu(1);
            let stream = gpu.stream();
            gpu.begin_capture(&stream, CaptureMode::Global);
            info_span!("captured").in_scope(|| gpu.spin(&stream, us(1)));
            if resets_the_device {
                std::mem::forget((stream, gpu));
                // SAFETY: nothing of that context is used again.
                unsafe { cudarc::driver::sys::cuDevicePrimaryCtxReset_v2(1) }.result().unwrap();
            } else {
                drop(stream);
                std::mem::forget(gpu);
            }
            let before = rig.sim.my_calls();
            info_span!("eager").in_scope(|| ());
            assert_eq!(rig.sim.my_calls(), before);
        });
    }
}

#[test]
fn a_graph_keeps_its_spans_after_100_000_others_have_come_and_gone() {
    fn resident_kib() -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
    Rig::run(|rig| {
        let graph = capture(rig, || two_spans(rig, 1, 1));
        let (span, before) = (info_span!("c"), resident_kib());
        for round in 0..100_000 {
            drop(capture(rig, || span.in_scope(|| kernel(rig, 2 + round % 4, 1))));
        }
        assert!(resident_kib() < before + 16 * 1024);
        assert_times(&replayed(rig, &graph), ["replay/a", "replay/b"], [1, 2]);
    });
}

#[test]
fn a_huge_graph_keeps_its_nodes_and_is_marked_up_to_the_limit() {
    Rig::run(|rig| {
        let span = info_span!("a");
        let graph = capture(rig, || {
            for _ in 0..10_000 {
                span.in_scope(|| [(); 5].map(|()| rig.spin(1)));
            }
        });
        assert_eq!(graph.nodes(), 50_000);
        let profile = replayed(rig, &graph);
        let (marked, rest) = (calls(&profile, "replay/a/spin"), calls(&profile, "replay/spin"));
        assert!(marked > 25_000 && marked + rest == 50_000, "{profile}");
        assert_says(&profile, &format!("{LEFT}{rest} (the graph has too many nodes"));
    });
}

#[test]
fn any_capture_gives_each_span_what_it_gets_when_run_eagerly() {
    Rig::run(|rig| {
        let spans = [info_span!("a"), info_span!("b"), info_span!("c")];
        let config = Config { cases: 40, failure_persistence: None, ..Config::default() };
        let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
        let next_grid = std::cell::Cell::new(1);
        let check = |(seed, records_per_buffer, ops): (_, _, Vec<(u8, usize)>)| {
            rig.sim.stage_cupti(CuptiStaging { seed, records_per_buffer, ..Default::default() });
            let blocks = next_grid.replace(next_grid.get() + 1);
            let model = || {
                let (_model, mut open) = (info_span!("model").entered(), Vec::new());
                kernel(rig, blocks, 1);
                for &(op, pick) in &ops {
                    match op {
                        0 => open.push(spans[pick % 3].enter()),
                        1 if !open.is_empty() => drop(open.remove(pick % open.len())),
                        _ => kernel(rig, blocks, pick as u64),
                    }
                }
            };
            let eager = rig.record(|| info_span!("replay").in_scope(model));
            let rows = |profile: &Profile| {
                let report = profile.report(GroupBy::Path);
                let row = |row: &tracing_cuda::profile::Row| {
                    (row.path().to_owned(), row.calls(), row.times(Measure::Kernel).unwrap().self_total())
                };
                report.rows().map(row).collect::<std::collections::BTreeSet<_>>()
            };
            prop_assert_eq!(rows(&replayed(rig, &capture(rig, model))), rows(&eager));
            Ok(())
        };
        runner.run(&(any::<u64>(), 1..20usize, vec((0..4u8, 0..10usize), 0..60)), check).unwrap();
    });
}
