//! Allocations as cudarc makes them, and look-ups in the report.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream};
use tracing_cuda::{HolderKind, MemoryReport, SpanMemory};

pub const MIB: i64 = 1 << 20;

pub fn try_allocate(stream: &Arc<CudaStream>, mebibytes: i64) -> Option<CudaSlice<u8>> {
    // SAFETY: the memory is never read.
    unsafe { stream.alloc((mebibytes * MIB) as usize) }.ok()
}

pub fn allocate(stream: &Arc<CudaStream>, mebibytes: i64) -> CudaSlice<u8> {
    try_allocate(stream, mebibytes).expect("the device has room")
}

#[track_caller]
pub fn span<'a>(report: &'a MemoryReport, path: &str) -> &'a SpanMemory {
    report.spans.iter().find(|span| span.path == path).unwrap_or_else(|| panic!("no {path} in\n{report}"))
}

/// The first device's holders, with their bytes in MiB.
pub fn holders(report: &MemoryReport) -> Vec<(HolderKind, &str, i64)> {
    let holders = report.devices[0].holders.iter();
    holders.map(|it| (it.kind, it.path.as_deref().unwrap_or(""), it.bytes as i64 / MIB)).collect()
}
