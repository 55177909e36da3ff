//! The kernels and memory of one recording, and how they get into its profile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::{HashMap, HashSet};

use super::inbox::{Call, Launch};
use super::join::has_strayed;
use super::record::{Record, Work};
use crate::cuda::Identity;
use crate::profile::format::format_memory;
use crate::profile::{Activity, ActivityKind, Entry, EntryId, Track};
use crate::{Device, Profile, clock};

/// The most span names that a note lists.
const MAX_NAMES: usize = 5;
/// Added to CUPTI's id of a stream if the driver gave the same id to another.
const OTHER_STREAMS: u64 = 1 << 32;

#[derive(Clone, Debug)]
struct Run {
    work: Work,
    entry: Option<EntryId>,
    /// CUPTI's id of the stream that the entry is timed on.
    timed_on: Option<u32>,
    has_strayed: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Harvest {
    pub(super) id: u64,
    /// Launches between these times belong to it.
    from_ns: u64,
    pub(super) until_ns: u64,
    /// From CUPTI's clock to the host's.
    clock_offset: i64,
    /// A scheduled recording has only the work of its own entries.
    is_scheduled: bool,
    has_memory: bool,
    /// In bytes.
    room: usize,
    /// Launches that have no record yet.
    pub(super) awaited: u64,
    /// Set once there is a call of which nobody can say how many records it gives.
    pub(super) is_open_ended: bool,
    pub(super) dropped: u64,
    untimed: u64,
    over_limit: u64,
    unmatched: u64,
    runs: Vec<Run>,
    /// Allocated less freed.
    memory: HashMap<Option<EntryId>, i64>,
}

impl Harvest {
    /// Takes what is launched from now on, in up to `room` bytes.
    pub(super) fn new(room: usize, is_scheduled: bool, has_memory: bool, clock_offset: i64) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, from_ns, until_ns) = (NEXT_ID.fetch_add(1, Relaxed), clock::now(), u64::MAX);
        Self { id, from_ns, until_ns, clock_offset, is_scheduled, has_memory, room, ..Self::default() }
    }

    /// One that takes nothing.
    pub(super) fn spent(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    fn wants(&self, launch: &Launch) -> bool {
        (self.from_ns..=self.until_ns).contains(&launch.at_ns)
            && (self.has_memory || launch.call != Call::Memory)
            && (!self.is_scheduled || launch.scope.is_some_and(|scope| scope.entry.is_some()))
    }

    pub(super) fn expect(&mut self, launch: &Launch) {
        if self.wants(launch) {
            self.awaited += u64::from(launch.call != Call::Memory);
            self.is_open_ended |= launch.call != Call::Work;
        }
    }

    pub(super) fn stop_expecting(&mut self, launch: &Launch) {
        self.awaited =
            self.awaited.saturating_sub(u64::from(self.wants(launch) && launch.call != Call::Memory));
    }

    pub(super) fn add(&mut self, record: &Record, launch: Option<&Launch>) {
        let is_wanted = match (launch, record) {
            (Some(launch), _) => self.wants(launch),
            (None, Record::Work(Work { start_ns: at_ns, .. }) | Record::Memory { at_ns, .. }) => {
                (self.from_ns..=self.until_ns).contains(&at_ns.saturating_add_signed(self.clock_offset))
            }
            (None, Record::Untimed { .. }) => false,
        };
        let scope = launch.and_then(|launch| launch.scope);
        let entry = scope.and_then(|scope| scope.entry);
        match record {
            _ if !is_wanted => {}
            Record::Untimed { .. } => self.untimed += 1,
            Record::Work(work) => {
                self.unmatched += u64::from(launch.is_none());
                if self.take_room(size_of::<Run>()) {
                    let has_strayed = launch.is_some_and(|launch| has_strayed(work, launch));
                    let timed_on = scope.and_then(|scope| scope.stream);
                    self.runs.push(Run { work: work.clone(), entry, timed_on, has_strayed });
                }
            }
            Record::Memory { bytes, .. } => {
                let size = if self.memory.contains_key(&entry) { 0 } else { 2 * size_of::<(EntryId, i64)>() };
                if self.has_memory && self.take_room(size) {
                    let net = self.memory.entry(entry).or_default();
                    *net = net.saturating_add(*bytes);
                }
            }
        }
    }

    fn take_room(&mut self, bytes: usize) -> bool {
        let left = self.room.checked_sub(bytes);
        self.room = left.unwrap_or(0);
        self.over_limit += u64::from(left.is_none());
        left.is_some()
    }

    /// This asks the driver for devices' names, so no lock may be held.
    pub(super) fn add_to(mut self, profile: &mut Profile) {
        let entries: HashMap<_, _> = profile.entries().iter().map(|entry| (entry.id, entry)).collect();
        let entry_of = |run: &Run| entries.get(&run.entry?).copied();
        if self.is_scheduled {
            self.runs.retain(|run| entry_of(run).is_some());
        }
        let (memory, elsewhere): (Vec<_>, Vec<_>) = self
            .memory
            .drain()
            .partition(|(entry, _)| entry.is_some_and(|entry| entries.contains_key(&entry)));
        let elsewhere = elsewhere.iter().fold(0i64, |sum, (_, bytes)| sum.saturating_add(*bytes));

        let mut notes = self.losses();
        notes.extend(strays(self.runs.iter().filter_map(|run| Some((run, entry_of(run)?)))));
        if elsewhere != 0 && !self.is_scheduled {
            notes.push(format!(
                "CUDA memory allocated less freed outside these spans: {}.",
                format_memory(elsewhere)
            ));
        }

        let mut tracks = Tracks::new(profile, self.runs.iter().filter_map(|run| Some((run, entry_of(run)?))));
        let activities = self.runs.into_iter().map(|Run { work, entry, .. }| Activity {
            track: tracks.of(&work),
            name: work.name,
            kind: work.kind,
            entry,
            start_ns: work.start_ns.saturating_add_signed(self.clock_offset),
            duration_ns: work.duration_ns,
            bytes: (work.kind != ActivityKind::Kernel).then_some(work.bytes),
            launch_ns: None,
            in_graph: false,
        });
        profile.set_activities(activities.collect());
        if self.has_memory {
            profile.set_memory(memory.into_iter().filter_map(|(entry, bytes)| Some((entry?, bytes))));
        }
        notes.into_iter().for_each(|note| profile.add_note(note));
    }

    fn losses(&self) -> Vec<String> {
        let losses = [
            (
                self.awaited,
                "Launches without a kernel record",
                "not finished yet, failed, or captured into a graph",
            ),
            (
                self.untimed,
                "Kernel records without a time",
                "not finished at the deadline, or not timed by CUPTI",
            ),
            (self.dropped, "Kernel records dropped", "CUPTI or the worker had no room for them"),
            (self.over_limit, "Kernel records dropped", "the recording had reached its memory limit"),
            (self.unmatched, "Kernel records of no known launch", "they are tied to no span"),
        ];
        let losses = losses.into_iter().filter(|(count, ..)| *count > 0);
        let mut notes: Vec<_> =
            losses.map(|(count, what, why)| format!("{what}: {count} ({why}).")).collect();
        if notes.is_empty() && self.runs.is_empty() {
            notes.push("CUPTI was on, and saw no kernel, copy or fill.".into());
        }
        notes
    }
}

