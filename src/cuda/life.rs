//! Whether a context is still alive. Its events and streams end with it, and any call on a dead one is undefined.
//!
//! The driver says whether a primary context is active, and can keep it so for a while. For other contexts there is
//! no safe test: the program has to exit its spans and flush before it destroys one. If it does not, `cuCtxGetId` is
//! the last defence, which works on current drivers but is not promised to. The same rule holds for a reset, which
//! ends a primary context whatever references it has.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::driver::{DriverError, DriverResult};
use super::{Context, Device, Identity, device};

/// The handle of each device's primary context, once seen. The driver keeps it when the context is made again.
static PRIMARY: [AtomicUsize; Identity::MAX_DEVICES] = [const { AtomicUsize::new(0) }; Identity::MAX_DEVICES];

pub(super) fn note_primary(device: Device, context: Context) {
    if let Some(handle) = PRIMARY.get(device.index() as usize) {
        handle.store(context.0.0, Relaxed);
    }
}

/// One life of a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Life {
    pub(crate) context: Context,
    id: u64,
    pub(super) device: Device,
    /// The driver's handle of the device.
    handle: c_int,
    pub(crate) is_primary: bool,
}

/// Shows that a context has just been found alive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alive(pub(super) ());

/// Keeps a primary context alive. Drop it soon: a program that drops its context must get its memory back.
pub(crate) struct Held(Option<Device>);

impl Life {
    pub(crate) fn of(context: Context) -> DriverResult<Self> {
        let known = PRIMARY.iter().position(|handle| handle.load(Relaxed) == context.0.0);
        let (device, is_primary) = match known.map(|index| Device::new(index as u32)) {
            Some(device) if device.has_active_primary()? => (device, true),
            Some(_) => return Err(DriverError::DESTROYED),
            None => {
                let device = context.device()?;
                (device, Held::primary(device)?.is_some_and(|(_, primary)| primary == context))
            }
        };
        Ok(Self { context, id: context.id()?, device, handle: device.handle()?, is_primary })
    }

    /// Fails once this life is over.
    #[inline]
    pub(crate) fn check(self) -> DriverResult<Alive> {
        if self.is_primary && !device::is_primary_active(self.handle)? {
            return Err(DriverError::DESTROYED);
        }
        match self.context.id() {
            Ok(id) if id == self.id => Ok(Alive(())),
            Err(error) if error.kills_context() => Err(error),
            _ => Err(DriverError::DESTROYED),
        }
    }

    /// [`Self::check`] for a thread that the program does not know of, and so does not wait for.
    pub(crate) fn hold(self) -> DriverResult<(Held, Alive)> {
        let held = match self.is_primary.then(|| Held::primary(self.device)).transpose()? {
            Some(Some((held, primary))) if primary == self.context => held,
            Some(_) => return Err(DriverError::DESTROYED),
            None => Held(None),
        };
        Ok((held, self.check()?))
    }
}

impl Held {
    /// `None` if the primary context is not active, since taking a reference would then create it.
    fn primary(device: Device) -> DriverResult<Option<(Self, Context)>> {
        if !device.has_active_primary()? {
            return Ok(None);
        }
        let context = device.retain_primary()?;
        Ok(Some((Self(Some(device)), context)))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(device) = self.0 {
            let _ = device.release_primary();
        }
    }
}
