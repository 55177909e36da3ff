//! Writes profiles as one Chrome trace.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hash;
use std::io::{self, Write};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use serde_json::json;

use super::lanes::{self, Slice};
use super::saved::{Args, HEADER_EVENT, Header, SavedActivity, SavedEntry, SavedGpuTime, SavedWait, VERSION};
use crate::profile::measure::Tree;
use crate::profile::{Activity, Entry, Profile, Site, Thread, Track};

const SECONDS_PER_DAY: u64 = 86_400;
/// Tracks that are no thread are numbered from here, above Linux's thread ids.
const FIRST_MADE_UP_ID: u64 = 1 << 23;

pub(crate) fn write(profiles: &[&Profile], out: &mut dyn Write) -> io::Result<()> {
    // Microseconds since 1970 lose their nanoseconds in an f64. Counting from midnight keeps them, and gives
    // the files of one job the same base.
    let first_ns = profiles.iter().filter_map(|profile| first_ns(profile)).min().unwrap_or(0);
    let base_seconds = first_ns / 1_000_000_000 / SECONDS_PER_DAY * SECONDS_PER_DAY;
    let base_seconds = u32::try_from(base_seconds).unwrap_or(0);
    let base_ns = u64::from(base_seconds) * 1_000_000_000;
    write!(out, r#"{{"displayTimeUnit":"ns","baseTimeNanoseconds":{base_ns},"traceEvents":["#)?;
    let mut events = Events { out, base_ns, pid: 0, separator: "\n", arrows: 0 };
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
    }
    out.write_all(b"\n]}\n")
}

fn first_ns(profile: &Profile) -> Option<u64> {
    let gpu = profile.entries.iter().filter_map(Entry::timed).map(|gpu| gpu.start_ns);
    let activities = profile.activities.iter().map(|activity| activity.start_ns);
    profile.entries.first().map(|entry| entry.host_start_ns).into_iter().chain(gpu).chain(activities).min()
}

/// The array of events.
struct Events<'a> {
    out: &'a mut dyn Write,
    base_ns: u64,
    pid: u64,
    separator: &'static str,
    arrows: u64,
}

