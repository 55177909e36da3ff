//! CUPTI's clock and its stream ids, which are not the driver's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// From the GPU's clock to CUPTI's.
const CLOCK_OFFSET: u64 = 1_000_000_000_000_000;
/// From the driver's id of a stream to CUPTI's. Small, so that the two sets overlap.
pub const STREAM_ID_OFFSET: u64 = 1;

pub static TICKS_PER_NANOSECOND: AtomicU64 = AtomicU64::new(1);

/// A time on the GPU's clock, as CUPTI gives it.
pub fn timestamp(gpu_time: u64) -> u64 {
    gpu_time * TICKS_PER_NANOSECOND.load(Relaxed) + CLOCK_OFFSET
}
