//! From `record()` to a profile.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use crate::error::{Error, Result};
#[cfg(feature = "cupti")]
use crate::kernels::KernelRecording;
use crate::profile::{Coverage, Entry, Untimed, UntimedCounts};
use crate::sink::{Collector, CollectorId};
use crate::worker::Tracker;
use crate::{Handle, Profile, Schedule, clock, cuda, status};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(5);

/// What a recording keeps, for [`Handle::record_with`]. The default is every entry, as in [`Handle::record`].
///
/// ```
/// use tracing_cuda::{RecordOptions, Schedule};
///
/// let (layer, gpu) = tracing_cuda::builder().build();
/// let options = RecordOptions::new().schedule(Schedule::new(10, 2, 5));
/// # #[cfg(feature = "cupti")]
/// let options = options.kernels(tracing_cuda::cupti::Options::new());
/// let recording = gpu.record_with(options)?;
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RecordOptions {
    schedule: Option<Schedule>,
    #[cfg(feature = "cupti")]
    kernels: Option<crate::cupti::Options>,
}

impl RecordOptions {
    /// Every entry, and kernels only if the builder keeps CUPTI on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps only the steps that `schedule` picks.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.schedule = Some(schedule);
        self
    }

    /// Adds the kernels, copies and fills of each entry, from CUPTI. If that cannot be used, the footer says why.
    ///
    /// Starting then waits for CUPTI to attach: about 25 ms, and up to a second if the GPU has work queued. With a
    /// schedule, CUPTI is on from the start until the last active step has ended.
    #[cfg(feature = "cupti")]
    pub fn kernels(mut self, options: crate::cupti::Options) -> Self {
        self.kernels = Some(options);
        self
    }
}

/// A recording in progress. Dropping it discards what it has kept.
#[derive(Debug)]
#[must_use = "a recording ends when it is dropped"]
pub struct Recording {
    handle: Handle,
    id: CollectorId,
    is_scheduled: bool,
    is_running: bool,
    lost_before: UntimedCounts,
    #[cfg(feature = "cupti")]
    kernels: Option<KernelRecording>,
}

impl Recording {
    /// Starts one that keeps every entry. `options` has no schedule.
    pub(crate) fn start(handle: &Handle, options: &RecordOptions) -> Self {
        let mut recording = Self::new(handle, options);
        recording.begin(None);
        recording
    }

    pub(crate) fn try_start(handle: &Handle, options: &RecordOptions) -> Result<Self> {
        let is_taken = || Error::invalid_input("another scheduled recording is running: finish it first");
        match options.schedule {
            None => Ok(Self::start(handle, options)),
            Some(schedule) if schedule.active == 0 => {
                Err(Error::invalid_input("a schedule needs at least one active step"))
            }
            // Checked here too, so that a refused recording does not attach CUPTI.
            Some(_) if handle.shared().schedule.is_running() => Err(is_taken()),
            Some(schedule) => {
                let mut recording = Self::new(handle, options);
                recording.begin(Some(schedule));
                if recording.is_running { Ok(recording) } else { Err(is_taken()) }
            }
        }
    }

    /// CUPTI starts here, so that no entry is without its kernels, and outside the tracker's lock, since it is slow.
    fn new(handle: &Handle, options: &RecordOptions) -> Self {
        let (shared, is_scheduled) = (handle.shared(), options.schedule.is_some());
        #[cfg(feature = "cupti")]
        let kernels = {
            let always_on = shared.settings.kernels.as_ref().filter(|options| !options.sampled);
            let limit = shared.settings.recording_limit;
            let start = |options| KernelRecording::start(&shared.cupti, options, limit, is_scheduled);
            options.kernels.as_ref().or(always_on).map(start)
        };
        Self {
            handle: handle.clone(),
            id: CollectorId::new(),
            is_scheduled,
            is_running: false,
            lost_before: shared.lost.read(),
            #[cfg(feature = "cupti")]
            kernels,
        }
    }

    /// Does nothing if it has a schedule and another is running.
    fn begin(&mut self, schedule: Option<Schedule>) {
        let shared = self.handle.shared();
        // The tracker's lock makes the check and the start one step.
        let mut tracker = self.handle.worker().tracker();
        if schedule.is_some() && shared.schedule.is_running() {
            return;
        }
        // The next entry must not take its time from an event that precedes the recording.
        cuda::note_barrier();
        let collector =
            Collector::new(self.id, self.is_scheduled, clock::now(), shared.settings.recording_limit);
        if let Some(tracker) = &mut tracker {
            tracker.collectors().push(collector);
        }
        match schedule {
            Some(schedule) => shared.schedule.start(schedule),
            None => _ = shared.recordings.fetch_add(1, Relaxed),
        }
        self.is_running = true;
    }

    /// Whether a [scheduled](Handle::record_on_schedule) recording has seen all its steps exit.
    pub fn is_complete(&self) -> bool {
        let has_open_entries =
            |tracker: &Tracker| tracker.collector(self.id).is_some_and(|c| tracker.open_for(c) > 0);
        self.is_scheduled
            && self.handle.shared().schedule.is_over()
            && !self.handle.worker().tracker().is_some_and(|tracker| has_open_entries(&tracker))
    }

