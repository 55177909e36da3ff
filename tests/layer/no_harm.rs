//! The program runs as it would without the layer.

use std::sync::mpsc;
use std::time::Duration;

use cudarc::driver::result::ctx;
use sim::{CUresult, Driver, Gate, Sim, Subprocess};
use tracing::info_span;
use tracing_cuda::{Batch, Budget, Stream, Untimed};

use crate::rig::*;

fn unlimited() -> tracing_cuda::Builder {
    tracing_cuda::builder().budget(Budget::UNLIMITED)
}

#[test]
fn building_and_binding_call_no_driver() {
    let sim = Sim::start();
    let (_layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
    assert_eq!(sim.my_calls().total(), 0);
}

#[test]
fn a_program_with_no_context_gets_none() {
    let sim = Sim::start();
    let (layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
    let profile = layer.record(|| info_span!("work").in_scope(|| ()));
    assert_eq!(only(&profile, "work").untimed(), Some(Untimed::NoContext));
    assert!(profile.to_string().contains("has no CUDA context"), "{profile}");
    assert_eq!((sim.counters().contexts_created, sim.counters().primary_retains), ([0, 0], [0, 0]));
}

#[test]
fn a_program_on_device_1_gets_no_context_on_device_0() {
    let sim = Sim::start();
    let gpu = sim.gpu(1);
    let (layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
    let profile = layer.record(|| info_span!("work").in_scope(|| gpu.spin(&gpu.per_thread(), ms(1))));
    let device = tracing_cuda::Device::new(1).properties().unwrap();
    assert_eq!(only(&profile, "work").device_id(), Some(device.uuid.as_str()));
    assert_eq!((sim.counters().contexts_created, sim.counters().primary_retains[0]), ([0, 1], 0));
    // The worker holds the context only while it polls.
    eventually(|| sim.counters().primary_references == 1);
}

#[test]
fn a_fresh_thread_is_timed_and_is_left_without_a_current_context() {
    let rig = Rig::new();
    let streams = [rig.gpu.stream(), rig.gpu.per_thread()];
    let profile = rig.record(|| {
        rig.on_threads(2, |index| {
            let _bound = Stream::from(&streams[index]).bind();
            info_span!("first").in_scope(|| assert_eq!(ctx::get_current(), Ok(None)));
            assert_eq!(ctx::get_current(), Ok(None));
        });
    });
    assert_eq!(named(&profile, "first").iter().filter(|entry| entry.gpu_time().is_some()).count(), 2);
}

#[test]
fn a_span_that_opens_the_device_is_untimed_and_its_children_are_timed() {
    let sim = Sim::start();
    let (layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
    let mut opened = None;
    info_span!("main").in_scope(|| {
        let gpu = opened.insert(sim.gpu(0));
        let _gate = sim.gate(&gpu.per_thread());
        info_span!("work").in_scope(|| gpu.spin(&gpu.per_thread(), ms(1)));
    });
    assert_time(layer.flushed().samples[0].entry().gpu_time(), ms(1));
    assert_eq!(layer.untimed(Untimed::NoContext), 1);
}

#[test]
fn switching_device_inside_a_span_keeps_both_events_on_one_stream() {
    let rig = Rig::new();
    let (first, second, _bound) = (&rig.gpu, rig.sim.gpu(1), Stream::per_thread().bind());
    let profile = rig.record(|| {
        let _gates = [Gate::close(&second.per_thread()), Gate::close(&first.per_thread())];
        info_span!("outer").in_scope(|| {
            first.spin(&first.per_thread(), ms(2));
            second.context().bind_to_thread().unwrap();
            info_span!("inner").in_scope(|| second.spin(&second.per_thread(), ms(3)));
        });
        assert_eq!(ctx::get_current(), Ok(Some(second.context().cu_ctx())));
    });
    let (outer, inner) = (only(&profile, "outer"), only(&profile, "inner"));
    assert_time(outer.self_gpu_time(), ms(2));
    assert_time(inner.gpu_time(), ms(3));
    assert_ne!(outer.device_id(), inner.device_id());
}

#[test]
fn without_a_usable_driver_host_times_work_and_the_status_says_why() {
    let drivers = [
        (Driver::Missing, "no CUDA driver"),
        (Driver::Stub, "no CUDA driver"),
        (Driver::Lacking(&["cuStreamGetId"]), "lacks cuStreamGetId"),
        (Driver::Lacking(&["cuEventElapsedTime", "cuEventElapsedTime_v2"]), "lacks cuEventElapsedTime"),
    ];
    for (driver, why) in drivers {
        Subprocess::new().driver(driver).run(|| {
            // As under `panic = "abort"`, where no panic can be caught.
            std::panic::set_hook(Box::new(|_| std::process::abort()));
            let _opened = matches!(driver, Driver::Lacking(_)).then(Sim::start).map(|sim| (sim.gpu(0), sim));
            let (layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
            let profile = layer.record(|| info_span!("work").in_scope(|| std::thread::sleep(ms(2))));
            assert!(only(&profile, "work").host_time() >= ms(2));
            assert_eq!(only(&profile, "work").gpu_time(), None);
            for text in [profile.to_string(), layer.handle.status().to_string()] {
                assert!(text.contains(why), "{text}");
            }
        });
    }
}

#[test]
fn a_driver_from_before_12_8_gives_true_times() {
    Subprocess::new().driver(Driver::Lacking(&["cuEventElapsedTime_v2"])).run(|| {
        let rig = Rig::new();
        let profile = rig.record_gated(|| info_span!("work").in_scope(|| rig.spin(ms(1))));
        assert_time(only(&profile, "work").gpu_time(), ms(1));
    });
}

#[test]
fn a_failing_call_costs_only_the_entries_that_met_it() {
    for call in ["cuEventCreate", "cuEventRecord", "cuStreamIsCapturing", "cuEventElapsedTime"] {
        let rig = Rig::new();
        let work = || rig.record_gated(|| info_span!("work").in_scope(|| rig.spin(ms(1))));
        let failing = rig.sim.fail(call, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        let profile = work();
        assert_eq!(only(&profile, "work").untimed(), Some(Untimed::DriverError), "{call}");
        assert!(profile.to_string().contains("CUDA_ERROR_OUT_OF_MEMORY"), "{profile}");
        drop(failing);
        eventually(|| {
            only(&work(), "work").gpu_time().inspect(|&time| assert_time(Some(time), ms(1))).is_some()
        });
    }
}

#[test]
fn outside_a_recording_the_layer_never_fills_the_queue_of_a_stalled_stream() {
    let rig = Rig::with(unlimited());
    let stream = &rig.stream;
    rig.gated(|| {
        rig.on_threads(3, |_| {
            let _bound = Stream::from(stream).bind();
            (0..2000).for_each(|_| info_span!("step").in_scope(|| info_span!("inner").in_scope(|| ())));
        });
    });
    let counters = rig.sim.counters();
    assert_eq!(counters.full_queue_blocks, 0);
    assert!((400..=512).contains(&counters.peak_unfinished_events), "{counters:?}");
    assert_eq!(rig.flushed().calls, 12_000);
    assert!(rig.untimed(Untimed::QueueFull) > 11_000);
    rig.assert_balanced(12_000);
    assert_eq!(rig.sim.calls().synchronising(), 0);
}

#[test]
fn a_stuck_sink_holds_up_no_thread_and_events_stay_bounded() {
    let (release, released) = mpsc::channel::<()>();
    let rig = Rig::with(unlimited().sink(move |_: &Batch| _ = released.recv()));
    let span = info_span!("work");
    (0..100_000).for_each(|_| span.in_scope(|| ()));
    rig.assert_balanced(100_000);
    assert!(rig.untimed(Untimed::Backlog) > 80_000);
    assert_eq!(rig.untimed(Untimed::QueueFull), 0, "the GPU was not behind");
    assert!(rig.sim.counters().live_events < 4200, "{:?}", rig.sim.counters());

    drop(release);
    assert_eq!(rig.flushed().calls, 100_000);
    let timed = rig.handle.status().timed();
    span.in_scope(|| ());
    assert_eq!(rig.flushed().samples.len() as u64, timed + 1);
}

#[test]
fn a_sink_that_panics_is_dropped_and_the_others_go_on() {
    let rig = Rig::with(tracing_cuda::builder().sink(|_: &Batch| panic!("on purpose")));
    for count in 1..=2 {
        info_span!("work").in_scope(|| ());
        assert_eq!(rig.flushed().samples.len(), count);
    }
    assert!(rig.handle.status().to_string().contains("A sink panicked"));
}

#[test]
fn spans_nested_beyond_the_limit_are_counted() {
    let rig = Rig::new();
    let span = info_span!("deep");
    let entered: Vec<_> = (0..5000).map(|_| span.enter()).collect();
    drop(entered);
    assert_eq!(rig.untimed(Untimed::TooDeep), 5000 - 4096);
    rig.assert_balanced(5000);
    assert_eq!(paths(&rig.record(|| span.in_scope(|| ()))), ["deep"]);
}

#[test]
fn threads_and_streams_that_come_and_go_leave_no_events_behind() {
    let rig = Rig::with(unlimited());
    let gpu = &rig.gpu;
    rig.on_threads(4, |_| {
        for _ in 0..200 {
            let stream = gpu.stream();
            let _bound = Stream::from(&stream).bind();
            info_span!("work").in_scope(|| gpu.spin(&stream, us(1)));
        }
    });
    assert_eq!(rig.flushed().samples.len(), 800);
    // The clock keeps two events and a stream.
    eventually(|| rig.sim.counters().live_events <= 2);
    assert_eq!((rig.sim.counters().live_streams, rig.sim.counters().uses_of_destroyed_handles), (2, 0));
}

#[test]
fn host_work_behind_a_long_kernel_and_600_small_ones_never_blocks() {
    for (is_start_up, is_in_step) in [(true, true), (true, false), (false, true), (false, false)] {
        let rig = Rig::new();
        if !is_start_up {
            rig.pass_start_up();
        }
        let _step = is_in_step.then(|| info_span!("step").entered());
        info_span!("launch").in_scope(|| {
            rig.spin(ms(2000));
            (0..600).for_each(|_| rig.spin(us(1)));
        });
        (0..2000).for_each(|_| info_span!("host").in_scope(|| ()));
        assert_eq!(rig.sim.counters().full_queue_blocks, 0, "{is_start_up} {is_in_step}");
    }
}

#[test]
fn a_recording_that_had_to_wait_says_so() {
    let rig = Rig::new();
    let record = |ahead| {
        rig.record(|| {
            rig.spin(ahead);
            (0..2000).for_each(|_| info_span!("host").in_scope(|| ()));
        })
    };
    assert!(!record(us(1)).to_string().contains("wait for the GPU, and"));
    assert!(record(ms(1500)).to_string().contains("the host may have had to wait for the GPU, and"));
    assert!(rig.sim.counters().full_queue_blocks > 0);
}

#[test]
fn guards_that_are_dropped_on_other_threads_keep_no_room_on_the_stream() {
    let rig = Rig::new();
    let (stream, span, keep_alive) = (&rig.stream, info_span!("moved"), std::sync::Barrier::new(2));
    rig.on_threads(2, |index| {
        let _bound = Stream::from(stream).bind();
        if index == 0 {
            (0..600).for_each(|_| std::mem::forget(span.enter()));
        }
        keep_alive.wait();
        if index == 1 {
            (0..600).for_each(|_| _ = span.with_subscriber(|(id, subscriber)| subscriber.exit(id)));
            info_span!("fine").in_scope(|| ());
        }
        keep_alive.wait();
    });
    assert!(rig.flushed().samples.iter().any(|sample| sample.entry().name() == "fine"));
}

#[test]
fn entries_with_no_place_on_the_stack_are_in_the_calls() {
    let rig = Rig::new();
    let span = info_span!("deep");
    drop((0..5000).map(|_| span.enter()).collect::<Vec<_>>());
    assert_eq!(rig.flushed().calls, 5000);
}

/// The mean time, in microseconds, that the sums give 60 spans on a busy stream. Each takes 9.4 us of it without events.
fn mean_of_small_spans(record_cost: Duration, timer_tick: Duration) -> f64 {
    let (send, times) = mpsc::channel();
    let rig = Rig::with(tracing_cuda::builder().sink(move |batch: &Batch| {
        batch.times().iter().filter(|it| it.name() == "small").for_each(|it| _ = send.send(it.time()));
    }));
    rig.sim.set_measured_costs(true);
    rig.sim.set_cost("cuEventRecord", record_cost);
    rig.sim.set_timer_tick(timer_tick);
    rig.gated(|| {
        let _step = info_span!("step").entered();
        rig.spin(ms(20));
        (0..60).for_each(|_| info_span!("small").in_scope(|| rig.spin(us(8))));
    });
    drop(rig.flushed());
    times.try_iter().sum::<Duration>().as_secs_f64() * 1e6 / 60.0
}

#[test]
fn neither_a_slow_host_nor_a_coarse_timer_changes_what_is_taken_off_for_events() {
    for (record_ns, tick_ns) in [(1000, 1), (4600, 1), (1000, 1024), (4600, 1024)] {
        let mean = || mean_of_small_spans(Duration::from_nanos(record_ns), Duration::from_nanos(tick_ns));
        // On a loaded machine the worker can fail to set its clock at the first try.
        let mut means = (0..5).map(|_| mean()).inspect(|mean| println!("{record_ns} {tick_ns}: {mean}"));
        assert!(means.any(|mean| (mean - 9.4).abs() < 0.25), "{record_ns} ns a record, {tick_ns} ns a tick");
    }
}

#[test]
fn the_cost_of_events_is_measured_again() {
    let rig = Rig::new();
    eventually(|| {
        info_span!("work").in_scope(|| ());
        drop(rig.flushed());
        rig.sim.calls_on("tracing-cuda").of("cuEventDestroy") >= 2 * 17
    });
}
