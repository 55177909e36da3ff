#![allow(clippy::mutable_key_type, reason = "a stream hashes by its device and handle alone")]

use std::collections::HashSet;
use std::sync::Arc;

use cudarc::driver::result;
use sim::{CUresult, Sim};
use tracing_cuda::{Device, ErrorKind, Priority, Stream};

use crate::{MS, assert_fails, on_fresh_thread};

#[test]
fn any_negative_priority_is_high() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    for (number, priority) in
        [(0, Priority::Low), (3, Priority::Low), (-1, Priority::High), (-9, Priority::High)]
    {
        assert_eq!(Stream::new(None, number.into()).unwrap().priority().unwrap(), priority);
    }
    assert_eq!([Priority::default(), Priority::High].map(i32::from), [0, -1]);
    let foreign = gpu.context().new_stream_with_priority(-4).unwrap();
    assert_eq!(Stream::from(foreign).priority().unwrap(), Priority::High);
    assert_eq!(Stream::legacy().priority().unwrap(), Priority::Low);
}

#[test]
fn new_streams_come_in_turn_from_32_for_each_device_and_priority() {
    let sim = Sim::start();
    let _gpus = [sim.gpu(0), sim.gpu(1)];
    let mut all = HashSet::new();
    for (device, priority) in [(0, Priority::Low), (0, Priority::High), (1, Priority::Low)] {
        let streams: Vec<_> =
            (0..64).map(|_| Stream::new(Some(Device::new(device)), priority).unwrap()).collect();
        assert_eq!(streams[..32], streams[32..]);
        assert!(streams.iter().all(|stream| stream.device().unwrap().index() == device));
        all.extend(streams);
    }
    assert_eq!((all.len(), sim.counters().streams_created), (96, 96));
}

#[test]
fn a_new_stream_is_on_the_current_device_unless_told_and_leaves_that_current() {
    let sim = Sim::start();
    let _gpus = [sim.gpu(0), sim.gpu(1)];
    assert_eq!(Stream::new(None, Priority::Low).unwrap().device().unwrap(), Device::new(1));
    Stream::new(Some(Device::new(0)), Priority::Low).unwrap().synchronize().unwrap();
    assert_eq!(Device::current().unwrap(), Device::new(1));
    on_fresh_thread(|| {
        assert_eq!(Stream::new(None, Priority::Low).unwrap().device().unwrap(), Device::new(0));
        assert_eq!(result::ctx::get_current(), Ok(None));
    });
}

#[test]
fn a_new_stream_needs_a_device_that_the_program_has_opened() {
    let sim = Sim::start();
    let new = |index| Stream::new(Some(Device::new(index)), Priority::Low);
    assert_fails(new(1), ErrorKind::InvalidInput, "cuda:1 has no CUDA context");
    assert_fails(new(2), ErrorKind::InvalidInput, "there is no cuda:2");
    assert_eq!(sim.counters().contexts_created, [0, 0]);
}

#[test]
fn the_pool_starts_afresh_after_a_device_reset() {
    let sim = Sim::start();
    std::mem::forget(sim.gpu(0));
    (0..32).for_each(|_| drop(Stream::new(None, Priority::Low).unwrap()));
    // SAFETY: nothing of the old context is used again.
    unsafe { cudarc::driver::sys::cuDevicePrimaryCtxReset_v2(0) }.result().unwrap();
    assert_fails(
        Stream::new(Some(Device::new(0)), Priority::Low),
        ErrorKind::InvalidInput,
        "no CUDA context",
    );

    let _gpu = sim.gpu(0);
    assert!(Stream::new(None, Priority::Low).unwrap().query().unwrap());
}

#[test]
fn a_stream_from_before_a_device_reset_fails_and_the_layer_leaves_it_alone() {
    use tracing_subscriber::prelude::*;
    let sim = Sim::start();
    std::mem::forget(sim.gpu(0));
    let old = Stream::new(None, Priority::Low).unwrap();
    // SAFETY: nothing of cudarc's old context is used again.
    unsafe { cudarc::driver::sys::cuDevicePrimaryCtxReset_v2(0) }.result().unwrap();
    let _gpu = sim.gpu(0);

    assert_fails(old.query(), ErrorKind::Driver(709), "");
    assert_fails(old.record_event(), ErrorKind::Driver(709), "");
    let (layer, _handle) = tracing_cuda::builder().default_stream(old).build();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
        tracing::info_span!("a").in_scope(|| ());
    });
    let calls = sim.my_calls();
    assert_eq!(["cuStreamQuery", "cuStreamIsCapturing", "cuEventRecord"].map(|call| calls.of(call)), [0; 3]);
}

#[test]
fn query_never_waits_and_synchronize_does() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    for raw in [gpu.stream(), gpu.legacy(), gpu.per_thread()] {
        let stream = Stream::from(&raw);
        assert!(stream.query().unwrap());
        let gate = sim.gate(&raw);
        gpu.spin(&raw, 20 * MS);
        assert!(!stream.query().unwrap());
        gate.open();
        stream.synchronize().unwrap();
        assert!(stream.query().unwrap());
    }
    assert_eq!(sim.my_calls().synchronising(), 3);
}

