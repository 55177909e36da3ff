//! The kernels, waits and memory of one recording, within its memory limit.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::capture::CapturedSpan;
use super::inbox::{Launch, OwnerEntry, SlowCall};
use super::join::is_on_other_stream;
use super::placement::{Place, Placement};
use crate::clock;
use crate::cupti::{CallKind, Options, Record, Work};
use crate::model::{Entry, EntryId};

/// One run of a kernel, copy or fill that is not part of a graph.
#[derive(Clone, Debug)]
pub(super) struct Run {
    pub(super) work: Work,
    pub(super) launch: Option<Launch>,
}

impl Run {
    pub(super) fn is_on_other_stream(&self) -> bool {
        self.launch.as_ref().is_some_and(|launch| is_on_other_stream(&self.work, launch))
    }
}

/// One launch of a graph.
#[derive(Clone, Debug)]
pub(super) struct Replayed {
    pub(super) launch: Launch,
    pub(super) spans: Arc<Vec<CapturedSpan>>,
    pub(super) nodes: Vec<(Work, Place)>,
    pub(super) has_conditional: bool,
}

/// How many launches or records a recording lacks, by cause.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Losses {
    /// Launches that have no record yet.
    pub(super) awaited: u64,
    pub(super) untimed: u64,
    pub(super) dropped: u64,
    pub(super) over_limit: u64,
    pub(super) unmatched: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Collected {
    pub(super) id: u64,
    /// Launches between these times belong to it.
    pub(super) during_ns: RangeInclusive<u64>,
    /// From CUPTI's clock to the host's.
    pub(super) clock_offset: i64,
    /// A scheduled recording has only the work that was launched during its steps.
    pub(super) is_scheduled: bool,
    pub(super) has_memory: bool,
    pub(super) has_helpers: bool,
    /// In bytes.
    room: usize,
    /// Set once there is a call of which nobody can say how many records it gives.
    pub(super) is_open_ended: bool,
    /// Why its records cannot be trusted.
    pub(super) failure: Option<String>,
    pub(super) losses: Losses,
    pub(super) runs: Vec<Run>,
    pub(super) replays: Vec<Replayed>,
    pub(super) slow_calls: Vec<SlowCall>,
    /// Allocated less freed.
    pub(super) memory: HashMap<Option<EntryId>, i64>,
}

impl Collected {
    /// Takes what is launched from now on, in up to `room` bytes.
    pub(super) fn new(options: &Options, room: usize, is_scheduled: bool, clock_offset: i64) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            during_ns: clock::now()..=u64::MAX,
            clock_offset,
            is_scheduled,
            has_memory: options.memory,
            has_helpers: options.helper_threads,
            room,
            is_open_ended: false,
            failure: None,
            losses: Losses::default(),
            runs: Vec::new(),
            replays: Vec::new(),
            slow_calls: Vec::new(),
            memory: HashMap::default(),
        }
    }

    fn wants(&self, launch: &Launch) -> bool {
        let is_in_known_entry = launch.owner.is_some_and(|owner| matches!(owner.entry, OwnerEntry::Known(_)));
        self.during_ns.contains(&launch.at_ns)
            && (self.has_memory || queues_work(launch))
            && (!self.is_scheduled || is_in_known_entry || launch.latest_entry.is_some())
    }

    pub(super) fn expect(&mut self, launch: &Launch) {
        if self.wants(launch) {
            self.losses.awaited += u64::from(queues_work(launch));
            self.is_open_ended |= !matches!(launch.kind, CallKind::Launch | CallKind::Copy);
        }
    }

    pub(super) fn stop_expecting(&mut self, launch: &Launch) {
        if self.wants(launch) && queues_work(launch) {
            self.losses.awaited = self.losses.awaited.saturating_sub(1);
        }
    }

    pub(super) fn add(&mut self, record: &Record, launch: Option<&Launch>) {
        let is_wanted = match (launch, record) {
            (Some(launch), _) => self.wants(launch),
            (None, Record::Work(Work { start_ns: at_ns, .. }) | Record::Memory { at_ns, .. }) => {
                self.during_ns.contains(&at_ns.saturating_add_signed(self.clock_offset))
            }
            (None, Record::Untimed { .. }) => false,
        };
        match record {
            _ if !is_wanted => {}
            Record::Untimed { .. } => self.losses.untimed += 1,
            Record::Work(work) => {
                self.losses.unmatched += u64::from(launch.is_none());
                if self.take_room(size_of::<Run>(), 1) {
                    self.runs.push(Run { work: work.clone(), launch: launch.cloned() });
                }
            }
            Record::Memory { bytes, .. } => {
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
    pub(super) fn add_replay(&mut self, launch: &Launch, records: &[Work], placement: &Placement) {
        let size = size_of::<Replayed>()
            + records.len() * size_of::<(Work, Place)>()
            + placement.spans.len() * size_of::<Entry>();
        if self.wants(launch) && self.take_room(size, records.len()) {
            self.replays.push(Replayed {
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
        let left = self.room.checked_sub(bytes);
        self.room = left.unwrap_or(0);
        if left.is_none() {
            self.losses.over_limit += records as u64;
        }
        left.is_some()
    }
}

fn queues_work(launch: &Launch) -> bool {
    matches!(launch.kind, CallKind::Launch | CallKind::Copy | CallKind::Graph)
}
