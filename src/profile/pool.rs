//! The bytes in use in each device's memory pool during a recording.

use serde::{Deserialize, Serialize};

use crate::model::EntryId;

/// The name of a device's counter track is its index between these two.
const TRACK_NAME: [&str; 2] = ["GPU ", " memory pool"];

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PoolHistory {
    /// In the order of time.
    pub(super) levels: Vec<PoolLevel>,
    /// The highest level of any device.
    pub(super) peak: Option<PoolPeak>,
}

/// The bytes in use in one pool, from this time until its next level.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PoolLevel {
    pub(super) at_ns: u64,
    pub(super) device: u32,
    pub(super) bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct PoolPeak {
    pub(super) device: u32,
    pub(super) bytes: u64,
    /// The innermost entry at the time, if that is known.
    pub(super) entry: Option<EntryId>,
}

pub(super) fn track_name(device: u32) -> String {
    format!("{}{device}{}", TRACK_NAME[0], TRACK_NAME[1])
}

pub(super) fn device_of_track(name: &str) -> Option<u32> {
    name.strip_prefix(TRACK_NAME[0])?.strip_suffix(TRACK_NAME[1])?.parse().ok()
}
