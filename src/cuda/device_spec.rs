//! Devices as users write them.

use std::str::FromStr;

use crate::model::Device;
use crate::{Error, Result, text};

/// PyTorch's device types.
const TYPES: [&str; 16] = [
    "cpu", "cuda", "xpu", "mkldnn", "opengl", "opencl", "ideep", "hip", "ve", "ort", "mlc", "xla", "lazy",
    "vulkan", "meta", "hpu",
];

/// A device argument as PyTorch takes it: nothing, an integer, or text such as `cuda:1`, `cuda` or `cpu`.
///
/// For a GPU alone, parse a [`Device`].
///
/// ```
/// use tracing_cuda::{Device, DeviceSpec};
///
/// assert_eq!("cuda:1".parse::<DeviceSpec>()?.index()?, 1);
/// assert_eq!("cuda".parse::<DeviceSpec>()?.or(Device::new(2)).index()?, 2);
/// assert_eq!("cpu".parse::<DeviceSpec>()?.index_or_cpu()?, -1);
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceSpec {
    device_type: Option<&'static str>,
    index: Option<i64>,
}

impl DeviceSpec {
    /// Takes the index of `device` if there is none.
    #[must_use]
    pub fn or(self, device: Device) -> Self {
        Self { index: self.index.or(Some(device.index().into())), ..self }
    }

    /// Takes the index of the [current device](Device::current) if one is needed. Only then does it ask the driver.
    pub fn or_current(self) -> Result<Self> {
        if self.index.is_some() || self.is_cpu() { Ok(self) } else { Ok(self.or(Device::current()?)) }
    }

    /// The index. An integer comes back as it is, even a negative one.
    ///
    /// # Errors
    /// For the CPU, or if there is no index.
    pub fn index(self) -> Result<i64> {
        if self.is_cpu() {
            return Err(Error::invalid_input("expected a GPU, but the device is cpu"));
        }
        self.index.ok_or_else(|| Error::invalid_input("expected a device with an index, such as cuda:0"))
    }

    /// As [`index`](Self::index), but the CPU is -1.
    pub fn index_or_cpu(self) -> Result<i64> {
        if self.is_cpu() { Ok(-1) } else { self.index() }
    }

    fn is_cpu(self) -> bool {
        self.device_type == Some("cpu")
    }
}

impl From<i64> for DeviceSpec {
    fn from(index: i64) -> Self {
        Self { device_type: None, index: Some(index) }
    }
}

impl From<Device> for DeviceSpec {
    fn from(device: Device) -> Self {
        Self { device_type: Some("cuda"), index: None }.or(device)
    }
}

/// `type` or `type:N`, with N from 0 to 127.
impl FromStr for DeviceSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, index) = text.split_once(':').map_or((text, None), |(name, index)| (name, Some(index)));
        let device_type = TYPES.into_iter().find(|known| *known == name);
        let device_type =
            device_type.ok_or_else(|| invalid(text, "it must start with a type such as cuda"))?;
        let index = index.map(|digits| parse_index(digits, text)).transpose()?;
        Ok(Self { device_type: Some(device_type), index: index.map(i64::from) })
    }
}

/// `cuda:1` or `1`, which need no driver; or `cuda`, for the [current device](Device::current).
impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = match text.strip_prefix("cuda:") {
            Some(digits) => digits,
            None if text == "cuda" => return Self::current(),
            None if text.starts_with(|first: char| first.is_ascii_digit()) => text,
            None => return Err(invalid(text, "write a CUDA device as cuda, cuda:1 or 1")),
        };
        parse_index(digits, text).map(|index| Self::new(index.into()))
    }
}

fn parse_index(digits: &str, text: &str) -> Result<u8> {
    let index = digits.parse::<i8>().ok().map(i8::unsigned_abs).filter(|index| index.to_string() == digits);
    index.ok_or_else(|| invalid(text, "its index must be from 0 to 127, with no sign or leading zero"))
}

fn invalid(text: &str, why: &str) -> Error {
    Error::invalid_input(format!("invalid device {:?}: {why}", text::bounded(text)))
}
