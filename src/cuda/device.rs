//! Devices. Nothing here creates a context.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use super::context::Context;
use super::context_id::ContextId;
use super::driver::{self, DriverError, DriverResult};
use super::primary::{self, MAX_DEVICES, PrimaryReference};
use crate::error::{Error, Result};
use crate::model::{Device, Identity};

/// What a device is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceProperties {
    /// The product name, such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// `GPU-<uuid>`, or `MIG-<uuid>` for a MIG instance, as `nvidia-smi -L` spells it. It is the metrics' `hw.id`.
    pub uuid: String,
    /// Major and minor.
    pub compute_capability: (u32, u32),
    /// In bytes.
    pub total_memory: usize,
    /// Streaming multiprocessors.
    pub multiprocessor_count: u32,
}

impl Device {
    /// Every device that this process can see: none if the driver finds none, and an error with no driver.
    pub fn all() -> Result<Vec<Self>> {
        let mut count = 0;
        // SAFETY: neither call takes a handle.
        match unsafe { driver::init(0).and_then(|()| driver::device_count(&mut count)) } {
            Err(error) if error.code() != Some(driver::NO_DEVICE) => Err(error.into()),
            _ => Ok((0..count.unsigned_abs()).map(Self).collect()),
        }
    }

    /// The device of this thread's current context or, as in PyTorch, the first device if it has none.
    pub fn current() -> Result<Self> {
        match Context::current() {
            Err(DriverError::NoContext) => Self(0).existing(),
            context => Ok(context?.device()?),
        }
    }

    /// The device's name, id and size.
    pub fn properties(self) -> Result<DeviceProperties> {
        const MULTIPROCESSOR_COUNT: u32 = 16;
        const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
        const COMPUTE_CAPABILITY_MINOR: u32 = 76;

        let Identity { name, uuid, .. } = Identity::read(self.existing()?)?;
        let handle = driver::device_handle(self)?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the driver checks device numbers.
            unsafe { driver::device_attribute(&mut value, attribute, handle) }.map(|()| value.unsigned_abs())
        };
        let mut total_memory = 0;
        // SAFETY: the driver checks device numbers.
        unsafe { driver::device_memory(&mut total_memory, handle) }?;
        Ok(DeviceProperties {
            name,
            uuid,
            compute_capability: (attribute(COMPUTE_CAPABILITY_MAJOR)?, attribute(COMPUTE_CAPABILITY_MINOR)?),
            total_memory,
            multiprocessor_count: attribute(MULTIPROCESSOR_COUNT)?,
        })
    }

    fn existing(self) -> Result<Self> {
        match Self::all()?.len() {
            count if (self.0 as usize) < count => Ok(self),
            count => Err(Error::invalid_input(format!("there is no {self}: this process sees {count} GPUs"))),
        }
    }

    /// Blocks until the work in every primary context that the program has started has finished.
    pub(crate) fn synchronize_all() -> Result<()> {
        for device in Self::all()? {
            if let Some(primary) = PrimaryReference::if_active(driver::device_handle(device)?)? {
                primary.context.synchronize()?;
            }
        }
        Ok(())
    }

    /// Takes a reference to the primary context, if the program has already started it.
    pub(super) fn active_primary(self) -> Result<PrimaryReference> {
        let Some(primary) = PrimaryReference::if_active(driver::device_handle(self.existing()?)?)? else {
            let advice = "open the device first, for example with cudarc's CudaContext::new";
            return Err(Error::invalid_input(format!("{self} has no CUDA context: {advice}")));
        };
        primary::note_handle(self, primary.context);
        Ok(primary)
    }

    /// Runs `work` in the current context if that is on this device, or else in the primary one.
    pub(super) fn with_context<T>(self, work: impl FnOnce(ContextId) -> DriverResult<T>) -> Result<T> {
        match Context::current() {
            Ok(context) if context.device() == Ok(self) => Ok(work(ContextId::of(context)?)?),
            _ => {
                let primary = self.active_primary()?;
                Ok(work(ContextId::of(primary.context)?)?)
            }
        }
    }
}

impl Identity {
    /// Asks the driver once for each device.
    pub(crate) fn of(device: Device) -> DriverResult<&'static Self> {
        static KNOWN: [OnceLock<Identity>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
        let slot = KNOWN.get(device.0 as usize).ok_or(DriverError::TooManyDevices)?;
        if let Some(identity) = slot.get() {
            return Ok(identity);
        }
        let identity = Self::read(device)?;
        Ok(slot.get_or_init(|| identity))
    }

    fn read(device: Device) -> DriverResult<Self> {
        let handle = driver::device_handle(device)?;
        let (mut name, mut uuid, mut whole_gpu) = ([0; 256], [0; 16], [0; 16]);
        // SAFETY: the driver checks device numbers, and writes no more of the name than the length it is given.
        let is_mig = unsafe {
            driver::device_name(name.as_mut_ptr(), name.len() as c_int, handle)?;
            driver::device_uuid(&mut uuid, handle)?;
            driver::gpu_uuid(&mut whole_gpu, handle).is_ok() && whole_gpu != uuid
        };
        let kind = if is_mig { "MIG" } else { "GPU" };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let uuid =
            format!("{kind}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]);
        Ok(Self { device, name, uuid })
    }
}
