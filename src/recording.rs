//! From `record()` to a profile.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
#[cfg(feature = "cupti")]
use crate::kernels::KernelRecording;
use crate::memory::PoolLog;
use crate::model::{Entry, UntimedCounts, lock};
use crate::profile::{Coverage, Profile};
use crate::running::RunningLayer;
use crate::shared::{RecordingMask, Schedule};
use crate::worker::{Collected, CollectorOptions};
use crate::{cuda, status};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(5);
const CROWDED_QUEUE: &str = "The recording had over 400 events unfinished on a stream, whose queue holds about 1,020 \
    commands. So the host may have had to wait for the GPU, and its times may include that.";
const TOO_MANY: &str = "16 recordings are running already, which is the limit: finish one first";

/// What a recording keeps, for [`Handle::record_with`](crate::Handle::record_with). The default is every entry, as in [`Handle::record`](crate::Handle::record).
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
    /// The profile may leave the process over HTTP, so it gets no text field that the builder does not list.
    pub(crate) is_served: bool,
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
#[must_use = "a recording ends when it is dropped"]
pub struct Recording {
    worker: Arc<RunningLayer>,
    /// `None` if there was no slot for the recording, or once it has been finished.
    slot: Option<RecordingMask>,
    is_scheduled: bool,
    lost_before: UntimedCounts,
    crowded_before: u64,
    pool: Option<Arc<PoolLog>>,
    #[cfg(feature = "cupti")]
    kernels: Option<KernelRecording>,
}

impl Recording {
    pub(crate) fn try_start(worker: &Arc<RunningLayer>, options: &RecordOptions) -> Result<Self> {
        if options.schedule.is_some_and(|schedule| schedule.active == 0) {
            return Err(Error::invalid_input("a schedule needs at least one active step"));
        }
        let is_forked = worker.shared.origin.is_forked();
        let _starting =
            (options.schedule.is_some() && !is_forked).then(|| lock(&worker.shared.starting_schedule));
        if options.schedule.is_some() && !worker.shared.recordings.running_schedules().is_empty() {
            return Err(Error::invalid_input("another scheduled recording is running: finish it first"));
        }
        let recording = Self::start(worker, options);
        if recording.slot.is_some() || is_forked {
            Ok(recording)
        } else {
            Err(Error::invalid_input(TOO_MANY))
        }
    }

    pub(crate) fn start(worker: &Arc<RunningLayer>, options: &RecordOptions) -> Self {
        let (shared, is_scheduled) = (&worker.shared, options.schedule.is_some());
        let room = Arc::new(shared.settings.recording_limit.into());
        // CUPTI starts first, so that no entry is without its kernels, and outside the tracker's lock, since it is slow.
        #[cfg(feature = "cupti")]
        let kernels = {
            let always_on = shared.settings.kernels.as_ref().filter(|options| !options.sampled);
            let start =
                |options| KernelRecording::start(&worker.kernels, options, Arc::clone(&room), is_scheduled);
            options.kernels.as_ref().or(always_on).map(start)
        };
        let pool = worker.memory.start_log(Arc::clone(&room));
        let (lost_before, crowded_before) = (shared.lost.read(), shared.crowded_queues.load(Relaxed));
        // The next entry must not take its time from an event that precedes the recording.
        cuda::note_barrier();
        let options = CollectorOptions { schedule: options.schedule, keeps_text: !options.is_served, room };
        Self {
            worker: Arc::clone(worker),
            slot: worker.tracker().and_then(|mut tracker| tracker.start_recording(options)),
            is_scheduled,
            lost_before,
            crowded_before,
            pool,
            #[cfg(feature = "cupti")]
            kernels,
        }
    }

    /// Whether a recording with a [schedule](RecordOptions::schedule) has seen all its steps exit. It has then ended by
    /// itself, and another may start.
    pub fn is_complete(&self) -> bool {
        self.is_scheduled
            && self.slot.is_none_or(|slot| !self.worker.shared.recordings.running().overlaps(slot))
    }

    /// What has been recorded so far, without waiting. Entries that the GPU has not finished are pending.
    pub fn snapshot(&self) -> Profile {
        let collected = self.slot.and_then(|slot| self.worker.tracker()?.collected(slot, false));
        self.profile(collected, Duration::ZERO)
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
        let collected = self.slot.take().and_then(|slot| {
            self.worker
                .wait(timeout, |_| self.worker.tracker().is_none_or(|tracker| !tracker.is_waiting_for(slot)));
            self.worker.tracker()?.collected(slot, true)
        });
        self.profile(collected, timeout.saturating_sub(start.elapsed()))
    }

    fn stop(&self) {
        if let Some(slot) = self.slot
            && let Some(mut tracker) = self.worker.tracker()
        {
            tracker.stop_recording(slot);
        }
    }

    #[cfg_attr(not(feature = "cupti"), allow(unused_variables, unused_mut))]
    fn profile(&self, collected: Option<Collected>, time_left: Duration) -> Profile {
        let shared = &self.worker.shared;
        if collected.is_none() && !shared.origin.is_forked() {
            return Profile::recorded(
                Vec::new(),
                Coverage { notes: vec![format!("{TOO_MANY}.")], ..Coverage::default() },
            );
        }
        let Collected { entries, open, over_limit } = collected.unwrap_or_default();
        let coverage = Coverage {
            over_limit,
            lost: shared.lost.read().since(&self.lost_before),
            open,
            ..Coverage::default()
        };
        let is_empty = entries.is_empty() && coverage == Coverage::default();
        let mut reasons = UntimedCounts::default();
        entries.iter().filter_map(Entry::untimed).for_each(|reason| reasons.add(reason, 1));
        // Kernel records need no bind.
        #[cfg(feature = "cupti")]
        let needs_bind = self.kernels.is_none();
        #[cfg(not(feature = "cupti"))]
        let needs_bind = true;
        let mut notes = status::explain_recording(
            &self.worker,
            is_empty,
            needs_bind && reasons.total() == entries.len() as u64,
            &reasons,
        );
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
        if let Some(pool) = &self.pool
            && !shared.origin.is_forked()
        {
            match pool.samples() {
                Some(samples) => profile.set_pool_samples(samples),
                None => profile
                    .add_note("GPU memory is left out, because the recording reached its limit.".into()),
            }
        }
        profile
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.stop();
        // The entries are freed after the lock is released.
        let _discarded = self.slot.and_then(|slot| self.worker.tracker()?.collected(slot, true));
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").field("is_scheduled", &self.is_scheduled).finish_non_exhaustive()
    }
}
