//! Where every kernel, copy, fill, allocation and free passes, graph nodes included, as a profiler would see it.

use std::ffi::CStr;
use std::time::Duration;

use super::Driver;
use super::table::Handle;
use super::timeline::Moment;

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
    /// Its entry in `Driver::streams` gives the stream's id and context.
    pub stream: Handle,
    /// On the GPU's clock; not known yet if a gate is in the way. The start is `nanos` earlier.
    pub end: &'a Moment,
    pub nanos: u64,
    pub node: Option<GraphNode>,
}

impl Driver {
    /// Runs on the launching thread, inside the call that queues the activity.
    pub fn observe(&mut self, activity: Activity) {
        self.profile(&activity);
        let counters = &mut self.counters;
        counters.gpu_work = counters.gpu_work.saturating_add(Duration::from_nanos(activity.nanos));
        *match activity.what {
            What::Kernel { .. } => &mut counters.kernels,
            What::Copy { .. } => &mut counters.copies,
            What::Fill { .. } => &mut counters.fills,
            What::Alloc { .. } => &mut counters.allocations,
            What::Free { .. } => &mut counters.frees,
        } += 1;
    }
}