/// Names the spans whose kernels their events could not see.
fn strays<'a>(runs: impl Iterator<Item = (&'a Run, &'a Entry)>) -> Option<String> {
    let mut spans: BTreeMap<&str, (u64, u64)> = BTreeMap::new();
    for (run, entry) in runs.filter(|(run, _)| run.work.kind == ActivityKind::Kernel) {
        let (strayed, all) = spans.entry(entry.name()).or_default();
        (*strayed, *all) = (*strayed + u64::from(run.has_strayed), *all + 1);
    }
    let mut spans: Vec<_> = spans.into_iter().filter(|(_, (strayed, _))| *strayed > 0).collect();
    spans.sort_by_key(|(_, (strayed, _))| std::cmp::Reverse(*strayed));
    let mut names: Vec<_> = spans
        .iter()
        .take(MAX_NAMES)
        .map(|(name, (strayed, all))| format!("{name} ({strayed} of {all})"))
        .collect();
    names.extend((spans.len() > MAX_NAMES).then(|| format!("{} more spans", spans.len() - MAX_NAMES)));
    (!names.is_empty()).then(|| {
        format!(
            "Kernels ran on another stream than the bound one, so GPU time can miss them: {}. Bind the stream that \
             they are launched on.",
            names.join(", ")
        )
    })
}

/// Gives a stream that entries were timed on the same track for its kernels.
struct Tracks {
    /// By device and CUPTI's id.
    known: HashMap<(u32, u32), Arc<Track>>,
    timed: HashSet<(u32, u64)>,
}

impl Tracks {
    fn new<'a>(profile: &Profile, runs: impl Iterator<Item = (&'a Run, &'a Entry)>) -> Self {
        let mut known = HashMap::default();
        for (id, gpu) in runs.filter_map(|(run, entry)| run.timed_on.zip(entry.timed())) {
            known.entry((gpu.track.device_index, id)).or_insert_with(|| Arc::clone(&gpu.track));
        }
        let timed = profile.entries().iter().filter_map(Entry::timed).map(|gpu| gpu.track.key()).collect();
        Self { known, timed }
    }

    fn of(&mut self, &Work { device, stream, .. }: &Work) -> Arc<Track> {
        let track = self.known.entry((device, stream)).or_insert_with(|| {
            let identity = Identity::of(Device::new(device)).ok();
            let is_taken = self.timed.contains(&(device, stream.into()));
            Arc::new(Track {
                stream_id: u64::from(stream) + if is_taken { OTHER_STREAMS } else { 0 },
                device_index: device,
                device_name: identity.map(|identity| identity.name.clone()).unwrap_or_default(),
                device_id: identity.map(|identity| identity.uuid.clone()).unwrap_or_default(),
            })
        });
        Arc::clone(track)
    }
}
