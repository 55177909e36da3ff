//! What a callback notes of one driver call.

use std::sync::Arc;

use super::timed_on::{LaunchStream, StreamIds};
use crate::cupti::{CallKind, DriverCall, WorkRecord};
use crate::model::{EntryId, Thread};
use crate::profile::ActivityKind;
use crate::shared::PathId;

/// The span that a launch belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) struct LaunchOwner {
    pub(super) path: PathId,
    /// The id of the thread on which the span is open.
    pub(super) thread: u64,
    pub(super) entry: OwnerEntry,
    /// Set if the entry is timed on a stream.
    pub(super) timed_on: Option<StreamIds>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OwnerEntry {
    /// The entry is neither timed nor recorded.
    Counted,
    Known(EntryId),
    /// A helper thread launched for the innermost entry on the thread with this id.
    InnermostOn(u64),
    /// A helper thread launched for the outermost entry on the thread with this id.
    OutermostOn(u64),
}

#[derive(Clone, Debug)]
pub(super) struct LaunchCall {
    pub(super) correlation: u32,
    pub(super) kind: CallKind,
    pub(super) at_ns: u64,
    pub(super) owner: Option<LaunchOwner>,
    /// Set for a graph, and where there is no owner.
    pub(super) thread: Option<Arc<Thread>>,
    /// Set only if the launching thread had no span open: the entry that began last on any thread, if that was timed
    /// or recorded. It tells a scheduled recording whether the launch came during one of its steps.
    pub(super) latest_entry: Option<EntryId>,
}

impl LaunchCall {
    /// The stream that `work` ran on, if it is a kernel that its entry's events could not see. A graph's branches have
    /// streams of their own and a blocking copy has the legacy one, but the bound stream waits for both.
    pub(super) fn other_stream(&self, work: &WorkRecord) -> Option<LaunchStream> {
        if self.kind != CallKind::Launch || work.kind != ActivityKind::Kernel {
            return None;
        }
        self.owner?.timed_on?.other_than_bound(work.stream)
    }
}

/// A call that took long enough to have blocked.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlowCall {
    pub(super) call: DriverCall,
    pub(super) correlation: u32,
    pub(super) entry: EntryId,
    pub(super) start_ns: u64,
    pub(super) duration_ns: u64,
}
