//! The log callback of CUDA 12.9 and later. `cuda.h` describes only how to register one. The rest is what others have
//! reported, and none of it has yet been seen on a GPU.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};

use cudarc::driver::sys::culib;

use super::*;
use CUresult::*;

type Callback = unsafe extern "C" fn(*mut c_void, u32, *mut c_char, usize);
type Register = unsafe extern "C" fn(Option<Callback>, usize, *mut usize) -> CUresult;
type Unregister = unsafe extern "C" fn(usize) -> CUresult;

const ERROR_LEVEL: u32 = 0;
const USER_DATA: usize = 0x1234;

thread_local! {
    /// The user's data, the level and the text of each message that came on this thread.
    static HEARD: RefCell<Vec<(usize, u32, String)>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" fn hear(user_data: *mut c_void, level: u32, message: *mut c_char, length: usize) {
    // SAFETY: the driver passes a message of this length.
    let text = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(message.cast(), length) });
    HEARD.with_borrow_mut(|heard| heard.push((user_data as usize, level, text.into_owned())));
}

/// Runs `fact` with `hear` registered, on each driver that has the call. Its second argument unregisters `hear`.
fn with_callback(fact: impl Fn(&Gpu, &dyn Fn())) {
    on_each_gpu(|gpu| {
        // SAFETY: these are the calls' signatures. cudarc binds them only when it is built for CUDA 12.9 or later.
        let calls = unsafe {
            (
                culib().get::<Register>(b"cuLogsRegisterCallback"),
                culib().get::<Unregister>(b"cuLogsUnregisterCallback"),
            )
        };
        let (Ok(register), Ok(unregister)) = calls else {
            return assert!(cu!(cuDriverGetVersion(_)).unwrap() < 12_090);
        };
        // SAFETY: `hear` has the callback's signature, and the handle is valid for writing.
        let handle = out(|handle| unsafe { register(Some(hear), USER_DATA, handle) }).unwrap();
        // SAFETY: the handle came from the driver.
        fact(gpu, &|| assert_eq!(unsafe { unregister(handle) }, CUDA_SUCCESS));
    });
}

fn allocate_too_much(stream: &CudaStream) {
    assert_eq!(cu!(cuMemAllocAsync(_, 1 << 42, stream.cu_stream())), Err(CUDA_ERROR_OUT_OF_MEMORY));
}

#[test]
fn a_failed_allocation_is_logged_on_its_own_thread_before_the_call_returns() {
    with_callback(|gpu, _| {
        let stream = gpu.stream();
        let heard = elsewhere(|| {
            allocate_too_much(&stream);
            HEARD.take()
        });
        let (user_data, level, text) = heard.last().expect("the failure was logged");
        assert_eq!((*user_data, *level), (USER_DATA, ERROR_LEVEL));
        assert!(text.contains("Returning 2 (CUDA_ERROR_OUT_OF_MEMORY) from cuMemAllocAsync"), "{text}");
        assert_eq!(HEARD.take(), []);
    });
}

#[test]
fn other_failures_are_logged_with_their_code() {
    with_callback(|_, _| {
        assert_eq!(cu!(cuDeviceGet(_, 1_000)), Err(CUDA_ERROR_INVALID_DEVICE));
        assert!(HEARD.take().iter().any(|(.., text)| text.contains("101 (CUDA_ERROR_INVALID_DEVICE)")));
    });
}

#[test]
fn a_query_of_unfinished_work_is_not_logged() {
    with_callback(|gpu, _| {
        let stream = gpu.stream();
        gpu.spin(&stream, FOREVER);
        assert_eq!(Event::recorded(&stream).query(), Err(CUDA_ERROR_NOT_READY));
        assert_eq!(HEARD.take(), []);
    });
}

#[test]
fn an_unregistered_callback_hears_nothing() {
    with_callback(|gpu, unregister| {
        unregister();
        allocate_too_much(&gpu.stream());
        assert_eq!(HEARD.take(), []);
    });
}
