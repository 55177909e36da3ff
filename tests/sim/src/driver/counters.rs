//! What the simulated driver counts.

use std::fmt;
use std::time::Duration;

use super::device::DEVICES;
use super::symbols::{SYMBOLS, versions_of};

/// Counts for the whole process since the session began.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Counters {
    /// Graph captures that a forbidden call invalidated.
    pub ruined_captures: u64,
    /// Calls that blocked the host because their stream's queue was full.
    pub full_queue_blocks: u64,
    /// The most timed events that any one stream held and the GPU had not reached.
    pub peak_unfinished_events: u64,
    /// Calls refused because their context was destroyed or had a sticky error.
    pub calls_on_dead_contexts: u64,
    /// Calls given a destroyed or made-up handle, on which the real driver may crash.
    pub uses_of_destroyed_handles: u64,
    /// Calls with a destroyed context or handle, or that compute-sanitizer would report. Any fails the session.
    pub misuses: u64,
    /// The first of them: its place among the symbols, and its answer.
    pub(crate) first_misuse: Option<(usize, u32)>,
    /// Contexts that came into being on each device, primary or not.
    pub contexts_created: [u64; DEVICES],
    /// Calls of `cuDevicePrimaryCtxRetain` for each device.
    pub primary_retains: [u64; DEVICES],
    /// References to primary contexts that are held now.
    pub primary_references: u64,
    /// Events made.
    pub events_created: u64,
    /// Those of them that were made with `CU_EVENT_BLOCKING_SYNC`.
    pub blocking_events: u64,
    /// Events that are not destroyed, nor is their context.
    pub live_events: u64,
    /// Streams made. The legacy and per-thread ones are not counted.
    pub streams_created: u64,
    /// Those of them that are not destroyed, nor is their context.
    pub live_streams: u64,
    /// Kernels queued, directly or by a graph.
    pub kernels: u64,
    /// Copies queued.
    pub copies: u64,
    /// Fills queued.
    pub fills: u64,
    /// Allocations of device memory.
    pub allocations: u64,
    /// Frees of device memory.
    pub frees: u64,
    /// Log callbacks that are registered now. They belong to the process, and outlive a session.
    pub log_callbacks: u64,
    /// The summed durations of the kernels, copies and fills.
    pub gpu_work: Duration,
}

/// How the memory of one device is taken, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// All of it, as `cuMemGetInfo` gives it.
    pub total: u64,
    /// What is left after `pool_reserved`, `graphs` and `outside_pools`.
    pub free: u64,
    /// Allocated from the device's pools, and not yet freed.
    pub pool_used: u64,
    /// What the pools hold, in use or not. They grow by 32 MiB at a time.
    pub pool_reserved: u64,
    /// What is mapped for the allocation nodes of graphs.
    pub graphs: u64,
    /// What `cuMemAlloc` gave, and what other processes hold.
    pub outside_pools: u64,
}

/// The driver calls that some threads made since the session began.
#[derive(Clone, Copy, PartialEq)]
pub struct Calls {
    pub(crate) by_symbol: [u64; SYMBOLS.len()],
    pub(crate) synchronising: u64,
}

impl Calls {
    /// Calls of one function, such as `"cuEventDestroy"`, in all its `_v` versions. Panics on an unknown name.
    pub fn of(&self, name: &str) -> u64 {
        versions_of(name).into_iter().map(|symbol| self.by_symbol[symbol]).sum()
    }

    /// Calls of any function but `cuGetErrorName` and `cuGetErrorString`.
    pub fn total(&self) -> u64 {
        self.by_symbol.iter().sum()
    }

    /// Calls that wait for the GPU, whether or not it was busy: synchronisations, blocking copies, `cuMemFree`.
    pub fn synchronising(&self) -> u64 {
        self.synchronising
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.by_symbol.iter_mut().zip(other.by_symbol).for_each(|(sum, count)| *sum += count);
        self.synchronising += other.synchronising;
    }
}

impl Default for Calls {
    fn default() -> Self {
        Self { by_symbol: [0; SYMBOLS.len()], synchronising: 0 }
    }
}

impl fmt::Debug for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(SYMBOLS.iter().zip(self.by_symbol).filter(|(_, count)| *count > 0)).finish()
    }
}
