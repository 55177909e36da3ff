//! What a test can stage about memory and the driver's log, and the account that other programs ask for.

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use tracing_cuda_sim::CUresult::{self, *};
use tracing_cuda_sim::{CaptureMode, Driver, Event, Logged, Sim, Subprocess};

const MIB: u64 = 1 << 20;

fn allocate(stream: &CudaStream, bytes: u64) -> Result<u64, CUresult> {
    // SAFETY: the stream is alive, and the memory is never read.
    unsafe { result::malloc_async(stream.cu_stream(), bytes as usize) }.map_err(|error| error.0)
}

fn free(stream: &CudaStream, address: u64) {
    // SAFETY: the address came from `allocate`.
    unsafe { result::free_async(address, stream.cu_stream()) }.unwrap();
}

fn pool_used() -> Result<u64, CUresult> {
    let (mut pool, mut bytes) = (std::ptr::null_mut(), 0u64);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    // SAFETY: both results are valid for writing.
    let answer = unsafe {
        sys::cuDeviceGetMemPool(&mut pool, 0);
        sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast())
    };
    if answer == CUDA_SUCCESS { Ok(bytes) } else { Err(answer) }
}

#[test]
fn pools_plain_allocations_and_other_processes_share_the_limit() {
    let sim = Sim::start();
    sim.set_memory_limit(256 * MIB);
    sim.set_memory_of_other_processes(0, 64 * MIB);
    let stream = CudaContext::new(0).unwrap().default_stream();
    let large = allocate(&stream, 150 * MIB).unwrap();
    let memory = sim.memory(0);
    assert_eq!([memory.pool_used, memory.pool_reserved, memory.free], [150 * MIB, 160 * MIB, 32 * MIB]);
    assert_eq!(result::mem_get_info().unwrap(), (32 << 20, 256 << 20));
    assert_eq!(allocate(&stream, 43 * MIB), Err(CUDA_ERROR_OUT_OF_MEMORY));
    assert_eq!(sim.memory(0), memory);
    allocate(&stream, 42 * MIB).unwrap();

    // The pool gives up what it does not use when a plain allocation needs the room.
    free(&stream, large);
    // SAFETY: the memory is never read.
    unsafe { result::malloc_sync(100 << 20) }.unwrap();
    assert_eq!([sim.memory(0).pool_reserved, sim.memory(0).outside_pools], [64 * MIB, 164 * MIB]);
    assert_eq!(sim.memory(1).free, 256 * MIB);
}

#[test]
fn variables_set_the_limit_and_a_wrong_one_is_named() {
    Subprocess::new().env("CUDA_SIM_MEMORY_MIB", "64").run(|| {
        let sim = Sim::start();
        assert_eq!(allocate(&sim.gpu(0).stream(), 65 * MIB), Err(CUDA_ERROR_OUT_OF_MEMORY));
        assert_eq!(sim.memory(0).total, 64 * MIB);
    });
    let outcome = Subprocess::new().env("CUDA_SIM_MEMORY_MIB", "lots").output(|| {
        let sim = Sim::start();
        sim.allow_misuse();
        assert!(result::init().is_err());
    });
    let Some(outcome) = outcome else { return };
    assert!(
        outcome.status.success() && outcome.stderr.contains("CUDA_SIM_MEMORY_MIB is \"lots\""),
        "{outcome:?}"
    );
}

#[test]
fn a_pool_read_can_be_slow_or_fail() {
    let sim = Sim::start();
    let _gpu = sim.gpu(0);
    sim.set_cost("cuMemPoolGetAttribute", Duration::from_millis(5));
    let start = Instant::now();
    assert_eq!(pool_used(), Ok(0));
    assert!(start.elapsed() >= Duration::from_millis(5));
    let _failing = sim.fail("cuMemPoolGetAttribute", CUDA_ERROR_NOT_SUPPORTED);
    assert_eq!(pool_used(), Err(CUDA_ERROR_NOT_SUPPORTED));
}

