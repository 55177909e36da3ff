//! Gates, clocks, costs and staged faults.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use cudarc::driver::{CudaStream, sys};
use tracing_cuda_sim::CUresult::*;
use tracing_cuda_sim::{Event, Sim, Subprocess};

const HOUR: Duration = Duration::from_secs(3_600);
const INTERPROCESS_WITHOUT_TIMING: u32 = 6;

fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

/// What the pair around `work` reads behind a gate, in nanoseconds.
fn gated(sim: &Sim, stream: &CudaStream, work: impl FnOnce()) -> u64 {
    let gate = sim.gate(stream);
    let start = Event::recorded(stream);
    work();
    let end = Event::recorded(stream);
    gate.open();
    end.synchronize().unwrap();
    (f64::from(end.millis_since(&start).unwrap()) * 1e6).round() as u64
}

#[test]
fn a_gate_holds_all_that_depends_on_its_stream_and_nothing_else() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let (waiting, free) = (gpu.stream(), gpu.stream());
    let (first, second) = (sim.gate(&gpu.per_thread()), sim.gate(&gpu.per_thread()));
    waiting.join(&gpu.per_thread()).unwrap();
    let held = [Event::recorded(&gpu.legacy()), Event::recorded(&waiting)];
    Event::recorded(&free).synchronize().unwrap();
    second.open();
    sim.skip(HOUR);
    assert_eq!(held.each_ref().map(Event::query), [Err(CUDA_ERROR_NOT_READY); 2]);
    first.open();
    assert_eq!(held.each_ref().map(Event::query), [Ok(()); 2]);
}

#[test]
fn timed_events_cost_the_stream_what_was_measured() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let stream = gpu.stream();
    let with_events = |events| {
        gated(&sim, &stream, || {
            gpu.spin(&stream, us(10));
            (0..events).for_each(|_| drop(Event::recorded(&stream)));
            gpu.spin(&stream, us(10));
        })
    };
    assert_eq!(with_events(4), 20_000);
    sim.set_measured_costs(true);
    assert_eq!([1, 2, 4].map(|events| with_events(events) - with_events(0)), [2_000, 3_400, 6_200]);
}

#[test]
fn measured_host_costs_are_spent_inside_the_driver() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    let event = Event::recorded(&stream);
    assert_eq!(sim.time_in_driver(), Duration::ZERO);
    sim.set_measured_costs(true);
    (0..100).for_each(|_| event.record(&stream).unwrap());
    assert!(sim.time_in_driver() >= us(100));
}

#[test]
fn skipping_ends_a_long_kernel_and_leaves_later_times_exact() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let stream = gpu.stream();
    let start = Event::recorded(&stream);
    gpu.spin(&stream, HOUR);
    sim.skip(24 * HOUR);
    assert!(Event::recorded(&stream).millis_since(&start).unwrap() >= 24.0 * 3_600e3);
    assert_eq!(gated(&sim, &stream, || gpu.spin(&stream, us(20))), 20_000);
}

#[test]
fn a_drifting_clock_runs_ahead_of_the_hosts() {
    let sim = Sim::start();
    let stream = sim.gpu(0).stream();
    sim.set_drift(999e6);
    let start = Event::recorded(&stream);
    thread::sleep(us(1_000));
    assert!(Event::recorded(&stream).millis_since(&start).unwrap() >= 1_000.0);
}

