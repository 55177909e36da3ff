//! The summary's line about GPU memory.

use std::fmt;

use serde::Serialize;

use crate::profile::data::Profile;
use crate::profile::text::format::format_bytes;
use crate::profile::text::short::quoted;

/// About the pool that had the highest peak.
#[derive(Clone, Debug, Serialize)]
pub(super) struct PoolSummary {
    device: u32,
    start_bytes: u64,
    end_bytes: u64,
    peak_bytes: u64,
    /// The name of the innermost span at the peak.
    peak_in: Option<String>,
}

impl PoolSummary {
    pub(super) fn of(profile: &Profile) -> Option<Self> {
        let peak = profile.pool.peak?;
        let levels = || profile.pool.levels.iter().filter(|level| level.device == peak.device);
        let at_peak = profile.entries.iter().find(|entry| Some(entry.id) == peak.entry);
        Some(Self {
            device: peak.device,
            start_bytes: levels().next()?.bytes,
            end_bytes: levels().next_back()?.bytes,
            peak_bytes: peak.bytes,
            peak_in: at_peak.map(|entry| entry.name().to_owned()),
        })
    }
}

impl fmt::Display for PoolSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [start, end, peak] =
            [self.start_bytes, self.end_bytes, self.peak_bytes].map(|it| format_bytes(it as i64));
        let place = self.peak_in.as_ref().map(|name| format!(" in {}", quoted(name))).unwrap_or_default();
        write!(
            f,
            "Memory: the pool of GPU {} went from {start} to {end}, with a peak of {peak}{place}.",
            self.device
        )
    }
}
