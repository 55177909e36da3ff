//! The parts of a layer that run in the background.

use std::ops::Deref;
use std::sync::Arc;

use crate::memory::MemoryObserver;
use crate::worker::Worker;

/// Keeps the worker running. The layer, its handles and their recordings share one.
pub(crate) struct RunningLayer {
    pub(crate) worker: Arc<Worker>,
    pub(crate) memory: Arc<MemoryObserver>,
    #[cfg(feature = "cupti")]
    pub(crate) kernels: Arc<crate::kernels::Kernels>,
}

impl Deref for RunningLayer {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl Drop for RunningLayer {
    fn drop(&mut self) {
        self.worker.stop();
    }
}
