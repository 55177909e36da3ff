//! At the default settings, nothing private is kept, nothing is counted twice, and no wrong number is shown.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use tracing::{Instrument, info_span};
use tracing_cuda::{Batch, Problem, RecordOptions, Schedule, Stream, Untimed};

use crate::rig::*;

/// A step of `kernel` in four spans, and then a wait for the GPU.
fn step(rig: &Rig, stream: &CudaStream, kernel: Duration) {
    let _step = info_span!("step").entered();
    (0..4).for_each(|_| info_span!("layer").in_scope(|| rig.gpu.spin(stream, kernel)));
    info_span!("readback").in_scope(|| rig.gpu.readback(stream));
}

#[test]
fn a_wrong_bind_gives_no_times_but_the_cause_until_work_runs_on_the_stream() {
    for (is_per_thread, kernel) in [(true, us(500)), (false, us(500)), (true, us(3))] {
        let rig = Rig::new();
        let (other, bound) =
            (rig.gpu.stream(), if is_per_thread { rig.gpu.per_thread() } else { rig.stream.clone() });
        let _bound = Stream::from(&bound).bind();
        eventually(|| {
            (0..20).for_each(|_| step(&rig, &other, kernel));
            rig.seen().problems == [Problem::WrongStream]
        });
        let seen = rig.flushed();
        assert!(seen.times.is_empty() && seen.samples.is_empty() && seen.calls > 0, "{:?}", seen.times);
        drop(seen);
        assert!(rig.untimed(Untimed::WrongStream) > 0);
        assert!(rig.handle.status().to_string().contains("check the bind"));
        rig.assert_balanced(rig.handle.status().entered());

        eventually(|| {
            step(&rig, &bound, ms(1));
            let seen = rig.seen();
            seen.problems.is_empty() && seen.times.contains_key("layer")
        });
    }
}

#[test]
fn spans_that_each_wait_for_their_kernel_are_not_taken_for_a_wrong_bind() {
    for is_per_thread in [true, false] {
        let rig = Rig::new();
        let stream = if is_per_thread { rig.gpu.per_thread() } else { rig.stream.clone() };
        let (_bound, start, mut kernels) = (Stream::from(&stream).bind(), Instant::now(), 0);
        while start.elapsed() < ms(1500) {
            let _run = info_span!("run").entered();
            rig.gpu.spin(&stream, ms(1));
            rig.gpu.readback(&stream);
            kernels += 1;
        }
        assert!(rig.flushed().times["run"] >= us(950) * kernels);
        assert_eq!((rig.untimed(Untimed::WrongStream), rig.handle.status().problems()), (0, &[][..]));
    }
}

#[test]
fn a_stream_whose_kernels_end_before_their_spans_is_not_taken_for_empty_by_a_worker_on_the_same_core() {
    sim::Subprocess::new().run(|| {
        // The worker inherits the thread's core.
        let pinned = std::process::Command::new("taskset")
            .args(["-acp", &first_core(), &std::process::id().to_string()])
            .output();
        assert!(pinned.unwrap().status.success());
        let (rig, start) = (Rig::new(), Instant::now());
        while start.elapsed() < ms(1500) {
            let _step = info_span!("step").entered();
            for _ in 0..12 {
                let (_span, entered) = (info_span!("layer").entered(), Instant::now());
                rig.spin(us(600));
                while entered.elapsed() < ms(1) {}
            }
        }
        assert!(rig.flushed().times["layer"] > ms(1200));
        assert_eq!(rig.untimed(Untimed::WrongStream), 0);
    });
}

/// The lowest core that this process may run on.
fn first_core() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cores = status.split("Cpus_allowed_list:").nth(1).unwrap().trim_start();
    cores.chars().take_while(char::is_ascii_digit).collect()
}

#[test]
fn a_stream_that_four_threads_launch_on_at_once_is_counted_once() {
    let rig = Rig::new();
    let (gpu, stream, start) = (&rig.gpu, &rig.stream, Instant::now());
    // Left to themselves, the threads can fall into turns, each launching while the others wait for the GPU.
    let together = std::sync::Barrier::new(4);
    rig.on_threads(4, |_| {
        let _bound = Stream::from(stream).bind();
        for _ in 0..180 {
            together.wait();
            let _step = info_span!("step").entered();
            for _ in 0..4 {
                let _layer = info_span!("layer").entered();
                // With this, the other threads' kernels land inside the span.
                std::thread::sleep(us(100));
                gpu.spin(stream, us(500));
            }
            gpu.readback(stream);
        }
    });
    let (seen, elapsed) = (rig.flushed(), start.elapsed());
    let counted = seen.total_time() + seen.unattributed;
    assert!(counted <= elapsed && counted > elapsed / 2, "{counted:?} in {elapsed:?}");
    assert_eq!(seen.problems, [Problem::SharedStream]);
}

