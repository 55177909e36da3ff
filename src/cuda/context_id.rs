//! Names a context, and keeps it alive during a call. Any call on a destroyed context's events or streams is undefined.
//!
//! A context is kept alive in one of three ways:
//!
//! - The context of a cudarc stream is held through cudarc's `Arc`.
//! - A primary context is held through the driver's reference count.
//! - Nothing can hold any other context, so it is used only on the promise that `Stream::from_raw` asks for.
//!
//! A device reset, which safe code cannot make, ends a primary context whatever references it has.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::context::Context;
use super::driver::{self, DriverError, DriverResult};
use super::primary::{self, PrimaryReference};
use crate::model::Device;

/// Identifies a context. A new context can get the handle of a destroyed one, but not its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ContextId {
    pub(crate) handle: Context,
    id: u64,
    pub(super) device: Device,
    /// The driver's handle of the device.
    pub(crate) device_handle: c_int,
    pub(crate) is_primary: bool,
}

/// One context stays alive while this exists. Every call on the layer's own events and streams asks for one.
pub(crate) struct ContextGuard<'a> {
    context: ContextId,
    _cudarc: Option<Arc<CudaContext>>,
    _primary: Option<PrimaryReference>,
    _borrowed: PhantomData<&'a CudaContext>,
}

impl ContextId {
    /// `context` must be current on this thread, or be known to be alive.
    pub(crate) fn of(context: Context) -> DriverResult<Self> {
        let (device, is_primary) = match primary::device_of(context) {
            Some(device) if primary::is_active(driver::device_handle(device)?)? => (device, true),
            Some(_) => return Err(DriverError::DESTROYED),
            None => {
                let device = context.device()?;
                let primary = PrimaryReference::if_active(driver::device_handle(device)?)?;
                (device, primary.is_some_and(|primary| primary.context == context))
            }
        };
        if is_primary {
            primary::note_handle(device, context);
        }
        let device_handle = driver::device_handle(device)?;
        Ok(Self { handle: context, id: context.id()?, device, device_handle, is_primary })
    }

    /// Refuses a context that nothing can hold.
    pub(super) fn require_primary(self) -> DriverResult<Self> {
        if self.is_primary { Ok(self) } else { Err(DriverError::UnownedContext) }
    }

    /// Fails once the context has ended. For a context that is not primary this is only a last defence against a broken
    /// promise: current drivers refuse a destroyed handle, but do not say that they will.
    #[inline]
    pub(crate) fn check(self) -> DriverResult {
        if self.is_primary && !primary::is_active(self.device_handle)? {
            return Err(DriverError::DESTROYED);
        }
        self.check_id()
    }

    #[inline]
    fn check_id(self) -> DriverResult {
        match self.handle.id() {
            Ok(id) if id == self.id => Ok(()),
            Err(error) if error.kills_context() => Err(error),
            _ => Err(DriverError::DESTROYED),
        }
    }

    /// Holds a context that no cudarc stream owns.
    #[inline]
    pub(super) fn hold(self) -> DriverResult<ContextGuard<'static>> {
        let mut guard = self.guard();
        if self.is_primary {
            guard._primary =
                Some(PrimaryReference::if_active(self.device_handle)?.ok_or(DriverError::DESTROYED)?);
        }
        self.check_id().map(|()| guard)
    }

    /// For a context that the stream pool, or the caller of `Stream::from_raw`, keeps alive.
    #[inline]
    pub(super) fn hold_on_promise(self) -> DriverResult<ContextGuard<'static>> {
        self.check().map(|()| self.guard())
    }

    /// Holds the context for as long as its owner is borrowed.
    #[inline]
    pub(super) fn borrow_from(self, owner: &CudaContext) -> DriverResult<ContextGuard<'_>> {
        if owner.cu_ctx() as usize == self.handle.0.0 {
            Ok(self.guard())
        } else {
            Err(DriverError::DESTROYED)
        }
    }

    /// Holds the context through its owner. A device reset may still have ended it.
    pub(super) fn hold_through(self, owner: Arc<CudaContext>) -> DriverResult<ContextGuard<'static>> {
        self.borrow_from(&owner)?;
        self.check()?;
        Ok(ContextGuard { _cudarc: Some(owner), ..self.guard() })
    }

    #[inline]
    fn guard<'a>(self) -> ContextGuard<'a> {
        ContextGuard { context: self, _cudarc: None, _primary: None, _borrowed: PhantomData }
    }
}

impl ContextGuard<'_> {
    pub(crate) fn context(&self) -> ContextId {
        self.context
    }

    /// Fails unless this guard holds `context`.
    #[inline]
    pub(super) fn covers(&self, context: &ContextId) -> DriverResult {
        if self.context.id == context.id { Ok(()) } else { Err(DriverError::DESTROYED) }
    }
}
