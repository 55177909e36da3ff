//! Draws profiles as one Chrome trace, from which they load again with nothing lost.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde_json::json;

use super::file::write_whole;
use super::output::{EventWriter, Point};
use super::overlap::{self, Slice};
use crate::error::Result;
use crate::profile::measure::Tree;
use crate::profile::pool::track_name;
use crate::profile::roles::Role;
use crate::profile::saved::{
    HEADER_EVENT, SavedActivity, SavedEntry, SavedGpuTime, SavedHeader, SavedLevel, SavedWait, VERSION,
};
use crate::profile::{Activity, Entry, Measure, Profile, Site, Thread, Track};

const SECONDS_PER_DAY: u64 = 86_400;
/// Tracks that are no thread are numbered from here, above Linux's thread ids.
const FIRST_MADE_UP_ID: u64 = 1 << 23;

impl Profile {
    /// Saves the profile as a timeline for Perfetto. [`Profile::load`] reads it back with nothing lost.
    ///
    /// The file appears whole or not at all. A path that ends in `.gz` is compressed, and `%p`, `%h` and `%r`
    /// in it stand for the process id, host and rank (see [`Process::expand_path`](crate::profile::Process::expand_path)).
    ///
    /// A slice that would cross another on its track goes to a track beside it, whose name starts with `+1`. That
    /// happens after crossed exits and when two threads share a stream. Past 256 such tracks, slices are drawn
    /// cut short.
    ///
    /// # The file
    ///
    /// The file is a list of events. Their timestamps are microseconds since `baseTimeNanoseconds`, the midnight (UTC) before the first
    /// entry.
    ///
    /// | Event type | Content |
    /// | --- | --- |
    /// | `X`, category `host` | An entry on its thread. `args` has its self time and fields. NaN is `{"float": "NaN"}` |
    /// | `X`, categories `gpu` and `kernel` | A timed entry, or a kernel, copy or fill, on a track for its stream |
    /// | `s` and `f`; `B` and `E` | Arrows; the launches that they start from |
    /// | `C` | The `bytes` in use in a device's memory pool |
    /// | `M`, `tracing_cuda_profile` | A process's header: `version` (1), `base_seconds`, `process`, `has_memory`, `peak_memory`, and the lists `sites`, `threads` and `tracks`. `over_limit`, `lost`, `open`, `lacks_kernels` and `notes` say what is missing |
    /// | `M`, `tracing_cuda_graph_span` | An entry inside a replayed CUDA graph |
    ///
    /// Events also have these members, which viewers ignore:
    ///
    /// | Member | Content |
    /// | --- | --- |
    /// | `entry` | `id`, `parent`, `step` and `memory_bytes`; `site` and `thread`, as positions in the header's lists; and either `gpu` or an `untimed` reason |
    /// | `entry.gpu` | `track`, `start_ns`, `total_ns` and `self_ns`. `lag_ns` has the lag at the start, the lag at the end, and their error |
    /// | `entry.waits` | Each blocking `call`, with `after_ns` since the entry began, and `duration_ns` |
    /// | `activity` | A kernel's `kind`, `track`, `entry`, `bytes`, `in_graph`, and `lag_ns` since its launch |
    /// | `duration_ns` | In `entry` or `activity`: the true duration, if the slice is drawn shorter |
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        write_whole(&self.process.expand_path(path), |out| write(&[self], out))
    }

    /// Writes what [`Profile::export_chrome_trace`] saves, uncompressed.
    pub fn write_chrome_trace(&self, out: impl Write) -> io::Result<()> {
        let mut out = io::BufWriter::new(out);
        write(&[self], &mut out)?;
        out.flush()
    }
}

