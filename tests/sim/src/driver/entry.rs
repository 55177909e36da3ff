//! What every call goes through: the lock, counting, injected failures, blocking, host costs, fork and exit.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::abi::{Call, SYMBOLS};
use super::account::Account;
use super::codes::*;
use super::context::Owner;
use super::environment::Settings;
use super::timeline::{Moment, host_now};
use super::{Driver, costs, cupti, logs, memo};

pub static MEASURED_COSTS: AtomicBool = AtomicBool::new(false);
/// Zero, or calls block on every thread but the one with this `pthread_t`.
pub static BLOCK_ALL_BUT: AtomicU64 = AtomicU64::new(0);
/// The one symbol whose calls block, or [`EVERY_SYMBOL`].
pub static BLOCKED_SYMBOL: AtomicUsize = AtomicUsize::new(EVERY_SYMBOL);
pub const EVERY_SYMBOL: usize = usize::MAX;
pub static BLOCKED_CALLS: AtomicU64 = AtomicU64::new(0);
static FORKED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);

/// Stands for the real driver's lock: held while a cost is paid, so that threads queue up as they do there.
static COST_LOCK: Mutex<()> = Mutex::new(());
static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| {
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork_in_child)) };
    Mutex::new(Driver::new(1))
});

thread_local! {
    pub static NANOS_INSIDE: Cell<u64> = const { Cell::new(0) };
    static HELD_FOR_FORK: RefCell<Option<MutexGuard<'static, Driver>>> = const { RefCell::new(None) };
}

const POLL: Duration = Duration::from_micros(50);

#[derive(Default)]
pub struct Epilogue {
    /// Block until then, or until the context dies.
    wait: Option<(Owner, Moment)>,
    /// Replaces the call's usual host cost.
    pub cost: Option<u64>,
    /// This is a second attempt at the call.
    pub retrying: bool,
}

impl Driver {
    pub fn init(&mut self, flags: u32) -> Answer {
        if flags != 0 {
            return Err(INVALID_VALUE);
        }
        if !self.initialised {
            self.apply(Settings::read().map_err(|problem| {
                eprintln!("The simulated driver cannot start. {problem}");
                INVALID_VALUE
            })?);
            self.initialised = true;
            // SAFETY: the handler is a function of this library, which is never unloaded.
            unsafe { libc::atexit(at_exit) };
        }
        Ok(())
    }

    fn apply(&mut self, settings: Settings) {
        if settings.has_measured_costs {
            self.stream_costs = costs::StreamCosts::MEASURED;
            MEASURED_COSTS.store(true, Relaxed);
        }
        if let Some(bytes) = settings.memory {
            self.pools.set_total(bytes);
        }
        self.wave_nanos = settings.wave_nanos.unwrap_or(0);
        self.head_start_nanos = settings.head_start_nanos.unwrap_or(0);
        self.elapsed_scale = settings.elapsed_percent.map_or(1.0, |percent| percent as f64 / 100.0);
        self.account = settings.account.map(Account::new);
    }

    /// Makes this a synchronising call, which returns at `moment`.
    pub fn return_at(&mut self, context: Owner, moment: Moment) {
        self.thread().calls.synchronising += 1;
        self.thread().has_just_waited = true;
        self.epilogue.wait = Some((context, moment));
    }
}

pub fn lock_state() -> MutexGuard<'static, Driver> {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks the driver on behalf of the calling thread.
pub fn lock() -> MutexGuard<'static, Driver> {
    let mut driver = lock_state();
    driver.caller = driver.threads.calling();
    driver
}

pub fn this_thread() -> u64 {
    // SAFETY: no preconditions.
    unsafe { libc::pthread_self() as u64 }
}

/// Makes one call and gives its `CUresult`.
pub fn enter(call: Call, mut body: impl FnMut(&mut Driver) -> Answer) -> u32 {
    cupti::around(call, || code_of(run(call, &mut body)))
}

