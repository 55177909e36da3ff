//! All that passes between launching threads and the worker. Neither side knows more of the other.
//!
//! A launching thread takes a lock here only for a new callsite or call path, an entry's attributes and work, or an
//! entry that it refuses. The worker holds none of these locks for more than a lookup.

mod paths;
mod record;
mod schedule;
mod sites;
mod stream;
mod thread;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};

use foldhash::HashMap;

pub(crate) use self::paths::{Path, PathId, PathKey, Paths, Place};
pub(crate) use self::record::{Enter, Event, Exit, Kept, Measure, Record};
pub use self::schedule::Schedule;
pub(crate) use self::schedule::{Phase, RunningSchedule};
pub(crate) use self::sites::{SiteId, Sites};
pub(crate) use self::stream::{FIRST_GUESS_AT_COST_NS, SharedStream};
pub(crate) use self::thread::{PathCounts, Position, SharedThread};
use crate::clock::MILLISECOND;
use crate::cuda::process::Origin;
pub(crate) use crate::model::lock;
use crate::model::{Untimed, UntimedCounts};
use crate::sampling::Limiter;
use crate::settings::Settings;

/// Threads that can start between two passes of the worker.
const MAX_NEW_THREADS: usize = 4096;
/// Records that may wait for the worker or the GPU, over all threads. Beyond this, threads stop timing.
const MAX_BACKLOG: usize = 64 * 1024;
/// How often the worker tells launching threads the time.
pub(crate) const TICK_NS: u64 = 100 * MILLISECOND;

/// One layer's state that every thread can see.
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) origin: Origin,
    pub(crate) sites: Sites,
    pub(crate) paths: Paths,
    pub(crate) limiter: Limiter,
    pub(crate) enabled: AtomicBool,
    /// Rises at every tick, and whenever a recording starts or ends. A thread that sees it change looks at the rest.
    /// Each layer has its own range of values.
    epoch: AtomicU64,
    /// The layer and all its handles are gone.
    pub(crate) stopped: AtomicBool,
    /// The records that the worker held at its last look, and about how many threads have sent since.
    pub(crate) backlog: AtomicUsize,
    /// Some thread has entered a span on a stream.
    pub(crate) is_bound: AtomicBool,
    /// A recording with no schedule is running, and has room.
    is_recording: AtomicBool,
    pub(crate) schedule: RunningSchedule,
    /// Entries that could not be given a place on their thread's stack.
    pub(crate) refused: SharedCounts,
    /// Those of them on bound threads, since the worker last looked.
    pub(crate) refused_calls: Mutex<HashMap<SiteId, u64>>,
    /// Entries that a recording wanted and that never reached the worker.
    pub(crate) lost: SharedCounts,
    /// How often a recording's events were found to crowd a stream's queue.
    pub(crate) crowded_queues: AtomicU64,
    /// Timed entries in sampled traces that got no span there.
    pub(crate) omitted_gpu_spans: AtomicU64,
    pub(crate) worker: OnceLock<std::thread::Thread>,
    new_threads: SyncSender<Arc<SharedThread>>,
}

impl Shared {
    pub(crate) fn new(settings: Settings, enabled: bool) -> (Arc<Self>, Receiver<Arc<SharedThread>>) {
        static NEXT_EPOCHS: AtomicU64 = AtomicU64::new(0);
        let (new_threads, receiver) = mpsc::sync_channel(MAX_NEW_THREADS);
        let shared = Self {
            origin: Origin::here(),
            sites: Sites::new(settings.filter.clone()),
            paths: Paths::new(&settings),
            limiter: Limiter::new(settings.budget),
            settings,
            enabled: enabled.into(),
            epoch: NEXT_EPOCHS.fetch_add(1 << 36, Relaxed).into(),
            stopped: false.into(),
            backlog: 0.into(),
            is_bound: false.into(),
            is_recording: false.into(),
            schedule: RunningSchedule::default(),
            refused: SharedCounts::default(),
            refused_calls: Mutex::default(),
            lost: SharedCounts::default(),
            crowded_queues: 0.into(),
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

    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    /// Makes every thread take the slow path at its next span boundary.
    pub(crate) fn advance_epoch(&self) {
        self.epoch.fetch_add(1, Release);
    }

    #[inline]
    pub(crate) fn is_saturated(&self) -> bool {
        self.backlog.load(Relaxed) > MAX_BACKLOG
    }

    /// Whether a recording wants every entry.
    #[inline]
    pub(crate) fn is_recording(&self) -> bool {
        self.is_recording.load(Relaxed)
    }

    pub(crate) fn set_recording(&self, is_recording: bool) {
        if self.is_recording.swap(is_recording, Relaxed) != is_recording {
            self.advance_epoch();
        }
    }

    /// Introduces the calling thread to the worker, if that has room.
    pub(crate) fn register_thread(&self) -> Option<Arc<SharedThread>> {
        let thread = Arc::new(SharedThread::for_this_thread());
        self.new_threads.try_send(Arc::clone(&thread)).ok().map(|()| thread)
    }

    /// Counts an entry that has no place on its thread's stack. `site` is given if the thread is bound.
    #[cold]
    pub(crate) fn refuse(&self, reason: Untimed, site: Option<SiteId>) {
        self.refused.add(reason);
        if let Some(site) = site {
            *lock(&self.refused_calls).entry(site).or_default() += 1;
        }
        if self.is_recording() || self.schedule.is_near_active_step() {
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
        for (&reason, count) in Untimed::ALL.iter().zip(&self.0) {
            counts.add(reason, count.load(Relaxed));
        }
        counts
    }
}
