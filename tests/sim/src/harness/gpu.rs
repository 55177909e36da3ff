//! A device with a few kernels, on whichever driver is loaded.

use std::ffi::{CString, c_void};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use super::graph::Graph;
use crate::driver::table::Handle;

pub const KERNELS: &str = include_str!("../../../../examples/support/kernels.ptx");
const FAULTS: &str = include_str!("faults.ptx");

pub fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// A kernel that takes one `u64` or nothing. Its module stays loaded as long as its context lives.
#[derive(Clone, Copy)]
pub struct Kernel(pub(super) usize);

impl Kernel {
    /// Loads kernels into the current context.
    pub fn load<'a>(ptx: &str, names: impl IntoIterator<Item = &'a str>) -> Vec<Self> {
        let text = |text: &str| CString::new(text).expect("no NUL");
        // SAFETY: the image is a C string of PTX.
        let module = unsafe { result::module::load_data(text(ptx).as_ptr().cast()) }.expect("the PTX loads");
        // SAFETY: the module is never unloaded.
        let find =
            |name| unsafe { result::module::get_function(module, text(name)) }.expect("the kernel exists");
        names.into_iter().map(|name| Self(find(name) as usize)).collect()
    }

    /// Loads a copy of `spin` under each name.
    pub fn spins(names: &[&str]) -> Vec<Self> {
        let (head, spin) = KERNELS.split_once(".visible .entry spin").expect("the PTX has `spin`");
        let spin = spin.split_inclusive('}').next().expect("it has a body");
        let entries: String = names.iter().map(|name| format!(".visible .entry {name}{spin}\n")).collect();
        Self::load(&format!("{head}{entries}"), names.iter().copied())
    }

    /// The kernel's context must be current.
    pub fn launch(self, stream: &CudaStream, argument: u64) -> Result<(), DriverError> {
        self.launch_blocks(stream, 1, argument)
    }

    pub fn launch_blocks(
        self,
        stream: &CudaStream,
        blocks: u32,
        mut argument: u64,
    ) -> Result<(), DriverError> {
        let arguments = &mut [(&raw mut argument).cast::<c_void>()];
        // SAFETY: the kernel takes no more than this argument, and touches no memory.
        unsafe {
            result::launch_kernel(self.0 as _, (blocks, 1, 1), (1, 1, 1), 0, stream.cu_stream(), arguments)
        }
    }
}

/// One context on a device. Its calls make that context current, as cudarc's do, and record no events.
#[derive(Clone)]
pub struct Gpu {
    context: Arc<CudaContext>,
    pub(super) spin: Kernel,
    assert: Kernel,
    trap: Kernel,
    /// Four bytes on the device, freed with the context.
    word: sys::CUdeviceptr,
}

impl Gpu {
    /// Opens a device's primary context: the simulated one in a session, otherwise a real one.
    pub fn open(ordinal: usize) -> Self {
        Self::in_context(CudaContext::new(ordinal).expect("the device opens"))
    }

    /// Creates a context that is not the primary one. It is destroyed with the last `Gpu` or stream that holds it.
    pub fn with_own_context(ordinal: usize) -> Self {
        type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
        let device =
            result::init().and_then(|()| result::device::get(ordinal as i32)).expect("the device exists");
        let mut raw = std::ptr::null_mut();
        // SAFETY: this is the function's signature. cudarc's own binding changes with the CUDA version.
        let create = unsafe { sys::culib().get::<Create>(b"cuCtxCreate_v2") }.expect("every driver has it");
        // SAFETY: `raw` is valid for writing, and nothing else owns the context that it receives.
        let context = unsafe {
            create(&mut raw, 0, device)
                .result()
                .and_then(|()| CudaContext::from_raw_context(ordinal, device, raw))
        };
        Self::in_context(context.expect("cuCtxCreate"))
    }

    /// Uses a given context, and turns off cudarc's event tracking in it.
    pub fn in_context(context: Arc<CudaContext>) -> Self {
        context.bind_to_thread().expect("the context is alive");
        // SAFETY: tests order their own use of slices across streams; tracking would add events to their counts.
        unsafe { context.disable_event_tracking() };
        let spin = Kernel::load(KERNELS, ["spin"])[0];
        let faults = Kernel::load(FAULTS, ["fail_assert", "fail_trap"]);
        // SAFETY: the memory is only ever copied out as bytes.
        let word = unsafe { result::malloc_sync(4) }.expect("cuMemAlloc");
        Self { context, spin, assert: faults[0], trap: faults[1], word }
    }

