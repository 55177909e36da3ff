//! What each span and kernel is for. This is the only file that draws meaning from their names and categories.
//!
//! A profile gets its roles once, when it is read or recorded. Reports look at the roles, so they all agree.

use std::sync::Arc;

use foldhash::HashMap;

use super::activity::{Activity, ActivityKind};
use crate::model::{Entry, Untimed};

/// The one name that all of torch.profiler's numbered steps get.
pub(super) const TORCH_STEP: &str = "ProfilerStep*";
/// The field in which a reader keeps the number that it took out of a name.
pub(super) const NUMBER_FIELD: &str = "number";
/// Entries that stand for spans inside replayed graphs have ids from here up, which no thread's entries reach.
pub(crate) const FIRST_GRAPH_ENTRY_ID: u64 = 1 << 62;

/// What an entry stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A span or range that the user named.
    Span,
    /// A step that torch.profiler marked.
    ProfilerStep,
    /// A span inside a replayed graph. The host did not enter it, so it has no host time.
    InGraph,
    /// A span in which the rank exchanges data with other ranks, and so waits for them.
    Collective,
    /// One of PyTorch's tensor operators, such as `aten::mm`.
    TensorOperator,
    /// Autograd's wrapper around a node of the backward pass. It may wait for a collective.
    Autograd,
    /// Any other operator of PyTorch.
    Operator,
    /// A call of the GPU's runtime or driver.
    Call(CallRole),
    /// The profiler's own work.
    Overhead,
}

/// What a call of the GPU's runtime or driver does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallRole {
    KernelLaunch,
    GraphLaunch,
    /// Launches between this call and [`EndCapture`](Self::EndCapture) go into a graph, and run nothing.
    BeginCapture,
    EndCapture,
    /// The call returns only when all the device's work has ended.
    DeviceSynchronize,
    /// The call waits for a stream, an event or a copy.
    Wait,
    /// Freeing device memory waits for the GPU too.
    Free,
    /// An asynchronous copy waits only if the host's memory is pageable.
    AsyncCopy,
    Other,
}

/// What a piece of the GPU's work does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkRole {
    Compute,
    Collective,
    /// The all-to-all that sends tokens to a mixture's experts, and brings them back.
    ExpertExchange,
    /// A copy to or from host memory that is not pinned.
    PageableCopy,
    /// A copy to or from other host memory.
    HostCopy,
    /// Any other copy, or a fill.
    DeviceCopy,
}

impl Role {
    /// The role of each entry.
    pub(super) fn of_entries(entries: &[Entry]) -> Vec<Self> {
        let mut known = HashMap::default();
        let role = |entry: &Entry| {
            if entry.id.get() >= FIRST_GRAPH_ENTRY_ID {
                return Self::InGraph;
            }
            let is_imported = matches!(entry.gpu, Err(Untimed::Imported));
            *known.entry((Arc::as_ptr(&entry.site), is_imported)).or_insert_with(|| match is_imported {
                true => Self::of_imported(entry.target(), entry.name()),
                false if is_collective(entry.name()) => Self::Collective,
                false => Self::Span,
            })
        };
        entries.iter().map(role).collect()
    }

    /// The role of a slice from another profiler.
    pub(super) fn of_imported(category: &str, name: &str) -> Self {
        if name == TORCH_STEP {
            Self::ProfilerStep
        } else if category == "overhead" {
            Self::Overhead
        } else if is_api_category(category) || is_api_name(name) {
            Self::Call(CallRole::of(name))
        } else if is_collective(name) {
            Self::Collective
        } else if name.starts_with("aten::") {
            Self::TensorOperator
        } else if name.starts_with("autograd::") {
            Self::Autograd
        } else if is_operator_category(category) {
            Self::Operator
        } else {
            Self::Span
        }
    }

    pub(super) fn is_call(self) -> bool {
        matches!(self, Self::Call(_))
    }

    pub(super) fn is_operator(self) -> bool {
        matches!(self, Self::TensorOperator | Self::Autograd | Self::Operator)
    }
}

