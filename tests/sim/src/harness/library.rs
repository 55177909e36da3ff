//! Finding and loading a driver.

use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;

use crate::driver::control::Control;

/// Names another file to load as the simulated driver.
pub const LIBRARY_VARIABLE: &str = "CUDA_SIM_LIBRARY";
const FILE: &str = "libtracing_cuda_sim.so";
const CONTROL: &str = "CUDA_SIM_CONTROL";

static LOADED: OnceLock<&Control> = OnceLock::new();

/// The simulated driver's file: beside this program, or where cargo built it.
pub fn library_path() -> Option<PathBuf> {
    let named = std::env::var_os(LIBRARY_VARIABLE).map(PathBuf::from);
    let program = std::env::current_exe().ok()?;
    let beside = ["", "../deps"].map(|folder| program.with_file_name(folder).join(FILE));
    // A doctest runs from a temporary folder, but has cargo's search path.
    let search_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let searched = std::env::split_paths(&search_path).filter(|folder| folder.ends_with("deps"));
    named
        .into_iter()
        .chain(beside)
        .chain(searched.map(|folder| folder.join(FILE)))
        .find(|path| path.is_file())
}

/// Loads the simulated driver for the rest of the process's life.
pub fn load() -> &'static Control {
    LOADED.get_or_init(|| {
        let path = library_path().unwrap_or_else(|| panic!("{FILE} is not beside this program"));
        // SAFETY: it is this crate's own library, which has no initialisers and whose symbol has this type.
        unsafe {
            let library = Box::leak(Box::new(Library::new(&path).expect("the simulated driver loads")));
            // By this name cudarc will look for it.
            let found = Library::new("libcuda.so").expect("the library's soname is libcuda.so");
            assert!(found.get::<*const Control>(CONTROL).is_ok(), "another libcuda was loaded first");
            &**library.get::<*const Control>(CONTROL).expect("the control table is exported")
        }
    })
}

/// The control table, if the simulated driver is the one in use.
pub fn loaded() -> Option<&'static Control> {
    LOADED.get().copied()
}

/// Whether NVIDIA's driver is installed and has a device. Loads and initialises it, unless the simulated one is
/// in use, so a test that wants both asks in a [`Subprocess`](crate::Subprocess).
pub fn real_gpu_present() -> bool {
    // SAFETY: loading NVIDIA's driver is what every CUDA program does.
    let library = loaded().is_none().then(|| unsafe { Library::new("libcuda.so.1") });
    let Some(Ok(library)) = library else { return false };
    std::mem::forget(library);
    cudarc::driver::CudaContext::device_count().is_ok_and(|count| count > 0)
}
