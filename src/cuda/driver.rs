//! Finds libcuda and calls it.
//!
//! cudarc panics on a missing library or symbol, and its result type is an enum that a newer driver's codes
//! would not fit. So the few calls that are needed are looked up here, in the library that cudarc would use.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::sync::OnceLock;

use libloading::Library;

use crate::model::Device;
use crate::{Error, ErrorKind};

/// A `CUcontext`, `CUstream` or `CUevent`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(super) struct RawHandle(pub(super) usize);

impl RawHandle {
    pub(super) fn as_ptr(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

/// A `CUipcEventHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RawIpcHandle(pub(super) [u8; 64]);

/// A `CUDA_KERNEL_NODE_PARAMS_v2`.
#[derive(Default)]
#[repr(C)]
pub(super) struct KernelNodeParams {
    pub(super) function: RawHandle,
    pub(super) grid: [u32; 3],
    block_and_shared_bytes: [u32; 4],
    pointers: [usize; 4],
}

const NOT_INITIALIZED: u32 = 3;
const DEINITIALIZED: u32 = 4;
const STUB_LIBRARY: u32 = 34;
pub(super) const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
const NOT_READY: u32 = 600;
const CONTEXT_IS_DESTROYED: u32 = 709;
const NOT_SUPPORTED: u32 = 801;
pub(super) const STREAM_CAPTURE_IMPLICIT: u32 = 906;

/// Why a driver call failed. Making one allocates nothing and showing one calls nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DriverError {
    NoLibrary,
    Stub,
    MissingSymbol(&'static str),
    NoContext,
    TooManyDevices,
    /// The context is not a primary one, and no cudarc stream keeps it alive.
    UnownedContext,
    Call {
        call: &'static str,
        code: u32,
        name: Option<&'static str>,
    },
}

pub(super) type DriverResult<T = ()> = Result<T, DriverError>;

impl DriverError {
    pub(super) const DESTROYED: Self = Self::Call {
        call: "a look at the context",
        code: CONTEXT_IS_DESTROYED,
        name: Some("CUDA_ERROR_CONTEXT_IS_DESTROYED"),
    };

    pub(super) fn code(self) -> Option<u32> {
        match self {
            Self::Call { code, .. } => Some(code),
            Self::NoContext => Some(INVALID_CONTEXT),
            Self::TooManyDevices => Some(INVALID_DEVICE),
            Self::UnownedContext => Some(NOT_SUPPORTED),
            Self::NoLibrary | Self::Stub | Self::MissingSymbol(_) => None,
        }
    }

    pub(crate) fn is_no_driver(self) -> bool {
        self.code().is_none()
    }

    pub(crate) fn is_not_ready(self) -> bool {
        self.code() == Some(NOT_READY)
    }

    pub(crate) fn is_no_context(self) -> bool {
        matches!(self.code(), Some(NOT_INITIALIZED | INVALID_CONTEXT))
    }

    /// The program ended the context, or is itself ending.
    pub(crate) fn is_teardown(self) -> bool {
        matches!(self.code(), Some(DEINITIALIZED | CONTEXT_IS_DESTROYED))
    }

    /// A fault on the device, after which every call in its context fails the same way.
    pub(crate) fn is_fault(self) -> bool {
        // Uncorrectable ECC and NVLink errors, a contained error, the ways for a kernel to crash, an MPS client
        // that was terminated, and a failed external device.
        matches!(self.code(), Some(214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911))
    }

    pub(crate) fn kills_context(self) -> bool {
        self.is_fault() || self.is_teardown()
    }
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoLibrary => f.write_str("no CUDA driver (libcuda was not found)"),
            Self::Stub => {
                f.write_str("no CUDA driver (libcuda is the toolkit's stub: CUDA_ERROR_STUB_LIBRARY)")
            }
            Self::MissingSymbol(call) => {
                write!(f, "the CUDA driver lacks {call}; CUDA 12 or later is needed")
            }
            Self::NoContext => f.write_str("this thread has no current CUDA context"),
            Self::TooManyDevices => f.write_str("only the first 256 devices can be timed"),
            Self::UnownedContext => f.write_str(
                "the current CUDA context is not a primary one, so nothing keeps it alive: use Stream::from with one \
                 of its cudarc streams, or Stream::from_raw",
            ),
            Self::Call { call, code, name: Some(name) } => write!(f, "{call} failed with {name} ({code})"),
            Self::Call { call, code, name: None } => write!(f, "{call} failed with CUDA error {code}"),
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::new(error.code().map_or(ErrorKind::NoDriver, ErrorKind::Driver), error.to_string())
    }
}

/// Turns the driver's "not ready" into `None`.
pub(super) fn if_ready<T>(result: DriverResult<T>) -> DriverResult<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is_not_ready() => Ok(None),
        Err(error) => Err(error),
    }
}

