//! Answers repeated look-ups without the driver's lock, while costs are on.
//!
//! The real driver takes 10 to 30 ns for these. An ordinary call here takes over 100, which would be charged to
//! whatever is being measured. Answers from here are not counted.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Driver;
use super::abi::Call::{self, *};
use super::codes::Answer;
use super::entry::{self, BLOCK_ALL_BUT, MEASURED_COSTS};
use super::table::Handle;

/// Rises whenever an answer may have changed.
static EPOCH: AtomicU64 = AtomicU64::new(1);

thread_local! {
    /// For each look-up: the epoch, the argument and the answer.
    static LAST: [Cell<(u64, Handle, u64)>; 4] = const { [const { Cell::new((0, Handle::NULL, 0)) }; 4] };
}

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

/// Makes one of the look-ups, and gives its `CUresult`.
#[inline]
pub fn look_up(
    call: Call,
    argument: Handle,
    ask: impl Fn(&mut Driver) -> Answer<u64>,
    tell: impl Fn(u64) -> Answer,
) -> u32 {
    let slot = match call {
        cuCtxGetCurrent => 0,
        cuCtxGetId => 1,
        cuDevicePrimaryCtxGetState => 2,
        _ => 3,
    };
    let (epoch, asked, answer) = LAST.with(|last| last[slot].get());
    let may_recall = MEASURED_COSTS.load(Relaxed) && BLOCK_ALL_BUT.load(Relaxed) == 0;
    if may_recall && (epoch, asked) == (EPOCH.load(Relaxed), argument) && tell(answer).is_ok() {
        return 0;
    }
    entry::enter(call, |driver| {
        let answer = ask(driver)?;
        LAST.with(|last| last[slot].set((EPOCH.load(Relaxed), argument, answer)));
        tell(answer)
    })
}