pub(crate) fn write(profiles: &[&Profile], out: &mut dyn Write) -> io::Result<()> {
    // Microseconds since 1970 lose their nanoseconds in an f64. Counting from midnight keeps them, and gives
    // the files of one job the same base.
    let first_ns = profiles.iter().filter_map(|profile| first_ns(profile)).min().unwrap_or(0);
    let base_seconds = first_ns / 1_000_000_000 / SECONDS_PER_DAY * SECONDS_PER_DAY;
    let base_seconds = u32::try_from(base_seconds).unwrap_or(0);
    let base_ns = u64::from(base_seconds) * 1_000_000_000;
    write!(out, r#"{{"displayTimeUnit":"ns","baseTimeNanoseconds":{base_ns},"traceEvents":["#)?;
    let mut events = EventWriter::new(out, base_ns);
    let mut pids = HashSet::default();
    for (position, profile) in profiles.iter().enumerate() {
        // Processes on different machines can have the same id.
        let own = profile.process.pid.map(u64::from);
        events.pid = own
            .into_iter()
            .chain(FIRST_MADE_UP_ID + position as u64..)
            .find(|&id| pids.insert(id))
            .unwrap_or(0);
        let mut writer = ProfileWriter::new(profile, &mut events);
        writer.header(base_seconds, position)?;
        writer.host_slices()?;
        writer.gpu_slices()?;
        writer.activity_slices()?;
        writer.memory_counters()?;
    }
    out.write_all(b"\n]}\n")
}

fn first_ns(profile: &Profile) -> Option<u64> {
    let gpu = profile.entries.iter().filter_map(Entry::timed).map(|gpu| gpu.start_ns);
    let activities = profile.activities.iter().map(|activity| activity.start_ns);
    let levels = profile.pool.levels.iter().map(|level| level.at_ns);
    profile
        .entries
        .first()
        .map(|entry| entry.host_start_ns)
        .into_iter()
        .chain(levels)
        .chain(gpu)
        .chain(activities)
        .min()
}

#[derive(Clone, Copy, Default)]
struct HostSlice {
    tid: u64,
    shares_start: bool,
    /// The time of the launch slice that was last drawn inside it.
    launch_ns: Option<u64>,
}

struct ProfileWriter<'a, 'out> {
    profile: &'a Profile,
    events: &'a mut EventWriter<'out>,
    sites: List<'a, Site>,
    threads: List<'a, Thread>,
    tracks: List<'a, Track>,
    tree: Tree<'a>,
    /// For each entry.
    host_slices: Vec<HostSlice>,
    used_tids: HashSet<u64>,
    next_tid: u64,
}

impl<'a, 'out> ProfileWriter<'a, 'out> {
    fn new(profile: &'a Profile, events: &'a mut EventWriter<'out>) -> Self {
        let entries = profile.entries.iter();
        let timed_tracks = entries.clone().filter_map(Entry::timed).map(|gpu| &gpu.track);
        let threads = List::of(entries.clone().map(|entry| &entry.thread));
        Self {
            profile,
            events,
            sites: List::of(entries.map(|entry| &entry.site)),
            tracks: List::of(timed_tracks.chain(profile.activities.iter().map(|activity| &activity.track))),
            tree: Tree::new(profile),
            host_slices: vec![HostSlice::default(); profile.entries.len()],
            used_tids: threads.items.iter().map(|thread| thread.id).collect(),
            threads,
            next_tid: FIRST_MADE_UP_ID,
        }
    }

    fn header(&mut self, base_seconds: u32, position: usize) -> io::Result<()> {
        let Profile { coverage, process, .. } = self.profile;
        let header = SavedHeader {
            version: VERSION,
            base_seconds,
            process: process.clone(),
            over_limit: coverage.over_limit,
            lost: coverage.lost.iter().map(|(reason, count)| (reason.label().to_owned(), count)).collect(),
            open: coverage.open,
            notes: coverage.notes.clone(),
            has_memory: self.profile.memory.is_some(),
            peak_memory: self.profile.pool.peak,
            lacks_kernels: coverage.lacks_kernels,
            sites: self.sites.items.clone(),
            threads: self.threads.items.clone(),
            tracks: self.tracks.items.clone(),
        };
        self.events.metadata(HEADER_EVENT, 0, header)?;
        let rank = process.rank.map(|rank| format!("{rank}: ")).unwrap_or_default();
        self.events.metadata("process_name", 0, json!({ "name": format!("{rank}{process}") }))?;
        self.events.metadata("process_sort_index", 0, json!({ "sort_index": position }))
    }

    fn memory_counters(&mut self) -> io::Result<()> {
        for level in &self.profile.pool.levels {
            self.events.open('C', &track_name(level.device), 0, level.at_ns)?;
            self.events.member("args", SavedLevel { bytes: level.bytes })?;
            self.events.close()?;
        }
        Ok(())
    }

    /// Draws a track, and those beside it for slices that overlap. `tid` is the track's own, if it is a thread.
    fn track(
        &mut self,
        name: &str,
        tid: Option<u64>,
        mut slices: Vec<Slice>,
        mut draw: impl FnMut(&mut Self, &Slice, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        overlap::arrange(&mut slices);
        let mut tids = Vec::new();
        for slice in &slices {
            let side = slice.side;
            if side == tids.len() {
                tids.push(tid.filter(|_| side == 0).unwrap_or_else(|| self.made_up_tid()));
                let name = if side == 0 { name.to_owned() } else { format!("+{side} {name}") };
                self.events.metadata("thread_name", tids[side], json!({ "name": name }))?;
            }
            draw(self, slice, tids[side])?;
        }
        Ok(())
    }

    fn made_up_tid(&mut self) -> u64 {
        while !self.used_tids.insert(self.next_tid) {
            self.next_tid += 1;
        }
        self.next_tid
    }

    fn host_slices(&mut self) -> io::Result<()> {
        let entries = &self.profile.entries;
        // The host did not enter a span inside a graph, so that is saved in an event that viewers do not draw.
        let in_graph = |index: usize| self.profile.roles[index] == Role::InGraph;
        for (_, entry) in entries.iter().enumerate().filter(|&(index, _)| in_graph(index)) {
            self.events.open('M', "tracing_cuda_graph_span", 0, entry.host_start_ns)?;
            self.events.args(0, None, &entry.fields)?;
            self.events.member("entry", self.saved(entry, Some(entry.host_ns)))?;
            self.events.close()?;
        }
        let entered = entries.iter().enumerate().filter(|&(index, _)| !in_graph(index));
        let threads = by_track(entered.map(|(item, entry)| {
            (entry.thread.id, Slice::new(item, 0, entry.host_start_ns..entry.host_end_ns()))
        }));
        let alone = threads.len() == 1;
        for (id, slices) in threads {
            // A pool's threads have the same name, or differ only at its end.
            let name = match &entries[slices[0].item].thread.name {
                Some(name) if alone || name == "main" => name.clone(),
                name => format!("{id} {}", name.as_deref().unwrap_or("thread")),
            };
            self.track(&name, Some(id), slices, |this, slice, tid| {
                let entry = &entries[slice.item];
                this.host_slices[slice.item] =
                    HostSlice { tid, shares_start: slice.shares_start, launch_ns: None };
                this.events.open_slice("host", entry.name(), tid, slice)?;
                let time = this.tree.time(slice.item, Measure::Host).unwrap_or_default();
                this.events.args(time.self_ns, None, &entry.fields)?;
                this.events.member("entry", this.saved(entry, slice.lost_duration(entry.host_ns)))?;
                this.events.close()
            })?;
        }
        Ok(())
    }

    fn saved(&self, entry: &Entry, duration_ns: Option<u64>) -> SavedEntry<'static> {
        SavedEntry {
            id: entry.id,
            parent: entry.parent,
            step: entry.is_step,
            site: self.sites.position(&entry.site),
            thread: self.threads.position(&entry.thread),
            duration_ns,
            gpu: entry.timed().map(|gpu| SavedGpuTime {
                track: self.tracks.position(&gpu.track),
                start_ns: gpu.start_ns - self.events.base_ns,
                total_ns: gpu.total_ns,
                self_ns: gpu.self_ns,
                lag_ns: gpu.lag.map(|lag| (lag.start_ns, lag.end_ns, lag.error_ns)),
            }),
            memory_bytes: self.profile.memory_of(entry),
            untimed: entry.untimed().map(|reason| reason.label()),
            waits: (self.profile.waits_of(entry).iter())
                .map(|wait| SavedWait {
                    call: Arc::clone(&wait.call),
                    after_ns: wait.start_ns.saturating_sub(entry.host_start_ns),
                    duration_ns: wait.duration_ns,
                })
                .collect(),
        }
    }

    fn gpu_slices(&mut self) -> io::Result<()> {
        let entries = &self.profile.entries;
        let streams = by_track(entries.iter().enumerate().filter_map(|(item, entry)| {
            let gpu = entry.timed()?;
            Some((
                self.tracks.position(&gpu.track),
                Slice::new(item, entry.thread.id, gpu.start_ns..gpu.end_ns()),
            ))
        }));
        for (track, slices) in streams {
            self.track(
                &stream_name(&self.tracks.items[track], "spans"),
                None,
                slices,
                |this, slice, tid| {
                    let entry = &entries[slice.item];
                    let Some(gpu) = entry.timed() else { return Ok(()) };
                    this.events.open_slice("gpu", entry.name(), tid, slice)?;
                    this.events.args(gpu.self_ns, gpu.lag, &entry.fields)?;
                    this.events.close()?;
                    if this.profile.roles[slice.item] == Role::InGraph {
                        Ok(())
                    } else {
                        this.arrow(slice.item, entry.host_start_ns, slice, tid)
                    }
                },
            )?;
        }
        Ok(())
    }

    fn activity_slices(&mut self) -> io::Result<()> {
        let Profile { entries, activities, .. } = self.profile;
        let streams = by_track(activities.iter().enumerate().map(|(item, activity)| {
            (self.tracks.position(&activity.track), Slice::new(item, 0, activity.interval()))
        }));
        // A graph's nodes have one launch, which gets one arrow.
        let mut graph_launches = HashSet::default();
        for (track, slices) in streams {
            self.track(
                &stream_name(&self.tracks.items[track], "kernels"),
                None,
                slices,
                |this, slice, tid| {
                    let activity = &activities[slice.item];
                    let Activity { kind, entry, bytes, in_graph, launch_ns, .. } = *activity;
                    let duration_ns = slice.lost_duration(activity.duration_ns);
                    let lag_ns = launch_ns.map(|launch_ns| activity.start_ns.wrapping_sub(launch_ns) as i64);
                    this.events.open_slice("kernel", &activity.name, tid, slice)?;
                    let lag_us = lag_ns.map(|ns| ns as f64 / 1e3);
                    if bytes.is_some() || lag_us.is_some() {
                        this.events.member("args", KernelArgs { bytes, lag_us })?;
                    }
                    let saved = SavedActivity { kind, track, entry, bytes, lag_ns, in_graph, duration_ns };
                    this.events.member("activity", saved)?;
                    this.events.close()?;
                    let mut path = std::iter::successors(this.tree.launcher(slice.item), |&entry| {
                        this.tree.parent(entry)
                    });
                    let Some(launcher) = path.find(|&entry| this.profile.roles[entry] != Role::InGraph)
                    else {
                        return Ok(());
                    };
                    let launch_ns = launch_ns.unwrap_or(entries[launcher].host_start_ns);
                    if kind.is_work() && (!in_graph || graph_launches.insert(launch_ns)) {
                        this.arrow(launcher, launch_ns, slice, tid)?;
                    }
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// Draws an arrow from what `entry` launched at `launch_ns` to `work`, unless it would run backwards or end at
    /// another slice.
    fn arrow(&mut self, entry: usize, launch_ns: u64, work: &Slice, work_tid: u64) -> io::Result<()> {
        let (host, launcher) = (self.host_slices[entry], &self.profile.entries[entry]);
        if work.shares_start
            || !(launcher.host_start_ns..launcher.host_end_ns().min(work.start_ns)).contains(&launch_ns)
        {
            return Ok(());
        }
        // Perfetto draws an arrow from the end of its slice, which is often after the work has started.
        let from = Point { tid: host.tid, ns: launch_ns };
        let slice_will_do = launch_ns == launcher.host_start_ns
            && !host.shares_start
            && launcher.host_end_ns() <= work.start_ns;
        if !slice_will_do && self.host_slices[entry].launch_ns.replace(launch_ns) != Some(launch_ns) {
            self.events.launch(launcher.name(), from)?;
        }
        self.events.arrow(from, Point { tid: work_tid, ns: work.start_ns })
    }
}

#[derive(serde::Serialize)]
struct KernelArgs {
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(rename = "lag (us)", skip_serializing_if = "Option::is_none")]
    lag_us: Option<f64>,
}

fn by_track<K: Ord>(slices: impl Iterator<Item = (K, Slice)>) -> BTreeMap<K, Vec<Slice>> {
    let mut tracks: BTreeMap<K, Vec<Slice>> = BTreeMap::new();
    for (track, slice) in slices {
        tracks.entry(track).or_default().push(slice);
    }
    tracks
}

/// Viewers cut names short, so what tells tracks apart comes first.
fn stream_name(track: &Track, content: &str) -> String {
    let device =
        if track.device_name.is_empty() { String::new() } else { format!(" ({})", track.device_name) };
    format!("GPU{} s{} {content}{device}", track.device_index, track.stream_id)
}

/// The distinct values of something that entries share.
struct List<'a, T> {
    items: Vec<Arc<T>>,
    positions: HashMap<&'a T, usize>,
}

impl<'a, T: Hash + Eq> List<'a, T> {
    fn of(all: impl Iterator<Item = &'a Arc<T>>) -> Self {
        let mut list = Self { items: Vec::new(), positions: HashMap::default() };
        for item in all {
            list.positions.entry(item).or_insert_with(|| {
                list.items.push(Arc::clone(item));
                list.items.len() - 1
            });
        }
        list
    }

    fn position(&self, item: &T) -> usize {
        self.positions[item]
    }
}
