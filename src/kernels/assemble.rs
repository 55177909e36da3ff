//! Puts what a recording collected into its profile.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::collected::CollectedKernels;
use super::launch::{LaunchCall, OwnerEntry, SlowCall};
use super::notes::KernelNotes;
use super::replay;
use crate::cupti::{CallKind, WorkRecord};
use crate::model::{Device, Entry, EntryId, Identity, Track};
use crate::profile::{Activity, ActivityKind, Profile, Wait};

/// Added to CUPTI's id of a stream if the driver gave the same id to another.
const OTHER_STREAMS: u64 = 1 << 32;

/// This asks the driver for devices' names, so no lock may be held.
pub(super) fn add_to(profile: &mut Profile, collected: CollectedKernels) {
    let entries = EntryIndex::new(profile.entries(), collected.has_helpers);
    let mut tracks = KernelTracks::new(&collected, &entries);
    let mut notes = KernelNotes::new(&collected);
    let mut activities = Vec::with_capacity(collected.runs.len());
    let mut activity = |work: &WorkRecord, launch: Option<&LaunchCall>, entry| Activity {
        name: Arc::clone(&work.name),
        kind: work.kind,
        entry,
        track: tracks.of(work),
        start_ns: work.start_ns.saturating_add_signed(collected.clock_offset),
        duration_ns: work.duration_ns,
        bytes: (work.kind != ActivityKind::Kernel).then_some(work.bytes),
        launch_ns: launch.map(|launch| launch.at_ns),
        in_graph: work.node.is_some(),
    };

    for run in &collected.runs {
        let entry = run.launch.as_ref().and_then(|launch| entries.of(launch));
        let is_during_step = run.launch.as_ref().is_some_and(|launch| entries.has_latest_entry(launch));
        if entry.is_some() || is_during_step || !collected.is_scheduled {
            notes.add_run(run, entry);
            activities.push(activity(&run.work, run.launch.as_ref(), entry.map(|entry| entry.id)));
        }
    }
    let (mut graph_entries, mut in_graphs_ns) = (Vec::new(), HashMap::<EntryId, u64>::default());
    for replayed in &collected.replays {
        let parent = entries.of(&replayed.launch);
        if parent.is_none() && collected.is_scheduled && !entries.has_latest_entry(&replayed.launch) {
            continue;
        }
        notes.add_replay(replayed, parent);
        let inside = replay::entries(replayed, parent, collected.clock_offset);
        for (work, place) in &replayed.nodes {
            let entry = place.ok().flatten().map(|span| &inside[span as usize]).or(parent);
            activities.push(activity(work, Some(&replayed.launch), entry.map(|entry| entry.id)));
        }
        for entry in inside.iter().filter(|entry| entry.parent == parent.map(|parent| parent.id)) {
            if let (Some(parent), Some(gpu)) = (entry.parent, entry.timed()) {
                *in_graphs_ns.entry(parent).or_default() += gpu.total_ns;
            }
        }
        graph_entries.extend(inside);
    }

    let waits = waits(&collected, &entries);
    let mut memory = Vec::new();
    for (&entry, &bytes) in &collected.memory {
        match entry.filter(|entry| entries.by_id.contains_key(entry)) {
            Some(entry) => memory.push((entry, bytes)),
            None => notes.add_memory_elsewhere(bytes),
        }
    }
    let (lacks_kernels, notes) = (notes.lacks_kernels(), notes.finish(activities.is_empty()));

    profile.edit(|entries, coverage| {
        for entry in entries.iter_mut() {
            if let (Ok(gpu), Some(&inside_ns)) = (&mut entry.gpu, in_graphs_ns.get(&entry.id)) {
                gpu.self_ns = gpu.self_ns.saturating_sub(inside_ns);
            }
        }
        entries.extend(graph_entries);
        coverage.lacks_kernels = lacks_kernels;
        coverage.notes.extend(notes);
    });
    profile.set_activities(activities);
    profile.set_waits(waits);
    if collected.has_memory {
        profile.set_memory(memory);
    }
}

