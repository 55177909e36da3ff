//! Keeps the GPU busy, so that a load's times do not depend on the host's speed.

use std::time::{Duration, Instant};

use crate::cuda::TestDevice;
use crate::error::Result;

/// The length of the kernel that goes first, while the host queues the load behind it.
pub(super) const HEAD_START: Duration = Duration::from_millis(200);

/// Launches kernels without ever waiting for them. While the host stays ahead they run back to back, so the time
/// between two events is that of the kernels between them.
pub(super) struct BusyQueue<'a> {
    device: &'a TestDevice,
    /// The GPU cannot finish what has been launched before this moment.
    busy_until: Instant,
    was_host_late: bool,
}

impl<'a> BusyQueue<'a> {
    pub(super) fn start(device: &'a TestDevice) -> Result<Self> {
        let busy_until = Instant::now() + HEAD_START;
        device.spin(HEAD_START)?;
        Ok(Self { device, busy_until, was_host_late: false })
    }

    pub(super) fn launch(&mut self, time: Duration) -> Result<()> {
        self.device.spin(time)?;
        self.was_host_late = self.was_host_late();
        self.busy_until += time;
        Ok(())
    }

    /// Whether the GPU may have run out of work at any time up to now.
    pub(super) fn was_host_late(&self) -> bool {
        self.was_host_late || Instant::now() > self.busy_until
    }
}
