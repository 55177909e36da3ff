//! What the layer, the worker and handles call: span boundaries and the driver's errors go in, and reports come out.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::time::Duration;

use tracing::dispatcher::WeakDispatch;

use super::account::DeviceAccount;
use super::cursor::{CursorContext, PoolCursor};
use super::failures::{self, RecentFailures};
use super::pacing::ReadingAllowance;
use super::recorded::PoolLog;
use super::report;
use crate::clock::{self, SECOND};
use crate::cuda::process::DriverAccess;
use crate::cuda::{self, PoolUse};
use crate::model::{Batch, Incident, IncidentKind, MemoryReport, StreamStatus, lock};
use crate::shared::{
    Attention, ObservedBoundary, Observer, PathId, Shared, SharedStream, SharedThread, WorkerPass,
};
use crate::worker::{Log, Worker};

/// How long a report waits for the driver before it goes by the last readings.
const PATIENCE: Duration = Duration::from_millis(500);
/// The worker asks for the devices' totals about once a second, and less often if that takes over 0.05% of the time.
const POLL_NS: std::ops::RangeInclusive<u64> = SECOND..=10 * SECOND;
const POLL_COST_FACTOR: u64 = 2000;

/// The layers that hear of the driver's errors.
static LISTENING: Mutex<Vec<Weak<MemoryObserver>>> = Mutex::new(Vec::new());

thread_local! {
    static THREAD_STATES: RefCell<Vec<ThreadCursors>> = const { RefCell::new(Vec::new()) };
}

/// What one layer keeps for one thread.
struct ThreadCursors {
    observer: Weak<MemoryObserver>,
    thread: Arc<SharedThread>,
    cursors: Vec<PoolCursor>,
}

/// A reading that no span boundary made. It goes into one report, and not into the ledger.
#[derive(Clone, Copy)]
struct FreshReading {
    pool: PoolUse,
    /// The ledger's count of readings just before.
    after_readings: u64,
}

/// When the worker next asks for the totals, and what it had seen by the last time.
#[derive(Default)]
struct PollState {
    due_at: u64,
    devices: usize,
    flushes: u64,
}

/// One layer's account of GPU memory.
pub(crate) struct MemoryObserver {
    this: Weak<Self>,
    shared: Arc<Shared>,
    context: CursorContext,
    accounts: Mutex<Vec<Arc<DeviceAccount>>>,
    log: Log,
    /// The worker knows the listed fields of open spans, and keeps the last incident.
    pub(crate) worker: OnceLock<Weak<Worker>>,
    failures: Mutex<RecentFailures>,
    /// The incidents that sinks have not had yet.
    incidents: Mutex<Vec<Incident>>,
    poll: Mutex<PollState>,
    /// A thread that was started for a report is still in the driver.
    is_reading: AtomicBool,
}

impl Observer for MemoryObserver {
    fn add_thread(&self, thread: &Arc<SharedThread>) {
        with_thread_states(|states| {
            states.retain(|state| state.observer.strong_count() > 0);
            states.push(ThreadCursors {
                observer: self.this.clone(),
                thread: Arc::clone(thread),
                cursors: Vec::new(),
            });
        });
    }

    fn on_boundary(&self, boundary: &ObservedBoundary<'_>) -> Attention {
        let attention = with_thread_states(|states| {
            let state = states.iter_mut().find(|state| std::ptr::eq(state.observer.as_ptr(), self))?;
            if let Some(stream) = boundary.stream {
                let cursor = self.cursor(state, stream.shared);
                if boundary.is_enter {
                    cursor.enter(boundary, stream, &self.context);
                } else {
                    cursor.exit(boundary, stream, &self.context);
                }
            }
            state.cursors.iter().map(PoolCursor::attention).reduce(Attention::and)
        });
        attention.flatten().unwrap_or(Attention::NONE)
    }

