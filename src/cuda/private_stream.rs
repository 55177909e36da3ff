//! A stream of the worker's own.

use super::context_id::{ContextGuard, ContextId};
use super::driver::{self, DriverResult, RawHandle};
use super::stream_pool::{self, Priority};

/// A stream that holds back none of the program's, and that nobody captures. Dropping it calls nothing, because its
/// context may be dead.
#[derive(Debug)]
pub(crate) struct PrivateStream {
    pub(super) raw: RawHandle,
    pub(super) context: ContextId,
}

impl PrivateStream {
    pub(crate) fn new(guard: &ContextGuard) -> DriverResult<Self> {
        let context = guard.context();
        Ok(Self { raw: stream_pool::create_stream(context.handle, Priority::High)?, context })
    }

    pub(crate) fn destroy(self, guard: &ContextGuard) {
        if guard.covers(&self.context).is_ok() {
            // SAFETY: `self` owns the stream, and the guard holds its context.
            let _ = unsafe { driver::stream_destroy(self.raw) };
        }
    }
}