    /// cudarc's context.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// A new non-blocking stream.
    pub fn stream(&self) -> Arc<CudaStream> {
        self.context.new_stream().expect("cuStreamCreate")
    }

    /// The legacy stream.
    pub fn legacy(&self) -> Arc<CudaStream> {
        self.context.default_stream()
    }

    /// The per-thread stream of whichever thread uses it. It is a blocking stream.
    pub fn per_thread(&self) -> Arc<CudaStream> {
        self.context.per_thread_stream()
    }

    /// Launches a kernel that runs for `time`.
    pub fn spin(&self, stream: &CudaStream, time: Duration) {
        self.try_spin(stream, time).expect("cuLaunchKernel");
    }

    /// [`Self::spin`] with a grid of this many blocks, as for a batch of that size.
    pub fn spin_blocks(&self, stream: &CudaStream, blocks: u32, time: Duration) {
        self.context.bind_to_thread().expect("the context is alive");
        self.spin.launch_blocks(stream, blocks, nanos(time)).expect("cuLaunchKernel");
    }

    /// [`Self::spin`], where an error is expected.
    pub fn try_spin(&self, stream: &CudaStream, time: Duration) -> Result<(), DriverError> {
        self.launch(self.spin, stream, nanos(time))
    }

    /// Launches a kernel whose assertion fails: once it has run, the context gives `ASSERT` for good.
    pub fn fail_assert(&self, stream: &CudaStream) {
        self.launch(self.assert, stream, 0).expect("cuLaunchKernel");
    }

    /// Launches a kernel that traps: once it has run, the context gives `LAUNCH_FAILED` for good.
    pub fn trap(&self, stream: &CudaStream) {
        self.launch(self.trap, stream, 0).expect("cuLaunchKernel");
    }

    fn launch(&self, kernel: Kernel, stream: &CudaStream, argument: u64) -> Result<(), DriverError> {
        self.context.bind_to_thread()?;
        kernel.launch(stream, argument)
    }

    /// Copies 4 bytes to the host, which waits for the stream.
    pub fn readback(&self, stream: &CudaStream) {
        self.context.bind_to_thread().expect("the context is alive");
        // SAFETY: the source has 4 bytes, and a copy into pageable memory is over when the call returns.
        unsafe { result::memcpy_dtoh_async(&mut [0u8; 4], self.word, stream.cu_stream()) }
            .expect("cuMemcpyDtoH");
    }

    /// Captures what `work` queues on `stream`. Fails if anything ruined the capture.
    pub fn capture(
        &self,
        stream: &Arc<CudaStream>,
        mode: CaptureMode,
        work: impl FnOnce(),
    ) -> Result<Graph, DriverError> {
        self.begin_capture(stream, mode);
        work();
        self.end_capture(stream)
    }

    /// The first half of [`Self::capture`], for a span that straddles it.
    pub fn begin_capture(&self, stream: &CudaStream, mode: CaptureMode) {
        let mode = match mode {
            CaptureMode::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            CaptureMode::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            CaptureMode::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        stream.begin_capture(mode).expect("cuStreamBeginCapture");
    }

    /// The second half of [`Self::capture`].
    pub fn end_capture(&self, stream: &Arc<CudaStream>) -> Result<Graph, DriverError> {
        self.context.bind_to_thread()?;
        // SAFETY: the stream is alive.
        let graph = unsafe { result::stream::end_capture(stream.cu_stream()) }?;
        Ok(Graph::instantiate(graph, stream))
    }
}

impl Graph {
    /// Builds a chain of `spin` kernels node by node, with no capture.
    pub fn by_hand(gpu: &Gpu, stream: &Arc<CudaStream>, times: &[Duration]) -> Self {
        Self::chain(Handle(gpu.spin.0 as u64), stream, times.iter().copied().map(nanos))
    }
}

/// Whose forbidden calls ruin a capture.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CaptureMode {
    /// Any thread's.
    Global,
    /// The capturing thread's.
    ThreadLocal,
    /// Nobody's.
    Relaxed,
}

impl CaptureMode {
    /// All three.
    pub const ALL: [Self; 3] = [Self::Global, Self::ThreadLocal, Self::Relaxed];
}