#[test]
fn each_call_that_reads_memory_can_be_missing() {
    const CALLS: &[&str] = &[
        "cuDeviceGetMemPool",
        "cuDeviceGetDefaultMemPool",
        "cuMemPoolGetAttribute",
        "cuDeviceGetGraphMemAttribute",
        "cuMemGetInfo_v2",
        "cuLogsRegisterCallback",
        "cuLogsUnregisterCallback",
    ];
    Subprocess::new().driver(Driver::Lacking(CALLS)).run(|| {
        let sim = Sim::start();
        allocate(&sim.gpu(0).stream(), MIB).unwrap();
        for call in CALLS {
            // SAFETY: the symbol is only looked up.
            assert!(unsafe { sys::culib().get::<*const c_void>(*call) }.is_err(), "{call}");
        }
    });
}

#[test]
fn a_pool_read_outside_relaxed_mode_ruins_a_capture() {
    let sim = Sim::start();
    let (gpu, refused) = (sim.gpu(0), Err(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
    assert!(gpu.capture(&gpu.stream(), CaptureMode::Global, || assert_eq!(pool_used(), refused)).is_err());
}

#[test]
fn a_test_chooses_what_is_logged_and_a_call_from_the_callback_is_a_misuse() {
    static HEARD: AtomicU32 = AtomicU32::new(0);
    extern "C" fn hear(_: *mut c_void, _: u32, _: *mut c_char, _: usize) {
        HEARD.fetch_add(1, Relaxed);
        let _refused = result::mem_get_info();
    }
    type Callback = extern "C" fn(*mut c_void, u32, *mut c_char, usize);
    type Register = unsafe extern "C" fn(Callback, usize, *mut usize) -> CUresult;

    Subprocess::new().run(|| {
        let sim = Sim::start();
        sim.allow_misuse();
        let stream = sim.gpu(0).stream();
        // SAFETY: this is the call's signature, and the handle is optional.
        unsafe {
            sys::culib().get::<Register>("cuLogsRegisterCallback").unwrap()(hear, 0, std::ptr::null_mut())
        };
        let _gate = sim.gate(&stream);
        let pending = Event::recorded(&stream);
        for (logged, messages) in [(Logged::Nothing, 0), (Logged::Errors, 1), (Logged::ErrorsAndNotReady, 2)]
        {
            sim.set_logged(logged);
            assert!(pending.query().is_err() && allocate(&stream, u64::MAX).is_err());
            assert_eq!(HEARD.swap(0, Relaxed), messages, "{logged:?}");
        }
        assert_eq!((sim.counters().log_callbacks, sim.counters().misuses), (1, 3));
    });
}

/// Runs `work` in a span of the driver's account.
fn in_span<T>(name: &str, work: impl FnOnce() -> T) -> T {
    // SAFETY: these are the functions' signatures, and the name has this length.
    unsafe {
        sys::culib().get::<unsafe extern "C" fn(*const u8, usize)>("cuda_sim_enter").unwrap()(
            name.as_ptr(),
            name.len(),
        );
        let result = work();
        sys::culib().get::<unsafe extern "C" fn()>("cuda_sim_exit").unwrap()();
        result
    }
}

#[test]
fn the_account_gives_work_and_memory_to_the_open_span() {
    let file = tempfile::NamedTempFile::new().unwrap();
    Subprocess::new().env("CUDA_SIM_ACCOUNT", file.path()).run(|| {
        let sim = Sim::start();
        let gpu = sim.gpu(0);
        let (stream, micros) = (gpu.stream(), Duration::from_micros);
        let captured = || in_span("captured", || gpu.spin(&stream, micros(7)));
        let graph = gpu.capture(&stream, CaptureMode::Global, captured).unwrap();
        in_span("step", || {
            allocate(&stream, 100).unwrap();
            for _ in 0..2 {
                in_span("layer", || {
                    free(&stream, allocate(&stream, 1_000).unwrap());
                    gpu.spin(&stream, micros(5));
                });
            }
            graph.replay();
        });
    });
    let expected = "step path calls kernels copies fills gpu_ns kept_bytes peak_bytes\n\
        0 captured 1 0 0 0 0 0 0\n\
        1 step 1 0 0 0 0 100 1100\n\
        1 step/captured 0 1 0 0 7000 0 0\n\
        1 step/layer 2 2 0 0 10000 0 1100\n\
        # misuses=0 ruined_captures=0\n";
    assert_eq!(std::fs::read_to_string(file.path()).unwrap().replace('\t', " "), expected);
}
