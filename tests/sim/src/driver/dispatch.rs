//! What every call goes through: counting, injected failures, blocking, host costs and exit.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::account::Account;
use super::codes::*;
use super::entry::{
    BLOCK_ALL_BUT, BLOCKED_CALLS, BLOCKED_SYMBOL, EVERY_SYMBOL, FORKED, MEASURED_COSTS, NANOS_INSIDE, POLL,
    lock, lock_state, pay, spin_until, this_thread,
};
use super::environment::Settings;
use super::memo::EPOCH;
use super::state::context::Owner;
use super::state::driver::{DriverState, Epilogue};
use super::symbols::{Call, SYMBOLS};
use super::table::Handle;
use super::timeline::{Moment, host_now};
use super::{costs, cupti, logs, memo};

static EXITING: AtomicBool = AtomicBool::new(false);

impl DriverState {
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

/// Makes one call and gives its `CUresult`.
pub fn enter(call: Call, mut body: impl FnMut(&mut DriverState) -> Answer) -> u32 {
    cupti::callbacks::around(call, || code_of(run(call, &mut body)))
}

fn code_of(answer: Answer) -> u32 {
    match answer.map_err(|stop| if stop == Stop::Stale { CONTEXT_IS_DESTROYED } else { stop }) {
        Ok(()) => 0,
        Err(Stop::Error(code)) => code,
        Err(stop) => unreachable!("{stop:?} is handled inside the driver"),
    }
}

fn run(call: Call, body: &mut dyn FnMut(&mut DriverState) -> Answer) -> Answer {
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

fn attempt(call: Call, body: &mut dyn FnMut(&mut DriverState) -> Answer) -> (Answer, Epilogue) {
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
fn preempt(driver: &DriverState, call: Call) -> Option<Answer> {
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

thread_local! {
    /// For each look-up: the epoch, the argument and the answer.
    static LAST: [Cell<(u64, Handle, u64)>; 4] = const { [const { Cell::new((0, Handle::NULL, 0)) }; 4] };
}

/// Makes one of the look-ups, and gives its `CUresult`.
#[inline]
pub fn look_up(
    call: Call,
    argument: Handle,
    ask: impl Fn(&mut DriverState) -> Answer<u64>,
    tell: impl Fn(u64) -> Answer,
) -> u32 {
    let slot = match call {
        Call::cuCtxGetCurrent => 0,
        Call::cuCtxGetId => 1,
        Call::cuDevicePrimaryCtxGetState => 2,
        _ => 3,
    };
    let (epoch, asked, answer) = LAST.with(|last| last[slot].get());
    let may_recall = MEASURED_COSTS.load(Relaxed) && BLOCK_ALL_BUT.load(Relaxed) == 0;
    if may_recall && (epoch, asked) == (EPOCH.load(Relaxed), argument) && tell(answer).is_ok() {
        return 0;
    }
    enter(call, |driver| {
        let answer = ask(driver)?;
        LAST.with(|last| last[slot].set((EPOCH.load(Relaxed), argument, answer)));
        tell(answer)
    })
}
