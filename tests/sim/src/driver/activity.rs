//! Where every kernel, copy, fill, allocation and free passes, graph nodes included, as a profiler would see it.

use std::time::Duration;

use super::state::activity::{Activity, What};
use super::state::driver::DriverState;

impl DriverState {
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
