//! Says when `dispatch::look_up` may repeat an answer without the driver's lock, which it does while costs are on.
//!
//! The real driver takes 10 to 30 ns for these. An ordinary call here takes over 100, which would be charged to
//! whatever is being measured. Repeated answers are not counted.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::symbols::Call::{self, *};

/// Rises whenever an answer may have changed.
pub static EPOCH: AtomicU64 = AtomicU64::new(1);

pub fn forget() {
    EPOCH.fetch_add(1, Relaxed);
}

/// Whether a call that succeeds leaves every answer as it was. These are the ones that a model's step makes.
/// A retain or release that makes or ends a context calls [`forget`] itself.
pub fn is_harmless(call: Call) -> bool {
    matches!(
        call,
        cuCtxGetCurrent
            | cuCtxGetId
            | cuDeviceGet
            | cuDevicePrimaryCtxGetState
            | cuDevicePrimaryCtxRetain
            | cuDevicePrimaryCtxRelease_v2
            | cuStreamIsCapturing
            | cuEventRecord
            | cuEventQuery
            | cuEventElapsedTime
            | cuEventCreate
            | cuLaunchKernel
            | cuStreamGetCaptureInfo_v2
            | cuGraphGetNodes
            | cuGraphNodeGetType
            | cuGraphKernelNodeGetParams_v2
            | cuFuncGetName
            | cuFuncSetAttribute
            | cuModuleGetFunction
            | cuDeviceGetMemPool
            | cuDeviceGetDefaultMemPool
            | cuDeviceGetGraphMemAttribute
            | cuMemPoolGetAttribute
            | cuMemGetInfo_v2
            | cuMemAllocAsync
            | cuMemFreeAsync
            | cuMemsetD8Async
            | cuMemcpyHtoDAsync_v2
            | cuMemcpyDtoDAsync_v2
            | cuThreadExchangeStreamCaptureMode
    )
}