/// A `CUlogsCallback`. Its arguments are the user's pointer, the level, the message and the message's length.
pub(super) type LogCallback = unsafe extern "C" fn(*mut c_void, u32, *mut c_char, usize);

thread_local! {
    static IS_IN_OWN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside one of the calls below. The driver logs their failures as it does the program's.
pub(super) fn is_in_own_call() -> bool {
    IS_IN_OWN_CALL.get()
}

/// Declares each call as a function of its own. The first of its symbols that the library has is used.
macro_rules! driver_calls {
    ($($call:ident = $first:literal $(| $other:literal)* ($($arg:ident: $ty:ty),*);)*) => {
        struct DriverTable {
            error_name: Option<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>,
            $($call: Option<unsafe extern "C" fn($($ty),*) -> u32>,)*
        }

        impl DriverTable {
            fn new(library: &'static Library) -> Self {
                // SAFETY: each field's type is the signature that cuda.h gives its symbols.
                unsafe {
                    Self {
                        error_name: symbol(library, &["cuGetErrorName"]),
                        $($call: symbol(library, &[$first $(, $other)*]),)*
                    }
                }
            }
        }

        $(
            /// # Safety
            /// Handles must be ones that the driver gave out and that were not destroyed one by one.
            #[inline(always)]
            #[cfg_attr(not(feature = "cupti"), allow(dead_code))]
            pub(super) unsafe fn $call($($arg: $ty),*) -> DriverResult {
                let driver = driver()?;
                let call = driver.$call.ok_or(DriverError::MissingSymbol($first))?;
                let was_in_own_call = IS_IN_OWN_CALL.replace(true);
                // SAFETY: the caller vouches for the arguments.
                let result = match unsafe { call($($arg),*) } {
                    0 => Ok(()),
                    code => Err(driver.error($first, code)),
                };
                IS_IN_OWN_CALL.replace(was_in_own_call);
                result
            }
        )*
    };
}

driver_calls! {
    init = "cuInit"(flags: c_uint);
    version = "cuDriverGetVersion"(version: &mut c_int);
    device_count = "cuDeviceGetCount"(count: &mut c_int);
    device_get = "cuDeviceGet"(device: &mut c_int, ordinal: c_int);
    device_name = "cuDeviceGetName"(name: *mut u8, len: c_int, device: c_int);
    device_uuid = "cuDeviceGetUuid_v2" | "cuDeviceGetUuid"(uuid: &mut [u8; 16], device: c_int);
    gpu_uuid = "cuDeviceGetUuid"(uuid: &mut [u8; 16], device: c_int);
    device_memory = "cuDeviceTotalMem_v2"(bytes: &mut usize, device: c_int);
    device_attribute = "cuDeviceGetAttribute"(value: &mut c_int, attribute: c_uint, device: c_int);
    primary_state = "cuDevicePrimaryCtxGetState"(device: c_int, flags: &mut c_uint, active: &mut c_int);
    primary_retain = "cuDevicePrimaryCtxRetain"(context: &mut RawHandle, device: c_int);
    primary_release = "cuDevicePrimaryCtxRelease_v2"(device: c_int);
    context_current = "cuCtxGetCurrent"(context: &mut RawHandle);
    context_push = "cuCtxPushCurrent_v2"(context: RawHandle);
    context_pop = "cuCtxPopCurrent_v2"(context: &mut RawHandle);
    context_device = "cuCtxGetDevice"(device: &mut c_int);
    context_id = "cuCtxGetId"(context: RawHandle, id: &mut u64);
    context_synchronize = "cuCtxSynchronize"();
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(mode: &mut c_uint);
    stream_create = "cuStreamCreateWithPriority"(stream: &mut RawHandle, flags: c_uint, priority: c_int);
    stream_destroy = "cuStreamDestroy_v2"(stream: RawHandle);
    stream_context = "cuStreamGetCtx"(stream: RawHandle, context: &mut RawHandle);
    stream_id = "cuStreamGetId"(stream: RawHandle, id: &mut u64);
    stream_priority = "cuStreamGetPriority"(stream: RawHandle, priority: &mut c_int);
    stream_is_capturing = "cuStreamIsCapturing"(stream: RawHandle, status: &mut c_uint);
    stream_query = "cuStreamQuery"(stream: RawHandle);
    stream_synchronize = "cuStreamSynchronize"(stream: RawHandle);
    stream_wait_event = "cuStreamWaitEvent"(stream: RawHandle, event: RawHandle, flags: c_uint);
    event_create = "cuEventCreate"(event: &mut RawHandle, flags: c_uint);
    event_destroy = "cuEventDestroy_v2"(event: RawHandle);
    event_record = "cuEventRecord"(event: RawHandle, stream: RawHandle);
    event_query = "cuEventQuery"(event: RawHandle);
    event_synchronize = "cuEventSynchronize"(event: RawHandle);
    event_elapsed = "cuEventElapsedTime" | "cuEventElapsedTime_v2"(ms: &mut f32, start: RawHandle, end: RawHandle);
    capture_info = "cuStreamGetCaptureInfo_v2"(
        stream: RawHandle, status: &mut c_uint, id: &mut u64, graph: &mut RawHandle, dependencies: *mut c_void, count: *mut c_void
    );
    graph_nodes = "cuGraphGetNodes"(graph: RawHandle, nodes: *mut RawHandle, count: &mut usize);
    node_type = "cuGraphNodeGetType"(node: RawHandle, node_type: &mut c_uint);
    kernel_node_params = "cuGraphKernelNodeGetParams_v2"(node: RawHandle, params: &mut KernelNodeParams);
    function_name = "cuFuncGetName"(name: &mut *const c_char, function: RawHandle);
    device_pool = "cuDeviceGetMemPool"(pool: &mut RawHandle, device: c_int);
    pool_attribute = "cuMemPoolGetAttribute"(pool: RawHandle, attribute: c_uint, value: &mut u64);
    graph_memory = "cuDeviceGetGraphMemAttribute"(device: c_int, attribute: c_uint, value: &mut u64);
    memory_info = "cuMemGetInfo_v2"(free: &mut usize, total: &mut usize);
    register_log_callback = "cuLogsRegisterCallback"(callback: LogCallback, user_data: *mut c_void, handle: &mut RawHandle);
    unregister_log_callback = "cuLogsUnregisterCallback"(handle: RawHandle);
    ipc_get = "cuIpcGetEventHandle"(handle: &mut RawIpcHandle, event: RawHandle);
    ipc_open = "cuIpcOpenEventHandle"(event: &mut RawHandle, handle: RawIpcHandle);
}

/// # Safety
/// `F` must be the function pointer type of every symbol in `names`.
unsafe fn symbol<F: Copy>(library: &'static Library, names: &[&str]) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the library is never closed.
    names.iter().find_map(|name| unsafe { library.get::<F>(*name) }.ok().map(|symbol| *symbol))
}

impl DriverTable {
    fn load() -> DriverResult<Self> {
        // cudarc's order, so that both talk to one library.
        let names: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
        let mut failure = DriverError::NoLibrary;
        for name in names {
            // SAFETY: loading the driver runs only its own initialisers, and makes no context.
            let Ok(library) = (unsafe { Library::new(*name) }) else { continue };
            // SAFETY: this is the call's signature. It writes one integer, and needs no `cuInit`.
            let answer = unsafe {
                library
                    .get::<unsafe extern "C" fn(&mut c_int) -> u32>("cuDriverGetVersion")
                    .ok()
                    .map(|version| version(&mut 0))
            };
            if answer != Some(STUB_LIBRARY) {
                return Ok(Self::new(Box::leak(Box::new(library))));
            }
            // The stub is closed again. Left open, it would answer to the real driver's name too.
            failure = DriverError::Stub;
        }
        Err(failure)
    }

    #[cold]
    fn error(&self, call: &'static str, code: u32) -> DriverError {
        let mut name = std::ptr::null();
        let name = match self.error_name {
            // SAFETY: the call writes one pointer, to a string that lives as long as the library.
            Some(error_name) if code != NOT_READY => unsafe {
                (error_name(code, &mut name) == 0 && !name.is_null()).then(|| CStr::from_ptr(name))
            },
            _ => None,
        };
        DriverError::Call { call, code, name: name.and_then(|name| name.to_str().ok()) }
    }
}

#[inline]
fn driver() -> DriverResult<&'static DriverTable> {
    static DRIVER: OnceLock<DriverResult<DriverTable>> = OnceLock::new();
    DRIVER.get_or_init(DriverTable::load).as_ref().map_err(|error| *error)
}

/// The `CUdevice` of the device with this index.
pub(super) fn device_handle(device: Device) -> DriverResult<c_int> {
    let mut handle = 0;
    // SAFETY: the driver checks device numbers.
    unsafe { device_get(&mut handle, device.index().try_into().unwrap_or(c_int::MAX)) }.map(|()| handle)
}

/// Whether there is a driver at all. Only the first call in a process touches it.
pub(crate) fn check_driver() -> Result<(), DriverError> {
    driver().map(|_| ())
}