fn code_of(answer: Answer) -> u32 {
    match answer.map_err(|stop| if stop == Stop::Stale { CONTEXT_IS_DESTROYED } else { stop }) {
        Ok(()) => 0,
        Err(Stop::Error(code)) => code,
        Err(stop) => unreachable!("{stop:?} is handled inside the driver"),
    }
}

fn run(call: Call, body: &mut dyn FnMut(&mut Driver) -> Answer) -> Answer {
    if matches!(call, Call::cuGetErrorName | Call::cuGetErrorString) {
        // Mere table look-ups: they work at any time, and are not counted.
        return body(&mut lock_state());
    }
    wait_while_blocked(call);
    let measured = MEASURED_COSTS.load(Relaxed);
    let staged_cost = costs::STAGED[call as usize].load(Relaxed);
    let cost = if staged_cost > 0 { staged_cost } else { costs::host(call, measured) };
    let began = if measured || cost > 0 { host_now() } else { 0 };

    let (mut answer, epilogue) = attempt(call, body);
    if let Some((context, moment)) = &epilogue.wait {
        answer = wait(*context, moment);
        if is_explicit_synchronize(call) {
            lock_state().pools.release_above_thresholds();
        }
    }
    if let Err(Stop::Error(code)) = answer {
        let listeners = lock_state().logs.listeners_for(code);
        logs::deliver(&listeners, SYMBOLS[call as usize], code);
    }

    // In a forked child, some thread of the parent may have held `COST_LOCK`.
    if measured && !FORKED.load(Relaxed) {
        let ended = pay(epilogue.cost.unwrap_or(cost), began);
        NANOS_INSIDE.set(NANOS_INSIDE.get() + (ended - began));
    } else if cost > 0 {
        spin_until(began + cost);
    }
    answer
}

fn is_explicit_synchronize(call: Call) -> bool {
    use Call::*;
    matches!(call, cuStreamSynchronize | cuEventSynchronize | cuCtxSynchronize | cuCtxSynchronize_v2)
}

fn attempt(call: Call, body: &mut dyn FnMut(&mut Driver) -> Answer) -> (Answer, Epilogue) {
    let mut retrying = false;
    loop {
        let mut driver = lock();
        driver.epilogue.retrying = retrying;
        let answer = preempt(&driver, call).unwrap_or_else(|| body(&mut driver));
        if !memo::is_harmless(call) || answer.is_err_and(|stop| stop != NOT_READY) {
            memo::forget();
        }
        if !retrying && answer != Err(Stop::Stale) {
            driver.thread().calls.by_symbol[call as usize] += 1;
        }
        if let Err(Stop::Error(code)) = answer
            && is_misuse(call, answer)
            && driver.failing[call as usize].is_none()
        {
            driver.counters.misuses += 1;
            driver.counters.first_misuse.get_or_insert((call as usize, code));
        }
        let epilogue = std::mem::take(&mut driver.epilogue);
        if answer != Err(Stop::Retry) {
            return (answer, epilogue);
        }
        drop(driver);
        retrying = true;
        // A full queue lasts for milliseconds, and a thread that woke for every free place would take a whole core.
        std::thread::sleep(20 * POLL);
    }
}

/// Whether compute-sanitizer would blame the caller for this answer. It reports every failed call but a query of
/// unfinished work; those that only pass on a kernel's fault, or the lack of a context, are no misuse.
fn is_misuse(call: Call, answer: Answer) -> bool {
    match answer {
        Err(NOT_READY) => !matches!(call, Call::cuEventQuery | Call::cuStreamQuery),
        Err(CONTEXT_IS_DESTROYED | INVALID_HANDLE | INVALID_VALUE) => true,
        Err(NOT_PERMITTED) => logs::is_in_callback(),
        _ => false,
    }
}