    /// What has been recorded so far, without waiting. Entries that the GPU has not finished are pending.
    pub fn snapshot(&self) -> Profile {
        let seen = self.handle.worker().tracker().and_then(|tracker| {
            let collector = tracker.collector(self.id)?;
            Some((
                collector.clone(),
                tracker.pending_for(collector).cloned().collect(),
                tracker.open_for(collector),
            ))
        });
        self.profile(seen, Duration::ZERO)
    }

    /// Ends the recording, and waits up to 5 seconds for the GPU to finish its entries.
    pub fn finish(self) -> Profile {
        self.finish_within(DEFAULT_DEADLINE)
    }

    /// Ends the recording, and waits up to `timeout` for the GPU to finish its entries. It waits for no other
    /// work. Entries still unfinished then are in the profile as pending, with their host times.
    pub fn finish_within(mut self, timeout: Duration) -> Profile {
        let start = Instant::now();
        self.stop();
        let worker = self.handle.worker();
        let open = worker.tracker().and_then(|mut tracker| {
            tracker.collectors().iter_mut().find(|collector| collector.id == self.id)?.stopped_at =
                clock::now();
            Some(tracker.open_for(tracker.collector(self.id)?))
        });
        #[cfg(feature = "cupti")]
        if let Some(kernels) = &mut self.kernels {
            kernels.stop();
        }
        let is_waiting = |tracker: &Tracker| {
            tracker.collector(self.id).is_some_and(|c| tracker.pending_for(c).next().is_some())
        };
        worker.wait(timeout, |_| !worker.tracker().is_some_and(|tracker| is_waiting(&tracker)));

        let seen = worker.tracker().and_then(|mut tracker| {
            let collector = self.take_collector(&mut tracker)?;
            let pending = tracker.pending_for(&collector).cloned().collect();
            Some((collector, pending, open?))
        });
        self.profile(seen, timeout.saturating_sub(start.elapsed()))
    }

    fn stop(&mut self) {
        match std::mem::take(&mut self.is_running) {
            true if self.is_scheduled => self.handle.shared().schedule.stop(),
            true => _ = self.handle.shared().recordings.fetch_sub(1, Relaxed),
            false => {}
        }
    }

    fn take_collector(&self, tracker: &mut Tracker) -> Option<Collector> {
        let position = tracker.collectors().iter().position(|collector| collector.id == self.id)?;
        Some(tracker.collectors().swap_remove(position))
    }

    /// `seen` is the collector, its pending entries and the number still open.
    #[cfg_attr(not(feature = "cupti"), allow(unused_variables, unused_mut))]
    fn profile(&self, seen: Option<(Collector, Vec<Entry>, u64)>, time_left: Duration) -> Profile {
        let lost = self.handle.shared().lost.read().since(&self.lost_before);
        let (mut entries, coverage) = seen.map_or_else(Default::default, |(mut collector, pending, open)| {
            pending.iter().for_each(|entry| collector.push(entry));
            (
                collector.entries,
                Coverage { over_limit: collector.over_limit, lost, open, ..Coverage::default() },
            )
        });
        if self.handle.shared().settings.steps.is_empty() {
            keep_long_steps_whole(&mut entries);
        }
        let is_empty = entries.is_empty() && coverage == Coverage::default();
        let mut reasons = UntimedCounts::default();
        entries.iter().filter_map(Entry::untimed).for_each(|reason| reasons.add(reason, 1));
        let any_timed = reasons.total() < entries.len() as u64;
        let mut notes = status::problems(self.handle.worker(), is_empty, any_timed, &reasons);
        if is_empty && self.is_scheduled {
            notes.push("The schedule may not have reached an active step.".into());
        }
        let mut profile = Profile::recorded(entries, Coverage { notes, ..coverage });
        #[cfg(feature = "cupti")]
        if let Some(kernels) = &self.kernels {
            kernels.add_to(&mut profile, time_left);
        }
        profile
    }
}

/// The layer takes an entry that has been open for a second for a loop around steps. One that is in the profile has
/// ended, so it was a long step, and its later children are no different from its first.
fn keep_long_steps_whole(entries: &mut [Entry]) {
    let is_unbound = |entry: &Entry| entry.untimed() == Some(Untimed::Unbound);
    let parents: HashSet<_> =
        entries.iter().filter(|entry| entry.is_step).filter_map(|step| step.parent).collect();
    let ended = entries.iter().filter(|entry| parents.contains(&entry.id));
    let ended: HashMap<_, _> = ended.map(|parent| (parent.id, is_unbound(parent))).collect();
    for entry in entries {
        if let Some(&parent_is_unbound) = entry.parent.and_then(|parent| ended.get(&parent)) {
            // The first bound entry inside an unbound one is a step in its own right.
            entry.is_step &= parent_is_unbound && !is_unbound(entry);
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.stop();
        // The entries are freed after the lock is released.
        let _discarded =
            self.handle.worker().tracker().and_then(|mut tracker| self.take_collector(&mut tracker));
    }
}
