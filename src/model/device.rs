//! How a device is named. The calls that ask the driver about one are in `cuda`.

use std::fmt;

/// A CUDA device, by its index in this process. It shows as, and parses from, `cuda:1`.
///
/// ```
/// let device: tracing_cuda::Device = "cuda:1".parse()?;
/// assert_eq!(device.index(), 1);
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device(pub(crate) u32);

impl Device {
    /// The device with this index, which need not exist.
    pub const fn new(index: u32) -> Self {
        Self(index)
    }

    /// The index, after `CUDA_VISIBLE_DEVICES` is applied.
    pub const fn index(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.0)
    }
}

/// How a device is named in metrics and profiles.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) device: Device,
    pub(crate) name: String,
    pub(crate) uuid: String,
}
