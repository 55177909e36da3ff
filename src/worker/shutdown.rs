//! Makes sure that the worker has left the driver alone by the time that the layer has been dropped, so that the
//! program can then reset its device.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::shared::lock;

/// How long dropping the layer waits for a worker that may be stuck in a sink or in the driver.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Shutdown {
    is_over: Mutex<bool>,
    changed: Condvar,
}

impl Shutdown {
    /// Waits until the worker has freed its events. If that takes too long, they are left to their contexts.
    pub(super) fn wait(&self) {
        drop(self.changed.wait_timeout_while(lock(&self.is_over), PATIENCE, |is_over| !*is_over));
        self.finish();
    }

    pub(super) fn finish(&self) {
        *lock(&self.is_over) = true;
        self.changed.notify_all();
    }

    /// Whether the worker must make no more driver calls.
    pub(super) fn is_over(&self) -> bool {
        *lock(&self.is_over)
    }
}