/// An asynchronous copy blocks only on pageable memory. Any other that was slow met a full queue or lost its CPU.
fn waits(collected: &CollectedKernels, entries: &EntryIndex<'_>) -> Vec<Wait> {
    let copies = collected.runs.iter().filter(|run| run.work.kind == ActivityKind::Copy);
    let pageable: HashSet<_> =
        copies.filter(|run| run.work.name.contains("Pageable")).map(|run| run.work.correlation).collect();
    let mut names: HashMap<&str, Arc<str>> = HashMap::default();
    let mut waits = Vec::new();
    for &SlowCall { call, correlation, entry, start_ns, duration_ns } in &collected.slow_calls {
        let can_block =
            call.kind != CallKind::Copy || !call.name.contains("Async") || pageable.contains(&correlation);
        if can_block && entries.by_id.contains_key(&entry) {
            let call = Arc::clone(names.entry(call.name).or_insert_with(|| call.name.into()));
            waits.push(Wait { entry, call, start_ns, duration_ns });
        }
    }
    waits
}

/// Finds the entry that a launch belongs to.
struct EntryIndex<'a> {
    by_id: HashMap<EntryId, &'a Entry>,
    /// In the order of entering. Empty unless the work of helper threads is wanted.
    by_thread: HashMap<u64, Vec<&'a Entry>>,
}

impl<'a> EntryIndex<'a> {
    fn new(entries: &'a [Entry], has_helpers: bool) -> Self {
        let mut by_thread: HashMap<_, Vec<_>> = HashMap::default();
        if has_helpers {
            for entry in entries {
                by_thread.entry(entry.thread.id).or_default().push(entry);
            }
        }
        Self { by_id: entries.iter().map(|entry| (entry.id, entry)).collect(), by_thread }
    }

    fn of(&self, launch: &LaunchCall) -> Option<&'a Entry> {
        match launch.owner?.entry {
            OwnerEntry::Counted => None,
            OwnerEntry::Known(id) => self.by_id.get(&id).copied(),
            OwnerEntry::InnermostOn(thread) => self.open_at(thread, launch.at_ns).next(),
            // An outermost entry that began before the recording or outlasted it is missing. Its children must not get
            // its work, unless they are steps.
            OwnerEntry::OutermostOn(thread) => {
                self.open_at(thread, launch.at_ns).filter(|entry| entry.is_step).last()
            }
        }
    }

    /// The entries that were open on a thread at this time, from the innermost to the outermost.
    fn open_at(&self, thread: u64, at_ns: u64) -> impl Iterator<Item = &'a Entry> {
        let entries = self.by_thread.get(&thread).map_or(&[][..], Vec::as_slice);
        let last_entered = entries[..entries.partition_point(|entry| entry.host_start_ns <= at_ns)].last();
        std::iter::successors(last_entered.copied(), |entry| self.by_id.get(&entry.parent?).copied())
            .filter(move |entry| entry.host_end_ns() >= at_ns)
    }

    /// Whether a thread with no span made this launch during one of the profile's steps, or just after it.
    fn has_latest_entry(&self, launch: &LaunchCall) -> bool {
        launch.latest_entry.is_some_and(|entry| self.by_id.contains_key(&entry))
    }
}

/// Gives a stream that entries were timed on the same track for its kernels.
struct KernelTracks {
    /// By device and CUPTI's id.
    known: HashMap<(u32, u32), Arc<Track>>,
    timed: HashSet<(u32, u64)>,
}

impl KernelTracks {
    fn new(collected: &CollectedKernels, entries: &EntryIndex<'_>) -> Self {
        let mut known = HashMap::default();
        let launches = collected.runs.iter().filter_map(|run| run.launch.as_ref());
        for launch in launches.chain(collected.replays.iter().map(|replayed| &replayed.launch)) {
            let timed_on = launch.owner.and_then(|owner| owner.timed_on);
            if let Some((ids, gpu)) = timed_on.and_then(|ids| Some((ids, entries.of(launch)?.timed()?))) {
                known.entry((gpu.track.device_index, ids.bound)).or_insert_with(|| Arc::clone(&gpu.track));
            }
        }
        let timed =
            entries.by_id.values().filter_map(|entry| entry.timed()).map(|gpu| gpu.track.key()).collect();
        Self { known, timed }
    }

    fn of(&mut self, &WorkRecord { device, stream, .. }: &WorkRecord) -> Arc<Track> {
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
