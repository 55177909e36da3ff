//! The driver calls that are followed. They go by name, so that the variants which each release adds are too.

/// What a followed driver call does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallKind {
    /// Queues a kernel or a fill.
    Launch,
    /// Queues a copy, and can wait for it.
    Copy,
    /// Queues any number of kernels, copies and fills, on streams of the driver's choosing.
    Graph,
    /// Allocates, or frees without waiting.
    Memory,
    /// Frees, once all queued work has ended.
    Free,
    Synchronize,
    /// Queues an event, a wait or a host function, none of which gives a record.
    Order,
    /// Instantiates, uploads or changes a graph.
    PrepareGraph,
    BeginCapture,
    EndCapture,
    DestroyStream,
    DestroyContext,
    /// Destroys a primary context if this was its last reference.
    ReleaseContext,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DriverCall {
    pub(crate) kind: CallKind,
    /// Without suffixes such as `_v2` and `_ptsz`.
    pub(crate) name: &'static str,
}

/// The first prefix that fits decides.
const PREFIXES: [(&str, Option<CallKind>); 32] = [
    ("cuLaunchHostFunc", Some(CallKind::Order)),
    ("cuMemAllocHost", None),
    ("cuLaunch", Some(CallKind::Launch)),
    ("cuMemset", Some(CallKind::Launch)),
    ("cuMemcpy", Some(CallKind::Copy)),
    ("cuGraphLaunch", Some(CallKind::Graph)),
    ("cuGraphExecDestroy", None),
    ("cuGraphExecGet", None), // Not in older releases.
    ("cuGraphExec", Some(CallKind::PrepareGraph)),
    ("cuGraphInstantiate", Some(CallKind::PrepareGraph)),
    ("cuGraphUpload", Some(CallKind::PrepareGraph)),
    ("cuGraphNodeSetEnabled", Some(CallKind::PrepareGraph)),
    ("cuEventRecord", Some(CallKind::Order)),
    ("cuStreamWait", Some(CallKind::Order)),
    ("cuStreamWriteValue", Some(CallKind::Order)),
    ("cuStreamBatchMemOp", Some(CallKind::Order)),
    ("cuMemAlloc", Some(CallKind::Memory)),
    ("cuMemCreate", Some(CallKind::Memory)),
    ("cuMemRelease", Some(CallKind::Memory)),
    ("cuMemFreeAsync", Some(CallKind::Memory)),
    ("cuMemFreeHost", Some(CallKind::Synchronize)),
    ("cuMemFree", Some(CallKind::Free)),
    ("cuCtxSynchronize", Some(CallKind::Synchronize)),
    ("cuStreamSynchronize", Some(CallKind::Synchronize)),
    ("cuEventSynchronize", Some(CallKind::Synchronize)),
    ("cuStreamBeginCapture", Some(CallKind::BeginCapture)),
    ("cuStreamBeginRecapture", Some(CallKind::BeginCapture)), // Not in older releases.
    ("cuStreamEndCapture", Some(CallKind::EndCapture)),
    ("cuStreamDestroy", Some(CallKind::DestroyStream)),
    ("cuCtxDestroy", Some(CallKind::DestroyContext)),
    ("cuDevicePrimaryCtxReset", Some(CallKind::DestroyContext)),
    ("cuDevicePrimaryCtxRelease", Some(CallKind::ReleaseContext)),
];

impl DriverCall {
    pub(super) fn named(symbol: &'static str) -> Option<Self> {
        let (_, kind) = PREFIXES.iter().find(|(prefix, _)| symbol.starts_with(prefix))?;
        Some(Self { kind: (*kind)?, name: symbol.split('_').next()? })
    }
}

#[cfg(test)]
mod tests {
    use super::CallKind::*;
    use super::*;

    #[test]
    fn calls_are_known_in_all_their_variants() {
        let kinds = [
            ("cuStreamBeginRecaptureToGraph", Some(BeginCapture)),
            ("cuStreamBeginCaptureToGraph_ptsz", Some(BeginCapture)),
            ("cuMemFree_v2", Some(Free)),
            ("cuMemFreeAsync_ptsz", Some(Memory)),
            ("cuLaunchKernelEx", Some(Launch)),
            ("cuLaunchHostFunc_ptsz", Some(Order)),
            ("cuGraphInstantiateWithParams_ptsz", Some(PrepareGraph)),
            ("cuGraphExecKernelNodeSetParams_v2", Some(PrepareGraph)),
            ("cuGraphUpload", Some(PrepareGraph)),
            ("cuGraphExecDestroy", None),
            ("cuEventQuery", None),
        ];
        for (symbol, kind) in kinds {
            assert_eq!(DriverCall::named(symbol).map(|call| call.kind), kind, "{symbol}");
        }
        assert_eq!(DriverCall::named("cuMemcpyDtoHAsync_v2_ptsz").unwrap().name, "cuMemcpyDtoHAsync");
    }
}
