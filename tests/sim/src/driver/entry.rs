//! How a thread enters the driver: the one lock, the switches that are read without it, host costs and `fork`.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::state::driver::DriverState;
use super::timeline::host_now;
use super::{costs, memo};

pub static MEASURED_COSTS: AtomicBool = AtomicBool::new(false);
/// Zero, or calls block on every thread but the one with this `pthread_t`.
pub static BLOCK_ALL_BUT: AtomicU64 = AtomicU64::new(0);
/// The one symbol whose calls block, or [`EVERY_SYMBOL`].
pub static BLOCKED_SYMBOL: AtomicUsize = AtomicUsize::new(EVERY_SYMBOL);
pub const EVERY_SYMBOL: usize = usize::MAX;
pub static BLOCKED_CALLS: AtomicU64 = AtomicU64::new(0);
pub static FORKED: AtomicBool = AtomicBool::new(false);

/// Stands for the real driver's lock: held while a cost is paid, so that threads queue up as they do there.
static COST_LOCK: Mutex<()> = Mutex::new(());
static DRIVER: LazyLock<Mutex<DriverState>> = LazyLock::new(|| {
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork_in_child)) };
    Mutex::new(DriverState::new(1))
});

thread_local! {
    pub static NANOS_INSIDE: Cell<u64> = const { Cell::new(0) };
    static HELD_FOR_FORK: RefCell<Option<MutexGuard<'static, DriverState>>> = const { RefCell::new(None) };
}

pub const POLL: Duration = Duration::from_micros(50);

pub fn lock_state() -> MutexGuard<'static, DriverState> {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks the driver on behalf of the calling thread.
pub fn lock() -> MutexGuard<'static, DriverState> {
    let mut driver = lock_state();
    driver.caller = driver.threads.calling(*EXIT_KEY);
    driver
}

pub fn this_thread() -> u64 {
    // SAFETY: no preconditions.
    unsafe { libc::pthread_self() as u64 }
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
pub fn pay(cost: u64, began: u64) -> u64 {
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

/// Its destructor runs after those of Rust's thread-locals, which may still call the driver.
static EXIT_KEY: LazyLock<libc::pthread_key_t> = LazyLock::new(|| {
    let mut key = 0;
    // SAFETY: `key` is valid for writing, and the destructor is in this library, which is never unloaded.
    assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(thread_ended)) }, 0);
    key
});

extern "C" fn thread_ended(_: *mut c_void) {
    let mut driver = lock_state();
    for (_, stream) in driver.threads.end_calling() {
        driver.streams.remove(stream);
    }
}
