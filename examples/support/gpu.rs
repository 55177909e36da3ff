//! A GPU for the examples: the real one if there is one, otherwise the simulated driver from this repository.
//!
//! Include it with `#[path = "support/gpu.rs"] mod gpu;`, and call [`Gpu::open`] before anything else uses CUDA.

#![allow(dead_code, reason = "each example uses a part of it")]

use std::ffi::{CStr, CString, c_void};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError, result, sys};
use libloading::Library;

const KERNELS: &str = include_str!("kernels.ptx");
const SIMULATED_DRIVER: &str = "libtracing_cuda_sim.so";
const THREADS_PER_BLOCK: u32 = 256;

/// Device 0 with two kernels. `Display` gives a line that says whether it is real.
pub struct Gpu {
    context: Arc<CudaContext>,
    name: String,
    simulated: bool,
    spin: Kernel,
    saxpy: Kernel,
}

/// Why there is no GPU to run on.
pub enum NoGpu {
    /// There is neither a real one nor the simulated driver, which the published package leaves out.
    Neither,
    /// There is one, and it could not be set up.
    Failed(DriverError),
}

#[derive(Clone, Copy)]
struct Kernel(sys::CUfunction);

// SAFETY: a function handle may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Gpu {
    pub fn open() -> Result<Self, NoGpu> {
        let simulated = !real_gpu_present();
        if simulated {
            load_simulated_driver().ok_or(NoGpu::Neither)?;
        }
        Self::set_up(simulated).map_err(NoGpu::Failed)
    }

    fn set_up(simulated: bool) -> Result<Self, DriverError> {
        let context = CudaContext::new(0)?;
        let ptx = CString::new(KERNELS).expect("PTX has no NUL");
        // SAFETY: the image is a C string of PTX.
        let module = unsafe { result::module::load_data(ptx.as_ptr().cast()) }?;
        // SAFETY: the module stays loaded as long as the context lives.
        let kernel = |name: &CStr| unsafe { result::module::get_function(module, name.into()) }.map(Kernel);
        Ok(Self {
            name: context.name()?,
            context,
            simulated,
            spin: kernel(c"spin")?,
            saxpy: kernel(c"saxpy")?,
        })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    pub fn is_simulated(&self) -> bool {
        self.simulated
    }

    /// Launches a kernel that runs for `time`.
    pub fn spin(&self, stream: &CudaStream, time: Duration) -> Result<(), DriverError> {
        let mut nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        // SAFETY: the kernel takes one `u64`, and touches no memory.
        unsafe { self.launch(self.spin, stream, 1, 1, &mut [argument(&mut nanos)]) }
    }

    /// Launches `y += a * x`. The simulated driver takes the time for it, and leaves `y` as it was.
    pub fn saxpy(
        &self,
        stream: &CudaStream,
        mut a: f32,
        x: &CudaSlice<f32>,
        y: &mut CudaSlice<f32>,
    ) -> Result<(), DriverError> {
        assert_eq!(x.len(), y.len(), "saxpy needs slices of one length");
        let mut n = u32::try_from(x.len()).expect("saxpy takes under 2^32 elements");
        let blocks = n.div_ceil(THREADS_PER_BLOCK).max(1);
        let ((mut x, _reading), (mut y, _writing)) = (x.device_ptr(stream), y.device_ptr_mut(stream));
        let arguments = &mut [argument(&mut n), argument(&mut a), argument(&mut x), argument(&mut y)];
        // SAFETY: these are the kernel's four parameters, and it stays within the first `n` elements.
        unsafe { self.launch(self.saxpy, stream, blocks, THREADS_PER_BLOCK, arguments) }
    }

    /// # Safety
    /// `arguments` are those that the kernel takes.
    unsafe fn launch(
        &self,
        Kernel(kernel): Kernel,
        stream: &CudaStream,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<(), DriverError> {
        self.context.bind_to_thread()?;
        // SAFETY: the handles are alive, and the caller vouches for the arguments.
        unsafe {
            result::launch_kernel(kernel, (blocks, 1, 1), (threads, 1, 1), 0, stream.cu_stream(), arguments)
        }
    }
}

fn argument<T>(value: &mut T) -> *mut c_void {
    std::ptr::from_mut(value).cast()
}

/// Asks the driver directly. cudarc panics if there is none, and keeps to the first one that it finds.
fn real_gpu_present() -> bool {
    let mut devices = 0;
    // SAFETY: this is NVIDIA's driver, and these are the functions' signatures.
    unsafe {
        let Ok(library) = Library::new("libcuda.so.1") else { return false };
        // A driver that has been initialised cannot safely be unloaded.
        let library = Box::leak(Box::new(library));
        let init = library.get::<unsafe extern "C" fn(u32) -> u32>("cuInit");
        let count = library.get::<unsafe extern "C" fn(*mut i32) -> u32>("cuDeviceGetCount");
        init.is_ok_and(|init| init(0) == 0)
            && count.is_ok_and(|count| count(&mut devices) == 0)
            && devices > 0
    }
}

/// Cargo builds it, as a dependency, in the `deps` folder beside `examples` or beside a package's programs, and
/// `tests/gpu/check-gpu` copies it beside the program. Once it is loaded, cudarc finds it by its soname, `libcuda.so`.
fn load_simulated_driver() -> Option<()> {
    let program = std::env::current_exe().ok()?;
    let built = program.ancestors().take(3).map(|folder| folder.join("deps").join(SIMULATED_DRIVER));
    let path = built.chain([program.with_file_name(SIMULATED_DRIVER)]).find(|path| path.exists())?;
    // SAFETY: it is this repository's own library, and this is the function's signature.
    unsafe {
        let library = Box::leak(Box::new(Library::new(&path).ok()?));
        library.get::<extern "C" fn(bool)>("cuda_sim_set_costs").ok()?(true);
    }
    Some(())
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.simulated {
            f.write_str("No GPU found: running on the simulated driver, so GPU times are simulated.")
        } else {
            write!(f, "Running on {}.", self.name)
        }
    }
}

impl fmt::Display for NoGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Neither => f.write_str(
                "no GPU found, and no simulated driver: run this example with cargo in a checkout of tracing-cuda",
            ),
            Self::Failed(error) => write!(f, "the GPU could not be set up: {error}"),
        }
    }
}

// `main` prints the error that it returns with `Debug`.
impl fmt::Debug for NoGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for NoGpu {}
