//! What the names and categories of spans and kernels say about them. Every report asks here, so that all agree.

use super::{Activity, ActivityKind, Entry};

/// The one name that all of torch.profiler's numbered steps get.
pub(super) const TORCH_STEP: &str = "ProfilerStep*";

/// Whether torch.profiler gives this category to a call of a GPU's runtime or driver.
pub(super) fn is_api_category(category: &str) -> bool {
    const CATEGORIES: [&str; 7] = [
        "cuda_runtime",
        "cuda_driver",
        "Runtime",
        "xpu_runtime",
        "xpu_driver",
        "privateuse1_runtime",
        "privateuse1_driver",
    ];
    CATEGORIES.contains(&category)
}

/// Whether this is a call such as `cudaLaunchKernel`, in a trace from torch.profiler.
pub(super) fn is_api_call(entry: &Entry) -> bool {
    is_api_category(entry.target())
}

/// Whether a call of this name always waits for the GPU.
pub(super) fn is_waiting_call(name: &str) -> bool {
    name.contains("Synchronize")
        || (name.contains("Memcpy") || name.contains("Free")) && !name.contains("Async")
}

/// Whether this copies to or from host memory that is not pinned.
pub(super) fn is_pageable(activity: &Activity) -> bool {
    activity.kind == ActivityKind::Copy && activity.name.contains("Pageable")
}

/// Whether this is one of PyTorch's operators, and not a range that the user or the profiler named.
pub(super) fn is_operator(entry: &Entry) -> bool {
    matches!(entry.target(), "cpu_op" | "Operator") && entry.name() != TORCH_STEP
}

/// Whether this is one of PyTorch's tensor operators. Unlike autograd's wrappers, those never wait for a collective.
pub(super) fn is_computing_operator(entry: &Entry) -> bool {
    is_operator(entry) && entry.name().starts_with("aten::")
}

/// Whether a span or kernel of this name exchanges data with other ranks, and so waits for them.
pub(super) fn is_collective(name: &str) -> bool {
    const PARTS: [&str; 11] = [
        "nccl",
        "rccl",
        "msccl",
        "gloo",
        "allreduce",
        "allgather",
        "alltoall",
        "reducescatter",
        "crossdevicereduce",
        "barrier",
        "c10d::",
    ];
    // Compute kernels have words such as `Barrier` among their template arguments, and torch.compile names a
    // kernel after the operators beside it.
    let name = name.replace("(anonymous namespace)", "");
    let function = name.split(['<', '(']).next().unwrap_or_default().to_ascii_lowercase().replace('_', "");
    !function.starts_with("triton") && PARTS.iter().any(|part| function.contains(part))
}

/// [`is_collective`], worked out once for each name.
#[derive(Default)]
pub(super) struct Collectives<'a>(foldhash::HashMap<&'a str, bool>);

impl<'a> Collectives<'a> {
    pub(super) fn contains(&mut self, name: &'a str) -> bool {
        *self.0.entry(name).or_insert_with(|| is_collective(name))
    }
}
