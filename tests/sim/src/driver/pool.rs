//! How much of each device's memory is taken: by the pools of `cuMemAllocAsync`, by graphs, and by the rest.
//!
//! These are counts alone. The allocations themselves, and their bytes, are in `memory`. A pool never fragments.

use std::ffi::c_void;

use cudarc::driver::sys::{CUgraphMem_attribute, CUmemPool_attribute, CUmemPoolProps};

use super::codes::*;
use super::counters::DeviceMemory;
use super::device::{self, DEVICES};
use super::table::{Handle, Kind, Table};

/// Pools and graphs take memory from the device in multiples of this size. It is a guess, and has not been measured.
const CHUNK: u64 = 32 << 20;

const RELEASE_THRESHOLD: u32 = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as u32;
const RESERVED: u32 = CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as u32;
const RESERVED_HIGH: u32 = CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as u32;
const USED: u32 = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT as u32;
const USED_HIGH: u32 = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH as u32;
/// The three attributes that allow kinds of reuse. Each is an `int`, where the others have 64 bits.
const REUSE_POLICIES: std::ops::RangeInclusive<u32> = 1..=3;

const GRAPH_USED: u32 = CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT as u32;
const GRAPH_USED_HIGH: u32 = CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_USED_MEM_HIGH as u32;
const GRAPH_RESERVED: u32 = CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT as u32;
const GRAPH_RESERVED_HIGH: u32 = CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH as u32;

/// Where an allocation's memory comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// `cuMemAlloc`, on the device with this ordinal.
    Plain(usize),
    Pool(Handle),
    /// An allocation node of a graph, on the device with this ordinal.
    Graph(usize),
}

/// A number of bytes, and the highest that it has been since the program last reset that mark.
#[derive(Clone, Copy, Default)]
struct Level {
    current: u64,
    high: u64,
}

impl Level {
    fn set(&mut self, bytes: u64) {
        self.current = bytes;
        self.high = self.high.max(bytes);
    }
}

#[derive(Default)]
struct Pool {
    device: usize,
    used: Level,
    reserved: Level,
    release_threshold: u64,
    reuse_policies: [i32; 3],
    /// The program destroyed the pool. It stays in the table, since its allocations live on until they are freed.
    is_destroyed: bool,
}

impl Pool {
    fn new(device: usize) -> Self {
        Self { device, reuse_policies: [1; 3], ..Self::default() }
    }

    /// Gives back to the device what is not in use, but keeps `keep` bytes if it has them.
    fn trim(&mut self, keep: u64) {
        let wanted = keep.min(self.reserved.current).max(self.used.current);
        self.reserved.current = wanted.next_multiple_of(CHUNK);
    }
}

struct Shares {
    total: u64,
    default_pool: Handle,
    current_pool: Handle,
    plain: u64,
    other_processes: u64,
    /// The bytes that graphs have allocated and not yet freed.
    live_in_graphs: u64,
    /// What the device keeps mapped for graphs. It falls only when the program trims it.
    graphs: Level,
}

pub struct Pools {
    pools: Table<Pool>,
    devices: [Shares; DEVICES],
}

impl Pools {
    pub fn new(session: u16) -> Self {
        let mut pools = Table::new(Kind::Pool, session);
        let devices = std::array::from_fn(|device| {
            let default_pool = pools.insert(Pool::new(device));
            Shares {
                total: device::MEMORY,
                default_pool,
                current_pool: default_pool,
                plain: 0,
                other_processes: 0,
                live_in_graphs: 0,
                graphs: Level::default(),
            }
        });
        Self { pools, devices }
    }

    pub fn set_total(&mut self, bytes: u64) {
        self.devices.iter_mut().for_each(|device| device.total = bytes);
    }

    pub fn set_other_processes(&mut self, device: usize, bytes: u64) {
        self.devices[device].other_processes = bytes;
    }

