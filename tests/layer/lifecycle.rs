//! Things end while spans are pending: the process, a stream, a context, a thread, the handle.

use std::sync::mpsc;

use sim::{Gate, Gpu, Sim, Subprocess};
use tracing::info_span;
use tracing_cuda::{Batch, Stream, Untimed};
use tracing_subscriber::prelude::*;

use crate::rig::*;

/// The per-thread stream as a library other than cudarc gives it, which is timed in any context.
fn promised_per_thread_stream() -> Stream {
    // SAFETY: the handle is always a stream, and the simulated driver survives a context that ends too soon.
    unsafe { Stream::from_raw(Stream::per_thread().as_raw()) }
}

#[test]
fn exit_with_spans_pending_keeps_the_programs_code_and_is_silent() {
    let outcome = Subprocess::new().output(|| {
        let rig = Rig::new();
        (0..200).for_each(|_| info_span!("pending").in_scope(|| rig.spin(ms(1))));
        let _open = info_span!("open").entered();
        // The worker is polling as the process ends.
        rig.handle.flush(ms(20));
        std::process::exit(7);
    });
    let Some(outcome) = outcome else { return };
    assert_eq!((outcome.status.code(), outcome.stderr.as_str()), (Some(7), ""));
}

#[test]
fn exit_does_not_wait_for_a_worker_that_is_stuck_in_the_driver() {
    Subprocess::new().run(|| {
        let rig = Rig::new();
        let _blocked = rig.sim.block_other_threads();
        info_span!("pending").in_scope(|| rig.spin(ms(1)));
        eventually(|| rig.sim.blocked_calls() == 1);
        std::process::exit(0);
    });
}

#[test]
fn a_forked_child_calls_no_driver_and_waits_for_nothing() {
    Subprocess::new().run(|| {
        let rig = Rig::new();
        let (recording, span) = (rig.handle.record(), info_span!("work"));
        let gate = rig.sim.gate(&rig.stream);
        span.in_scope(|| rig.spin(ms(1)));
        let open = span.enter();
        // SAFETY: the child uses only the layer, which is what is being tested, and never returns.
        let child = unsafe { libc::fork() };
        drop(open);
        if child == 0 {
            span.in_scope(|| ());
            let told = recording.finish().to_string().contains("forked")
                && rig.handle.status().to_string().contains("forked");
            std::process::exit(if told && !rig.handle.flush(PATIENCE) { 7 } else { 1 });
        }
        let mut status = 0;
        // SAFETY: `status` is valid for writing.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 7 << 8);
        gate.open();
        assert_time(recording.finish().entries()[0].gpu_time(), ms(1));
    });
}

#[test]
fn a_stream_lives_until_its_last_entry_exits_and_its_times_outlive_it() {
    let rig = Rig::new();
    let profile = rig.record(|| {
        let stream = rig.gpu.stream();
        let (bound, _gate) = (Stream::from(&stream).bind(), Gate::close(&stream));
        let entered = info_span!("work").entered();
        rig.gpu.spin(&stream, ms(5));
        let alive = std::sync::Arc::downgrade(&stream);
        drop((stream, bound));
        assert!(alive.upgrade().is_some());
        drop(entered);
        assert!(alive.upgrade().is_none());
    });
    assert_time(only(&profile, "work").gpu_time(), ms(5));
    assert_eq!(rig.sim.counters().uses_of_destroyed_handles, 0);
}

