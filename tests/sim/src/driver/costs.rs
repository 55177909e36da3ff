//! What calls cost on an H100 or H200 with driver 580, in nanoseconds.

use std::sync::atomic::AtomicU64;

use super::symbols::Call::{self, *};
use super::symbols::SYMBOLS;

/// For each call, the host cost that a test gave it, or zero.
pub static STAGED: [AtomicU64; SYMBOLS.len()] = [const { AtomicU64::new(0) }; SYMBOLS.len()];

/// The quickest that any kernel, copy, fill or graph was seen to queue. These calls take this long even with
/// costs off, because a caller may rightly infer from a shorter interval that nothing was launched in it.
pub const QUICKEST_LAUNCH: u64 = 830;
pub const KERNEL_LAUNCH: u64 = 2_100;
pub const COPY: u64 = 2_800;
pub const FILL: u64 = QUICKEST_LAUNCH;
pub const UNTIMED_RECORD: u64 = 135;
/// With costs off, events this close are an empty pair. It is what an empty pair reads with costs on.
pub const BACK_TO_BACK: u64 = 1_300;
/// What CUPTI's callbacks and records add to a launch, from their share of a step of the two host-bound recordings.
/// A followed allocation or free is charged the same, which is a guess.
pub const TRACED_LAUNCH: u64 = 1_900;
/// What they add to its stream.
pub const TRACED_WORK_GAP: u64 = 300;
/// What an attached CUPTI adds to a launch once records are off again: 7% of a step of the small Llama.
pub const IDLE_CUPTI_LAUNCH: u64 = 600;
/// What CUPTI adds to each node of a replay, recording and idle: 38% and 9.6% of the small Llama's graph.
pub const TRACED_NODE_GAP: u64 = 1_020;
pub const IDLE_CUPTI_NODE_GAP: u64 = 260;
/// Attaching was seen to take 8 to 25 ms. Whether these hold up other threads is not known, so here they do.
pub const ATTACH: u64 = 16_000_000;
pub const FINALIZE: u64 = 2_000_000;
/// Calls that cost at least this hold the one driver lock meanwhile.
pub const TAKES_THE_LOCK: u64 = 130;

/// How long a call keeps the host busy.
pub fn host(call: Call, measured: bool) -> u64 {
    let launch = |cost| if measured { cost } else { QUICKEST_LAUNCH };
    match call {
        cuLaunchKernel => launch(KERNEL_LAUNCH),
        cuGraphLaunch => launch(1_200),
        cuMemsetD8_v2 | cuMemsetD8Async => launch(FILL),
        cuMemcpyHtoD_v2 | cuMemcpyDtoH_v2 | cuMemcpyDtoD_v2 | cuMemcpyPeerAsync => launch(COPY),
        cuMemcpyHtoDAsync_v2 | cuMemcpyDtoHAsync_v2 | cuMemcpyDtoDAsync_v2 => launch(COPY),
        _ if !measured => 0,
        cuEventRecord | cuEventRecordWithFlags => 1_000,
        cuEventCreate => 500,
        cuStreamWaitEvent => 180,
        cuEventQuery => 140,
        cuEventElapsedTime | cuEventElapsedTime_v2 => 120,
        _ => 0,
    }
}

/// What `cuGraphGetNodes` takes.
pub fn list_nodes(nodes: usize) -> u64 {
    nodes as u64 * 15 / 2
}

/// What commands cost on their stream.
#[derive(Clone, Copy, Default)]
pub struct StreamCosts {
    /// From the call to the earliest start, fitted so that a pair on an idle stream reads 5 us over its kernel.
    pub work_latency: u64,
    pub event_latency: u64,
    /// Before each kernel, copy or fill, so that a pair on a busy stream reads 3.4 us over its kernel.
    pub work_gap: u64,
    pub event_after_work: u64,
    pub event_after_event: u64,
}

impl StreamCosts {
    pub const MEASURED: Self = Self {
        work_latency: 4_500,
        event_latency: 2_500,
        work_gap: 1_400,
        event_after_work: 2_000,
        event_after_event: 1_400,
    };
}

/// Plausible, not measured: a fixed start, then device memory at 3 TB/s.
pub fn device_traffic(bytes: u64) -> u64 {
    900 + bytes / 3_000
}

/// Plausible, not measured: a fixed start, then the bus at 50 GB/s.
pub fn bus_traffic(bytes: u64) -> u64 {
    750 + bytes / 50
}
