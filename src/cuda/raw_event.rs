//! An owned `CUevent`: what the public `Event` is made of.

use super::Life;
use super::driver::{self, DriverResult, Raw, RawIpcHandle, if_ready};
use super::process::{self, Origin};
use super::{Context, Relaxed};

#[derive(Debug)]
pub(crate) struct RawEvent {
    raw: Raw,
    life: Life,
    origin: Origin,
}

impl RawEvent {
    pub(super) fn new(context: Context, flags: u32) -> DriverResult<Self> {
        // SAFETY: the call takes no handle.
        Self::made_by(context, |raw| unsafe { driver::event_create(raw, flags) })
    }

    pub(super) fn open(context: Context, handle: RawIpcHandle) -> DriverResult<Self> {
        // SAFETY: the driver checks the bytes of an IPC handle.
        Self::made_by(context, |raw| unsafe { driver::ipc_open(raw, handle) })
    }

    fn made_by(context: Context, make: impl FnOnce(&mut Raw) -> DriverResult) -> DriverResult<Self> {
        let _relaxed = Relaxed::enter();
        let mut raw = Raw::default();
        let life = Life::of(context)?;
        context.enter(|| make(&mut raw))?;
        Ok(Self { raw, life, origin: Origin::here() })
    }

    /// The handle, if the program has not destroyed its context.
    #[inline]
    pub(super) fn live(&self) -> DriverResult<Raw> {
        self.life.check().map(|_| self.raw)
    }

    /// The handle, to show or to give away.
    pub(super) fn address(&self) -> Raw {
        self.raw
    }

    /// Whether the GPU has reached the event. Outside [`Relaxed`], this ruins another thread's capture.
    pub(crate) fn is_finished(&self) -> DriverResult<bool> {
        // SAFETY: `self` owns the event.
        Ok(if_ready(unsafe { driver::event_query(self.live()?) })?.is_some())
    }

    /// Milliseconds from `start` to this event, or `None` until the GPU has reached both.
    pub(crate) fn ms_since(&self, start: &Self) -> DriverResult<Option<f32>> {
        // compute-sanitizer reports an elapsed time of unfinished events as an error, and not a query.
        let _relaxed = Relaxed::enter();
        if !(start.is_finished()? && self.is_finished()?) {
            return Ok(None);
        }
        let mut ms = 0.0;
        // SAFETY: both events are owned, and their contexts have just been found alive.
        Ok(if_ready(unsafe { driver::event_elapsed(&mut ms, start.raw, self.raw) })?.map(|()| ms))
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        if self.origin.is_forked() || process::is_exiting() {
            return;
        }
        let Ok(raw) = self.live() else { return };
        let _relaxed = Relaxed::enter();
        // SAFETY: `self` owns the event. The driver frees a pending one once the GPU has reached it.
        let _ = unsafe { driver::event_destroy(raw) };
    }
}
