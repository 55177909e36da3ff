//! What the user asks CUPTI for.

use std::path::PathBuf;

/// What to ask CUPTI for, in [`Handle::record_kernels`](crate::Handle::record_kernels) and
/// [`Builder::kernels`](crate::Builder::kernels).
///
/// ```
/// use tracing_cuda::cupti::Options;
///
/// // Each span's kernel time as a metric, within the overhead budget.
/// let (layer, gpu) = tracing_cuda::builder().kernels(Options::new().sampled(true)).build();
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CuptiOptions {
    pub(crate) memory: bool,
    pub(crate) kernel_names: bool,
    pub(crate) sampled: bool,
    pub(crate) helper_threads: bool,
    pub(crate) spans_wait: bool,
    pub(crate) library: Option<PathBuf>,
}

impl CuptiOptions {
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

    /// Whether `gpu.span.kernel_time` is estimated from short windows within the [budget](crate::Budget), instead of
    /// keeping CUPTI on. Only the builder's options feed that metric, and recordings are never sampled.
    ///
    /// A program that replays CUDA graphs can never detach CUPTI. From the first window on its replays take 7 to 10%
    /// longer, which the budget does not cover. The status says when that is so.
    pub fn sampled(self, sampled: bool) -> Self {
        Self { sampled, ..self }
    }

    /// Whether work that a thread launches outside any span goes to the outermost span that is open on another thread.
    /// This is for runtimes that launch from a thread of their own, such as CubeCL. That span must include the wait
    /// for the result. While several threads have spans open, the work goes to no span.
    ///
    /// Inner spans get none of the work, because such a runtime can launch it after they have ended. If yours does
    /// not, see [`spans_wait`](Self::spans_wait).
    pub fn helper_threads(self, helper_threads: bool) -> Self {
        Self { helper_threads, ..self }
    }

    /// States that the program lets [helper threads](Self::helper_threads) launch all pending work before it enters
    /// or leaves a span, for example with CubeCL's `client.flush()`. Their work then goes to the innermost span.
    ///
    /// ```
    /// let options = tracing_cuda::cupti::Options::new().helper_threads(true).spans_wait(true);
    /// ```
    pub fn spans_wait(self, spans_wait: bool) -> Self {
        Self { spans_wait, ..self }
    }

    /// Loads this libcupti, or the one in this folder, and looks nowhere else. The variable `CUPTI_LIBRARY_PATH`
    /// does the same. Neither has an effect while the layer is already using CUPTI.
    pub fn library(self, path: impl Into<PathBuf>) -> Self {
        Self { library: Some(path.into()), ..self }
    }
}
