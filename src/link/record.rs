//! What a thread's ring carries.

use std::sync::Arc;

use tracing::Metadata;

use super::{LaneKey, Mark};
use crate::profile::{EntryId, Fields, Untimed};

/// Entries are sent at enter, so that the worker can name one that never exits. An entry that is neither timed
/// nor recorded is only counted, and sends nothing.
#[derive(Debug)]
pub(crate) enum Record {
    Enter(Enter),
    Exit(Exit),
}

#[derive(Debug)]
pub(crate) struct Enter {
    pub(crate) id: EntryId,
    pub(crate) metadata: &'static Metadata<'static>,
    pub(crate) host_ns: u64,
    pub(crate) boundary: Result<Boundary, Untimed>,
    pub(crate) role: Role,
    pub(crate) kept: Kept,
}

#[derive(Debug)]
pub(crate) struct Exit {
    pub(crate) id: EntryId,
    pub(crate) host_ns: u64,
    pub(crate) boundary: Result<Boundary, Untimed>,
    pub(crate) fields: Fields,
}

/// What became of an entry, for the parts that follow entries on the launching thread itself.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(all(feature = "cupti", feature = "otel-spans")), allow(dead_code))]
pub(crate) struct Entered {
    pub(crate) metadata: &'static Metadata<'static>,
    /// Set if it is timed or recorded.
    pub(crate) id: Option<EntryId>,
    pub(crate) is_timed: bool,
}

/// Where on its stream an entry starts or ends.
#[derive(Debug)]
pub(crate) enum Boundary {
    /// At an event recorded just now.
    Fresh(Arc<Mark>),
    /// At the lane's last event.
    Shared(LaneKey),
}

/// An entry's part in sampling.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Role {
    /// A step, as users see it.
    pub(crate) is_step: bool,
    /// Sampled on its own, not as part of its parent's tree. Every step is, and so is an entry on a new stream.
    pub(crate) is_root: bool,
    /// Timed after the starting allowance was spent.
    pub(crate) past_allowance: bool,
    pub(crate) weights: Weights,
}

/// How many entries like it a timed entry stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Weights {
    /// In total time.
    pub(crate) ends: f32,
    /// In self time. Zero if its children were not timed.
    pub(crate) tree: f32,
}

impl Weights {
    pub(crate) const ONE: Self = Self { ends: 1.0, tree: 1.0 };
}

/// Which recordings want an entry.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Kept {
    pub(crate) by_plain: bool,
    pub(crate) by_schedule: bool,
}
