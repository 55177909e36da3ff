//! The one hook by which optional parts, such as kernel records and distributed traces, follow span boundaries.

use std::cell::Cell;
use std::sync::Arc;

use tracing::span;

use super::paths::PathId;
use super::stream::SharedStream;
use super::thread::SharedThread;
use crate::cuda::Stream;
use crate::model::{Batch, EntryId, Identity, Node};

/// Is told of boundaries that take the general path, on the launching thread, once the layer has handled it.
///
/// Steps and timed entries always take that path. An observer says which it needs by its [`Attention`].
/// [`note_barrier`](crate::cuda::note_barrier) also sends the next one that way.
pub(crate) trait Observer: Send + Sync {
    /// Called on a launching thread before its first entry.
    fn add_thread(&self, _thread: &Arc<SharedThread>) {}

    fn on_boundary(&self, boundary: &ObservedBoundary<'_>) -> Attention;

    /// Called on each pass of the worker, with no lock held, before the batch goes to the sinks. Says whether the next
    /// pass should come soon.
    fn on_pass(&self, _pass: &WorkerPass<'_>, _batch: &mut Batch) -> bool {
        false
    }

    /// Whether the observer reports kernel time, or will once spans run.
    fn has_kernel_time(&self) -> bool {
        false
    }

    /// Called on the worker's thread when it ends.
    fn stop(&self) {}

    /// Whether spans that the builder's filter hides have to be among the open entries.
    fn needs_hidden_spans(&self) -> bool {
        false
    }
}

/// Which of its thread's next boundaries an observer needs, beside those of outermost and recorded entries.
#[derive(Clone, Copy)]
pub(crate) struct Attention {
    /// How many may take the counted path, and so pass unseen.
    pub(crate) unseen: u32,
    /// Whether it needs all that take the general path.
    pub(crate) wants_inner: bool,
}

impl Attention {
    pub(crate) const NONE: Self = Self { unseen: u32::MAX, wants_inner: false };

    pub(crate) fn after(unseen: u32) -> Self {
        Self { unseen, wants_inner: true }
    }

    #[inline]
    pub(crate) fn and(self, other: Self) -> Self {
        Self { unseen: self.unseen.min(other.unseen), wants_inner: self.wants_inner || other.wants_inner }
    }
}

/// What the worker knows on one of its passes.
#[derive(Clone, Copy)]
pub(crate) struct WorkerPass<'a> {
    pub(crate) is_on: bool,
    /// Somebody is waiting for the worker.
    pub(crate) is_hurried: bool,
    /// Unset from a flush until the next entry, when the program may be destroying a context.
    pub(crate) may_call_driver: bool,
    /// How many flushes have been asked for.
    pub(crate) flushes: u64,
    /// The exact calls of each path since the last pass, and when they were read.
    pub(crate) calls: &'a [(PathId, u64)],
    pub(crate) counted_at: u64,
    pub(crate) nodes: &'a dyn KernelNodes,
}

/// The worker's call tree, as kernel time needs it.
#[cfg_attr(not(feature = "cupti"), allow(dead_code))]
pub(crate) trait KernelNodes {
    /// Adds work to this batch or a later one, with the labels that its thread had at the launch.
    fn add_exact(&self, work: &[LaunchedWork], batch: &mut Batch);

    /// Adds nanoseconds of kernel time to the batch, each with the path of its part and the labels of its node.
    fn add_estimates(&self, estimates: Vec<(Node, KernelPart, f64)>, batch: &mut Batch);

    /// For each thread id, time and path, the path's node with the labels that the thread had then.
    fn nodes_at(&self, moments: &[(u64, u64, PathId)]) -> Vec<Node>;
}

/// What sets one sum of kernel time apart, beside its labels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KernelPart {
    /// In a replayed graph, this goes on through the spans that were captured.
    pub(crate) path: PathId,
    pub(crate) device: Option<&'static Identity>,
    pub(crate) kernel: Option<Arc<str>>,
}

/// The time of kernels, copies or fills from one launch.
#[derive(Debug)]
#[cfg_attr(not(feature = "cupti"), allow(dead_code))]
pub(crate) struct LaunchedWork {
    /// The id of the thread whose span the work belongs to, and when it was launched.
    pub(crate) thread: u64,
    pub(crate) at_ns: u64,
    /// The path that was open then. A graph can be launched outside any span.
    pub(crate) launcher: Option<PathId>,
    pub(crate) part: KernelPart,
    pub(crate) ns: u64,
}

pub(crate) struct ObservedBoundary<'a> {
    pub(crate) is_enter: bool,
    /// The entry that has begun or ended.
    pub(crate) entry: OpenEntry,
    /// The thread's open entries after the boundary.
    pub(crate) open: &'a dyn OpenEntries,
    /// How many span boundaries the thread has passed. It wraps.
    pub(crate) boundaries: u32,
    /// The entry's stream, if it has one.
    pub(crate) stream: Option<ObservedStream<'a>>,
    /// The boundary got an event, so its stream was alive and outside a capture just now.
    pub(crate) has_event: bool,
    /// The host's time. It is exact if the entry has a stream.
    pub(crate) now: u64,
    /// The time that observers have spent here and have accounted for themselves.
    pub(crate) observers_ns: Cell<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct ObservedStream<'a> {
    pub(crate) shared: &'a SharedStream,
    pub(crate) handle: Option<&'a Stream>,
}

pub(crate) trait OpenEntries {
    /// The entry at this depth, counting from the outermost.
    #[cfg_attr(not(feature = "otel-spans"), allow(dead_code))]
    fn get(&self, depth: usize) -> Option<OpenEntry>;

    /// The innermost entry that is not hidden.
    fn innermost(&self) -> Option<OpenEntry>;
}

#[derive(Clone, Debug)]
pub(crate) struct OpenEntry {
    pub(crate) span: span::Id,
    /// The thread's count of boundaries at the enter, which tells entries of one span apart.
    pub(crate) entered_at: u32,
    pub(crate) path: PathId,
    /// Set if the worker knows of the entry.
    pub(crate) id: Option<EntryId>,
    pub(crate) is_timed: bool,
    /// The entry is a step, is outermost, or is directly in a loop.
    pub(crate) is_outermost: bool,
    /// The entry has stayed open for so long that its children are treated as the steps.
    pub(crate) is_loop: bool,
    /// A recording has the entry timed.
    pub(crate) is_recorded: bool,
    /// The entry's stream is alive, or was being captured into a graph.
    pub(crate) has_stream: bool,
}
