//! Events that make exactly the call asked for. cudarc's own also switch context and synchronise.

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::CUresult;
use cudarc::driver::sys::{CUevent, CUevent_flags};
use cudarc::driver::{CudaStream, sys};

/// A bare CUDA event.
pub struct Event(CUevent);

// SAFETY: the driver's event calls may be made from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

fn code(DriverError(code): DriverError) -> CUresult {
    code
}

impl Event {
    /// A timed event in this thread's current context.
    pub fn new() -> Result<Self, CUresult> {
        Self::with_flags(CUevent_flags::CU_EVENT_DEFAULT as u32)
    }

    /// An event with `CUevent_flags`, in this thread's current context.
    pub fn with_flags(flags: u32) -> Result<Self, CUresult> {
        let mut event = std::ptr::null_mut();
        // SAFETY: `event` is valid for writing.
        unsafe { sys::cuEventCreate(&mut event, flags) }.result().map_err(code)?;
        Ok(Self(event))
    }

    /// Makes the stream's context current, and records a new timed event on it.
    pub fn recorded(stream: &CudaStream) -> Self {
        stream.context().bind_to_thread().expect("the context is alive");
        let event = Self::new().expect("cuEventCreate");
        event.record(stream).expect("cuEventRecord");
        event
    }

    /// `cuEventRecord`.
    pub fn record(&self, stream: &CudaStream) -> Result<(), CUresult> {
        // SAFETY: both handles are kept alive by their owners.
        unsafe { result::event::record(self.0, stream.cu_stream()) }.map_err(code)
    }

    /// `cuEventQuery`.
    pub fn query(&self) -> Result<(), CUresult> {
        // SAFETY: the handle is alive.
        unsafe { result::event::query(self.0) }.map_err(code)
    }

    /// `cuEventSynchronize`.
    pub fn synchronize(&self) -> Result<(), CUresult> {
        // SAFETY: the handle is alive.
        unsafe { result::event::synchronize(self.0) }.map_err(code)
    }

    /// `cuEventElapsedTime`.
    pub fn millis_since(&self, start: &Self) -> Result<f32, CUresult> {
        // SAFETY: both handles are alive.
        unsafe { result::event::elapsed(start.0, self.0) }.map_err(code)
    }

    /// `cuEventDestroy`, which dropping does too.
    pub fn destroy(self) -> Result<(), CUresult> {
        // SAFETY: the handle is alive, and is not used again.
        unsafe { result::event::destroy(std::mem::ManuallyDrop::new(self).0) }.map_err(code)
    }

    /// The handle, for other calls.
    pub fn raw(&self) -> CUevent {
        self.0
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = Self(self.0).destroy();
    }
}
