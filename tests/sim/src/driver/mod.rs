//! The driver: what the shared library exports, and the state behind it.
//!
//! A call goes from `abi` through `entry`, which counts it, locks the [`Driver`] and charges its cost, to a method
//! in the module of its subject. The copy of this code in the rlib is never run; the harness reaches the loaded
//! one through `control`.

pub mod abi;
mod account;
mod activity;
mod capture;
mod codes;
mod context;
pub mod control;
pub mod costs;
pub mod cupti;
mod device;
mod entry;
mod environment;
mod event;
pub mod graph;
mod ipc;
pub mod logs;
mod memo;
mod memory;
mod module;
mod pool;
mod stream;
pub mod table;
mod threads;
mod timeline;
mod work;

use crate::counters::Counters;
use codes::{INVALID_HANDLE, Stop};
use table::{Handle, Kind, Table};
use timeline::{Moment, Timeline};

/// How many unfinished commands a stream holds before the next one blocks the host.
const QUEUE_DEPTH: usize = 1_021;

struct Driver {
    // These outlive a session.
    initialised: bool,
    last_id: u64,
    threads: threads::Threads,
    memory: memory::Memory,
    logs: logs::Logs,

    session: u16,
    timeline: Timeline,
    stream_costs: costs::StreamCosts,
    /// The step in which the timer of events advances.
    timer_tick: u64,
    queue_depth: usize,
    /// How long a kernel that the driver does not know takes for each wave of blocks.
    wave_nanos: u64,
    /// How much longer a thread's first work takes after it has waited for the GPU.
    head_start_nanos: u64,
    account: Option<account::Account>,
    pools: pool::Pools,
    is_mig: bool,
    has_reversed_times: bool,
    /// What `cuEventElapsedTime` multiplies the true time by.
    elapsed_scale: f64,
    contexts: Table<context::Context>,
    streams: Table<stream::Stream>,
    events: Table<event::Event>,
    modules: Table<module::Module>,
    functions: Table<module::Function>,
    graphs: Table<graph::Graph>,
    graph_ids: graph::GraphIds,
    captures: Vec<capture::Capture>,
    gates: Table<Moment>,
    failing: [Option<u32>; abi::SYMBOLS.len()],
    counters: Counters,

    /// The thread that holds the lock.
    caller: Handle,
    /// What is left for `entry` to do for that thread, after unlocking.
    epilogue: entry::Epilogue,
}

impl Driver {
    fn new(session: u16) -> Self {
        Self {
            initialised: false,
            last_id: 0,
            threads: Default::default(),
            memory: Default::default(),
            logs: Default::default(),
            session,
            timeline: Timeline::default(),
            stream_costs: Default::default(),
            timer_tick: 1,
            queue_depth: QUEUE_DEPTH,
            wave_nanos: 0,
            head_start_nanos: 0,
            account: None,
            pools: pool::Pools::new(session),
            is_mig: false,
            has_reversed_times: false,
            elapsed_scale: 1.0,
            contexts: Table::new(Kind::Context, session),
            streams: Table::new(Kind::Stream, session),
            events: Table::new(Kind::Event, session),
            modules: Table::new(Kind::Module, session),
            functions: Table::new(Kind::Function, session),
            graphs: Table::new(Kind::Graph, session),
            graph_ids: Default::default(),
            captures: Vec::new(),
            gates: Table::new(Kind::Gate, session),
            failing: [None; abi::SYMBOLS.len()],
            counters: Counters::default(),
            caller: Handle::NULL,
            epilogue: Default::default(),
        }
    }

    /// Destroys every context, and forgets all faults and counts.
    fn start_session(&mut self) {
        let Self { initialised, last_id, mut threads, mut memory, mut logs, caller, .. } =
            std::mem::replace(self, Self::new(self.session.checked_add(1).unwrap_or(1)));
        threads.start_session(caller);
        memory.forget_device_memory();
        logs.logged = Default::default();
        (self.initialised, self.last_id, self.caller) = (initialised, last_id, caller);
        (self.threads, self.memory, self.logs) = (threads, memory, logs);
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn is_stale(&self, handle: Handle) -> bool {
        self.contexts.is_from_earlier_session(handle)
    }

    /// The error for a handle that is not in its table.
    fn unknown(&mut self, handle: Handle) -> Stop {
        if self.is_stale(handle) {
            return Stop::Stale;
        }
        self.counters.uses_of_destroyed_handles += u64::from(handle != Handle::NULL);
        INVALID_HANDLE
    }
}