#[test]
fn threads_that_take_turns_on_a_stream_keep_their_times() {
    let rig = Rig::new();
    let (gpu, stream, turn) = (&rig.gpu, &rig.stream, Mutex::new(()));
    rig.on_threads(3, |_| {
        let _bound = Stream::from(stream).bind();
        for _ in 0..30 {
            let _turn = turn.lock().unwrap();
            let gate = sim::Gate::close(stream);
            info_span!("step").in_scope(|| gpu.spin(stream, ms(2)));
            gate.open();
            stream.synchronize().unwrap();
        }
    });
    let seen = rig.flushed();
    assert!(seen.times["step"].abs_diff(ms(180)) < ms(2) && seen.problems.is_empty(), "{:?}", seen.times);
}

/// A burst of steps of 30 us, most of which get no event. A gate keeps the host's speed out of their times.
fn short_steps(gpu: &sim::Gpu, stream: &Arc<CudaStream>, name: &str) {
    let (_bound, gate) = (Stream::from(stream).bind(), sim::Gate::close(stream));
    for _ in 0..100 {
        let step = if name == "first" { info_span!("first") } else { info_span!("second") };
        step.in_scope(|| gpu.spin(stream, us(30)));
    }
    gate.open();
    stream.synchronize().unwrap();
}

#[test]
fn threads_that_take_turns_at_short_steps_keep_their_times_and_idle_time_is_no_sharing() {
    let rig = Rig::new();
    rig.pass_start_up();
    let (gpu, stream, turn) = (&rig.gpu, &rig.stream, std::sync::Barrier::new(2));
    rig.on_threads(2, |thread| {
        for round in 0..40 {
            if round % 2 == thread {
                short_steps(gpu, stream, "first");
                std::thread::sleep(ms(50));
            }
            turn.wait();
        }
    });
    let seen = rig.flushed();
    assert_eq!((&seen.problems[..], seen.unattributed), (&[][..], Duration::ZERO));
    assert!(seen.times["first"].abs_diff(ms(120)) < ms(6), "{:?}", seen.times);
}

#[test]
fn time_that_a_thread_spends_on_another_stream_goes_to_no_span_of_the_first() {
    let rig = Rig::new();
    rig.pass_start_up();
    let other = rig.gpu.stream();
    for _ in 0..20 {
        short_steps(&rig.gpu, &rig.stream, "first");
        (0..20).for_each(|_| short_steps(&rig.gpu, &other, "second"));
    }
    let seen = rig.flushed();
    assert!(seen.times["first"].abs_diff(ms(60)) < ms(3), "{:?}", seen.times);
    assert!(seen.times["second"].abs_diff(ms(1200)) < ms(60), "{:?}", seen.times);
}

#[test]
fn steps_that_are_measured_for_being_unusual_do_not_skew_the_histogram() {
    let rig = Rig::with(tracing_cuda::builder().work_field("tokens"));
    rig.pass_start_up();
    let mut typical = Vec::new();
    eventually(|| {
        for burst in 0..200 {
            rig.gated(|| {
                for step in 0..50 {
                    let tokens = if burst % 4 == 3 && step == 25 { 100 } else { 1 };
                    info_span!("step", tokens).in_scope(|| rig.spin(us(10 * tokens)));
                }
            });
            rig.stream.synchronize().unwrap();
        }
        typical.extend(rig.flushed().samples.drain(..).filter_map(|sample| sample.typical_time()));
        typical.len() > 100
    });
    let long = typical.iter().filter(|time| **time > us(500)).count();
    // One step in 200 is long.
    assert!(long * 200 < 4 * typical.len() + 600, "{long} of {}", typical.len());
}

#[test]
fn short_steps_with_a_rare_stall_never_read_more_than_the_wall_clock() {
    let rig = Rig::new();
    let start = Instant::now();
    for n in 0..9000 {
        let _step = info_span!("step").entered();
        info_span!("work").in_scope(|| rig.spin(us(100)));
        let _sample = info_span!("sample").entered();
        if n % 3000 == 2000 {
            rig.stream.synchronize().unwrap();
            std::thread::sleep(ms(300));
        }
    }
    rig.stream.synchronize().unwrap();
    let seen = rig.flushed();
    assert!(seen.total_time() <= start.elapsed() && seen.times["sample"] > ms(850), "{:?}", seen.times);
}

