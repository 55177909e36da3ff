//! Each counter moves when its harm is done, and not before.

use std::thread;
use std::time::Duration;

use cudarc::driver::sys;
use tracing_cuda_sim::CUresult::*;
use tracing_cuda_sim::{CaptureMode, Event, Gpu, Sim};

#[test]
fn a_ruined_capture_is_counted_once() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let (stream, event) = (gpu.stream(), Event::new().unwrap());
    let query_twice = || (0..2).for_each(|_| _ = event.query());
    assert!(gpu.capture(&stream, CaptureMode::Relaxed, query_twice).is_ok());
    assert_eq!(sim.counters().ruined_captures, 0);
    assert!(gpu.capture(&stream, CaptureMode::ThreadLocal, query_twice).is_err());
    assert_eq!(sim.counters().ruined_captures, 1);
}

#[test]
fn a_full_queue_is_counted_and_so_are_the_events_in_it() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let (gate, event) = (sim.gate(&stream), Event::new().unwrap());
    (0..1_021).for_each(|_| event.record(&stream).unwrap());
    assert_eq!(sim.counters().full_queue_blocks, 0);
    thread::scope(|scope| {
        scope.spawn(|| event.record(&stream).unwrap());
        while sim.counters().full_queue_blocks == 0 {
            thread::yield_now();
        }
        gate.open();
    });
    assert_eq!((sim.counters().full_queue_blocks, sim.counters().peak_unfinished_events), (1, 1_021));
    assert_eq!(sim.calls().of("cuEventRecord"), 1_022);
}

#[test]
fn calls_on_faulted_and_destroyed_contexts_are_counted() {
    let sim = Sim::start();
    sim.allow_misuse();
    let (faulted, destroyed) = (sim.gpu(0), sim.gpu(1));
    let events = [Event::recorded(&faulted.legacy()), Event::recorded(&destroyed.legacy())];
    sim.fault(faulted.context(), CUDA_ERROR_ASSERT);
    drop(destroyed);
    assert_eq!(sim.counters().calls_on_dead_contexts, 0);
    assert_eq!(
        events.each_ref().map(Event::query),
        [Err(CUDA_ERROR_ASSERT), Err(CUDA_ERROR_CONTEXT_IS_DESTROYED)]
    );
    assert_eq!(sim.counters().calls_on_dead_contexts, 2);
}

#[test]
fn uses_of_destroyed_events_and_streams_are_counted() {
    let sim = Sim::start();
    sim.allow_misuse();
    let gpu = sim.gpu(0);
    let (event, stream) = (Event::new().unwrap().raw(), gpu.stream().cu_stream());
    let _in_the_same_slot = Event::new().unwrap();
    assert_eq!(sim.counters().uses_of_destroyed_handles, 0);
    // SAFETY: the simulated driver checks handles.
    let answers = unsafe { [sys::cuEventQuery(event), sys::cuStreamQuery(stream)] };
    assert_eq!(answers, [CUDA_ERROR_INVALID_HANDLE; 2]);
    assert_eq!(sim.counters().uses_of_destroyed_handles, 2);
}

#[test]
fn contexts_are_counted_by_device() {
    let sim = Sim::start();
    let (first, _second) = (sim.gpu(1), sim.gpu(1));
    assert_eq!((sim.counters().contexts_created, sim.counters().primary_retains), ([0, 1], [0, 2]));
    let other = Gpu::with_own_context(0);
    assert_eq!((sim.counters().contexts_created, sim.counters().primary_retains), ([1, 1], [0, 2]));
    assert_ne!(other.context().uuid().unwrap().bytes, first.context().uuid().unwrap().bytes);
}

#[test]
fn live_events_and_streams_are_told_from_created_ones() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    drop((gpu.stream(), Event::recorded(&gpu.per_thread())));
    let _kept = (gpu.stream(), Event::new());
    let counters = sim.counters();
    assert_eq!((counters.events_created, counters.live_events), (2, 1));
    assert_eq!((counters.streams_created, counters.live_streams), (2, 1));
}

#[test]
fn calls_are_counted_for_the_thread_that_made_them() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let stream = gpu.stream();
    gpu.spin(&stream, Duration::ZERO);
    let waiter = thread::Builder::new().name("a-waiter-with-a-long-name".into()).spawn(move || {
        Event::recorded(&stream).synchronize().unwrap();
        stream.synchronize().unwrap();
        gpu.context().synchronize().unwrap();
        gpu.readback(&stream);
    });
    waiter.unwrap().join().unwrap();
    let (mine, theirs) = (sim.my_calls(), sim.calls_on("a-waiter-with-a-long-name"));
    assert_eq!((mine.synchronising(), theirs.synchronising()), (0, 4));
    assert_eq!((mine.of("cuLaunchKernel"), theirs.of("cuLaunchKernel")), (1, 0));
    assert_eq!(sim.calls().total(), mine.total() + theirs.total());
}

#[test]
#[should_panic(expected = "1 calls misused the driver; the first, cuEventElapsedTime")]
fn a_call_that_compute_sanitizer_would_report_fails_the_session() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let _gate = sim.gate(&stream);
    let (start, end) = (Event::recorded(&stream), Event::recorded(&stream));
    assert!(end.query().is_err() && end.millis_since(&start).is_err());
}

#[test]
fn an_untimed_event_takes_no_place_in_the_queue() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let (stream, untimed) = (gpu.stream(), gpu.context().new_event(None).unwrap());
    let _gate = sim.gate(&stream);
    for _ in 0..1_021 {
        gpu.spin(&stream, std::time::Duration::ZERO);
        untimed.record(&stream).unwrap();
    }
    assert_eq!(sim.counters().full_queue_blocks, 0);
}
