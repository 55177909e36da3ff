//! The kernels, waits and memory of one recording, within its memory limit.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use foldhash::HashMap;

use super::capture::CapturedSpan;
use super::launch::{LaunchCall, OwnerEntry, SlowCall};
use super::placement::{KernelPlacement, NodePlace};
use crate::clock;
use crate::cupti::{ActivityRecord, CallKind, Options, WorkRecord};
use crate::model::{Entry, EntryId};

/// One run of a kernel, copy or fill that is not part of a graph.
#[derive(Clone, Debug)]
pub(super) struct WorkRun {
    pub(super) work: WorkRecord,
    pub(super) launch: Option<LaunchCall>,
}

/// One launch of a graph.
#[derive(Clone, Debug)]
pub(super) struct GraphReplay {
    pub(super) launch: LaunchCall,
    pub(super) spans: Arc<Vec<CapturedSpan>>,
    pub(super) nodes: Vec<(WorkRecord, NodePlace)>,
    pub(super) has_conditional: bool,
}

/// How many launches or records a recording lacks, by cause.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RecordLosses {
    /// Launches that have no record yet.
    pub(super) awaited: u64,
    pub(super) untimed: u64,
    pub(super) dropped: u64,
    pub(super) over_limit: u64,
    pub(super) unmatched: u64,
}

#[derive(Clone, Debug)]
pub(super) struct CollectedKernels {
    pub(super) id: u64,
    /// Launches between these times belong to it.
    pub(super) during_ns: RangeInclusive<u64>,
    /// From CUPTI's clock to the host's.
    pub(super) clock_offset: i64,
    /// A scheduled recording has only the work that was launched during its steps.
    pub(super) is_scheduled: bool,
    pub(super) has_memory: bool,
    pub(super) has_helpers: bool,
    /// What remains of the memory limit, which the recording's entries draw on too.
    bytes_left: Arc<AtomicUsize>,
    /// Set once there is a call of which nobody can say how many records it gives.
    pub(super) is_open_ended: bool,
    /// Why its records cannot be trusted.
    pub(super) failure: Option<String>,
    pub(super) losses: RecordLosses,
    pub(super) runs: Vec<WorkRun>,
    pub(super) replays: Vec<GraphReplay>,
    pub(super) slow_calls: Vec<SlowCall>,
    /// Allocated less freed.
    pub(super) memory: HashMap<Option<EntryId>, i64>,
}

impl CollectedKernels {
    /// Takes what is launched from now on, for as long as there are `bytes_left`.
    pub(super) fn new(
        options: &Options,
        bytes_left: Arc<AtomicUsize>,
        is_scheduled: bool,
        clock_offset: i64,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            during_ns: clock::now()..=u64::MAX,
            clock_offset,
            is_scheduled,
            has_memory: options.memory,
            has_helpers: options.helper_threads,
            bytes_left,
            is_open_ended: false,
            failure: None,
            losses: RecordLosses::default(),
            runs: Vec::new(),
            replays: Vec::new(),
            slow_calls: Vec::new(),
            memory: HashMap::default(),
        }
    }

    fn wants(&self, launch: &LaunchCall) -> bool {
        let is_in_known_entry = launch.owner.is_some_and(|owner| matches!(owner.entry, OwnerEntry::Known(_)));
        self.during_ns.contains(&launch.at_ns)
            && (self.has_memory || queues_work(launch))
            && (!self.is_scheduled || is_in_known_entry || launch.latest_entry.is_some())
    }

    pub(super) fn expect(&mut self, launch: &LaunchCall) {
        if self.wants(launch) {
            self.losses.awaited += u64::from(queues_work(launch));
            self.is_open_ended |= !matches!(launch.kind, CallKind::Launch | CallKind::Copy);
        }
    }

    pub(super) fn stop_expecting(&mut self, launch: &LaunchCall) {
        if self.wants(launch) && queues_work(launch) {
            self.losses.awaited = self.losses.awaited.saturating_sub(1);
        }
    }

    pub(super) fn add(&mut self, record: &ActivityRecord, launch: Option<&LaunchCall>) {
        let is_wanted = match (launch, record) {
            (Some(launch), _) => self.wants(launch),
            (
                None,
                ActivityRecord::Work(WorkRecord { start_ns: at_ns, .. })
                | ActivityRecord::Memory { at_ns, .. },
            ) => self.during_ns.contains(&at_ns.saturating_add_signed(self.clock_offset)),
            (None, ActivityRecord::Untimed { .. }) => false,
        };
        match record {
            _ if !is_wanted => {}
            ActivityRecord::Untimed { .. } => self.losses.untimed += 1,
            ActivityRecord::Work(work) => {
                self.losses.unmatched += u64::from(launch.is_none());
                if self.take_room(size_of::<WorkRun>(), 1) {
                    self.runs.push(WorkRun { work: work.clone(), launch: launch.cloned() });
                }
            }
            ActivityRecord::Memory { bytes, .. } => {
                let entry = match launch.and_then(|launch| launch.owner).map(|owner| owner.entry) {
                    Some(OwnerEntry::Known(entry)) => Some(entry),
                    _ => None,
                };
                let size = if self.memory.contains_key(&entry) { 0 } else { 2 * size_of::<(EntryId, i64)>() };
                if self.has_memory && self.take_room(size, 1) {
                    let net = self.memory.entry(entry).or_default();
                    *net = net.saturating_add(*bytes);
                }
            }
        }
    }

    /// Keeps all of a replay or none of it. Each of its spans will be an entry.
    pub(super) fn add_replay(
        &mut self,
        launch: &LaunchCall,
        records: &[WorkRecord],
        placement: &KernelPlacement,
    ) {
        let size = size_of::<GraphReplay>()
            + records.len() * size_of::<(WorkRecord, NodePlace)>()
            + placement.spans.len() * size_of::<Entry>();
        if self.wants(launch) && self.take_room(size, records.len()) {
            self.replays.push(GraphReplay {
                launch: launch.clone(),
                spans: Arc::clone(&placement.spans),
                nodes: records.iter().cloned().zip(placement.places.iter().copied()).collect(),
                has_conditional: placement.has_conditional,
            });
        }
    }

    pub(super) fn add_slow_call(&mut self, call: SlowCall) {
        if self.during_ns.contains(&call.start_ns) && self.take_room(size_of::<SlowCall>(), 1) {
            self.slow_calls.push(call);
        }
    }

    /// Once something is refused so is the rest, so that the profile is whole up to some point.
    fn take_room(&mut self, bytes: usize, records: usize) -> bool {
        let is_taken = self.losses.over_limit == 0
            && self.bytes_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok();
        if !is_taken {
            self.losses.over_limit += records as u64;
        }
        is_taken
    }
}

fn queues_work(launch: &LaunchCall) -> bool {
    matches!(launch.kind, CallKind::Launch | CallKind::Copy | CallKind::Graph)
}
