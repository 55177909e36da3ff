//! One kernel, copy, fill, allocation or free, as a profiler would see it.

use std::ffi::CStr;

use crate::driver::table::Handle;
use crate::driver::timeline::Moment;

#[derive(Clone, Copy)]
pub enum Direction {
    ToDevice,
    ToHost,
    OnDevice,
}

/// Which node of a replayed graph an activity is.
#[derive(Clone, Copy)]
pub struct GraphNode {
    /// The instance's id, then the node's ordinal.
    pub id: u64,
    pub is_on_branch: bool,
    /// CUPTI was attached when the graph was instantiated.
    pub is_known_to_cupti: bool,
    /// Whether CUPTI gives it a record.
    pub is_seen: bool,
}

pub enum What {
    Kernel { name: &'static CStr, grid: [u32; 3] },
    Copy { direction: Direction, bytes: usize },
    Fill { bytes: usize },
    Alloc { address: u64, bytes: usize },
    Free { address: u64, bytes: usize },
}

pub struct Activity<'a> {
    pub what: What,
    /// Its entry in `DriverState::streams` gives the stream's id and context.
    pub stream: Handle,
    /// On the GPU's clock; not known yet if a gate is in the way. The start is `nanos` earlier.
    pub end: &'a Moment,
    pub nanos: u64,
    pub node: Option<GraphNode>,
}
