//! Each device's primary context, which the driver keeps alive for as long as anybody has a reference to it.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::context::Context;
use super::driver::{self, DriverResult, RawHandle};
use crate::model::Device;

pub(super) const MAX_DEVICES: usize = 256;

/// The handle of each device's primary context, once seen. The driver keeps the handle valid after the context has
/// ended, and uses it again for the next one.
static HANDLES: [AtomicUsize; MAX_DEVICES] = [const { AtomicUsize::new(0) }; MAX_DEVICES];

pub(super) fn note_handle(device: Device, context: Context) {
    if let Some(handle) = HANDLES.get(device.index() as usize) {
        handle.store(context.0.0, Relaxed);
    }
}

/// The device whose primary context is known to have this handle.
pub(super) fn device_of(context: Context) -> Option<Device> {
    let index = HANDLES.iter().position(|handle| handle.load(Relaxed) == context.0.0)?;
    Some(Device::new(index as u32))
}

/// `device` is the driver's handle of the device.
#[inline]
pub(super) fn is_active(device: c_int) -> DriverResult<bool> {
    let mut active = 0;
    // SAFETY: the driver checks device numbers.
    unsafe { driver::primary_state(device, &mut 0, &mut active) }.map(|()| active != 0)
}

/// Keeps a primary context alive. Drop it soon: a program that drops its context must get its memory back.
pub(super) struct PrimaryReference {
    device: c_int,
    pub(super) context: Context,
}

impl PrimaryReference {
    /// `None` if the context is not active, because taking a reference would then create it.
    ///
    /// CUDA has no call that does both at once. If the program releases the context between the two, a new one
    /// exists until this value is dropped. So the context of a cudarc stream is held through cudarc instead.
    #[inline]
    pub(super) fn if_active(device: c_int) -> DriverResult<Option<Self>> {
        if !is_active(device)? {
            return Ok(None);
        }
        let mut raw = RawHandle::default();
        // SAFETY: the driver checks device numbers.
        unsafe { driver::primary_retain(&mut raw, device) }?;
        Ok(Some(Self { device, context: Context(raw) }))
    }
}

impl Drop for PrimaryReference {
    fn drop(&mut self) {
        // SAFETY: the driver checks device numbers, and `self` holds the reference that it gives back.
        let _ = unsafe { driver::primary_release(self.device) };
    }
}
