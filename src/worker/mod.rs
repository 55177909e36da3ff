//! The cold path: one thread that reads finished events and hands samples to the sinks.
//!
//! What is known on the host lives in the [`Tracker`], whose lock is never held across a driver call or a sink.
//! So the status and the recordings answer even while the worker is stuck in either.

mod activity;
mod collector;
mod event_cost;
mod flight;
mod gpu_clock;
mod incident_log;
mod incidents;
mod outputs;
mod poller;
mod position;
mod reader;
mod shutdown;
mod sums;
mod timeline;
mod tracker;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use collector::{Collected, CollectorId};
pub(crate) use incident_log::IncidentLog;
pub(crate) use reader::Totals;
pub(crate) use tracker::Tracker;

use self::poller::Poller;
use self::shutdown::Shutdown;
use crate::clock::{self, SECOND};
use crate::model::{Batch, Sink};
use crate::shared::{Shared, SharedThread, TICK_NS, lock};

/// How long the worker sleeps while somebody waits for it, while events are pending, and otherwise.
/// Spinning on an event would slow the program's launches by a third.
const HURRIED: Duration = Duration::from_micros(500);
const BUSY: Duration = Duration::from_millis(10);
const IDLE: Duration = Duration::from_millis(100);

/// The worker, as handles see it.
pub(crate) struct Worker {
    pub(crate) shared: Arc<Shared>,
    #[cfg(feature = "cupti")]
    pub(crate) kernels: Arc<crate::kernels::Kernels>,
    /// When the current pass began.
    pub(crate) awake_at: AtomicU64,
    tracker: Mutex<Tracker>,
    new_sinks: Mutex<Vec<Box<dyn Sink>>>,
    progress: Mutex<Progress>,
    passed: Condvar,
    shutdown: Arc<Shutdown>,
    waiters: AtomicU32,
    flushes: AtomicU64,
    pub(crate) failed_sinks: AtomicU32,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    /// When the last complete pass began.
    pub(crate) passed_at: u64,
    /// Every entry that exited before this time has reached the sinks.
    pub(crate) delivered_until: u64,
}

#[derive(Clone, Copy)]
struct Tick {
    at: u64,
    entered: u64,
    entries_a_second: f64,
}

impl Worker {
    /// If no thread can be started, `shared.worker` stays empty and the status says so.
    pub(crate) fn start(shared: Arc<Shared>, new_threads: Receiver<Arc<SharedThread>>) -> Arc<Self> {
        let worker = Arc::new(Self {
            tracker: Mutex::new(Tracker::new(Arc::clone(&shared), new_threads)),
            #[cfg(feature = "cupti")]
            kernels: crate::kernels::Kernels::new(&shared),
            awake_at: clock::now().into(),
            shared,
            new_sinks: Mutex::default(),
            progress: Mutex::default(),
            passed: Condvar::new(),
            shutdown: Arc::default(),
            waiters: 0.into(),
            flushes: 0.into(),
            failed_sinks: 0.into(),
        });
        let own = Arc::clone(&worker);
        if let Ok(thread) = std::thread::Builder::new().name("tracing-cuda".into()).spawn(move || own.run()) {
            worker.shared.worker.get_or_init(|| thread.thread().clone());
        }
        worker
    }