impl Events<'_> {
    /// Writes an event's first members. The caller closes it.
    fn open(&mut self, phase: char, name: &str, tid: u64, at_ns: u64) -> io::Result<()> {
        let (separator, pid) = (std::mem::replace(&mut self.separator, ",\n"), self.pid);
        let ts = Micros(at_ns - self.base_ns);
        write!(self.out, r#"{separator}{{"ph":"{phase}","pid":{pid},"tid":{tid},"ts":{ts}"#)?;
        self.member("name", name)
    }

    fn member(&mut self, key: &str, value: impl Serialize) -> io::Result<()> {
        write!(self.out, r#","{key}":"#)?;
        Ok(serde_json::to_writer(&mut *self.out, &value)?)
    }

    fn close(&mut self) -> io::Result<()> {
        self.out.write_all(b"}")
    }

    fn metadata(&mut self, name: &str, tid: u64, args: impl Serialize) -> io::Result<()> {
        self.open('M', name, tid, self.base_ns)?;
        self.member("args", args)?;
        self.close()
    }

    fn open_slice(&mut self, category: &str, name: &str, tid: u64, slice: &Slice) -> io::Result<()> {
        self.open('X', name, tid, slice.start_ns)?;
        write!(self.out, r#","dur":{},"cat":"{category}""#, Micros(slice.end_ns - slice.start_ns))
    }

    /// Each end is a track and a time.
    fn arrow(&mut self, from: (u64, u64), to: (u64, u64)) -> io::Result<()> {
        self.arrows += 1;
        self.open('s', "gpu", from.0, from.1)?;
        write!(self.out, r#","cat":"flow","id":{}}}"#, self.arrows)?;
        self.open('f', "gpu", to.0, to.1)?;
        write!(self.out, r#","cat":"flow","id":{},"bp":"e"}}"#, self.arrows)
    }
}

struct ProfileWriter<'a, 'out> {
    profile: &'a Profile,
    events: &'a mut Events<'out>,
    sites: List<'a, Site>,
    threads: List<'a, Thread>,
    tracks: List<'a, Track>,
    /// The track that each entry's host slice went to.
    host_tids: Vec<u64>,
    used_tids: HashSet<u64>,
    next_tid: u64,
}

impl<'a, 'out> ProfileWriter<'a, 'out> {
    fn new(profile: &'a Profile, events: &'a mut Events<'out>) -> Self {
        let entries = profile.entries.iter();
        let timed_tracks = entries.clone().filter_map(Entry::timed).map(|gpu| &gpu.track);
        let threads = List::of(entries.clone().map(|entry| &entry.thread));
        Self {
            profile,
            events,
            sites: List::of(entries.map(|entry| &entry.site)),
            tracks: List::of(timed_tracks.chain(profile.activities.iter().map(|activity| &activity.track))),
            host_tids: vec![0; profile.entries.len()],
            used_tids: threads.items.iter().map(|thread| thread.id).collect(),
            threads,
            next_tid: FIRST_MADE_UP_ID,
        }
    }

    fn header(&mut self, base_seconds: u32, position: usize) -> io::Result<()> {
        let Profile { coverage, process, .. } = self.profile;
        let header = Header {
            version: VERSION,
            base_seconds,
            process: process.clone(),
            over_limit: coverage.over_limit,
            lost: coverage.lost.iter().map(|(reason, count)| (reason.label().to_owned(), count)).collect(),
            open: coverage.open,
            notes: coverage.notes.clone(),
            has_memory: self.profile.memory.is_some(),
            lacks_kernels: coverage.lacks_kernels,
            sites: self.sites.items.clone(),
            threads: self.threads.items.clone(),
            tracks: self.tracks.items.clone(),
        };
        self.events.metadata(HEADER_EVENT, 0, header)?;
        self.events.metadata("process_name", 0, json!({ "name": process.to_string() }))?;
        self.events.metadata("process_sort_index", 0, json!({ "sort_index": position }))
    }

    /// Draws a track, naming each lane as it is first used. `tid` is the first lane's, if that is a thread.
    fn track(
        &mut self,
        name: &str,
        tid: Option<u64>,
        slices: Vec<Slice>,
        mut draw: impl FnMut(&mut Self, &Slice, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut tids = Vec::new();
        lanes::assign(slices, |slice, lane| {
            if lane == tids.len() {
                tids.push(tid.filter(|_| lane == 0).unwrap_or_else(|| self.made_up_tid()));
                let name = if lane == 0 { name.to_owned() } else { format!("{name}, overlap {lane}") };
                self.events.metadata("thread_name", tids[lane], json!({ "name": name }))?;
            }
            draw(self, slice, tids[lane])
        })
    }

    fn made_up_tid(&mut self) -> u64 {
        while !self.used_tids.insert(self.next_tid) {
            self.next_tid += 1;
        }
        self.next_tid
    }

    fn host_slices(&mut self) -> io::Result<()> {
        let entries = &self.profile.entries;
        let threads = by_track(entries.iter().enumerate().map(|(item, entry)| {
            (
                entry.thread.id,
                Slice { item, owner: 0, start_ns: entry.host_start_ns, end_ns: entry.host_end_ns() },
            )
        }));
        for (id, slices) in threads {
            let name = entries[slices[0].item].thread.name.clone().unwrap_or_else(|| format!("thread {id}"));
            self.track(&name, Some(id), slices, |this, slice, tid| {
                let entry = &entries[slice.item];
                this.host_tids[slice.item] = tid;
                this.events.open_slice("host", entry.name(), tid, slice)?;
                this.events.member("args", Args(&entry.fields))?;
                this.events.member("entry", this.saved(entry, slice))?;
                this.events.close()
            })?;
        }
        Ok(())
    }

    fn saved(&self, entry: &Entry, drawn: &Slice) -> SavedEntry<'static> {
        SavedEntry {
            id: entry.id,
            parent: entry.parent,
            step: entry.is_step,
            site: self.sites.position(&entry.site),
            thread: self.threads.position(&entry.thread),
            duration_ns: drawn.lost_duration(entry.host_ns),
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
            let slice = Slice { item, owner: entry.thread.id, start_ns: gpu.start_ns, end_ns: gpu.end_ns() };
            Some((self.tracks.position(&gpu.track), slice))
        }));
        for (track, slices) in streams {
            self.track(&track_name(&self.tracks.items[track]), None, slices, |this, slice, tid| {
                let entry = &entries[slice.item];
                this.events.open_slice("gpu", entry.name(), tid, slice)?;
                this.events.member("args", Args(&entry.fields))?;
                this.events.close()?;
                this.events.arrow((this.host_tids[slice.item], entry.host_start_ns), (tid, slice.start_ns))
            })?;
        }
        Ok(())
    }

    fn activity_slices(&mut self) -> io::Result<()> {
        let Profile { entries, activities, .. } = self.profile;
        if activities.is_empty() {
            return Ok(());
        }
        let tree = Tree::new(self.profile);
        let streams = by_track(activities.iter().enumerate().map(|(item, activity)| {
            let end_ns = activity.start_ns.saturating_add(activity.duration_ns);
            (
                self.tracks.position(&activity.track),
                Slice { item, owner: 0, start_ns: activity.start_ns, end_ns },
            )
        }));
        for (track, slices) in streams {
            let name = format!("{}, kernels", track_name(&self.tracks.items[track]));
            self.track(&name, None, slices, |this, slice, tid| {
                let activity = &activities[slice.item];
                let duration_ns = slice.lost_duration(activity.duration_ns);
                this.events.open_slice("kernel", &activity.name, tid, slice)?;
                let Activity { kind, entry, bytes, in_graph, .. } = *activity;
                if let Some(bytes) = bytes {
                    this.events.member("args", json!({ "bytes": bytes }))?;
                }
                let lag_ns =
                    activity.launch_ns.map(|launch_ns| activity.start_ns.wrapping_sub(launch_ns) as i64);
                this.events.member(
                    "activity",
                    SavedActivity { kind, track, entry, bytes, lag_ns, in_graph, duration_ns },
                )?;
                this.events.close()?;
                let Some(entry) = tree.launcher(slice.item) else { return Ok(()) };
                this.events
                    .arrow((this.host_tids[entry], entries[entry].host_start_ns), (tid, slice.start_ns))
            })?;
        }
        Ok(())
    }
}

fn by_track<K: Ord>(slices: impl Iterator<Item = (K, Slice)>) -> BTreeMap<K, Vec<Slice>> {
    let mut tracks: BTreeMap<K, Vec<Slice>> = BTreeMap::new();
    slices.for_each(|(track, slice)| tracks.entry(track).or_default().push(slice));
    tracks
}

fn track_name(track: &Track) -> String {
    let device =
        if track.device_name.is_empty() { String::new() } else { format!(" ({})", track.device_name) };
    format!("GPU {}{device} stream {}", track.device_index, track.stream_id)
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

/// Nanoseconds, written exactly as microseconds.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
