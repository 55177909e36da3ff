//! How the harness steers the loaded library.
//!
//! The rlib and the shared library come from one run of the compiler, so they agree on Rust's layouts. They may
//! have different allocators, so nothing that owns memory crosses.

use std::sync::atomic::Ordering::Relaxed;

use super::codes::Stop;
use super::costs::{self, StreamCosts};
use super::counters::{Calls, Counters, DeviceMemory};
use super::cupti::{self, CuptiCounters, CuptiStaging};
use super::entry::{
    self, BLOCK_ALL_BUT, BLOCKED_CALLS, BLOCKED_SYMBOL, EVERY_SYMBOL, MEASURED_COSTS, NANOS_INSIDE, lock,
};
use super::logs::Logged;
use super::table::Handle;
use super::timeline::Moment;

/// See `Sim` for what each does. Handles are passed as numbers, and times as nanoseconds.
pub struct Control {
    pub start_session: fn(),
    pub set_costs: fn(bool),
    pub set_queue_depth: fn(usize),
    pub set_cost: fn(symbol: usize, nanos: u64),
    pub set_memory_limit: fn(bytes: u64),
    pub set_memory_of_other_processes: fn(device: usize, bytes: u64),
    pub memory: fn(device: usize) -> DeviceMemory,
    pub set_logged: fn(Logged),
    pub set_timer_tick: fn(u64),
    pub set_mig: fn(),
    pub reverse_times: fn(bool),
    pub close_gate: fn(stream: u64) -> Option<u64>,
    pub open_gate: fn(gate: u64),
    pub block: fn(spare_caller: bool, only_symbol: Option<usize>),
    pub unblock: fn(),
    pub blocked_calls: fn() -> u64,
    pub fault: fn(context: u64, code: u32) -> bool,
    pub fail: fn(symbol: usize, code: Option<u32>),
    pub skip: fn(u64),
    pub set_drift: fn(f64),
    pub next_transfer_takes: fn(u64),
    pub counters: fn() -> Counters,
    pub calls: fn(thread_name_prefix: &str) -> Calls,
    pub my_calls: fn() -> Calls,
    pub nanos_inside: fn() -> u64,
    pub stage_cupti: fn(CuptiStaging),
    pub fail_cupti: fn(),
    pub add_loop: fn(stream: u64, body: u64, times: u32) -> bool,
    pub cupti_counters: fn() -> CuptiCounters,
}

#[unsafe(no_mangle)]
static CUDA_SIM_CONTROL: Control = Control {
    start_session: || {
        BLOCK_ALL_BUT.store(0, Relaxed);
        MEASURED_COSTS.store(false, Relaxed);
        NANOS_INSIDE.set(0);
        costs::STAGED.iter().for_each(|cost| cost.store(0, Relaxed));
        lock().start_session();
    },
    set_costs: |measured| cuda_sim_set_costs(measured),
    set_queue_depth: |depth| lock().queue_depth = depth,
    set_cost: |symbol, nanos| costs::STAGED[symbol].store(nanos, Relaxed),
    set_memory_limit: |bytes| lock().pools.set_total(bytes),
    set_memory_of_other_processes: |device, bytes| lock().pools.set_other_processes(device, bytes),
    memory: |device| lock().pools.of_device(device),
    set_logged: |logged| lock().logs.logged = logged,
    set_timer_tick: |nanos| lock().timer_tick = nanos.max(1),
    set_mig: || lock().is_mig = true,
    reverse_times: |on| lock().has_reversed_times = on,
    close_gate: |stream| lock().close_gate(Handle(stream)).ok().map(|gate| gate.0),
    open_gate: |gate| lock().open_gate(Handle(gate)),
    block: |spare_caller, only_symbol| {
        BLOCKED_SYMBOL.store(only_symbol.unwrap_or(EVERY_SYMBOL), Relaxed);
        BLOCK_ALL_BUT.store(if spare_caller { entry::this_thread() } else { u64::MAX }, Relaxed)
    },
    unblock: || BLOCK_ALL_BUT.store(0, Relaxed),
    blocked_calls: || BLOCKED_CALLS.load(Relaxed),
    fault: |context, code| {
        super::memo::forget();
        let mut driver = lock();
        let fault = (Moment::at(driver.timeline.now()), Stop::Error(code));
        driver.contexts.get_mut(Handle(context)).map(|context| context.faults.push(fault)).is_some()
    },
    fail: |symbol, code| {
        lock().failing[symbol] = code;
        super::memo::forget();
    },
    skip: |nanos| lock().timeline.skip(nanos),
    set_drift: |drift| lock().timeline.set_drift(drift),
    next_transfer_takes: |nanos| lock().thread().next_transfer = Some(nanos),
    counters,
    calls: |prefix| lock().threads.calls(prefix),
    my_calls: || lock().thread().calls,
    nanos_inside: || NANOS_INSIDE.get(),
    stage_cupti: cupti::stage,
    fail_cupti: cupti::fail,
    add_loop: |stream, body, times| {
        let mut driver = lock();
        let graph = driver.capture_info(Handle(stream));
        graph.and_then(|(.., graph)| driver.add_body(graph, Handle(body), Some(times))).is_ok()
    },
    cupti_counters: cupti::counters,
};

/// Also a C function, for examples, which cannot name this crate.
#[unsafe(no_mangle)]
extern "C" fn cuda_sim_set_costs(measured: bool) {
    lock().stream_costs = if measured { StreamCosts::MEASURED } else { StreamCosts::default() };
    MEASURED_COSTS.store(measured, Relaxed);
    super::memo::forget();
}

/// Tells the account that this thread entered a span.
///
/// # Safety
/// `name` points to `length` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuda_sim_enter(name: *const u8, length: usize) {
    // SAFETY: the caller vouches for the bytes.
    let name = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(name, length) });
    let driver = &mut *lock();
    if let Some(account) = &mut driver.account {
        account.enter(driver.caller, &name);
    }
}

/// Tells the account that this thread left its innermost span.
#[unsafe(no_mangle)]
extern "C" fn cuda_sim_exit() {
    let driver = &mut *lock();
    if let Some(account) = &mut driver.account {
        account.exit(driver.caller);
    }
}

fn counters() -> Counters {
    let driver = lock();
    let events = driver.events.values().filter(|event| driver.is_alive(event.context));
    let streams = driver.streams.values().filter(|stream| stream.created && driver.is_alive(stream.context));
    let primary_references = driver.contexts.values().map(|context| context.references()).sum();
    Counters {
        primary_references,
        log_callbacks: driver.logs.callbacks() as u64,
        live_events: events.count() as u64,
        live_streams: streams.count() as u64,
        ..driver.counters
    }
}
