//! Work that ran on the GPU, and the driver calls in which the host waited for it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{EntryId, Track};

/// A driver call that blocked the host: a synchronize, a copy to or from pageable memory, or a free.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wait {
    /// The innermost entry around the call. The profile holds it.
    pub(crate) entry: EntryId,
    /// Such as `cuMemcpyDtoHAsync`.
    pub(crate) call: Arc<str>,
    pub(crate) start_ns: u64,
    pub(crate) duration_ns: u64,
}

/// One run of a kernel, copy or fill.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Activity {
    pub(crate) name: Arc<str>,
    pub(crate) kind: ActivityKind,
    /// The innermost entry around the launch. A profile need not hold it.
    pub(crate) entry: Option<EntryId>,
    pub(crate) track: Arc<Track>,
    /// On the host's clock, like [`Entry::host_start_ns`](super::Entry::host_start_ns).
    pub(crate) start_ns: u64,
    pub(crate) duration_ns: u64,
    /// The size of a copy or fill.
    pub(crate) bytes: Option<u64>,
    /// When the call that launched it began, on the host's clock.
    pub(crate) launch_ns: Option<u64>,
    /// It is a node of a replayed graph. The launching stream waits for it, whichever stream it ran on.
    pub(crate) in_graph: bool,
}

impl Activity {
    /// When it had surely reached the GPU. An idle GPU takes up to 10 us to start a kernel after its launch.
    pub(crate) fn queued_ns(&self) -> Option<u64> {
        Some(self.launch_ns?.saturating_add(10_000))
    }

    pub(crate) fn interval(&self) -> std::ops::Range<u64> {
        self.start_ns..self.start_ns.saturating_add(self.duration_ns)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ActivityKind {
    Kernel,
    Copy,
    Fill,
    /// A range that torch.profiler draws over kernels. It gets a row, but is no work and is in no total.
    Annotation,
}

impl ActivityKind {
    pub(crate) fn is_work(self) -> bool {
        self != Self::Annotation
    }
}
