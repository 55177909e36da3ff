//! Borrowing the program's contexts, and leaving the thread as it was found.

use std::marker::PhantomData;

use super::driver::{self, DriverError, DriverResult, RawHandle};
use crate::model::Device;

/// The handle of a context that the program made, and may destroy at any time. A `ContextGuard` keeps one alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Context(pub(super) RawHandle);

impl Context {
    #[inline]
    pub(crate) fn current() -> DriverResult<Self> {
        let mut raw = RawHandle::default();
        // SAFETY: the call takes no handle.
        match unsafe { driver::context_current(&mut raw) } {
            Ok(()) if raw.0 != 0 => Ok(Self(raw)),
            Err(error) if !error.is_no_context() => Err(error),
            _ => Err(DriverError::NoContext),
        }
    }

    #[cfg(feature = "cupti")]
    pub(crate) fn as_raw(self) -> *mut std::ffi::c_void {
        self.0.as_ptr()
    }

    /// Runs `work` with this context current.
    #[inline]
    pub(super) fn enter<T>(self, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        let _entered = self.make_current()?;
        work()
    }

    /// Gives a guard that brings back the thread's own context, unless this one was current already.
    #[inline(always)]
    pub(super) fn make_current(self) -> DriverResult<Option<PushedContext>> {
        if Self::current() == Ok(self) { Ok(None) } else { self.push().map(Some) }
    }

    #[cold]
    fn push(self) -> DriverResult<PushedContext> {
        self.adopt().map(|()| PushedContext(PhantomData))
    }

    /// Makes this context current, and leaves it so.
    pub(crate) fn adopt(self) -> DriverResult {
        // SAFETY: the handle came from the driver.
        unsafe { driver::context_push(self.0) }
    }

    /// Blocks until the work on all its streams has finished.
    pub(crate) fn synchronize(self) -> DriverResult {
        // SAFETY: the call takes no handle.
        self.enter(|| unsafe { driver::context_synchronize() })
    }

    pub(super) fn device(self) -> DriverResult<Device> {
        let mut ordinal = 0;
        // SAFETY: the call takes no handle.
        self.enter(|| unsafe { driver::context_device(&mut ordinal) })?;
        Ok(Device::new(ordinal.unsigned_abs()))
    }

    /// Tells this context from an earlier one that had the same handle.
    #[inline]
    pub(super) fn id(self) -> DriverResult<u64> {
        let mut id = 0;
        // SAFETY: `ContextId`, the only caller, asks about a context that is held or promised, or about a primary one,
        // whose handle stays valid.
        match unsafe { driver::context_id(self.0, &mut id) } {
            // Before CUDA 12 there is only the handle to go by.
            Err(DriverError::MissingSymbol(_)) => Ok(self.0.0 as u64),
            answer => answer.map(|()| id),
        }
    }
}

/// Pops the context that was pushed when this was made.
pub(super) struct PushedContext(PhantomData<*const ()>);

impl Drop for PushedContext {
    #[cold]
    fn drop(&mut self) {
        // SAFETY: this pops what was pushed. If it fails the context is gone, which the calls in between have shown.
        let _ = unsafe { driver::context_pop(&mut RawHandle::default()) };
    }
}

/// While this lives, the thread's calls cannot ruin a graph capture that another thread runs in global mode.
pub(crate) struct Relaxed {
    previous: u32,
    _this_thread: PhantomData<*const ()>,
}

impl Relaxed {
    pub(crate) fn enter() -> DriverResult<Self> {
        const CU_STREAM_CAPTURE_MODE_RELAXED: u32 = 2;
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call takes no handle.
        unsafe { driver::exchange_capture_mode(&mut mode) }?;
        Ok(Self { previous: mode, _this_thread: PhantomData })
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the call takes no handle.
        let _ = unsafe { driver::exchange_capture_mode(&mut self.previous) };
    }
}
