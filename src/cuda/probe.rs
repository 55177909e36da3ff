//! What has to be known of the driver before CUPTI is started or finalized.

use super::driver;
use super::primary::PrimaryReference;
use super::stream::Stream;
use crate::error::{Error, Result};
use crate::model::Device;

/// Starts the driver, and gives the newest version of CUDA that it supports, such as 12080 for 12.8. This fails if
/// the process has no usable GPU. It makes no context.
pub(crate) fn driver_version() -> Result<u32> {
    if Device::all()?.is_empty() {
        return Err(Error::invalid_input("the driver finds no GPU"));
    }
    let mut version = 0;
    // SAFETY: the call takes no handle.
    unsafe { driver::version(&mut version) }?;
    Ok(version.unsigned_abs())
}

/// Whether a graph is being captured in a primary context, on a stream that the legacy stream would wait for. Those are
/// the per-thread streams and all blocking ones. The driver cannot be asked about the others without their handles.
pub(crate) fn is_blocking_stream_capturing() -> bool {
    let is_capturing = |device: Device| {
        let Some(primary) = PrimaryReference::if_active(driver::device_handle(device)?)? else {
            return Ok(false);
        };
        primary.context.enter(|| Stream::legacy().is_capturing())
    };
    Device::all().is_ok_and(|devices| devices.into_iter().any(|device| is_capturing(device) == Ok(true)))
}