    fn on_pass(&self, pass: &WorkerPass<'_>, batch: &mut Batch) -> bool {
        let faults = batch.incidents.iter().filter(|incident| incident.kind == IncidentKind::Fault);
        for (device, _) in faults.flat_map(Incident::streams).filter_map(StreamStatus::stream) {
            let faulted =
                lock(&self.accounts).iter().find(|account| account.identity.device == device).cloned();
            faulted.inspect(|account| account.forget_context());
        }
        batch.incidents.append(&mut lock(&self.incidents));
        let (mut poll, now, devices) = (lock(&self.poll), clock::now(), lock(&self.accounts).len());
        let has_flush_begun = std::mem::replace(&mut poll.flushes, pass.flushes) != pass.flushes;
        if devices > 0 && (now >= poll.due_at || devices != poll.devices || has_flush_begun) {
            let may_read = pass.may_call_driver && pass.is_on && !self.shared.stopped.load(Relaxed);
            let readings = if may_read { self.read_devices() } else { Vec::new() };
            let wait_ns = (clock::now() - now).saturating_mul(POLL_COST_FACTOR);
            (poll.due_at, poll.devices) = (now + wait_ns.clamp(*POLL_NS.start(), *POLL_NS.end()), devices);
            batch.memory = Some(Arc::new(self.report_with(&readings)));
        }
        false
    }
}

/// `None` if the thread's locals are gone, or are in use further up this thread.
#[inline]
fn with_thread_states<T>(work: impl FnOnce(&mut Vec<ThreadCursors>) -> T) -> Option<T> {
    THREAD_STATES.try_with(|states| states.try_borrow_mut().ok().map(|mut states| work(&mut states))).ok()?
}

/// Runs inside the driver's failed call, on the program's thread.
fn on_driver_error(message: &str) {
    let Some((kind, message)) = failures::classify(message) else { return };
    let observers: Vec<_> = lock(&LISTENING).iter().filter_map(Weak::upgrade).collect();
    for observer in observers.iter().filter(|it| it.shared.is_on() && !it.shared.stopped.load(Relaxed)) {
        let place = with_thread_states(|states| {
            let state = states.iter().find(|state| state.observer.ptr_eq(&observer.this))?;
            Some((state.thread.thread.id, state.thread.position().path?))
        });
        observer.on_failure(kind, &message, place.flatten());
    }
}

