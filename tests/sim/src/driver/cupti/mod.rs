//! A simulated CUPTI, exported by the same library.
//!
//! It is as awkward as the real one is allowed to be: records are shuffled and spread over several buffers, which come
//! back in any order and only when all in them have ended; every driver call uses up a correlation id; and its clock
//! and its stream ids are not the driver's.

mod abi;
mod buffers;
pub mod callbacks;
mod clock;
mod delivery;
mod records;

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use self::buffers::Buffers;
use self::clock::TICKS_PER_NANOSECOND;
use self::records::Pending;
use super::costs;
use super::device::DRIVER_VERSION;
use super::entry::{self, MEASURED_COSTS};
use super::state::activity::Activity;
use super::state::driver::DriverState;
use super::symbols::SYMBOLS;

const DRIVER_API: u32 = 1;
const STATE: u32 = 6;

/// How the simulated CUPTI behaves. The default is a healthy CUDA 13.0.
#[derive(Clone, Copy, Debug)]
pub struct CuptiStaging {
    /// What `cuptiGetVersion` gives.
    pub version: u32,
    /// What `cuDriverGetVersion` gives. No CUPTI starts on a driver for an earlier major version of CUDA.
    pub driver_version: i32,
    /// While this is set, `cuptiActivityDisable` does not return, as can happen before CUDA 13.0 Update 1.
    pub hangs_in_disable: bool,
    /// Another client has subscribed.
    pub is_taken: bool,
    /// The error that `cuptiActivityEnable` gives, if not zero.
    pub enable_error: u32,
    /// Decides the order of records and buffers.
    pub seed: u64,
    /// Each buffer gets between one and this many records, if it has the room.
    pub records_per_buffer: usize,
    /// This many of the next records are dropped, as if there were no buffer for them.
    pub records_to_drop: usize,
    /// About half of the records have no times, as when the device has no memory for them.
    pub loses_times: bool,
    /// More than one stands for another client's timestamp callback, which gives ticks instead of nanoseconds.
    pub ticks_per_nanosecond: u64,
}

impl Default for CuptiStaging {
    fn default() -> Self {
        Self {
            version: 130_001,
            driver_version: DRIVER_VERSION,
            hangs_in_disable: false,
            is_taken: false,
            enable_error: 0,
            seed: 1,
            records_per_buffer: 2_000,
            records_to_drop: 0,
            loses_times: false,
            ticks_per_nanosecond: 1,
        }
    }
}

/// What has been done with the simulated CUPTI.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CuptiCounters {
    /// From `cuptiSubscribe` to `cuptiFinalize`: unsubscribing is not enough.
    pub is_in_driver: bool,
    /// Whether a thread is in `cuptiFinalize`.
    pub is_finalizing: bool,
    /// Whether it has a subscriber.
    pub is_subscribed: bool,
    /// Whether allocations and frees give records.
    pub follows_memory: bool,
    /// Whether kernels give records.
    pub is_recording: bool,
    /// Calls of `cuptiSubscribe` and `cuptiFinalize`, which wait for the GPU, on a thread that has launched work.
    pub waits_on_launching_threads: u64,
    /// Successful calls of `cuptiSubscribe`.
    pub subscriptions: u64,
    /// Calls of `cuptiSubscribe` that put CUPTI into the driver while a graph was being captured.
    pub attaches_beside_captures: u64,
    /// Calls of `cuptiActivityDisable` for kernels, and of `cuptiActivityFlushAll`. Neither is safe before CUDA 13.0
    /// Update 1.
    pub disables: u64,
    /// See `disables`.
    pub flushes: u64,
    /// Graphs launched after the first subscription. Before CUDA 13.1 Update 1, their correlation ids can be wrong.
    pub replays_after_restart: u64,
    /// Calls of the subscriber.
    pub callbacks: u64,
    /// Buffers that it holds.
    pub buffers_held: u64,
    /// Buffers that it has returned.
    pub buffers_returned: u64,
    /// Requests that got no buffer or a misaligned one, dead subscribers used, and calls that submit work during
    /// `cuptiFinalize`. Also `cuptiFinalize` outside an exit callback, during a graph capture, with buffers held, or
    /// after a graph was captured, instantiated, uploaded or updated with CUPTI in the driver.
    pub misuses: u64,
}

type OnCall = unsafe extern "C" fn(*mut c_void, u32, u32, *const CallbackData);

/// A `CUpti_CallbackData`.
#[repr(C)]
struct CallbackData {
    site: u32,
    function_name: *const c_char,
    arguments: *const u64,
    result: *const u32,
    unmodelled: [usize; 2],
    context_uid: u32,
    correlation_data: *mut u64,
    correlation: u32,
}

#[derive(Default)]
struct Cupti {
    staging: CuptiStaging,
    counters: CuptiCounters,
    /// With its user data.
    subscriber: Option<(OnCall, usize)>,
    /// By callback id.
    enabled_calls: Vec<bool>,
    follows_state: bool,
    /// A graph may hold state of this attachment's.
    has_touched_graph: bool,
    /// How many threads are past the entry callback of a call that submits work, and not yet at its exit.
    submitting_threads: u64,
    buffers: Buffers,
}

impl Cupti {
    fn note_waiting_call(&mut self) {
        self.counters.waits_on_launching_threads += u64::from(HAS_LAUNCHED.get());
    }

