//! One layer's state that every thread can see.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};

use foldhash::HashMap;

use super::paths::Paths;
use super::recordings::Recordings;
use super::sites::{SiteId, Sites};
use super::thread::SharedThread;
use crate::clock::MILLISECOND;
use crate::cuda::process::Origin;
use crate::model::{Untimed, UntimedCounts, lock};
use crate::sampling::{Allowance, Plan};
use crate::settings::Settings;

/// Threads that can start between two passes of the worker.
const MAX_NEW_THREADS: usize = 4096;
/// Messages that may wait for the worker or the GPU, over all threads. Beyond this, threads stop timing.
const MAX_BACKLOG: usize = 192 * 1024;
/// The least time between two ticks, by which the worker tells launching threads that time has passed.
pub(crate) const TICK_NS: u64 = 10 * MILLISECOND;

pub(crate) struct Shared {
    pub(crate) settings: Arc<Settings>,
    pub(crate) origin: Origin,
    pub(crate) sites: Sites,
    pub(crate) paths: Paths,
    pub(crate) allowance: Allowance,
    /// The worker's latest plan. Launching threads only try this lock, and keep the plan that they have if it is taken.
    pub(crate) plan: Mutex<Arc<Plan>>,
    pub(crate) recordings: Recordings,
    /// Held while a recording with a schedule starts.
    pub(crate) starting_schedule: Mutex<()>,
    pub(crate) enabled: AtomicBool,
    /// The version of this state. It rises at every tick, and whenever a recording starts or ends. A thread that sees
    /// it change takes the general path once. Each layer has its own range of values.
    epoch: AtomicU64,
    ticks: AtomicU64,
    /// The layer and all its handles are gone.
    pub(crate) stopped: AtomicBool,
    /// The messages that the worker held at its last look, and about how many threads have sent since.
    pub(crate) backlog: AtomicUsize,
    /// Some thread has entered a span on a stream.
    pub(crate) is_bound: AtomicBool,
    /// An event was refused for lack of room in a stream's queue since the last plan.
    pub(crate) was_crowded: AtomicBool,
    /// Entries that could not be given a place on their thread's stack.
    pub(crate) refused: SharedCounts,
    /// The refused entries of bound threads, since the worker last looked.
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
        let ((new_threads, receiver), settings) = (mpsc::sync_channel(MAX_NEW_THREADS), Arc::new(settings));
        let shared = Self {
            origin: Origin::here(),
            sites: Sites::new(Arc::clone(&settings)),
            paths: Paths::new(Arc::clone(&settings)),
            allowance: Allowance::new(settings.budget.share()),
            plan: Mutex::default(),
            recordings: Recordings::default(),
            starting_schedule: Mutex::default(),
            settings,
            enabled: enabled.into(),
            epoch: NEXT_EPOCHS.fetch_add(1 << 40, Relaxed).into(),
            ticks: 0.into(),
            stopped: false.into(),
            backlog: 0.into(),
            is_bound: false.into(),
            was_crowded: false.into(),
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

    /// Makes every thread take the general path at its next span boundary.
    pub(crate) fn advance_epoch(&self) {
        self.epoch.fetch_add(1, Release);
    }

    /// Tells the layers of a process apart.
    pub(crate) fn number(&self) -> u64 {
        self.epoch() >> 40
    }

    pub(crate) fn ticks(&self) -> u64 {
        self.ticks.load(Relaxed)
    }

    pub(crate) fn tick(&self) {
        self.ticks.fetch_add(1, Relaxed);
        self.advance_epoch();
    }

    #[inline]
    pub(crate) fn is_saturated(&self) -> bool {
        self.backlog.load(Relaxed) > MAX_BACKLOG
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
        if !self.recordings.keeping_now().is_empty() {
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
