//! Rebuilds a profile that this crate saved.

use std::sync::Arc;

use serde::Deserialize;

use super::event::{FieldCache, TraceEvent};
use crate::profile::pool::{PoolHistory, PoolLevel, device_of_track};
use crate::profile::read::source::push;
use crate::profile::saved::{SavedActivity, SavedEntry, SavedGpuTime, SavedHeader, SavedLevel, VERSION};
use crate::profile::{
    Activity, Coverage, Entry, EntryId, GpuTime, Lag, Profile, Untimed, UntimedCounts, Wait,
};

pub(super) struct Restorer {
    header: SavedHeader,
    lost: UntimedCounts,
    entries: Vec<Entry>,
    activities: Vec<Activity>,
    waits: Vec<Wait>,
    memory: Vec<(EntryId, i64)>,
    levels: Vec<PoolLevel>,
    kernel_names: foldhash::HashSet<Arc<str>>,
    fields: FieldCache,
}

impl Restorer {
    pub(super) fn new(header_event: &TraceEvent<'_>) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let Versioned { version } = header_event.args.parse("args")?;
        if version != u64::from(VERSION) {
            return Err(format!(
                "the profile has format version {version}, and this release of tracing-cuda reads {VERSION}"
            ));
        }
        let header: SavedHeader = header_event.args.parse("args")?;
        let mut lost = UntimedCounts::default();
        for (label, &count) in &header.lost {
            lost.add(reason(label), count.min(u64::MAX - lost.total()));
        }
        let (entries, activities, waits, memory, levels, kernel_names, fields) = Default::default();
        Ok(Self { header, lost, entries, activities, waits, memory, levels, kernel_names, fields })
    }

    /// Events with no entry, activity or memory level are there for viewers.
    pub(super) fn take(&mut self, event: &TraceEvent<'_>) -> Result<(), String> {
        if let Some(saved) = event.entry.present() {
            let saved = saved.parse("entry")?;
            let entry = self.entry(event, &saved)?;
            self.memory.extend(saved.memory_bytes.map(|bytes| (entry.id, bytes)));
            self.waits.extend(saved.waits.into_iter().map(|wait| Wait {
                entry: entry.id,
                call: wait.call,
                start_ns: entry.host_start_ns.saturating_add(wait.after_ns),
                duration_ns: wait.duration_ns,
            }));
            push(&mut self.entries, entry)?;
        } else if let Some(saved) = event.activity.present() {
            let activity = self.activity(event, &saved.parse("activity")?)?;
            push(&mut self.activities, activity)?;
        } else if event.ph.unquoted() == b"C"
            && let Some(device) = device_of_track(&event.name.text())
        {
            let SavedLevel { bytes } = event.args.parse("args")?;
            let at_ns = self.unix_ns(event.start_ns()?)?;
            push(&mut self.levels, PoolLevel { at_ns, device, bytes })?;
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Profile {
        let SavedHeader { process, over_limit, open, notes, has_memory, peak_memory, lacks_kernels, .. } =
            self.header;
        let coverage = Coverage { over_limit, lost: self.lost, open, lacks_kernels, notes };
        let mut profile = Profile::new(self.entries, coverage, process);
        profile.set_activities(self.activities);
        profile.set_waits(self.waits);
        profile.pool = PoolHistory { levels: self.levels, peak: peak_memory };
        if has_memory {
            profile.set_memory(self.memory);
        }
        profile
    }

    fn entry(&mut self, event: &TraceEvent<'_>, saved: &SavedEntry<'_>) -> Result<Entry, String> {
        Ok(Entry {
            id: saved.id,
            parent: saved.parent,
            is_step: saved.step,
            site: listed(&self.header.sites, saved.site, "site")?,
            thread: listed(&self.header.threads, saved.thread, "thread")?,
            fields: event.fields(&mut self.fields)?,
            host_start_ns: self.unix_ns(event.start_ns()?)?,
            host_ns: saved.duration_ns.map_or_else(|| event.duration_ns(), Ok)?,
            gpu: match (&saved.gpu, saved.untimed) {
                (Some(gpu), None) => Ok(self.gpu_time(gpu)?),
                (None, Some(label)) => Err(reason(label)),
                _ => return Err("an entry needs either `gpu` or `untimed`".to_owned()),
            },
        })
    }

    fn gpu_time(&self, saved: &SavedGpuTime) -> Result<GpuTime, String> {
        Ok(GpuTime {
            track: listed(&self.header.tracks, saved.track, "track")?,
            start_ns: self.unix_ns(saved.start_ns)?,
            total_ns: saved.total_ns,
            self_ns: saved.self_ns,
            lag: saved.lag_ns.map(|(start_ns, end_ns, error_ns)| Lag { start_ns, end_ns, error_ns }),
        })
    }

    fn activity(&mut self, event: &TraceEvent<'_>, saved: &SavedActivity) -> Result<Activity, String> {
        let name = event.name.text();
        let name = self.kernel_names.get(&*name).cloned().unwrap_or_else(|| {
            let name = Arc::from(name);
            self.kernel_names.insert(Arc::clone(&name));
            name
        });
        let start_ns = self.unix_ns(event.start_ns()?)?;
        Ok(Activity {
            name,
            kind: saved.kind,
            entry: saved.entry,
            bytes: saved.bytes,
            in_graph: saved.in_graph,
            track: listed(&self.header.tracks, saved.track, "track")?,
            start_ns,
            launch_ns: saved.lag_ns.and_then(|lag_ns| start_ns.checked_add_signed(lag_ns.checked_neg()?)),
            duration_ns: saved.duration_ns.map_or_else(|| event.duration_ns(), Ok)?,
        })
    }

    fn unix_ns(&self, since_base: impl Into<i128>) -> Result<u64, String> {
        let unix_ns = i128::from(self.header.base_seconds) * 1_000_000_000 + since_base.into();
        let in_range = u64::try_from(unix_ns).ok().filter(|&ns| ns <= i64::MAX as u64);
        in_range.ok_or_else(|| "the event's time is out of range".to_owned())
    }
}

fn listed<T>(list: &[Arc<T>], position: usize, what: &str) -> Result<Arc<T>, String> {
    list.get(position).cloned().ok_or_else(|| format!("the profile's header has no {what} {position}"))
}

/// A later release may add reasons without changing the format's version.
fn reason(label: &str) -> Untimed {
    Untimed::from_label(label).unwrap_or(Untimed::Unknown)
}
