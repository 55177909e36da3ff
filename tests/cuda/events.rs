use std::{env, fs};

use cudarc::driver::result;
use sim::{Sim, Subprocess};
use tracing_cuda::{Device, ErrorKind, Event, IpcHandle, Stream};

use crate::{MS, assert_fails, on_fresh_thread};

fn timed() -> Event {
    Event::options().timing(true).build()
}

fn interprocess() -> Event {
    Event::options().interprocess(true).build()
}

#[test]
fn an_event_that_was_never_recorded_is_complete_and_calls_nothing() {
    let sim = Sim::start();
    let event = Event::new();
    assert!(event.query().unwrap());
    event.wait().and_then(|()| event.synchronize()).unwrap();
    assert_eq!((event.device(), event.as_raw()), (None, None));
    assert_eq!(format!("{event:?}"), "<torch.cuda.Event uninitialized>");
    assert_eq!(sim.my_calls().total(), 0);
}

#[test]
fn the_first_record_creates_it_on_the_streams_device_and_dropping_destroys_it() {
    let sim = Sim::start();
    let (stream, _current) = (Stream::from(sim.gpu(1).stream()), sim.gpu(0));
    let event = stream.record_event().unwrap();
    event.record_on(&stream).unwrap();
    assert_eq!((event.device(), Device::current().unwrap()), (Some(Device::new(1)), Device::new(0)));
    assert_eq!(format!("{event:?}"), format!("<torch.cuda.Event {:p}>", event.as_raw().unwrap()));
    drop(event);
    assert_eq!((sim.counters().events_created, sim.counters().live_events), (1, 0));
}

#[test]
fn record_and_wait_use_the_bound_stream_or_else_the_legacy_one() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let (free, waiter) = (Stream::from(gpu.stream()), Stream::from(gpu.stream()));
    let _gate = sim.gate(&gpu.legacy());
    let (on_legacy, on_free) = (Event::new(), Event::new());

    on_legacy.record().unwrap();
    let _bound = free.bind();
    on_free.record().unwrap();
    assert!(!on_legacy.query().unwrap() && on_free.query().unwrap());
    let _bound = waiter.bind();
    on_legacy.wait().unwrap();
    assert!(!waiter.query().unwrap() && free.query().unwrap());
}

#[test]
fn recording_again_moves_the_mark_but_not_to_another_device() {
    let sim = Sim::start();
    let raw = sim.gpu(0).stream();
    let event = Stream::from(&raw).record_event().unwrap();
    assert!(event.query().unwrap());
    let _gate = sim.gate(&raw);
    event.record_on(&Stream::from(&raw)).unwrap();
    assert!(!event.query().unwrap());

    let elsewhere = event.record_on(&Stream::from(sim.gpu(1).stream()));
    assert_fails(elsewhere, ErrorKind::InvalidInput, "an event of cuda:0 cannot be recorded on cuda:1");
    assert!(!event.query().unwrap());
}

#[test]
fn synchronize_waits_for_the_mark_alone_from_any_thread_blocking_or_not() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    for blocking in [false, true] {
        let (raw, event) = (gpu.stream(), Event::options().blocking(blocking).build());
        gpu.spin(&raw, 20 * MS);
        event.record_on(&Stream::from(&raw)).unwrap();
        let _later = sim.gate(&raw);
        on_fresh_thread(|| event.synchronize()).unwrap();
        assert!(event.query().unwrap());
        assert_eq!(sim.counters().blocking_events, u64::from(blocking));
    }
}

#[test]
fn elapsed_time_is_in_milliseconds_and_needs_two_timed_recorded_completed_events() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let raw = gpu.stream();
    let _bound = Stream::from(&raw).bind();
    let (start, end, untimed) = (timed(), timed(), Event::new());

    let gate = sim.gate(&raw);
    start.record().and_then(|()| untimed.record()).unwrap();
    assert_fails(start.elapsed_time(&end), ErrorKind::InvalidInput, "must be recorded");
    gpu.spin(&raw, 5 * MS / 2);
    end.record().unwrap();
    assert_fails(start.elapsed_time(&end), ErrorKind::InvalidInput, "must have completed");
    assert_eq!(sim.my_calls().synchronising(), 0);

    gate.open();
    end.synchronize().unwrap();
    assert_eq!((start.elapsed_time(&end).unwrap(), end.elapsed_time(&start).unwrap()), (2.5, -2.5));
    assert_fails(untimed.elapsed_time(&end), ErrorKind::InvalidInput, "must have timing");
    assert_fails(start.elapsed_time(&untimed), ErrorKind::InvalidInput, "must have timing");
}

#[test]
fn there_is_no_elapsed_time_between_devices() {
    let sim = Sim::start();
    let streams = [0, 1].map(|device| Stream::from(sim.gpu(device).stream()));
    let (start, end) = (timed(), timed());
    start.record_on(&streams[0]).and_then(|()| end.record_on(&streams[1])).unwrap();
    assert_fails(start.elapsed_time(&end), ErrorKind::InvalidInput, "must be on one device");
}