/// The answer, where the state of the process settles it before the call is looked at.
fn preempt(driver: &Driver, call: Call) -> Option<Answer> {
    if EXITING.load(Relaxed) {
        Some(Err(DEINITIALIZED))
    } else if FORKED.load(Relaxed) {
        let pretends =
            matches!(call, Call::cuEventQuery | Call::cuEventRecord | Call::cuEventRecordWithFlags);
        Some(if pretends { Ok(()) } else { Err(NOT_INITIALIZED) })
    } else if logs::is_in_callback() {
        Some(Err(NOT_PERMITTED))
    } else if let Some(code) = driver.failing[call as usize] {
        Some(Err(Stop::Error(code)))
    } else if !driver.initialised && !matches!(call, Call::cuInit | Call::cuDriverGetVersion) {
        Some(Err(NOT_INITIALIZED))
    } else {
        None
    }
}

fn wait_while_blocked(call: Call) {
    let blocked = || {
        let exempt = BLOCK_ALL_BUT.load(Relaxed);
        exempt != 0
            && exempt != this_thread()
            && [EVERY_SYMBOL, call as usize].contains(&BLOCKED_SYMBOL.load(Relaxed))
    };
    if blocked() {
        BLOCKED_CALLS.fetch_add(1, Relaxed);
        while blocked() {
            std::thread::sleep(POLL);
        }
        BLOCKED_CALLS.fetch_sub(1, Relaxed);
    }
}

fn wait(context: Owner, moment: &Moment) -> Answer {
    // A sleep overshoots, so the last stretch is spun.
    const SPIN: u64 = 150_000;
    loop {
        let driver = lock_state();
        let now = driver.timeline.now();
        driver.health(context)?;
        let left = moment.time().saturating_sub(now);
        drop(driver);
        match left {
            0 => return Ok(()),
            1..=SPIN => _ = spin_until(host_now() + left),
            _ => std::thread::sleep(Duration::from_nanos((left - SPIN).min(500_000))),
        }
    }
}

/// Blocks until the work that is now queued has ended, and then holds the driver's lock for `cost`.
pub fn drain_and_pay(cost: u64) {
    let driver = lock_state();
    let queued: Vec<_> = driver.contexts.values().map(|context| context.all_work.clone()).collect();
    drop(driver);
    while queued.iter().any(|end| end.time() > lock_state().timeline.now()) {
        std::thread::sleep(POLL);
    }
    if MEASURED_COSTS.load(Relaxed) {
        pay(cost, host_now());
    }
}

/// Keeps the thread busy until the call has taken `cost`, not counting any wait for the lock. Gives the time then.
fn pay(cost: u64, began: u64) -> u64 {
    if cost < costs::TAKES_THE_LOCK {
        return spin_until(began + cost);
    }
    if let Ok(_held) = COST_LOCK.try_lock() {
        return spin_until(began + cost);
    }
    let left = cost.saturating_sub(host_now() - began);
    let _held = COST_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    spin_until(host_now() + left)
}

pub fn spin_until(host_time: u64) -> u64 {
    loop {
        let now = host_now();
        if now >= host_time {
            return now;
        }
    }
}

extern "C" fn at_exit() {
    EXITING.store(true, Relaxed);
    memo::forget();
    let mut driver = lock_state();
    if let Some(account) = driver.account.take()
        && !FORKED.load(Relaxed)
    {
        account.finish(&driver.counters);
    }
}

// The forking thread takes the lock, so that the child never inherits it from a thread that it does not have.
extern "C" fn before_fork() {
    let _ = HELD_FOR_FORK.try_with(|held| held.replace(Some(lock_state())));
}

extern "C" fn after_fork() {
    let _ = HELD_FOR_FORK.try_with(RefCell::take);
}

extern "C" fn after_fork_in_child() {
    if let Ok(Some(driver)) = HELD_FOR_FORK.try_with(RefCell::take) {
        // A child forked before `cuInit` can use the driver.
        FORKED.store(driver.initialised, Relaxed);
        memo::forget();
    }
    BLOCK_ALL_BUT.store(0, Relaxed);
}
