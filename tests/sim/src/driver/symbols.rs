//! The names of the functions that `abi` exports.

macro_rules! symbols {
    ($($name:ident)*) => {
        #[derive(Clone, Copy)]
        #[allow(non_camel_case_types)]
        pub enum Call { $($name),* }

        /// In the order of [`Call`].
        pub const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
    };
}

symbols! {
    cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString cuDeviceGetCount cuDeviceGet cuDeviceGetName
    cuDeviceGetPCIBusId cuDeviceGetUuid cuDeviceGetUuid_v2 cuDeviceGetAttribute cuDeviceTotalMem_v2
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxReset_v2 cuCtxCreate_v2
    cuCtxCreate_v3 cuCtxCreate_v4 cuCtxDestroy_v2 cuCtxSetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2
    cuCtxGetDevice cuCtxGetDevice_v2 cuCtxGetStreamPriorityRange cuCtxSetFlags cuCtxSynchronize
    cuCtxSynchronize_v2 cuStreamCreate cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamGetId
    cuStreamGetCtx cuStreamGetFlags cuStreamGetPriority cuStreamQuery cuStreamSynchronize cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventRecordWithFlags cuEventQuery cuEventSynchronize
    cuEventElapsedTime cuEventElapsedTime_v2 cuIpcGetEventHandle cuIpcOpenEventHandle cuStreamBeginCapture_v2
    cuStreamEndCapture cuThreadExchangeStreamCaptureMode cuStreamGetCaptureInfo_v2 cuGraphGetNodes
    cuGraphNodeGetType cuGraphKernelNodeGetParams_v2 cuGraphCreate cuGraphAddKernelNode_v2
    cuGraphAddChildGraphNode cuGraphClone cuGraphInstantiateWithFlags cuGraphExecUpdate_v2 cuGraphUpload
    cuGraphLaunch cuGraphDestroy cuGraphExecDestroy cuModuleLoad cuModuleLoadData cuModuleUnload
    cuModuleGetFunction cuFuncSetAttribute cuFuncGetName cuLaunchKernel cuLogsRegisterCallback
    cuLogsUnregisterCallback cuDeviceGetDefaultMemPool cuDeviceGetMemPool cuDeviceSetMemPool cuMemPoolCreate
    cuMemPoolDestroy cuMemPoolTrimTo cuMemPoolSetAttribute cuDeviceGraphMemTrim cuMemPoolGetAttribute
    cuDeviceGetGraphMemAttribute cuMemGetInfo_v2 cuMemAlloc_v2 cuMemAllocAsync cuMemAllocFromPoolAsync
    cuMemFree_v2 cuMemFreeAsync cuMemHostAlloc cuMemAllocHost_v2 cuMemFreeHost cuMemsetD8_v2 cuMemcpyHtoD_v2
    cuMemcpyDtoH_v2 cuMemcpyDtoD_v2 cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2
    cuMemcpyDtoDAsync_v2 cuMemcpyPeerAsync cuCtxGetCurrent cuDevicePrimaryCtxGetState cuCtxGetId
    cuStreamIsCapturing
}

/// The positions in [`SYMBOLS`] of a call in all its versions.
///
/// # Panics
/// If there are none, so that a misspelt name cannot make a test pass.
pub fn versions_of(name: &str) -> Vec<usize> {
    let unversioned = |symbol: &str| symbol.split("_v").next().unwrap_or(symbol).to_owned();
    let name = unversioned(name);
    let found: Vec<_> = (0..SYMBOLS.len()).filter(|&index| unversioned(SYMBOLS[index]) == name).collect();
    assert!(!found.is_empty(), "the simulated driver has no call named {name}");
    found
}
