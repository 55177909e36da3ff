//! A device that runs kernels of known length, for `tracing-cuda doctor`.
//!
//! This file stands in for a user's program. So, unlike the rest of the crate, it creates a context and goes through
//! cudarc, which panics if the driver lacks a symbol. `doctor` uses it only in child processes.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUfunction, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DriverError, result};

use super::memory::PoolUse;
use super::stream::Stream;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Device;

const SPIN_PTX: &str = concat!(include_str!("spin.ptx"), "\0");

/// One stream in a device's primary context, and a kernel that keeps one GPU thread busy for a given time.
pub(crate) struct TestDevice {
    stream: Arc<CudaStream>,
    spin: CUfunction,
}

/// A captured graph that is ready to replay.
pub(crate) struct TestGraph(CudaGraph);

impl TestDevice {
    pub(crate) fn open(device: Device) -> Result<Self> {
        let context = CudaContext::new(device.index() as usize).map_err(failed("create a context"))?;
        let stream = context.new_stream().map_err(failed("create a stream"))?;
        // SAFETY: the image is PTX that ends in a NUL.
        let module = unsafe { result::module::load_data(SPIN_PTX.as_ptr().cast()) };
        let module = module.map_err(failed("compile the test kernel"))?;
        // SAFETY: the module is never unloaded, and the stream keeps its context alive.
        let spin = unsafe { result::module::get_function(module, c"spin".into()) };
        let this = Self { stream, spin: spin.map_err(failed("find the test kernel"))? };
        // The driver loads a kernel at its first launch, which no measurement should include.
        this.spin(Duration::ZERO)?;
        this.stream().synchronize()?;
        Ok(this)
    }

    pub(crate) fn stream(&self) -> Stream {
        Stream::from(&self.stream)
    }

    /// Launches a kernel that runs for `time` by the GPU's own timer.
    pub(crate) fn spin(&self, time: Duration) -> Result<()> {
        let mut nanos = time.as_nanos() as u64;
        let arguments = &mut [(&raw mut nanos).cast()];
        // SAFETY: the handles are alive, and the kernel takes one `u64` and touches no memory.
        unsafe {
            result::launch_kernel(self.spin, (1, 1, 1), (1, 1, 1), 0, self.stream.cu_stream(), arguments)
        }
        .map_err(failed("launch a kernel"))
    }

    /// Captures what `work` launches.
    pub(crate) fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<TestGraph> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        self.stream.begin_capture(mode).map_err(failed("begin a graph capture"))?;
        work()?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = self.stream.end_capture(flags).map_err(failed("end a graph capture"))?;
        graph.map(TestGraph).ok_or_else(|| Error::invalid_input("the capture gave no graph"))
    }

    /// Allocates as candle does for a tensor: from the device's memory pool, if it has one.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<CudaSlice<u8>> {
        // SAFETY: nothing reads the memory.
        unsafe { self.stream.alloc(bytes) }.map_err(failed("allocate memory"))
    }

    /// Reads the memory pool as the layer does at a span's boundary.
    pub(crate) fn read_pool(&self) -> Result<()> {
        PoolUse::read(self.stream.context().cu_device())?;
        Ok(())
    }
}

impl TestGraph {
    pub(crate) fn replay(&self) -> Result<()> {
        self.0.launch().map_err(failed("replay a graph"))
    }
}

fn failed(task: &str) -> impl FnOnce(DriverError) -> Error {
    move |DriverError(code)| Error::new(ErrorKind::Driver(code as u32), format!("cannot {task}: {code:?}"))
}