impl CallRole {
    pub(super) fn of(name: &str) -> Self {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        if has(&["GraphLaunch"]) {
            Self::GraphLaunch
        } else if has(&["Launch"]) && has(&["Kernel"]) {
            Self::KernelLaunch
        } else if has(&["BeginCapture"]) {
            Self::BeginCapture
        } else if has(&["EndCapture"]) {
            Self::EndCapture
        } else if has(&["DeviceSynchronize", "CtxSynchronize"]) {
            Self::DeviceSynchronize
        } else if has(&["Async"]) {
            if has(&["Memcpy"]) { Self::AsyncCopy } else { Self::Other }
        } else if has(&["Synchronize", "Memcpy"]) {
            Self::Wait
        } else if has(&["Free"]) {
            Self::Free
        } else {
            Self::Other
        }
    }

    pub(super) fn always_waits(self) -> bool {
        matches!(self, Self::DeviceSynchronize | Self::Wait | Self::Free)
    }
}

impl WorkRole {
    /// The role of each activity.
    pub(super) fn of_activities(activities: &[Activity]) -> Vec<Self> {
        let mut known = HashMap::default();
        let role = |Activity { name, kind, .. }: &Activity| {
            *known.entry((name.as_ptr(), *kind)).or_insert_with(|| Self::of(*kind, name))
        };
        activities.iter().map(role).collect()
    }

    fn of(kind: ActivityKind, name: &str) -> Self {
        const EXPERTS: [&str; 7] =
            ["deepep::", "hybridep::", "intranode", "internode", "mori::", "moea2a", "moealltoall"];
        let crosses_the_bus = ["HtoD", "DtoH", "H2D", "D2H", "Host"].iter().any(|part| name.contains(part));
        match kind {
            ActivityKind::Copy if name.contains("Pageable") => Self::PageableCopy,
            ActivityKind::Copy if crosses_the_bus => Self::HostCopy,
            ActivityKind::Copy | ActivityKind::Fill => Self::DeviceCopy,
            _ if function_has(name, &EXPERTS) => Self::ExpertExchange,
            _ if is_collective(name) => Self::Collective,
            _ => Self::Compute,
        }
    }

    pub(super) fn is_communication(self) -> bool {
        matches!(self, Self::Collective | Self::ExpertExchange)
    }
}

/// Whether a profiler gives this category to a call of a GPU's runtime or driver.
pub(super) fn is_api_category(category: &str) -> bool {
    matches!(category, "Runtime" | "cuda_api")
        || matches!(category.split_once('_'), Some(("cuda" | "xpu" | "privateuse1", "runtime" | "driver")))
}

/// Whether torch.profiler gives this category to an operator.
pub(super) fn is_operator_category(category: &str) -> bool {
    matches!(category, "cpu_op" | "Operator")
}

/// Whether this is the range in which PyTorch waits for its next batch.
pub(super) fn is_data_loader(name: &str) -> bool {
    name.contains("DataLoader")
}

/// Whether this is a name such as `cudaMemcpy` or `hipLaunchKernel`, for traces that have no categories.
fn is_api_name(name: &str) -> bool {
    let mut rests = ["cuda", "cu", "hip"].into_iter().filter_map(|prefix| name.strip_prefix(prefix));
    rests.any(|rest| matches!(rest.as_bytes(), [b'A'..=b'Z', b'a'..=b'z', ..]) && !rest.contains(' '))
}

fn is_collective(name: &str) -> bool {
    const PARTS: [&str; 12] = [
        "nccl",
        "rccl",
        "msccl",
        "gloo",
        "nvshmem",
        "allreduce",
        "allgather",
        "alltoall",
        "reducescatter",
        "crossdevicereduce",
        "barrier",
        "c10d::",
    ];
    function_has(name, &PARTS)
}

/// Whether the function's own name has one of `parts`, ignoring case and `_`.
///
/// Compute kernels have words such as `Barrier` among their template arguments, so those are not searched. Nor are
/// the kernels of torch.compile, which are named after the operators beside them.
fn function_has(name: &str, parts: &[&str]) -> bool {
    let name = name.replace("(anonymous namespace)", "");
    let function = name.split(['<', '(']).next().unwrap_or_default().to_ascii_lowercase().replace('_', "");
    !function.starts_with("triton") && parts.iter().any(|part| function.contains(part))
}
