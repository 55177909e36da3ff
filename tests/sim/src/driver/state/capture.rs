//! A graph capture that is in progress.

use super::context::Owner;
use crate::driver::codes::{Answer, INVALID_VALUE};
use crate::driver::table::Handle;

/// `CUstreamCaptureMode`.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    pub fn from_raw(mode: u32) -> Answer<Self> {
        [Self::Global, Self::ThreadLocal, Self::Relaxed].get(mode as usize).copied().ok_or(INVALID_VALUE)
    }
}

pub struct Capture {
    pub id: u64,
    pub context: Owner,
    pub origin: Handle,
    pub graph: Handle,
    pub mode: Mode,
    pub thread: Handle,
    /// It includes a stream that the legacy stream would have to wait for.
    pub blocking: bool,
    pub ruined: bool,
}
