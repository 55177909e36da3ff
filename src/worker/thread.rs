//! The worker's thread, and what handles see of it.
//!
//! What is known on the host lives in the [`Tracker`], whose lock is never held across a driver call or a sink.
//! So the status and the recordings answer even while the worker is stuck in either.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::kernel_nodes::TrackedNodes;
use super::poller::Poller;
use super::results::Urgency;
use super::shutdown::Shutdown;
use super::tracker::Tracker;
use crate::clock::{self, SECOND};
use crate::model::{Batch, Problem, Sink};
use crate::shared::{Observer, Shared, SharedStream, SharedThread, TICK_NS, WorkerPass, lock};

/// How long the worker sleeps while somebody waits for it, while events are pending, and otherwise.
/// Spinning on an event would slow the program's launches by a third.
const HURRIED: Duration = Duration::from_micros(500);
const BUSY: Duration = Duration::from_millis(10);
const IDLE: Duration = Duration::from_millis(100);

/// The worker, as handles see it.
pub(crate) struct Worker {
    pub(crate) shared: Arc<Shared>,
    /// When the current pass began.
    pub(crate) awake_at: AtomicU64,
    tracker: Mutex<Tracker>,
    new_sinks: Mutex<Vec<Box<dyn Sink>>>,
    progress: Mutex<WorkerProgress>,
    passed: Condvar,
    shutdown: Arc<Shutdown>,
    waiters: AtomicU32,
    flushes: AtomicU64,
    /// How many callers of `flush` are waiting.
    flushing: AtomicU32,
    has_failed_sink: AtomicBool,
    /// Why the worker's thread has stopped, or never started.
    pub(crate) panic: OnceLock<String>,
    observers: Vec<Arc<dyn Observer>>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct WorkerProgress {
    /// When the last complete pass began.
    pub(crate) passed_at: u64,
    /// Every entry that exited before this time has reached the sinks.
    pub(crate) delivered_until: u64,
}

impl Worker {
    pub(crate) fn start(
        shared: Arc<Shared>,
        new_threads: Receiver<Arc<SharedThread>>,
        observers: Vec<Arc<dyn Observer>>,
    ) -> Arc<Self> {
        let has_kernel_time = observers.iter().any(|observer| observer.has_kernel_time());
        let worker = Arc::new(Self {
            tracker: Mutex::new(Tracker::new(Arc::clone(&shared), new_threads, has_kernel_time)),
            awake_at: clock::now().into(),
            shared,
            new_sinks: Mutex::default(),
            progress: Mutex::default(),
            passed: Condvar::new(),
            shutdown: Arc::default(),
            waiters: 0.into(),
            flushes: 0.into(),
            flushing: 0.into(),
            has_failed_sink: false.into(),
            panic: OnceLock::new(),
            observers,
        });
        let own = Arc::clone(&worker);
        match std::thread::Builder::new().name("tracing-cuda".into()).spawn(move || own.run()) {
            Ok(thread) => drop(worker.shared.worker.set(thread.thread().clone())),
            Err(error) => drop(worker.panic.set(error.to_string())),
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
        self.flushing.fetch_add(1, SeqCst);
        let now = clock::now();
        let is_flushed = self.wait(timeout, |progress| progress.delivered_until > now);
        self.flushing.fetch_sub(1, SeqCst);
        is_flushed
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
    pub(crate) fn wait(&self, timeout: Duration, mut done: impl FnMut(WorkerProgress) -> bool) -> bool {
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
            if self.has_failed() {
                break false;
            }
            let unchanged =
                |progress: &mut WorkerProgress| progress.passed_at == seen.passed_at && !self.has_failed();
            let woken = self.passed.wait_timeout_while(lock(&self.progress), left, unchanged);
            drop(woken.unwrap_or_else(PoisonError::into_inner));
        };
        self.waiters.fetch_sub(1, Relaxed);
        finished
    }

    /// After a panic nothing more can be timed, but the sinks go on hearing that something is wrong.
    fn run(&self) {
        let mut sinks = Vec::new();
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.run_passes(&mut sinks))) else { return };
        let text =
            panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        self.panic.get_or_init(|| text.unwrap_or("no message").to_owned());
        self.passed.notify_all();
        self.shutdown.finish();
        while !self.shared.stopped.load(Acquire) {
            self.deliver(&Batch { problems: vec![Problem::WorkerFailed], ..Batch::default() }, &mut sinks);
            std::thread::park_timeout(Duration::from_secs(1));
        }
    }