    pub fn of_device(&self, device: usize) -> DeviceMemory {
        let pools = || self.pools.values().filter(|pool| pool.device == device);
        let shares = &self.devices[device];
        let pool_reserved = pools().map(|pool| pool.reserved.current).sum();
        let (graphs, outside_pools) = (shares.graphs.current, shares.plain + shares.other_processes);
        DeviceMemory {
            total: shares.total,
            free: shares.total.saturating_sub(pool_reserved + graphs + outside_pools),
            pool_used: pools().map(|pool| pool.used.current).sum(),
            pool_reserved,
            graphs,
            outside_pools,
        }
    }

    /// Fails unless the device has `bytes` free. If it must, it first takes back what the pools do not use.
    fn make_room(&mut self, device: usize, bytes: u64) -> Answer {
        if bytes > self.of_device(device).free {
            self.pools.values_mut().filter(|pool| pool.device == device).for_each(|pool| pool.trim(0));
        }
        if bytes > self.of_device(device).free { Err(OUT_OF_MEMORY) } else { Ok(()) }
    }

    /// Counts a new allocation, or fails if the device has no room for it.
    pub fn take(&mut self, source: Source, bytes: u64) -> Answer {
        let chunks_for = |held: u64| {
            let sum = held.checked_add(bytes).and_then(|sum| sum.checked_next_multiple_of(CHUNK));
            sum.ok_or(OUT_OF_MEMORY)
        };
        match source {
            Source::Plain(device) => {
                self.make_room(device, bytes)?;
                self.devices[device].plain += bytes;
            }
            Source::Pool(handle) => {
                let Pool { device, used, reserved, .. } = self.pools[handle];
                let needed = chunks_for(used.current)?;
                if needed > reserved.current {
                    self.pools[handle].trim(0);
                    self.make_room(device, needed - self.pools[handle].reserved.current)?;
                    self.pools[handle].reserved.set(needed);
                }
                self.pools[handle].used.set(used.current + bytes);
            }
            Source::Graph(device) => {
                let Shares { live_in_graphs, graphs, .. } = self.devices[device];
                let needed = chunks_for(live_in_graphs)?;
                if needed > graphs.current {
                    self.make_room(device, needed - graphs.current)?;
                    self.devices[device].graphs.set(needed);
                }
                self.devices[device].live_in_graphs += bytes;
            }
        }
        Ok(())
    }

    /// Counts a free. Pools and graphs keep the memory reserved.
    pub fn give_back(&mut self, source: Source, bytes: u64) {
        match source {
            Source::Plain(device) => self.devices[device].plain -= bytes,
            Source::Pool(pool) => self.pools[pool].used.current -= bytes,
            Source::Graph(device) => self.devices[device].live_in_graphs -= bytes,
        }
    }

    /// What the driver does whenever the program synchronises with a stream, an event or a context.
    pub fn release_above_thresholds(&mut self) {
        self.pools.values_mut().for_each(|pool| pool.trim(pool.release_threshold));
    }

    fn pool(&mut self, handle: Handle) -> Answer<&mut Pool> {
        if self.pools.is_from_earlier_session(handle) {
            return Err(Stop::Stale);
        }
        self.pools.get_mut(handle).filter(|pool| !pool.is_destroyed).ok_or(INVALID_VALUE)
    }

    /// The source of allocations from a pool that the program names.
    pub fn source(&mut self, pool: Handle) -> Answer<Source> {
        self.pool(pool).map(|_| Source::Pool(pool))
    }

    pub fn default_pool(&self, device: i32) -> Answer<Handle> {
        Ok(self.devices[device::check(device)?].default_pool)
    }

    pub fn current_pool(&self, device: i32) -> Answer<Handle> {
        Ok(self.devices[device::check(device)?].current_pool)
    }

    pub fn set_current_pool(&mut self, device: i32, pool: Handle) -> Answer {
        let device = device::check(device)?;
        if self.pool(pool)?.device != device {
            return Err(INVALID_VALUE);
        }
        self.devices[device].current_pool = pool;
        Ok(())
    }

