//! CUPTI's versions, and the faults that NVIDIA's release notes list for them.

use std::fmt;
use std::time::Duration;

/// A `CUPTI_API_VERSION` whose records are laid out as `abi` says.
#[derive(Clone, Copy, Debug)]
pub(super) struct CuptiVersion(u32);

impl CuptiVersion {
    pub(super) fn new(version: u32) -> Result<Self, String> {
        match version {
            // CUDA 12.0 still says 18.
            18..=28 | 130_000..140_000 => Ok(Self(version)),
            _ => Err(format!("its API version is {version}, and only those of CUDA 12 and 13 are known")),
        }
    }

    /// Before CUDA 12.6, `cuptiFinalize` can crash a program that uses graphs.
    pub(super) fn can_finalize(self) -> bool {
        self.0 >= 24
    }

    /// How long to leave between flushes while waiting for records. Before CUDA 13.0 Update 1, a flush can crash.
    pub(super) fn flush_interval(self) -> Duration {
        Duration::from_millis(if self.0 < 130_001 { 100 } else { 1 })
    }

    /// How long to leave between two windows of sampled kernel time, at least. Before CUDA 13.0 Update 1, switching
    /// records off can deadlock and a flush can crash, and each window does both.
    pub(super) fn window_interval(self) -> Duration {
        if self.0 < 130_001 { Duration::from_secs(300) } else { Duration::ZERO }
    }

    /// Before CUDA 13.1 Update 1, graph launches can get wrong correlation ids in any subscription but the first.
    pub(super) fn misnumbers_graphs_after_restart(self) -> bool {
        self.0 < 130_101
    }

    /// Before CUDA 13.4 Update 1, CUPTI's use of the CPU grows for as long as records are on.
    pub(super) fn slows_down_over_time(self) -> bool {
        self.0 < 130_401
    }
}

impl fmt::Display for CuptiVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "API version {}", self.0)
    }
}