    fn run_passes(&self, sinks: &mut Vec<Box<dyn Sink>>) {
        let (mut poller, mut batch) = (Poller::new(Arc::clone(&self.shutdown)), Batch::default());
        let (mut ticked_at, mut delivered_at, mut told_problems) = (0, 0, Vec::new());
        // The counts of flushes and of entries at the last flush.
        let mut flushed = (0, 0);
        let mut suspected: Vec<Arc<SharedStream>> = Vec::new();
        loop {
            // The worker may have taken the launching thread's core, and by the time of the questions below, that thread's last
            // kernel would always have ended. An idle stream says nothing here, since the thread may be between steps.
            for stream in suspected.iter().filter(|stream| poller.has_program_work(stream) == Some(true)) {
                lock(&self.tracker).note_answer(stream, true);
            }
            let (is_last, now) = (self.shared.stopped.load(Acquire), clock::now());
            self.awake_at.store(now, Relaxed);
            let flushes = self.flushes.load(SeqCst);
            if now - ticked_at >= TICK_NS {
                self.shared.tick();
                ticked_at = now;
            }

            let has_kernel_time = self.observers.iter().any(|observer| observer.has_kernel_time());
            let mut tracker = self.drained();
            tracker.has_kernel_time = has_kernel_time;
            let entered = tracker.totals().entered;
            tracker.hand_over_events(&mut poller);
            let (look_for_faults, silent_loops) =
                (tracker.has_untimed_work(now), tracker.take_silent_loops(now));
            let may_call_idle = flushed != (flushes, entered);
            // Questions are a tick apart even when the worker is hurried, so that they see the stream at many moments.
            suspected =
                if may_call_idle && ticked_at == now { tracker.suspected_streams(now) } else { Vec::new() };
            drop(tracker);

            poller.poll(may_call_idle, look_for_faults);
            let mut busy_loops = Vec::new();
            for stream in &silent_loops {
                let is_busy = if stream.location.is_default {
                    may_call_idle && poller.is_default_stream_busy(stream)
                } else {
                    Poller::is_busy(stream)
                };
                if is_busy {
                    busy_loops.push(stream.key);
                }
            }
            for stream in suspected.iter().flat_map(|stream| [stream; 2]) {
                if let Some(is_busy) = poller.has_program_work(stream) {
                    lock(&self.tracker).note_answer(stream, is_busy);
                }
            }
            let urgency = match self.waiters.load(Relaxed) {
                _ if is_last || self.flushing.load(SeqCst) > 0 => Urgency::Flushing,
                0 => Urgency::Usual,
                _ => Urgency::Awaited,
            };
            let oldest_pending = lock(&self.tracker).advance(&mut poller, &busy_loops, urgency, &mut batch);
            if may_call_idle {
                poller.destroy_retired();
            }
            if flushed.0 != flushes && oldest_pending.is_none() {
                flushed = (flushes, entered);
                suspected.clear();
            }
            let is_observer_busy = self.tell_observers(now, urgency, may_call_idle, &mut batch);
            batch.problems.extend(self.own_problems());

            // Sinks hear from an idle layer too, so that their gauges stay fresh.
            let is_idle = batch.is_empty() && batch.problems == told_problems;
            if !is_idle || now - delivered_at >= SECOND || self.waiters.load(Relaxed) > 0 {
                self.deliver(&batch, sinks);
                delivered_at = now;
                told_problems.clone_from(&batch.problems);
            }
            batch.clear();

            let delivered_until = oldest_pending.map_or(now, |exited_at| exited_at.min(now));
            *lock(&self.progress) = WorkerProgress { passed_at: now, delivered_until };
            self.passed.notify_all();
            if is_last {
                self.observers.iter().for_each(|observer| observer.stop());
                return poller.close();
            }
            std::thread::park_timeout(match self.waiters.load(Relaxed) {
                0 if is_idle && !is_observer_busy && !poller.is_waiting() && suspected.is_empty() => IDLE,
                0 => BUSY,
                _ => HURRIED,
            });
        }
    }

    /// Says whether an observer needs the next pass soon.
    fn tell_observers(
        &self,
        counted_at: u64,
        urgency: Urgency,
        may_call_driver: bool,
        batch: &mut Batch,
    ) -> bool {
        let calls = lock(&self.tracker).take_calls_by_path();
        let (is_on, is_hurried) = (self.shared.is_on(), self.waiters.load(Relaxed) > 0);
        let nodes = &TrackedNodes { tracker: &self.tracker, urgency };
        let flushes = self.flushes.load(SeqCst);
        let pass =
            WorkerPass { is_on, is_hurried, may_call_driver, flushes, calls: &calls, counted_at, nodes };
        self.observers.iter().fold(false, |is_busy, observer| observer.on_pass(&pass, batch) | is_busy)
    }

    /// What is wrong with the worker itself.
    pub(crate) fn own_problems(&self) -> impl Iterator<Item = Problem> {
        let conditions = [
            (Problem::SinkFailed, self.has_failed_sink.load(Relaxed)),
            (Problem::WorkerFailed, self.has_failed()),
        ];
        conditions.into_iter().filter(|&(_, holds)| holds).map(|(problem, _)| problem)
    }

    fn has_failed(&self) -> bool {
        self.panic.get().is_some()
    }

    /// A sink that panics is dropped, so that the others go on.
    fn deliver(&self, batch: &Batch, sinks: &mut Vec<Box<dyn Sink>>) {
        sinks.append(&mut lock(&self.new_sinks));
        let has_panicked =
            |sink: &mut Box<dyn Sink>| catch_unwind(AssertUnwindSafe(|| sink.consume(batch))).is_err();
        for _failed in sinks.extract_if(.., has_panicked) {
            self.has_failed_sink.store(true, Relaxed);
        }
    }
}
