//! All that the driver knows, behind its one lock.

use super::capture::Capture;
use super::command::{GraphIds, GraphState};
use super::context::{Context, Owner};
use super::event::EventState;
use super::memory::Memory;
use super::module::{Function, Module};
use super::stream::Stream;
use super::threads::{Thread, Threads};
use crate::driver::account::Account;
use crate::driver::codes::{INVALID_HANDLE, Stop};
use crate::driver::costs::StreamCosts;
use crate::driver::counters::Counters;
use crate::driver::logs::Logs;
use crate::driver::pool::Pools;
use crate::driver::symbols::SYMBOLS;
use crate::driver::table::{Handle, Kind, Table};
use crate::driver::timeline::{Moment, Timeline};

/// How many unfinished commands a stream holds before the next one blocks the host.
const QUEUE_DEPTH: usize = 1_021;

pub struct DriverState {
    // These outlive a session.
    pub initialised: bool,
    pub last_id: u64,
    pub threads: Threads,
    pub memory: Memory,
    pub logs: Logs,

    pub session: u16,
    pub timeline: Timeline,
    pub stream_costs: StreamCosts,
    /// The step in which the timer of events advances.
    pub timer_tick: u64,
    pub queue_depth: usize,
    /// How long a kernel that the driver does not know takes for each wave of blocks.
    pub wave_nanos: u64,
    /// How much longer a thread's first work takes after it has waited for the GPU.
    pub head_start_nanos: u64,
    pub account: Option<Account>,
    pub pools: Pools,
    pub is_mig: bool,
    pub has_reversed_times: bool,
    /// What `cuEventElapsedTime` multiplies the true time by.
    pub elapsed_scale: f64,
    pub contexts: Table<Context>,
    pub streams: Table<Stream>,
    pub events: Table<EventState>,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub graphs: Table<GraphState>,
    pub graph_ids: GraphIds,
    pub captures: Vec<Capture>,
    pub gates: Table<Moment>,
    pub failing: [Option<u32>; SYMBOLS.len()],
    pub counters: Counters,

    /// The thread that holds the lock.
    pub caller: Handle,
    /// What is left for `entry` to do for that thread, after unlocking.
    pub epilogue: Epilogue,
}

impl DriverState {
    pub fn new(session: u16) -> Self {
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
            pools: Pools::new(session),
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
            failing: [None; SYMBOLS.len()],
            counters: Counters::default(),
            caller: Handle::NULL,
            epilogue: Default::default(),
        }
    }

    /// Destroys every context, and forgets all faults and counts.
    pub fn start_session(&mut self) {
        let Self { initialised, last_id, mut threads, mut memory, mut logs, caller, .. } =
            std::mem::replace(self, Self::new(self.session.checked_add(1).unwrap_or(1)));
        threads.start_session(caller);
        memory.forget_device_memory();
        logs.logged = Default::default();
        (self.initialised, self.last_id, self.caller) = (initialised, last_id, caller);
        (self.threads, self.memory, self.logs) = (threads, memory, logs);
    }

    pub fn thread(&mut self) -> &mut Thread {
        &mut self.threads.live[self.caller]
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn is_stale(&self, handle: Handle) -> bool {
        self.contexts.is_from_earlier_session(handle)
    }

    /// The error for a handle that is not in its table.
    pub fn unknown(&mut self, handle: Handle) -> Stop {
        if self.is_stale(handle) {
            return Stop::Stale;
        }
        self.counters.uses_of_destroyed_handles += u64::from(handle != Handle::NULL);
        INVALID_HANDLE
    }
}

#[derive(Default)]
pub struct Epilogue {
    /// Block until then, or until the context dies.
    pub wait: Option<(Owner, Moment)>,
    /// Replaces the call's usual host cost.
    pub cost: Option<u64>,
    /// This is a second attempt at the call.
    pub retrying: bool,
}