#[test]
fn an_ipc_handle_needs_interprocess_without_timing() {
    let sim = Sim::start();
    let _gpu = sim.gpu(0);
    assert_fails(Event::new().ipc_handle(), ErrorKind::InvalidInput, "only an interprocess event");
    let both = Event::options().interprocess(true).timing(true).build();
    assert_fails(both.ipc_handle(), ErrorKind::InvalidInput, "cannot have timing");
    assert_fails(both.record(), ErrorKind::InvalidInput, "cannot have timing");
    assert_eq!(sim.counters().events_created, 0);
}

#[test]
fn an_ipc_handle_creates_the_event_on_the_current_device() {
    let sim = Sim::start();
    assert_fails(interprocess().ipc_handle(), ErrorKind::InvalidInput, "cuda:0 has no CUDA context");
    let _gpus = [sim.gpu(0), sim.gpu(1)];
    let device_of_new = || {
        let event = interprocess();
        assert_eq!(event.ipc_handle().unwrap(), event.ipc_handle().unwrap());
        (event.device().unwrap().index(), result::ctx::get_current().unwrap().is_some())
    };
    assert_eq!((device_of_new(), on_fresh_thread(device_of_new)), ((1, true), (0, false)));
}

#[test]
fn another_process_sees_the_event_through_its_handle() {
    let sim = Sim::start();
    let raw = sim.gpu(0).stream();
    let (event, file) = (interprocess(), tempfile::NamedTempFile::new().unwrap());
    let gate = sim.gate(&raw);
    event.record_on(&Stream::from(&raw)).unwrap();
    fs::write(&file, <[u8; 64]>::from(event.ipc_handle().unwrap())).unwrap();

    let in_child = |check: fn(Event)| {
        Subprocess::new().env("HANDLE_FILE", file.path()).run(|| {
            let bytes: [u8; 64] = fs::read(env::var_os("HANDLE_FILE").unwrap()).unwrap().try_into().unwrap();
            // SAFETY: the parent keeps its event until this process has ended.
            let opened =
                on_fresh_thread(|| unsafe { Event::from_ipc_handle(Device::new(0), bytes.into()) }).unwrap();
            assert_eq!(opened.device(), Some(Device::new(0)));
            check(opened);
        });
    };
    in_child(|opened| assert!(!opened.query().unwrap()));
    gate.open();
    in_child(|opened| assert!(opened.wait().and_then(|()| opened.query()).unwrap()));
}

#[test]
fn opening_a_handle_creates_no_context_and_shows_the_drivers_refusal() {
    let sim = Sim::start();
    sim.allow_misuse();
    let _gpu = sim.gpu(0);
    // SAFETY: it fails, so there is no event to use.
    let open = |index| unsafe { Event::from_ipc_handle(Device::new(index), IpcHandle::from([0; 64])) };
    assert_fails(open(0), ErrorKind::Driver(1), "cuIpcOpenEventHandle failed with CUDA_ERROR_INVALID_VALUE");
    assert_fails(open(1), ErrorKind::InvalidInput, "cuda:1 has no CUDA context");
    assert_eq!(sim.counters().contexts_created, [1, 0]);
}

#[test]
fn an_event_reports_a_fault_and_outlives_its_context() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let event = Stream::legacy().record_event().unwrap();
    gpu.trap(&gpu.legacy());
    assert_fails(Stream::legacy().synchronize(), ErrorKind::Driver(719), "CUDA_ERROR_LAUNCH_FAILED");
    assert_fails(event.query(), ErrorKind::Driver(719), "CUDA_ERROR_LAUNCH_FAILED");
    drop(gpu);
    assert_fails(event.synchronize(), ErrorKind::Driver(709), "CUDA_ERROR_CONTEXT_IS_DESTROYED");
}

#[test]
fn captured_events_have_no_elapsed_time_and_asking_spares_the_capture() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let (raw, start, end) = (gpu.stream(), timed(), timed());
    let _bound = Stream::from(&raw).bind();
    let record = || start.record().and_then(|()| end.record()).unwrap();
    let ask = || {
        record();
        gpu.spin(&raw, MS);
        assert_fails(start.elapsed_time(&end), ErrorKind::InvalidInput, "outside a graph capture");
    };
    gpu.capture(&raw, sim::CaptureMode::Global, ask).unwrap();
    record();
    end.synchronize().unwrap();
    start.elapsed_time(&end).unwrap();
}

#[test]
fn an_event_keeps_the_context_of_its_cudarc_stream_alive() {
    let sim = Sim::start();
    let stream = sim::Gpu::with_own_context(0).stream();
    let context = std::sync::Arc::downgrade(stream.context());
    let event = Stream::from(stream).record_event().unwrap();
    event.synchronize().unwrap();
    assert!(event.query().unwrap());
    drop(event);
    assert_eq!((context.strong_count(), sim.counters().calls_on_dead_contexts), (0, 0));
}

#[test]
fn no_event_is_made_in_a_context_that_nothing_can_keep_alive() {
    let sim = Sim::start();
    let _gpu = sim::Gpu::with_own_context(0);
    assert_fails(Stream::legacy().record_event(), ErrorKind::Driver(801), "not a primary one");
    assert_fails(interprocess().ipc_handle(), ErrorKind::Driver(801), "not a primary one");
    assert_eq!(sim.counters().events_created, 0);
}
