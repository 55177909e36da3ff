//! The host's clock.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

pub(crate) const MICROSECOND: u64 = 1_000;
pub(crate) const MILLISECOND: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1_000_000_000;

static START: LazyLock<(Instant, u64)> =
    LazyLock::new(|| (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().map_or(0, nanos)));

/// Nanoseconds since the Unix epoch. The wall clock is read once, so setting it later makes nothing jump.
#[inline]
pub(crate) fn now() -> u64 {
    let (instant, unix_ns) = *START;
    unix_ns + nanos(instant.elapsed())
}

#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(SECOND).saturating_add(duration.subsec_nanos().into())
}

pub(crate) fn between(earlier: u64, later: u64) -> Duration {
    Duration::from_nanos(later.saturating_sub(earlier))
}
