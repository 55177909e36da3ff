//! The worker's end of one thread's link.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use super::paths::{PathId, Paths};
use crate::link::{Kept, LaneKey, Record, Role, Tally, ThreadLink, lock};
use crate::model::{Calls, Series};
use crate::profile::{EntryId, Thread, Untimed, UntimedCounts};

/// An entry that its thread has not exited.
#[derive(Clone, Copy)]
pub(super) struct Opened {
    pub(super) id: EntryId,
    pub(super) parent: Option<EntryId>,
    /// The nearest step, which may be this entry.
    pub(super) step: Option<EntryId>,
    pub(super) path: PathId,
    pub(super) host_ns: u64,
    pub(super) role: Role,
    pub(super) kept: Kept,
    pub(super) lane: Result<LaneKey, Untimed>,
}

/// Counts since the layer was built.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) entered: u64,
    pub(crate) timed: u64,
    pub(crate) untimed: UntimedCounts,
    pub(crate) events: u64,
    pub(crate) cost_ns: u64,
}

impl Totals {
    pub(super) fn add_thread(&mut self, link: &ThreadLink) {
        for (reason, count) in Untimed::ALL.iter().copied().zip(&link.untimed) {
            self.untimed.add(reason, count.get());
        }
        self.entered += link.entered.get();
        self.events += link.events.get();
        self.cost_ns += link.cost_ns.get();
    }
}

pub(super) struct Reader {
    pub(super) link: Arc<ThreadLink>,
    /// The link's own pointer shares a cache line with counters that its thread keeps writing.
    pub(super) thread: Arc<Thread>,
    pub(super) ring: Option<rtrb::Consumer<Record>>,
    pub(super) open: Vec<Opened>,
    /// The thread has ended, and its ring has been emptied.
    pub(super) ended: bool,
    /// When the step was entered that has been reported as stalled.
    pub(super) reported_step: Option<u64>,
    /// Each with the count that the sinks have been told.
    tallies: Vec<(Arc<Tally>, u64)>,
}

impl Reader {
    pub(super) fn new(link: Arc<ThreadLink>) -> Self {
        Self {
            thread: Arc::clone(&link.thread),
            link,
            ring: None,
            open: Vec::new(),
            ended: false,
            reported_step: None,
            tallies: Vec::new(),
        }
    }

    /// Appends the entries counted since the last call.
    pub(super) fn collect_calls(&mut self, paths: &mut Paths, calls: &mut Vec<Calls>) {
        let new = std::mem::take(&mut lock(&self.link.inbox).tallies);
        self.tallies.extend(new.into_iter().map(|tally| (tally, 0)));
        self.tallies.retain_mut(|(tally, told)| {
            let in_use = Arc::strong_count(tally) > 1;
            // Makes the last count of a tally that its thread has dropped visible.
            fence(Acquire);
            let count = tally.calls.get() - *told;
            if count > 0 {
                *told += count;
                let (site, fields) = (paths.site_of(tally.metadata), tally.fields.clone());
                calls.push(Calls {
                    series: Series { site, device: tally.device, fields },
                    count,
                    work: None,
                });
            }
            in_use
        });
    }
}
