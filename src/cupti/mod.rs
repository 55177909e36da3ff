//! Which kernels, copies and memory each span caused, from CUPTI.
//!
//! ```
//! use tracing_cuda::cupti::Options;
//!
//! let (layer, gpu) = tracing_cuda::builder().build();
//! let recording = gpu.record_kernels(Options::new().memory(true));
//! // Run the model here.
//! println!("{}", recording.finish());
//! ```
//!
//! If CUPTI cannot be used, everything else goes on, and the status and the profile's footer say why.

// A callback on each launch notes the thread's innermost `scope` under the launch's correlation id. CUPTI later
// fills buffers with `record`s that carry the same id. Both wait in the `inbox` until the `join` pairs them up for
// the metric and for each recording's `harvest`.
mod abi;
mod api;
mod attachment;
mod callbacks;
mod capture;
mod harvest;
mod inbox;
mod join;
mod locate;
mod record;
mod scope;
mod tracer;

use std::path::PathBuf;

pub(crate) use capture::Capture;
pub(crate) use tracer::Tracer;

/// What to ask CUPTI for, in [`Handle::record_kernels`](crate::Handle::record_kernels) and
/// [`Builder::kernels`](crate::Builder::kernels).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    memory: bool,
    kernel_names: bool,
    library: Option<PathBuf>,
}

impl Options {
    /// Kernels, copies and fills, from whichever libcupti is found.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether recordings also follow allocations and frees, for the columns `CUDA Mem` and `Self CUDA Mem`.
    pub fn memory(self, memory: bool) -> Self {
        Self { memory, ..self }
    }

    /// Whether `gpu.span.kernel_time` has the attribute `kernel.name`. Only the builder's options feed that metric.
    pub fn kernel_names(self, kernel_names: bool) -> Self {
        Self { kernel_names, ..self }
    }

    /// Loads this libcupti, or the one in this folder, and looks nowhere else. The variable `CUPTI_LIBRARY_PATH`
    /// does the same. Neither has an effect while the layer is already using CUPTI.
    pub fn library(self, path: impl Into<PathBuf>) -> Self {
        Self { library: Some(path.into()), ..self }
    }
}