#[test]
fn a_destroyed_context_is_no_incident_and_the_next_one_is_timed() {
    let sim = Sim::start();
    // The program breaks the rule for contexts that are not primary: it destroys one without a flush.
    sim.allow_misuse();
    let (layer, _bound) = (Installed::new(tracing_cuda::builder()), promised_per_thread_stream().bind());
    let first = layer.record(|| {
        let gpu = Gpu::with_own_context(0);
        let _blocked = sim.block_other_threads();
        (0..100).for_each(|_| info_span!("lost").in_scope(|| gpu.spin(&gpu.per_thread(), us(1))));
        drop(gpu);
    });
    assert!(first.entries().iter().all(|entry| entry.untimed() == Some(Untimed::ContextLost)), "{first}");

    let gpu = Gpu::with_own_context(0);
    let second = layer.record(|| {
        let _gate = sim.gate(&gpu.per_thread());
        info_span!("work").in_scope(|| gpu.spin(&gpu.per_thread(), ms(1)));
    });
    assert_time(only(&second, "work").gpu_time(), ms(1));
    assert!(layer.flushed().incidents.is_empty());
    layer.assert_balanced(101);
    let counters = sim.counters();
    assert!(
        sim.calls().of("cuEventElapsedTime") < 50 && counters.uses_of_destroyed_handles == 0,
        "{counters:?}"
    );
}

#[test]
fn events_of_a_destroyed_context_are_never_touched_again() {
    let sim = Sim::start();
    let layer = Installed::new(tracing_cuda::builder());
    let handle = &layer.handle;
    layer.on_threads(1, |_| {
        let (gpu, _bound) = (Gpu::open(0), Stream::legacy().bind());
        (0..10).for_each(|_| info_span!("work").in_scope(|| ()));
        let event = Stream::legacy().record_event().unwrap();
        assert!(handle.flush(PATIENCE));
        drop(gpu);
        assert!(event.query().unwrap_err().to_string().contains("CUDA_ERROR_CONTEXT_IS_DESTROYED"));
    });
    // The second pass retires the thread's events.
    (0..3).for_each(|_| drop(layer.flushed()));
    let calls = sim.calls_on("launcher");
    assert_eq!((calls.of("cuEventDestroy"), calls.of("cuEventQuery")), (0, 0));
    // The worker destroyed only the 17 with which it measured their cost.
    assert!(sim.calls().of("cuEventDestroy") <= 17 + 1, "{:?}", sim.calls());
}

#[test]
fn after_a_flush_the_worker_leaves_the_driver_alone_so_that_the_program_can_reset() {
    let sim = Sim::start();
    let (gpu, layer) = (sim.gpu(0), Installed::new(tracing_cuda::builder()));
    let handle = &layer.handle;
    let calls = std::sync::OnceLock::new();
    layer.on_threads(1, |_| {
        gpu.context().bind_to_thread().unwrap();
        let _bound = Stream::legacy().bind();
        (0..10).for_each(|_| info_span!("work").in_scope(|| ()));
        assert!(handle.flush(PATIENCE));
        calls.set(sim.calls_on("tracing-cuda")).unwrap();
    });
    // The thread has ended, so there are events to destroy.
    std::thread::sleep(ms(400));
    assert_eq!(&sim.calls_on("tracing-cuda"), calls.get().unwrap());
    assert!(handle.flush(PATIENCE));
    assert!(sim.calls().of("cuEventDestroy") > calls.get().unwrap().of("cuEventDestroy"));
}

