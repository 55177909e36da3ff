//! The host's clock.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use crate::cuda::process::monotonic_ns;

pub(crate) const MICROSECOND: u64 = 1_000;
pub(crate) const MILLISECOND: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1_000_000_000;

/// How far the wall clock was ahead of the monotonic one at the first reading. It wraps.
static OFFSET_NS: LazyLock<u64> =
    LazyLock::new(|| SystemTime::UNIX_EPOCH.elapsed().map_or(0, nanos).wrapping_sub(monotonic_ns()));

/// Nanoseconds since the Unix epoch. The wall clock is read once, so setting it later makes nothing jump.
#[inline]
pub(crate) fn now() -> u64 {
    OFFSET_NS.wrapping_add(monotonic_ns())
}

#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(SECOND).saturating_add(duration.subsec_nanos().into())
}

pub(crate) fn between(earlier: u64, later: u64) -> Duration {
    Duration::from_nanos(later.saturating_sub(earlier))
}