#[test]
fn blocked_calls_go_on_once_released() {
    let sim = Sim::start();
    let _gpu = sim.gpu(0);
    let event = Event::new().unwrap();
    thread::scope(|scope| {
        let block = sim.block_other_threads();
        let other = scope.spawn(|| event.query());
        while sim.blocked_calls() == 0 {
            thread::yield_now();
        }
        assert_eq!(event.query(), Ok(()));
        assert!(!other.is_finished());
        drop(block);
        assert_eq!(other.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_named_call_fails_until_the_guard_is_dropped() {
    let sim = Sim::start();
    let _gpu = sim.gpu(0);
    let failing = sim.fail("cuEventCreate", CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!(Event::new().err(), Some(CUDA_ERROR_OUT_OF_MEMORY));
    drop(failing);
    assert!(Event::new().is_ok());
}

#[test]
#[should_panic = "no call named cuEventRecrod"]
fn a_misspelt_call_is_refused() {
    Sim::start().calls().of("cuEventRecrod");
}

#[test]
fn a_fault_wakes_a_waiting_thread_and_spares_the_other_device() {
    let sim = Sim::start();
    let (gpu, other) = (sim.gpu(0), sim.gpu(1));
    let _never_ends = sim.gate(&gpu.legacy());
    let event = Event::recorded(&gpu.legacy());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| event.synchronize());
        while sim.calls().synchronising() == 0 {
            thread::yield_now();
        }
        sim.fault(gpu.context(), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(waiter.join().unwrap(), Err(CUDA_ERROR_ILLEGAL_ADDRESS));
    });
    assert_eq!(Event::recorded(&other.legacy()).query(), Ok(()));
}

#[test]
fn what_an_earlier_session_left_cannot_disturb_the_next() {
    let (stream, event) = {
        let sim = Sim::start();
        let stream = sim.gpu(0).stream();
        std::mem::forget((sim.gate(&stream), sim.fail("cuEventQuery", CUDA_ERROR_UNKNOWN)));
        let event = Event::recorded(&stream);
        (stream, event)
    };
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let (fresh, before) = (Event::recorded(&gpu.legacy()), sim.counters());
    let straggler = move || [event.query(), event.record(&stream)];
    assert_eq!(thread::spawn(straggler).join().unwrap(), [Err(CUDA_ERROR_CONTEXT_IS_DESTROYED); 2]);
    assert_eq!((sim.counters(), sim.calls().of("cuEventQuery")), (before, 0));
    assert_eq!(fresh.query(), Ok(()));
}

#[test]
fn a_child_forked_while_other_threads_call_does_not_deadlock() {
    Subprocess::new().run(|| {
        let sim = Sim::start();
        sim.set_measured_costs(true);
        let stream = sim.gpu(0).stream();
        let (event, done) = (Event::recorded(&stream), AtomicBool::new(false));
        let statuses: Vec<_> = thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    event.record(&stream).unwrap();
                }
            });
            let fork = |_| {
                let mut status = -1;
                // SAFETY: the child makes one call that cudarc has already looked up, and never returns.
                unsafe {
                    match libc::fork() {
                        0 => libc::_exit(event.record(&stream).is_err().into()),
                        child => libc::waitpid(child, &mut status, 0),
                    }
                };
                status
            };
            let statuses = (0..50).map(fork).collect();
            done.store(true, Relaxed);
            statuses
        });
        assert_eq!(statuses, [0; 50]);
    });
}

#[test]
fn an_interprocess_event_is_pending_in_another_process_until_its_stream_gets_there() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let event = Event::with_flags(INTERPROCESS_WITHOUT_TIMING).unwrap();
    let mut handle = sys::CUipcEventHandle { reserved: [0; 64] };
    // SAFETY: the event is alive, and `handle` is valid for writing.
    assert_eq!(unsafe { sys::cuIpcGetEventHandle(&mut handle, event.raw()) }, CUDA_SUCCESS);
    let text = handle.reserved.map(|byte| byte.to_string()).join(",");
    let expect_elsewhere = |expected| {
        Subprocess::new().env("HANDLE", &text).run(|| {
            let text = std::env::var("HANDLE").unwrap();
            let bytes: Vec<_> = text.split(',').map(|byte| byte.parse().unwrap()).collect();
            let (handle, mut event) = (sys::CUipcEventHandle { reserved: bytes.try_into().unwrap() }, 0 as _);
            // SAFETY: `event` is valid for writing, and is queried only once it is open.
            unsafe {
                assert_eq!(sys::cuIpcOpenEventHandle(&mut event, handle), CUDA_SUCCESS);
                assert_eq!(sys::cuEventQuery(event), expected);
            }
        });
    };
    let gate = sim.gate(&gpu.legacy());
    event.record(&gpu.legacy()).unwrap();
    expect_elsewhere(CUDA_ERROR_NOT_READY);
    gate.open();
    expect_elsewhere(CUDA_SUCCESS);
}