#[test]
fn a_span_that_outlives_its_context_does_not_stop_timing_in_the_next() {
    let sim = Sim::start();
    let (layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
    let old = sim.gpu(0);
    let gpu = info_span!("reload").in_scope(|| {
        drop(old);
        let (gpu, _bound) = (sim.gpu(0), Stream::per_thread().bind());
        info_span!("warm_up").in_scope(|| ());
        gpu
    });
    drop(layer.flushed());
    (0..3).for_each(|_| info_span!("work").in_scope(|| gpu.spin(&gpu.per_thread(), us(1))));
    assert_eq!(layer.flushed().samples.len(), 4);
    assert_eq!(layer.untimed(Untimed::ContextLost), 1);
}

#[test]
fn a_thread_that_ends_inside_a_span_leaves_it_marked() {
    let rig = Rig::new();
    let stream = &rig.stream;
    let profile = rig.record(|| {
        rig.on_threads(1, |_| {
            let _bound = Stream::from(stream).bind();
            std::mem::forget(info_span!("forgotten").entered());
        });
    });
    assert_eq!(rig.untimed(Untimed::NeverExited), 1, "{profile}");
    rig.assert_balanced(1);
    rig.silence_for_good();
}

#[test]
fn samples_go_on_after_the_handle_is_dropped_and_the_worker_ends_with_the_layer() {
    let sim = Sim::start();
    let (_gpu, _bound) = (sim.gpu(0), Stream::per_thread().bind());
    let (send, names) = mpsc::channel();
    let sink =
        move |batch: &Batch| batch.samples().iter().for_each(|s| _ = send.send(s.entry().name().to_owned()));
    let (layer, _) = tracing_cuda::builder().sink(sink).build();
    let subscriber = tracing_subscriber::registry().with(layer).set_default();
    info_span!("work").in_scope(|| ());
    assert_eq!(names.recv_timeout(PATIENCE).as_deref(), Ok("work"));
    drop(subscriber);
    assert_eq!(names.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn the_first_entry_in_a_context_that_has_a_dead_ones_handle_is_timed() {
    for faults in [false, true] {
        let sim = Sim::start();
        let (layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
        let old = sim.gpu(0);
        let handle = old.context().cu_ctx();
        info_span!("old").in_scope(|| {
            if faults {
                old.trap(&old.per_thread())
            }
        });
        eventually(|| layer.flushed().incidents.len() == usize::from(faults));
        drop(old);
        eventually(|| sim.counters().primary_references == 0);

        let new = sim.gpu(0);
        assert_eq!(new.context().cu_ctx(), handle);
        let gate = sim.gate(&new.per_thread());
        info_span!("first").in_scope(|| new.spin(&new.per_thread(), ms(1)));
        gate.open();
        let seen = layer.flushed();
        let first = seen.samples.iter().find(|sample| sample.entry().name() == "first");
        assert_time(first.and_then(|sample| sample.entry().gpu_time()), ms(1));
    }
}

#[test]
fn a_primary_context_may_be_dropped_with_entries_pending_and_is_not_kept_or_made_again() {
    let sim = Sim::start();
    let (layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
    let gpu = sim.gpu(0);
    let blocked = sim.block_other_threads();
    (0..100).for_each(|_| info_span!("lost").in_scope(|| gpu.spin(&gpu.per_thread(), us(1))));
    drop((gpu, blocked));
    assert!(layer.flushed().incidents.is_empty());
    info_span!("after").in_scope(|| ());
    assert_eq!(layer.untimed(Untimed::ContextLost), 101);
    assert_eq!((sim.counters().primary_references, sim.counters().contexts_created), (0, [1, 0]));
}

#[test]
fn a_context_that_is_not_primary_is_never_touched_after_a_flush() {
    let sim = Sim::start();
    let layer = Installed::new(tracing_cuda::builder());
    let handle = &layer.handle;
    layer.on_threads(1, |_| {
        let (gpu, _bound) = (Gpu::with_own_context(0), promised_per_thread_stream().bind());
        (0..5000).for_each(|_| info_span!("work").in_scope(|| gpu.spin(&gpu.per_thread(), us(1))));
        assert!(handle.flush(PATIENCE));
    });
    (0..3).for_each(|_| drop(layer.flushed()));
    drop(layer);
    std::thread::sleep(ms(100));
    assert_eq!(sim.counters().calls_on_dead_contexts, 0);
}

#[test]
fn a_cudarc_context_that_is_not_primary_may_be_dropped_right_after_a_span() {
    let sim = Sim::start();
    let layer = Installed::new(tracing_cuda::builder());
    // The worker is stopped before it takes hold of the context, and then in the middle of its reading.
    for (call, lost) in [("cuThreadExchangeStreamCaptureMode", 1), ("cuEventQuery", 0)] {
        let lost_before = layer.untimed(Untimed::ContextLost);
        let stream = Gpu::with_own_context(0).stream();
        let context = std::sync::Arc::downgrade(stream.context());
        let (bound, blocked) = (Stream::from(stream).bind(), sim.block_other_threads_at(call));
        info_span!("work").in_scope(|| ());
        eventually(|| sim.blocked_calls() == 1);
        drop((bound, blocked));
        drop(layer.flushed());
        eventually(|| context.strong_count() == 0);
        assert!(layer.untimed(Untimed::ContextLost) - lost_before >= lost, "{call}");
        assert_eq!(sim.counters().calls_on_dead_contexts, 0, "{call}");
    }
    layer.assert_balanced(2);
}

#[test]
fn a_context_that_nothing_can_hold_is_not_timed_and_the_status_says_what_to_bind() {
    let sim = Sim::start();
    let (layer, _bound) = (Installed::new(tracing_cuda::builder()), Stream::per_thread().bind());
    let gpu = Gpu::with_own_context(0);
    info_span!("work").in_scope(|| gpu.spin(&gpu.per_thread(), us(1)));
    drop(gpu);
    drop(layer.flushed());
    assert_eq!((layer.untimed(Untimed::DriverError), sim.counters().events_created), (1, 0));
    assert!(layer.handle.status().to_string().contains("use Stream::from with one of its cudarc streams"));
}

#[test]
fn releasing_a_cudarc_context_while_the_worker_takes_hold_of_it_creates_no_new_one() {
    let sim = Sim::start();
    let layer = Installed::new(tracing_cuda::builder());
    let bound = Stream::from(sim.gpu(0).stream()).bind();
    // A worker that took a reference from the driver would stop here, having just seen the context active.
    let blocked = sim.block_other_threads_at("cuDevicePrimaryCtxRetain");
    info_span!("work").in_scope(|| ());
    eventually(|| sim.blocked_calls() == 1 || layer.seen().samples.len() == 1);
    drop((bound, blocked));
    drop(layer.flushed());
    eventually(|| sim.counters().primary_references == 0);
    assert_eq!(sim.counters().contexts_created, [1, 0]);
}

#[test]
fn times_outlive_one_cudarc_owner_of_a_primary_context_that_another_keeps() {
    let rig = Rig::new();
    let (other, _blocked) = (rig.sim.gpu(0), rig.sim.block_other_threads());
    let stream = other.stream();
    let (bound, gate) = (Stream::from(&stream).bind(), Gate::close(&stream));
    info_span!("work").in_scope(|| other.spin(&stream, ms(1)));
    drop((gate, bound, stream, other, _blocked));
    assert_time(rig.flushed().samples[0].entry().gpu_time(), ms(1));
}

#[test]
fn once_the_layer_is_dropped_the_worker_has_freed_its_events_and_calls_nothing() {
    let sim = Sim::start();
    let _bound = Stream::from(sim.gpu(0).stream()).bind();
    let layer = Installed::new(tracing_cuda::builder());
    info_span!("work").in_scope(|| ());
    drop(layer.flushed());
    info_span!("work").in_scope(|| ());
    drop(layer);
    let (calls, counters) = (sim.calls(), sim.counters());
    std::thread::sleep(ms(150));
    assert_eq!((sim.calls(), counters.live_events, counters.live_streams), (calls, 0, 1));
}

#[test]
fn a_worker_that_was_stuck_in_a_sink_while_the_layer_was_dropped_calls_nothing_afterwards() {
    let sim = Sim::start();
    let _bound = Stream::from(sim.gpu(0).stream()).bind();
    let ((stuck, is_stuck), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let layer = Installed::new(tracing_cuda::builder().sink(move |_: &Batch| {
        let _ = (stuck.send(()), released.recv());
    }));
    info_span!("work").in_scope(|| ());
    is_stuck.recv().unwrap();
    drop(layer);
    let calls = sim.calls();
    drop(release);
    // The worker drops its sinks as it ends.
    is_stuck.iter().for_each(drop);
    assert_eq!(sim.calls(), calls);
}

#[test]
fn the_worker_leaves_no_stream_in_a_context_that_is_not_primary() {
    let sim = Sim::start();
    let (_gpu, layer) = (Gpu::with_own_context(0), Installed::new(tracing_cuda::builder()));
    let _bound = promised_per_thread_stream().bind();
    info_span!("work").in_scope(|| ());
    assert_eq!(layer.flushed().samples.len(), 1);
    let counters = sim.counters();
    assert!(counters.streams_created > 0 && counters.live_streams == 0, "{counters:?}");
}