    fn leave_driver(&mut self) {
        (self.subscriber, self.follows_state, self.buffers) = (None, false, Buffers::default());
        self.has_touched_graph = false;
        IS_IN_DRIVER.store(false, Relaxed);
        HAS_RECORDED.store(false, Relaxed);
        ENABLED_KINDS.store(0, Relaxed);
        LAST_CORRELATION.store(0, Relaxed);
        FINALIZED.fetch_add(1, Relaxed);
    }
}

static IS_IN_DRIVER: AtomicBool = AtomicBool::new(false);
/// Records have been on in this attachment, which leaves launches slower until it is finalized.
static HAS_RECORDED: AtomicBool = AtomicBool::new(false);
static FINALIZED: AtomicU64 = AtomicU64::new(0);
static STAGED_DRIVER_VERSION: AtomicI32 = AtomicI32::new(DRIVER_VERSION);
/// A bit for each kind of record.
static ENABLED_KINDS: AtomicU64 = AtomicU64::new(0);
static LAST_CORRELATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// What the call that this thread is in has queued.
    static QUEUED: RefCell<Vec<Pending>> = const { RefCell::new(Vec::new()) };
    /// The first argument of the call that this thread is in, for the few calls that note it.
    static FIRST_ARGUMENT: Cell<u64> = const { Cell::new(0) };
    static HAS_LAUNCHED: Cell<bool> = const { Cell::new(false) };
    static IS_IN_EXIT_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Never taken while the driver's lock is held.
fn lock() -> MutexGuard<'static, Cupti> {
    static CUPTI: LazyLock<Mutex<Cupti>> = LazyLock::new(Mutex::default);
    CUPTI.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn stage(staging: CuptiStaging) {
    let mut cupti = lock();
    cupti.buffers.reseed(staging.seed);
    cupti.staging = staging;
    STAGED_DRIVER_VERSION.store(staging.driver_version, Relaxed);
    TICKS_PER_NANOSECOND.store(staging.ticks_per_nanosecond, Relaxed);
}

/// A fatal error: CUPTI tells its subscriber, and finalizes itself.
pub fn fail() {
    const FATAL_ERROR: u32 = 1;
    /// A `CUpti_StateData`.
    #[repr(C)]
    struct StateData(u32, *const c_char);

    let cupti = lock();
    let subscriber = cupti.subscriber.filter(|_| cupti.follows_state);
    drop(cupti);
    if let Some((on_call, user_data)) = subscriber {
        let data = StateData(8, c"out of memory".as_ptr());
        // SAFETY: the subscriber gave this function for this purpose.
        unsafe { on_call(user_data as *mut c_void, STATE, FATAL_ERROR, (&raw const data).cast()) };
    }
    lock().leave_driver();
}

pub fn note_first_argument(argument: u64) {
    FIRST_ARGUMENT.set(argument);
}

pub fn finalized_attachments() -> u64 {
    FINALIZED.load(Relaxed)
}

pub fn is_recording() -> bool {
    is_enabled(records::KERNEL)
}

pub fn counters() -> CuptiCounters {
    let cupti = lock();
    CuptiCounters {
        is_in_driver: IS_IN_DRIVER.load(Relaxed),
        is_subscribed: cupti.subscriber.is_some(),
        is_recording: is_recording(),
        follows_memory: is_enabled(records::MEMORY),
        buffers_held: cupti.buffers.held(),
        ..cupti.counters
    }
}

pub fn is_in_driver() -> bool {
    IS_IN_DRIVER.load(Relaxed)
}

fn is_enabled(kind: u32) -> bool {
    ENABLED_KINDS.load(Relaxed) & 1 << kind != 0
}

/// One cost while records are on and another once they are off again, if costs are charged.
fn cost(recording: u64, idle: u64) -> u64 {
    match MEASURED_COSTS.load(Relaxed) && HAS_RECORDED.load(Relaxed) {
        true if is_recording() => recording,
        true => idle,
        false => 0,
    }
}

/// What CUPTI adds to each piece of work on its stream.
pub fn work_gap() -> u64 {
    cost(costs::TRACED_WORK_GAP, 0)
}

/// The same for a node of a graph.
pub fn node_gap() -> u64 {
    cost(costs::TRACED_NODE_GAP, costs::IDLE_CUPTI_NODE_GAP)
}

/// From CUDA 13.2 on, the first call of any function starts CUPTI, which ends the process if the driver is too old.
fn start_on_first_call() {
    let CuptiStaging { version, driver_version, .. } = lock().staging;
    if version < 130_200 || is_in_driver() {
        return;
    }
    if driver_version < 13_000 {
        std::process::abort();
    }
    // Starting allocates, which ruins a capture in global mode unless this thread is in relaxed mode.
    let _ = entry::lock().forbid_during_captures();
}

pub fn driver_version() -> i32 {
    STAGED_DRIVER_VERSION.load(Relaxed)
}

fn call_name(id: usize) -> Option<*const c_char> {
    static NAMES: LazyLock<Vec<String>> =
        LazyLock::new(|| ["INVALID"].iter().chain(SYMBOLS).map(|name| format!("{name}\0")).collect());
    NAMES.get(id).map(|name| name.as_ptr().cast())
}

impl DriverState {
    pub(super) fn profile(&self, activity: &Activity) {
        HAS_LAUNCHED.set(true);
        if ENABLED_KINDS.load(Relaxed) != 0 && activity.node.is_none_or(|node| node.is_seen) {
            let stream = &self.streams[activity.stream];
            let pending = Pending::new(activity, self.device_of(stream.context) as u32, stream.id);
            if is_enabled(pending.kind()) {
                let _ = QUEUED.try_with(|queued| queued.borrow_mut().push(pending));
            }
        }
    }
}