    /// # Safety
    /// `properties` is null or valid.
    pub unsafe fn create(&mut self, properties: *const CUmemPoolProps) -> Answer<Handle> {
        if properties.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: the caller vouches for the pointer. In every version of the header, the location is two 32-bit
        // numbers, and the second is the device.
        let [_, device] = unsafe { (&raw const (*properties).location).cast::<[i32; 2]>().read() };
        Ok(self.pools.insert(Pool::new(device::check(device)?)))
    }

    pub fn destroy(&mut self, handle: Handle) -> Answer {
        let device = self.pool(handle)?.device;
        let shares = &mut self.devices[device];
        if handle == shares.default_pool {
            return Err(INVALID_VALUE);
        }
        if handle == shares.current_pool {
            shares.current_pool = shares.default_pool;
        }
        let pool = &mut self.pools[handle];
        (pool.is_destroyed, pool.release_threshold) = (true, 0);
        pool.trim(0);
        Ok(())
    }

    pub fn trim(&mut self, pool: Handle, keep: u64) -> Answer {
        self.pool(pool).map(|pool| pool.trim(keep))
    }

    /// # Safety
    /// `value` is null, or valid for the attribute's type.
    pub unsafe fn attribute(&mut self, pool: Handle, attribute: u32, value: *mut c_void) -> Answer {
        let pool = self.pool(pool)?;
        let bytes = match attribute {
            _ if value.is_null() => return Err(INVALID_VALUE),
            RELEASE_THRESHOLD => pool.release_threshold,
            RESERVED => pool.reserved.current,
            RESERVED_HIGH => pool.reserved.high,
            USED => pool.used.current,
            USED_HIGH => pool.used.high,
            _ if REUSE_POLICIES.contains(&attribute) => {
                // SAFETY: the caller vouches for an `int`.
                unsafe { value.cast::<i32>().write_unaligned(pool.reuse_policies[attribute as usize - 1]) };
                return Ok(());
            }
            _ => return Err(INVALID_VALUE),
        };
        // SAFETY: the caller vouches for 64 bits.
        unsafe { value.cast::<u64>().write_unaligned(bytes) };
        Ok(())
    }

    /// # Safety
    /// `value` is null, or valid for the attribute's type.
    pub unsafe fn set_attribute(&mut self, pool: Handle, attribute: u32, value: *const c_void) -> Answer {
        let pool = self.pool(pool)?;
        if value.is_null() {
            return Err(INVALID_VALUE);
        }
        if REUSE_POLICIES.contains(&attribute) {
            // SAFETY: the caller vouches for an `int`.
            pool.reuse_policies[attribute as usize - 1] = unsafe { value.cast::<i32>().read_unaligned() };
            return Ok(());
        }
        // SAFETY: the caller vouches for 64 bits.
        match (attribute, unsafe { value.cast::<u64>().read_unaligned() }) {
            (RELEASE_THRESHOLD, bytes) => pool.release_threshold = bytes,
            (RESERVED_HIGH, 0) => pool.reserved.high = pool.reserved.current,
            (USED_HIGH, 0) => pool.used.high = pool.used.current,
            _ => return Err(INVALID_VALUE),
        }
        Ok(())
    }

    /// "Used" is what is mapped for graphs, whether or not one is running, so here it always equals "reserved".
    pub fn graph_attribute(&self, device: i32, attribute: u32) -> Answer<u64> {
        let graphs = self.devices[device::check(device)?].graphs;
        match attribute {
            GRAPH_USED | GRAPH_RESERVED => Ok(graphs.current),
            GRAPH_USED_HIGH | GRAPH_RESERVED_HIGH => Ok(graphs.high),
            _ => Err(INVALID_VALUE),
        }
    }

    pub fn trim_graphs(&mut self, device: i32) -> Answer {
        let shares = &mut self.devices[device::check(device)?];
        shares.graphs.current = shares.live_in_graphs.next_multiple_of(CHUNK);
        Ok(())
    }
}