    /// The tracker, up to date with all that threads have sent. `None` in a forked child, where its lock may be
    /// held for ever.
    pub(crate) fn tracker(&self) -> Option<MutexGuard<'_, Tracker>> {
        (!self.shared.origin.is_forked()).then(|| self.drained())
    }

    fn drained(&self) -> MutexGuard<'_, Tracker> {
        let mut tracker = lock(&self.tracker);
        tracker.drain();
        tracker
    }

    pub(crate) fn add_sink(&self, sink: Box<dyn Sink>) {
        if !self.shared.origin.is_forked() {
            lock(&self.new_sinks).push(sink);
        }
    }

    /// Waits until all that has exited has reached the sinks. The worker then makes no driver call of its own accord until
    /// the next entry or flush, so that the program can destroy or reset a context.
    pub(crate) fn flush(&self, timeout: Duration) -> bool {
        self.flushes.fetch_add(1, SeqCst);
        let now = clock::now();
        self.wait(timeout, |progress| progress.delivered_until > now)
    }

    /// Ends the worker, and waits for its last driver call.
    pub(crate) fn stop(&self) {
        self.shared.stopped.store(true, SeqCst);
        self.shared.wake_worker();
        if self.can_be_waited_for() {
            self.shutdown.wait();
        }
    }

    fn can_be_waited_for(&self) -> bool {
        let is_another_thread = |worker: &std::thread::Thread| worker.id() != std::thread::current().id();
        !self.shared.origin.is_forked() && self.shared.worker.get().is_some_and(is_another_thread)
    }

    /// Hurries the worker until `done`, and says whether that came in time.
    pub(crate) fn wait(&self, timeout: Duration, mut done: impl FnMut(Progress) -> bool) -> bool {
        if !self.can_be_waited_for() {
            return false;
        }
        let start = Instant::now();
        self.waiters.fetch_add(1, Relaxed);
        self.shared.wake_worker();
        let finished = loop {
            let seen = *lock(&self.progress);
            if done(seen) {
                break true;
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else { break false };
            let unchanged = |progress: &mut Progress| progress.passed_at == seen.passed_at;
            let woken = self.passed.wait_timeout_while(lock(&self.progress), left, unchanged);
            drop(woken.unwrap_or_else(PoisonError::into_inner));
        };
        self.waiters.fetch_sub(1, Relaxed);
        finished
    }

    fn run(&self) {
        let mut poller = Poller::new(Arc::clone(&self.shutdown));
        let mut tick = Tick { at: clock::now(), entered: 0, entries_a_second: 0.0 };
        let mut sinks = Vec::new();
        let mut batch = Batch::default();
        let mut delivered_at = 0;
        // The counts of flushes and of entries at the last flush.
        let mut flushed = (0, 0);
        loop {
            let is_last = self.shared.stopped.load(Acquire);
            let now = clock::now();
            self.awake_at.store(now, Relaxed);
            let flushes = self.flushes.load(SeqCst);

            let mut tracker = self.drained();
            #[cfg(feature = "cupti")]
            let counted_at = clock::now();
            tracker.count_and_drain(&mut batch);
            let entered = tracker.totals().entered;
            if now - tick.at >= TICK_NS {
                tick = self.tick(tick, now, entered);
            }
            tracker.hand_over_events(&mut poller);
            let (look_for_faults, silent_loops) =
                (tracker.has_untimed_work(now), tracker.take_silent_loops(now));
            drop(tracker);
            let may_call_idle = flushed != (flushes, entered);
            poller.poll(may_call_idle, look_for_faults);
            let busy: Vec<_> =
                silent_loops.iter().filter(|it| Poller::is_busy(it)).map(|it| it.key).collect();
            let oldest_pending = lock(&self.tracker).advance(&mut poller, &busy, &mut batch);
            if may_call_idle {
                poller.destroy_retired();
            }
            if flushed.0 != flushes && oldest_pending.is_none() {
                flushed = (flushes, entered);
            }
            #[cfg(feature = "cupti")]
            let has_window = self.poll_kernels(counted_at, &mut batch);
            #[cfg(not(feature = "cupti"))]
            let has_window = false;

            // Sinks hear from an idle layer too, so that their gauges stay fresh.
            let is_idle = batch.is_empty();
            if !is_idle || now - delivered_at >= SECOND || self.waiters.load(Relaxed) > 0 {
                sinks.append(&mut lock(&self.new_sinks));
                self.deliver(&batch, &mut sinks);
                delivered_at = now;
            }
            batch.clear();

            let delivered_until = oldest_pending.map_or(now, |exited_at| exited_at.min(now));
            *lock(&self.progress) = Progress { passed_at: now, delivered_until };
            self.passed.notify_all();
            if is_last {
                #[cfg(feature = "cupti")]
                self.kernels.stop();
                return poller.close();
            }
            std::thread::park_timeout(match self.waiters.load(Relaxed) {
                0 if is_idle && !has_window && !poller.is_waiting() => IDLE,
                0 => BUSY,
                _ => HURRIED,
            });
        }
    }

    /// Says whether a window of kernel records is open, which needs the next pass soon.
    #[cfg(feature = "cupti")]
    fn poll_kernels(&self, counted_at: u64, batch: &mut Batch) -> bool {
        let schedule = &self.shared.schedule;
        if schedule.is_running() && schedule.is_over() && self.drained().has_whole_schedule() {
            self.kernels.end_schedule();
        }
        let calls = lock(&self.tracker).take_calls_by_path();
        let (is_on, is_hurried) = (self.shared.is_on(), self.waiters.load(Relaxed) > 0);
        let pass = crate::kernels::Pass { is_on, is_hurried, calls: &calls, counted_at };
        self.kernels.poll(pass, &mut batch.kernel_times)
    }

    /// Tells launching threads that time has passed, and takes the cost of their counting out of the budget.
    fn tick(&self, last: Tick, at: u64, entered: u64) -> Tick {
        let latest = entered.saturating_sub(last.entered) as f64 * 1e9 / (at - last.at) as f64;
        // The rate falls slowly, and not in a pause, so that a burst does not begin over the budget.
        let kept = if latest > 0.0 { 0.9 } else { 1.0 };
        let entries_a_second = latest.max(kept * last.entries_a_second);
        self.shared.limiter.set_counting_rate(entries_a_second);
        self.shared.advance_epoch();
        Tick { at, entered, entries_a_second }
    }

    /// A sink that panics is dropped, so that the others go on.
    fn deliver(&self, batch: &Batch, sinks: &mut Vec<Box<dyn Sink>>) {
        sinks.retain_mut(|sink| {
            let survived = catch_unwind(AssertUnwindSafe(|| sink.consume(batch))).is_ok();
            self.failed_sinks.fetch_add(u32::from(!survived), Relaxed);
            survived
        });
    }
}