impl MemoryObserver {
    /// This makes no CUDA call.
    pub(crate) fn new(shared: &Arc<Shared>, dispatch: &Arc<OnceLock<WeakDispatch>>) -> Arc<Self> {
        let allowance = ReadingAllowance::new(shared.settings.budget.share());
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            shared: Arc::clone(shared),
            context: CursorContext { allowance, logs: Default::default(), failure: OnceLock::new() },
            accounts: Mutex::default(),
            log: Log::new(Arc::clone(dispatch)),
            worker: OnceLock::new(),
            failures: Mutex::default(),
            incidents: Mutex::default(),
            poll: Mutex::default(),
            is_reading: false.into(),
        })
    }

    #[inline]
    fn cursor<'a>(&self, state: &'a mut ThreadCursors, stream: &SharedStream) -> &'a mut PoolCursor {
        let device = stream.location.device.device;
        let known = state.cursors.iter().position(|cursor| cursor.account.identity.device == device);
        let index = known.unwrap_or_else(|| {
            state.cursors.push(PoolCursor::new(
                self.account(stream),
                Arc::clone(&state.thread),
                self.shared.origin,
            ));
            state.cursors.len() - 1
        });
        &mut state.cursors[index]
    }

    #[cold]
    fn account(&self, stream: &SharedStream) -> Arc<DeviceAccount> {
        cuda::listen_to_errors(on_driver_error);
        let mut accounts = lock(&self.accounts);
        if accounts.is_empty() {
            let mut listening = lock(&LISTENING);
            listening.retain(|observer| observer.strong_count() > 0);
            listening.push(self.this.clone());
        }
        if let Some(known) = accounts.iter().find(|known| known.identity == stream.location.device) {
            return Arc::clone(known);
        }
        let account = Arc::new(DeviceAccount::new(stream));
        account.offer_context(stream);
        accounts.push(Arc::clone(&account));
        account
    }

    /// Starts keeping the readings of recorded entries. They draw on `room`, the recording's memory limit.
    pub(crate) fn start_log(&self, room: Arc<AtomicUsize>) -> Option<Arc<PoolLog>> {
        (!self.shared.origin.is_forked()).then(|| self.context.logs.start(room))
    }

    /// Why memory is no longer followed, if it is not.
    pub(crate) fn off_reason(&self) -> Option<String> {
        self.context.failure.get().map(ToString::to_string)
    }

    /// The driver is asked on a thread of its own. The caller may be inside the driver's log callback, where no driver
    /// call is allowed, and must not hang if the driver does.
    pub(crate) fn report(&self) -> MemoryReport {
        if self.shared.origin.is_forked() {
            let off_reason = Some("this process was forked after the layer was built".into());
            return MemoryReport { off_reason, ..MemoryReport::default() };
        }
        let (sender, answer) = mpsc::channel();
        if let Some(this) = self.this.upgrade()
            && !self.is_reading.swap(true, Relaxed)
        {
            let read = move || {
                let readings = this.read_devices();
                this.is_reading.store(false, Relaxed);
                let _ = sender.send(readings);
            };
            if std::thread::Builder::new().name("tracing-cuda-memory".into()).spawn(read).is_err() {
                self.is_reading.store(false, Relaxed);
            }
        } else {
            drop(sender);
        }
        self.report_with(&answer.recv_timeout(PATIENCE).unwrap_or_default())
    }

    /// A reading for each account, in their order.
    fn read_devices(&self) -> Vec<Option<FreshReading>> {
        let accounts = lock(&self.accounts).clone();
        let read = |account: &Arc<DeviceAccount>| {
            if self.context.failure.get().is_some() {
                return None;
            }
            let _access = DriverAccess::acquire()?;
            let after_readings = lock(&account.ledger).readings;
            let pool = account.read_device().map_err(|error| self.context.note_error(error)).ok()?;
            Some(FreshReading { pool, after_readings })
        };
        accounts.iter().map(read).collect()
    }

    fn report_with(&self, readings: &[Option<FreshReading>]) -> MemoryReport {
        let (failed_allocations, off_reason) = (lock(&self.failures).allocations, self.off_reason());
        let mut report = MemoryReport { failed_allocations, off_reason, ..MemoryReport::default() };
        if report.off_reason.is_some() {
            return report;
        }
        let accounts = lock(&self.accounts).clone();
        for (index, account) in accounts.iter().enumerate() {
            let mut ledger = lock(&account.ledger).clone();
            // If a launching thread has read the pool meanwhile, its reading is the newer one.
            if let Some(Some(fresh)) = readings.get(index)
                && fresh.after_readings == ledger.readings
            {
                ledger.book(fresh.pool, account.unread.peek());
            }
            let totals = *lock(&account.totals);
            report::add_device(&mut report, &self.shared, account.identity, ledger, totals, clock::now());
        }
        report.devices.sort_by_key(|memory| memory.device);
        report
    }

    /// Logs from the failing thread, since the program may end as soon as its call returns. `place` is that thread's id
    /// and its innermost span.
    fn on_failure(&self, kind: IncidentKind, message: &str, place: Option<(u64, PathId)>) {
        let is_allocation = kind == IncidentKind::OutOfMemory;
        // Outside a span there is nothing to add to the error that the program gets.
        if (place.is_none() && !is_allocation)
            || !lock(&self.failures).admit(kind, place.map(|(_, path)| path), clock::now())
        {
            return;
        }
        let Some(worker) = self.worker.get().and_then(Weak::upgrade) else { return };
        let open = place.and_then(|(thread, path)| worker.tracker()?.open_spans(thread, path));
        let what = if is_allocation { "a GPU allocation failed" } else { "a CUDA call failed" };
        let summary = match open.as_ref().and_then(|open| open.in_flight().first()) {
            Some(innermost) => format!("{what} in {innermost}: {message}"),
            None => format!("{what} outside any span: {message}"),
        };
        let memory = is_allocation.then(|| Arc::new(self.report()));
        let incident = Incident { kind, summary, streams: open.into_iter().collect(), memory };
        if let Some(mut tracker) = worker.tracker() {
            tracker.note_incident(incident.clone());
        }
        lock(&self.incidents).push(incident.clone());
        self.shared.wake_worker();
        self.log.write_incident(&incident);
    }
}
