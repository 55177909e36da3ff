//! Kernel time in the call tree: its paths, its inherited labels, and the calls of spans with no stream.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sim::{CaptureMode, Subprocess};
use tracing::field::Empty;
use tracing::info_span;
use tracing_cuda::cupti::Options;
use tracing_cuda::{Batch, Node, Problem, Stream};

use crate::rig::*;

/// What the sink has seen, by path and model, as in `decode/attn small`.
#[derive(Default)]
struct Seen {
    times: BTreeMap<String, Duration>,
    calls: BTreeMap<String, u64>,
    problems: Vec<Problem>,
    error: Option<f64>,
}

fn key(node: &Node) -> String {
    node.label("model").map_or(node.path().to_string(), |model| format!("{} {model}", node.path()))
}

fn with_sink(options: fn() -> Options, test: impl FnOnce(&Rig, &Mutex<Seen>)) {
    Subprocess::new().run(|| {
        let seen = Arc::new(Mutex::new(Seen::default()));
        let for_sink = Arc::clone(&seen);
        let sink = move |batch: &Batch| {
            let mut seen = for_sink.lock().unwrap();
            for time in batch.kernel_times() {
                assert_eq!(time.field("model"), time.node().label("model"));
                *seen.times.entry(key(time.node())).or_default() += time.time();
            }
            for calls in batch.calls() {
                *seen.calls.entry(key(calls.node())).or_default() += calls.count();
            }
            seen.problems.extend(batch.problems());
            seen.error = batch.kernel_time_error();
        };
        Rig::new(tracing_cuda::builder().kernels(options()).attributes(["model"]).sink(sink)).check(|rig| {
            assert!(rig.handle.flush(PATIENCE));
            test(rig, &seen);
        });
    });
}

fn finish(rig: &Rig) {
    rig.stream.synchronize().unwrap();
    assert!(rig.handle.flush(PATIENCE));
}

fn named<T, const N: usize>(pairs: [(&str, T); N]) -> BTreeMap<String, T> {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

#[test]
fn kernels_inherit_labels_even_from_a_field_that_is_recorded_after_their_launch() {
    with_sink(simulated, |rig, seen| {
        let _bound = Stream::from(&rig.stream).bind();
        for (model, micros) in [("small", 10), ("large", 70)].repeat(50) {
            let step = info_span!("decode", model = Empty).entered();
            info_span!("attn").in_scope(|| rig.spin(micros));
            step.record("model", model);
            rig.spin(1);
        }
        info_span!("load").in_scope(|| rig.spin(3));
        finish(rig);
        let expected = [
            ("decode small", us(50)),
            ("decode large", us(50)),
            ("decode/attn small", us(500)),
            ("decode/attn large", us(3500)),
            ("load", us(3)),
        ];
        assert_eq!(seen.lock().unwrap().times, named(expected));
    });
}

#[test]
fn spans_in_a_graph_get_the_path_and_the_labels_of_the_replay() {
    check_graph(simulated);
}

#[test]
fn sampled_time_in_a_graph_gets_the_path_and_the_labels_of_the_replay() {
    check_graph(|| simulated().sampled(true));
}

fn check_graph(options: fn() -> Options) {
    with_sink(options, |rig, seen| {
        let _bound = Stream::from(&rig.stream).bind();
        let model = || info_span!("block").in_scope(|| info_span!("attn").in_scope(|| rig.spin(200)));
        let graph = rig.gpu.capture(&rig.stream, CaptureMode::Global, model).unwrap();
        eventually(|| {
            for model in ["small", "large"] {
                info_span!("decode", model).in_scope(|| graph.replay());
            }
            finish(rig);
            seen.lock().unwrap().times.len() >= 2
        });
        let names: Vec<_> = seen.lock().unwrap().times.keys().cloned().collect();
        assert_eq!(names, ["decode/block/attn large", "decode/block/attn small"]);
    });
}

#[test]
fn with_no_stream_bound_launching_paths_have_their_calls_and_nothing_says_to_bind() {
    with_sink(simulated, |rig, seen| {
        for _ in 0..20 {
            info_span!("http").in_scope(|| ());
            info_span!("decode")
                .in_scope(|| (0..3).for_each(|_| info_span!("attn").in_scope(|| rig.spin(5))));
        }
        finish(rig);
        let status = rig.handle.status().to_string();
        assert!(!status.contains("bind"), "{status}");
        let seen = seen.lock().unwrap();
        assert_eq!(seen.calls, named([("decode", 20), ("decode/attn", 60)]));
        assert_eq!((&seen.problems[..], seen.error), (&[][..], None));
    });
}

/// CubeCL's pattern. Each step is longer than the shortest window, and its kernels are launched in a burst.
#[test]
fn long_steps_whose_kernels_a_helper_thread_launches_get_their_sampled_time() {
    with_sink(
        || simulated().sampled(true).helper_threads(true),
        |rig, seen| {
            let mut steps = 0;
            let mut step = || {
                info_span!("step").in_scope(|| {
                    std::thread::scope(|scope| drop(scope.spawn(|| (0..10).for_each(|_| rig.spin(7_000)))));
                    rig.stream.synchronize().unwrap();
                    // With this much host work, the result does not depend on the machine's load.
                    std::thread::sleep(us(30_000));
                });
                steps += 1;
            };
            eventually(|| {
                step();
                !seen.lock().unwrap().times.is_empty()
            });
            (0..3).for_each(|_| step());
            finish(rig);
            let seen = seen.lock().unwrap();
            assert!(seen.times["step"].abs_diff(us(70_000) * steps) < us(10), "{steps}: {:?}", seen.times);
            assert!(seen.error.is_some());
        },
    );
}
