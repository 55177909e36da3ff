//! What a slice of another profiler's trace is, by torch.profiler's categories, old and new.

use crate::profile::ActivityKind;
use crate::profile::pytorch::filter_name;
use crate::profile::roles::is_api_category;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Category {
    Operator,
    ApiCall,
    /// The profiler's own work, which it puts on no thread.
    Overhead,
    Device(ActivityKind),
    /// PyTorch's own table leaves it out.
    Ignored,
    /// Not from torch.profiler.
    Other,
}

impl Category {
    pub(super) fn of(category: &str, name: &str) -> Self {
        match category {
            // Allocations are instants, which one exporter writes as slices that last to the end of the trace.
            _ if matches!(name, "[memory]" | "[OutOfMemory]") => Self::Ignored,
            "Trace" | "python_function" | "cpu_instant_event" => Self::Ignored,
            "cpu_op" | "Operator" if filter_name(name) => Self::Ignored,
            "cpu_op" | "Operator" | "user_annotation" => Self::Operator,
            _ if is_api_category(category) => Self::ApiCall,
            "overhead" => Self::Overhead,
            "kernel" | "Kernel" => Self::Device(ActivityKind::Kernel),
            "gpu_memcpy" | "Memcpy" => Self::Device(ActivityKind::Copy),
            "gpu_memset" | "Memset" => Self::Device(ActivityKind::Fill),
            "gpu_user_annotation" | "cuda_sync" | "cuda_profiler_range" => {
                Self::Device(ActivityKind::Annotation)
            }
            _ => Self::Other,
        }
    }
}
