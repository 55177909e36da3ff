//! All that passes between launching threads and the worker. Neither side knows more of the other.

mod lane;
mod record;
mod schedule;
mod thread;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

pub(crate) use lane::{FIRST_GUESS_AT_COST_NS, LaneKey, LaneLink, Mark};
pub(crate) use record::{Boundary, Enter, Entered, Exit, Kept, Record, Role, Weights};
pub use schedule::Schedule;
pub(crate) use schedule::{Phase, RunningSchedule};
pub(crate) use thread::{LatestStep, Tally, ThreadLink};

use crate::clock;
use crate::cuda::process::Origin;
pub(crate) use crate::model::value_key;
use crate::profile::{Untimed, UntimedCounts};
use crate::settings::Settings;

/// Threads that can start between two passes of the worker.
const MAX_NEW_THREADS: usize = 4096;

/// One layer's state that every thread can see. Launching threads take no lock on it.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) origin: Origin,
    pub(crate) enabled: AtomicBool,
    /// The layer and all its handles are gone.
    pub(crate) stopped: AtomicBool,
    /// The worker holds as many unfinished entries as it may.
    pub(crate) saturated: AtomicBool,
    /// Some thread has entered a span on a stream.
    pub(crate) is_bound: AtomicBool,
    /// How many recordings want every entry.
    pub(crate) recordings: AtomicU32,
    pub(crate) schedule: RunningSchedule,
    /// The time of the worker's last pass: a clock for entries that may not read one.
    pub(crate) coarse_now: AtomicU64,
    /// Entries that could not be given a place on their thread's stack.
    pub(crate) refused: SharedCounts,
    /// Entries that a recording wanted and that never reached the worker.
    pub(crate) lost: SharedCounts,
    /// Timed entries in sampled traces that got no span there.
    pub(crate) omitted_gpu_spans: AtomicU64,
    #[cfg(feature = "cupti")]
    pub(crate) cupti: Arc<crate::kernels::Kernels>,
    pub(crate) worker: OnceLock<std::thread::Thread>,
    new_threads: SyncSender<Arc<ThreadLink>>,
}

impl Shared {
    pub(crate) fn new(settings: Settings, enabled: bool) -> (Arc<Self>, Receiver<Arc<ThreadLink>>) {
        let (new_threads, receiver) = mpsc::sync_channel(MAX_NEW_THREADS);
        let shared = Self {
            #[cfg(feature = "cupti")]
            cupti: crate::kernels::Kernels::new(&settings),
            settings,
            origin: Origin::here(),
            enabled: enabled.into(),
            stopped: false.into(),
            saturated: false.into(),
            is_bound: false.into(),
            recordings: 0.into(),
            schedule: RunningSchedule::default(),
            coarse_now: clock::now().into(),
            refused: SharedCounts::default(),
            lost: SharedCounts::default(),
            omitted_gpu_spans: 0.into(),
            worker: OnceLock::new(),
            new_threads,
        };
        (Arc::new(shared), receiver)
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.enabled.load(Relaxed) && !self.origin.is_forked()
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.recordings.load(Relaxed) > 0 || self.schedule.is_running()
    }

    /// Introduces the calling thread to the worker, if that has room.
    pub(crate) fn register_thread(&self) -> Option<Arc<ThreadLink>> {
        let link = Arc::new(ThreadLink::for_this_thread());
        self.new_threads.try_send(Arc::clone(&link)).ok().map(|()| link)
    }

    #[cold]
    pub(crate) fn refuse(&self, reason: Untimed) {
        self.refused.add(reason);
        if self.is_recording() {
            self.lost.add(reason);
        }
    }

    pub(crate) fn wake_worker(&self) {
        if let Some(worker) = self.worker.get() {
            worker.unpark();
        }
    }
}

/// A count for each reason, which any thread may add to.
#[derive(Debug, Default)]
pub(crate) struct SharedCounts([AtomicU64; Untimed::ALL.len()]);

impl SharedCounts {
    pub(crate) fn add(&self, reason: Untimed) {
        self.0[reason as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self) -> UntimedCounts {
        let mut counts = UntimedCounts::default();
        for (reason, count) in Untimed::ALL.iter().copied().zip(&self.0) {
            counts.add(reason, count.load(Relaxed));
        }
        counts
    }
}

/// Locks without passing on another thread's panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
