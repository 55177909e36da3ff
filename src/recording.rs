//! From `record()` to a profile.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
#[cfg(feature = "cupti")]
use crate::kernels::KernelRecording;
use crate::profile::{Coverage, Entry, UntimedCounts};
use crate::worker::{Collected, CollectorId};
use crate::{Handle, Profile, Schedule, cuda, status};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(5);
const CROWDED_QUEUE: &str = "The recording had over 400 events unfinished on a stream, whose queue holds about 1,020 \
    commands. So the host may have had to wait for the GPU, and its times may include that.";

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
    crowded_before: u64,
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
            let limit = std::sync::Arc::new(shared.settings.recording_limit.into());
            let start =
                |options| KernelRecording::start(&handle.worker().kernels, options, limit, is_scheduled);
            options.kernels.as_ref().or(always_on).map(start)
        };
        Self {
            handle: handle.clone(),
            id: CollectorId::new(),
            is_scheduled,
            is_running: false,
            lost_before: shared.lost.read(),
            crowded_before: shared.crowded_queues.load(Relaxed),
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
        if let Some(tracker) = &mut tracker {
            tracker.start_collecting(self.id, self.is_scheduled);
        }
        if let Some(schedule) = schedule {
            shared.schedule.start(schedule);
        }
        self.is_running = true;
    }

    /// Whether a [scheduled](Handle::record_on_schedule) recording has seen all its steps exit.
    pub fn is_complete(&self) -> bool {
        self.is_scheduled
            && self.handle.shared().schedule.is_over()
            && self.handle.worker().tracker().is_none_or(|tracker| tracker.open_for(self.id) == 0)
    }

    /// What has been recorded so far, without waiting. Entries that the GPU has not finished are pending.
    pub fn snapshot(&self) -> Profile {
        let collected = self.handle.worker().tracker().and_then(|tracker| tracker.snapshot(self.id));
        self.profile(collected.unwrap_or_default(), Duration::ZERO)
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
        #[cfg(feature = "cupti")]
        if let Some(kernels) = &mut self.kernels {
            kernels.stop();
        }
        let worker = self.handle.worker();
        worker.wait(timeout, |_| worker.tracker().is_none_or(|tracker| !tracker.is_waiting_for(self.id)));
        let collected = worker.tracker().and_then(|mut tracker| tracker.take_collected(self.id));
        self.profile(collected.unwrap_or_default(), timeout.saturating_sub(start.elapsed()))
    }

    fn stop(&mut self) {
        // The tracker's lock keeps the next schedule from starting before this one's losses are read.
        let mut tracker = self.handle.worker().tracker();
        if std::mem::take(&mut self.is_running) && self.is_scheduled {
            self.handle.shared().schedule.stop();
        }
        if let Some(tracker) = &mut tracker {
            tracker.stop_collecting(self.id);
        }
    }

    #[cfg_attr(not(feature = "cupti"), allow(unused_variables, unused_mut))]
    fn profile(&self, collected: Collected, time_left: Duration) -> Profile {
        let (shared, Collected { entries, open, over_limit, counts_lost }) =
            (self.handle.shared(), collected);
        let lost = shared.lost.read().since(&self.lost_before);
        let over_limit = over_limit.saturating_sub(if counts_lost { lost.total() } else { 0 });
        let coverage = Coverage { over_limit, lost, open, ..Coverage::default() };
        let is_empty = entries.is_empty() && coverage == Coverage::default();
        let mut reasons = UntimedCounts::default();
        for reason in entries.iter().filter_map(Entry::untimed) {
            reasons.add(reason, 1);
        }
        let any_timed = reasons.total() < entries.len() as u64;
        let mut notes = status::problems(self.handle.worker(), is_empty, any_timed, &reasons);
        if is_empty && self.is_scheduled {
            notes.push("The schedule may not have reached an active step.".into());
        }
        if shared.crowded_queues.load(Relaxed) > self.crowded_before {
            notes.push(CROWDED_QUEUE.into());
        }
        let mut profile = Profile::recorded(entries, Coverage { notes, ..coverage });
        #[cfg(feature = "cupti")]
        if let Some(kernels) = &self.kernels {
            kernels.add_to(&mut profile, time_left);
        }
        profile
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.stop();
        // The entries are freed after the lock is released.
        let _discarded =
            self.handle.worker().tracker().and_then(|mut tracker| tracker.take_collected(self.id));
    }
}
