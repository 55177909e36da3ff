//! `CUresult` values, with their names and descriptions.

use std::ffi::CStr;

/// Why a call did not complete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// The caller gets this `CUresult`.
    Error(u32),
    /// A handle from an earlier session. The caller is told that its context is gone, and nothing is counted.
    Stale,
    /// Nothing was changed: block the caller for a moment, then make the call again.
    Retry,
}

pub type Answer<T = ()> = Result<T, Stop>;

macro_rules! codes {
    ($($name:ident = $code:literal $text:literal,)*) => {
        $(#[allow(dead_code, reason = "some are only ever injected by a test")]
        pub const $name: Stop = Stop::Error($code);)*

        /// The name and description of a code.
        pub fn describe(code: u32) -> Answer<(&'static CStr, &'static CStr)> {
            let (name, text) = match code {
                0 => ("CUDA_SUCCESS\0", c"no error"),
                $($code => (concat!("CUDA_ERROR_", stringify!($name), "\0"), $text),)*
                _ => return Err(INVALID_VALUE),
            };
            Ok((CStr::from_bytes_with_nul(name.as_bytes()).expect("one NUL, at the end"), text))
        }
    };
}

codes! {
    INVALID_VALUE = 1 c"invalid argument",
    OUT_OF_MEMORY = 2 c"out of memory",
    NOT_INITIALIZED = 3 c"initialization error",
    DEINITIALIZED = 4 c"driver shutting down",
    STUB_LIBRARY = 34 c"CUDA driver is a stub library",
    DEVICE_UNAVAILABLE = 46 c"the device is busy or unavailable",
    NO_DEVICE = 100 c"no CUDA-capable device is detected",
    INVALID_DEVICE = 101 c"invalid device ordinal",
    INVALID_IMAGE = 200 c"device kernel image is invalid",
    INVALID_CONTEXT = 201 c"invalid device context",
    MAP_FAILED = 205 c"mapping of buffer object failed",
    ECC_UNCORRECTABLE = 214 c"uncorrectable ECC error encountered",
    NVLINK_UNCORRECTABLE = 220 c"uncorrectable NVLink error encountered",
    OPERATING_SYSTEM = 304 c"OS call failed",
    INVALID_HANDLE = 400 c"invalid resource handle",
    ILLEGAL_STATE = 401 c"the operation cannot be performed in the present state",
    NOT_FOUND = 500 c"named symbol not found",
    NOT_READY = 600 c"device not ready",
    ILLEGAL_ADDRESS = 700 c"an illegal memory access was encountered",
    LAUNCH_OUT_OF_RESOURCES = 701 c"too many resources requested for launch",
    LAUNCH_TIMEOUT = 702 c"the launch timed out and was terminated",
    CONTEXT_IS_DESTROYED = 709 c"context is destroyed",
    ASSERT = 710 c"device-side assert triggered",
    HARDWARE_STACK_ERROR = 714 c"hardware stack error",
    ILLEGAL_INSTRUCTION = 715 c"an illegal instruction was encountered",
    MISALIGNED_ADDRESS = 716 c"misaligned address",
    INVALID_ADDRESS_SPACE = 717 c"operation not supported on this address space",
    INVALID_PC = 718 c"invalid program counter",
    LAUNCH_FAILED = 719 c"unspecified launch failure",
    NOT_PERMITTED = 800 c"operation not permitted",
    NOT_SUPPORTED = 801 c"operation not supported",
    SYSTEM_NOT_READY = 802 c"system not yet initialized",
    SYSTEM_DRIVER_MISMATCH = 803 c"the display driver and the CUDA driver do not match",
    STREAM_CAPTURE_UNSUPPORTED = 900 c"operation not permitted when stream is capturing",
    STREAM_CAPTURE_INVALIDATED = 901 c"operation failed due to a previous error during capture",
    STREAM_CAPTURE_MERGE = 902 c"operation would merge separate captures",
    STREAM_CAPTURE_UNMATCHED = 903 c"capture was not ended in the same stream as it began",
    STREAM_CAPTURE_ISOLATION = 905 c"dependency created on uncaptured work in another stream",
    STREAM_CAPTURE_IMPLICIT = 906 c"the legacy stream would depend on a capturing blocking stream",
    CAPTURED_EVENT = 907 c"operation not permitted on an event last recorded in a capturing stream",
    STREAM_CAPTURE_WRONG_THREAD = 908 c"capture was not ended on the thread that began it",
    UNKNOWN = 999 c"unknown error",
}