#[test]
fn waiting_holds_back_the_stream_and_not_the_host_even_across_devices() {
    let sim = Sim::start();
    let (near, far) = (sim.gpu(0), sim.gpu(1));
    let raw = near.stream();
    let (producer, by_event, by_stream) =
        (Stream::from(&raw), Stream::from(near.stream()), Stream::from(far.stream()));

    let gate = sim.gate(&raw);
    by_event.wait_event(&producer.record_event().unwrap()).unwrap();
    by_stream.wait_stream(&producer).unwrap();
    assert!(!by_event.query().unwrap() && !by_stream.query().unwrap());
    assert_eq!(sim.my_calls().synchronising(), 0);

    gate.open();
    // Work that comes after the wait is not waited for.
    let _later = sim.gate(&raw);
    by_event.synchronize().unwrap();
    by_stream.synchronize().unwrap();
    assert_eq!(sim.counters().live_events, 0);
}

#[test]
fn binds_nest_stay_on_their_thread_and_call_nothing() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let [a, b, c] = [(); 3].map(|()| Stream::from(gpu.stream()));
    let before = sim.my_calls();

    assert_eq!(Stream::current(), Stream::legacy());
    let (outer, middle) = (a.bind(), b.bind());
    let inner = c.bind();
    assert_eq!(Stream::current(), c);
    assert_eq!(on_fresh_thread(Stream::current), Stream::legacy());
    drop(middle);
    assert_eq!(Stream::current(), c);
    drop(inner);
    assert_eq!(Stream::current(), a);
    drop(outer);
    assert_eq!(Stream::current(), Stream::legacy());
    assert_eq!(sim.my_calls(), before);
}

#[test]
fn a_bound_cudarc_stream_lives_until_it_is_unbound() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let bound = Stream::from(gpu.stream()).bind();
    assert!(Stream::current().query().unwrap());
    assert_eq!(sim.counters().live_streams, 1);
    drop(bound);
    assert_eq!(sim.counters().live_streams, 0);
}

#[test]
fn an_external_stream_knows_its_device_and_is_never_destroyed() {
    let sim = Sim::start();
    let (raw, _current) = (sim.gpu(1).stream(), sim.gpu(0));
    // SAFETY: `raw` outlives the borrowed stream, and null is the legacy stream.
    let (external, null) =
        unsafe { (Stream::from_raw(raw.cu_stream().cast()), Stream::from_raw(std::ptr::null_mut())) };
    assert_eq!((external.device().unwrap(), external.as_raw()), (Device::new(1), raw.cu_stream().cast()));
    assert_eq!(external, Stream::from(&raw));
    assert_eq!(null, Stream::legacy());
    assert_eq!(Arc::strong_count(&raw), 1);
    drop(external);
    assert_eq!((sim.counters().live_streams, sim.my_calls().of("cuStreamDestroy")), (1, 0));
}

#[test]
fn default_streams_follow_the_current_context_and_cudarcs_keep_their_own() {
    let sim = Sim::start();
    let (first, second) = (sim.gpu(0), sim.gpu(1));
    let _gate = sim.gate(&first.legacy());
    second.context().bind_to_thread().unwrap();

    assert_eq!(Stream::per_thread().device().unwrap(), Device::new(1));
    assert!(Stream::legacy().query().unwrap());
    assert!(!Stream::from(first.legacy()).query().unwrap());
    assert_eq!(Device::current().unwrap(), Device::new(1));
    let without_context = on_fresh_thread(|| Stream::per_thread().device());
    assert_fails(without_context, ErrorKind::Driver(201), "no current CUDA context");
}

#[test]
fn equality_and_hash_go_by_device_and_handle() {
    let sim = Sim::start();
    let (first, second) = (sim.gpu(0), sim.gpu(1));
    let distinct = [first.stream(), first.stream(), first.legacy(), second.legacy(), first.per_thread()];
    let twice: HashSet<_> = distinct.iter().chain(&distinct).map(Stream::from).collect();
    assert_eq!(twice.len(), distinct.len());
    assert!(twice.contains(&Stream::from(first.legacy())));
}

#[test]
fn the_debug_text_is_pytorchs() {
    let sim = Sim::start();
    let raw = sim.gpu(1).stream();
    let expected = format!("<torch.cuda.Stream device=cuda:1 cuda_stream={:p}>", raw.cu_stream());
    assert_eq!(format!("{:?}", Stream::from(&raw)), expected);
    assert_eq!(format!("{:?}", Stream::per_thread()), "<torch.cuda.Stream device=cuda cuda_stream=0x2>");
}

#[test]
fn errors_show_the_drivers_name_for_them() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let refusal = sim.fail("cuStreamCreateWithPriority", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_fails(Stream::new(None, Priority::Low), ErrorKind::Driver(2), "CUDA_ERROR_OUT_OF_MEMORY");
    drop(refusal);
    assert!(Stream::new(None, Priority::Low).unwrap().query().unwrap());

    let raw = gpu.stream();
    let stream = Stream::from(&raw);
    gpu.fail_assert(&raw);
    assert_fails(
        stream.synchronize(),
        ErrorKind::Driver(710),
        "cuStreamSynchronize failed with CUDA_ERROR_ASSERT",
    );
    assert_fails(stream.query(), ErrorKind::Driver(710), "CUDA_ERROR_ASSERT");
    assert_fails(stream.record_event(), ErrorKind::Driver(710), "CUDA_ERROR_ASSERT");
}
