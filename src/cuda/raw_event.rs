//! An owned `CUevent`: what the public `Event` is made of.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::context::Relaxed;
use super::context_id::ContextId;
use super::driver::{self, DriverResult, RawHandle, RawIpcHandle, if_ready};
use super::process::{self, Origin};

#[derive(Debug)]
pub(crate) struct RawEvent {
    raw: RawHandle,
    context: ContextId,
    /// An event of a cudarc stream keeps the context alive, as cudarc's own events do.
    owner: Option<Arc<CudaContext>>,
    origin: Origin,
}

impl RawEvent {
    pub(super) fn new(context: ContextId, owner: Option<Arc<CudaContext>>, flags: u32) -> DriverResult<Self> {
        // SAFETY: the call takes no handle.
        Self::made_by(context, owner, |raw| unsafe { driver::event_create(raw, flags) })
    }

    pub(super) fn open(context: ContextId, handle: RawIpcHandle) -> DriverResult<Self> {
        // SAFETY: the driver checks the bytes of an IPC handle.
        Self::made_by(context, None, |raw| unsafe { driver::ipc_open(raw, handle) })
    }

    fn made_by(
        context: ContextId,
        owner: Option<Arc<CudaContext>>,
        make: impl FnOnce(&mut RawHandle) -> DriverResult,
    ) -> DriverResult<Self> {
        let _relaxed = Relaxed::enter();
        let mut raw = RawHandle::default();
        context.handle.enter(|| make(&mut raw))?;
        Ok(Self { raw, context, owner, origin: Origin::here() })
    }

    /// Gives `call` the event's handle, and keeps its context alive meanwhile. Fails if the context has ended.
    #[inline]
    pub(super) fn call<T>(&self, call: impl FnOnce(RawHandle) -> DriverResult<T>) -> DriverResult<T> {
        let _guard = match &self.owner {
            // Only a device reset can have ended the context.
            Some(owner) => self.context.check().and_then(|()| self.context.borrow_from(owner))?,
            None => self.context.hold()?,
        };
        call(self.raw)
    }

    /// The handle, to show or to give away.
    pub(super) fn address(&self) -> RawHandle {
        self.raw
    }

    /// Whether the GPU has reached the event. Outside [`Relaxed`], this ruins another thread's capture.
    pub(super) fn is_finished(&self) -> DriverResult<bool> {
        // SAFETY: `self` owns the event, and holds its context.
        Ok(if_ready(self.call(|event| unsafe { driver::event_query(event) }))?.is_some())
    }

    /// Milliseconds from `start` to this event, or `None` until the GPU has reached both.
    pub(super) fn ms_since(&self, start: &Self) -> DriverResult<Option<f32>> {
        // compute-sanitizer reports an elapsed time of unfinished events as an error, and not a query.
        let _relaxed = Relaxed::enter();
        if !(start.is_finished()? && self.is_finished()?) {
            return Ok(None);
        }
        let mut ms = 0.0;
        // SAFETY: both events are owned, and their contexts are held.
        let answer =
            start.call(|start| self.call(|end| unsafe { driver::event_elapsed(&mut ms, start, end) }));
        Ok(if_ready(answer)?.map(|()| ms))
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        if self.origin.is_forked() || process::is_exiting() {
            return;
        }
        let _ = self.call(|event| {
            let _relaxed = Relaxed::enter();
            // SAFETY: `self` owns the event. The driver frees a pending one once the GPU has reached it.
            unsafe { driver::event_destroy(event) }
        });
    }
}