#[test]
fn a_futures_work_counts_once_and_again_when_it_is_recorded_anew() {
    let work = Arc::new(Mutex::new(0.0));
    let for_sink = Arc::clone(&work);
    let sink = move |batch: &Batch| {
        *for_sink.lock().unwrap() += batch.calls().iter().filter_map(|it| it.work()).sum::<f64>()
    };
    let rig = Rig::with(tracing_cuda::builder().work_field("tokens").sink(sink));
    let (span, mut polls) = (info_span!("generate", tokens = 100), 0..4);
    let future = std::future::poll_fn(|_| polls.next().map_or(Poll::Ready(()), |_| Poll::Pending));
    let mut future = Box::pin(future.instrument(span.clone()));
    while future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {}
    assert_eq!((rig.flushed().calls, *work.lock().unwrap()), (5, 100.0));

    span.record("tokens", 7);
    (0..2).for_each(|_| span.in_scope(|| ()));
    drop(rig.flushed());
    assert_eq!(*work.lock().unwrap(), 107.0);
}

#[test]
fn what_is_always_kept_has_no_unlisted_text() {
    let rig = Rig::with(tracing_cuda::builder().attributes(["model"]).flight_recorder(4, 4));
    let step = || {
        info_span!("step", model = "small", prompt = "4111 1111", tokens = 3, cached = true).in_scope(|| ())
    };
    let recorded = rig.record(step);
    assert!(only(&recorded, "step").field("prompt").is_some());
    let (steps, flight) = (rig.flushed().steps.clone(), rig.handle.flight_record());
    for entry in [only(&flight, "step"), steps[0].entry()] {
        assert_eq!(entry.fields().map(|(name, _)| name).collect::<Vec<_>>(), ["model", "tokens", "cached"]);
    }
}

#[test]
fn a_schedule_ends_with_its_last_step_and_lets_the_next_one_start() {
    let rig = Rig::new();
    let start = || rig.handle.record_with(RecordOptions::new().schedule(Schedule::new(1, 0, 2))).unwrap();
    let steps = |count| (0..count).for_each(|_| info_span!("step").in_scope(|| ()));
    let first = start();
    steps(3);
    assert!(first.is_complete() && rig.handle.status().to_string().contains("within a budget"));
    let second = start();
    steps(5);
    assert_eq!([first, second].map(|recording| recording.finish().entries().len()), [2, 2]);
}

#[test]
fn a_recording_beyond_the_limit_says_so_and_one_after_a_finish_works() {
    let rig = Rig::new();
    let mut running: Vec<_> = (0..16).map(|_| rig.handle.record()).collect();
    assert!(rig.handle.record_with(RecordOptions::new()).unwrap_err().to_string().contains("16 recordings"));
    assert!(rig.record(|| ()).to_string().contains("16 recordings"));
    running.pop();
    assert_eq!(paths(&rig.record(|| info_span!("work").in_scope(|| ()))), ["work"]);
}

#[test]
fn a_panic_on_the_worker_is_reported_as_one() {
    /// Its sink panics, which the worker survives, and then its drop does, which the worker does not.
    struct PanicsTwice;
    impl Drop for PanicsTwice {
        fn drop(&mut self) {
            panic!("in a drop");
        }
    }
    let held = PanicsTwice;
    let rig = Rig::with(tracing_cuda::builder().sink(move |_: &Batch| panic!("{}", size_of_val(&held))));
    eventually(|| rig.seen().problems == [Problem::WorkerFailed]);
    let status = rig.handle.status().to_string();
    assert!(status.contains("has stopped: in a drop") && !status.contains("driver call"), "{status}");
    assert!(!rig.handle.flush(PATIENCE));
    info_span!("unharmed").in_scope(|| rig.spin(us(10)));
}

#[test]
fn each_measured_step_has_a_split_that_adds_up_to_its_time() {
    let rig = Rig::new();
    for n in 0..600 {
        rig.gated(|| {
            let _step = info_span!("step").entered();
            (0..5).for_each(|_| info_span!("layer").in_scope(|| rig.spin(us(100))));
            info_span!("head").in_scope(|| rig.spin(us(1000 + n)));
        });
        rig.stream.synchronize().unwrap();
    }
    let seen = rig.flushed();
    assert!(seen.steps.len() > 300);
    for step in &seen.steps {
        let sum: Duration = step.spans().iter().map(|span| span.time()).sum();
        assert!(sum.abs_diff(step.time()) < us(10) && step.time() >= us(1490), "{step:?}");
    }
}
