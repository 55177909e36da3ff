//! Device and pinned memory, copies and fills.

use std::collections::BTreeMap;
use std::ffi::c_void;

use super::activity::{Activity, Direction, What};
use super::codes::*;
use super::pool::Source;
use super::stream::LEGACY;
use super::table::Handle;
use super::timeline::Moment;
use super::work::Command;
use super::{Driver, costs};
use crate::counters::DeviceMemory;

/// Device addresses start here, outside the host's address space, and are never used twice.
const FIRST_ADDRESS: u64 = 1 << 56;
const ALIGNMENT: u64 = 512;

/// An address at which the caller of the driver promised memory for the length of its transfer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct HostAddress(usize);

#[derive(Clone, Copy)]
pub enum Transfer {
    ToDevice { to: u64, from: HostAddress, bytes: usize },
    ToHost { to: HostAddress, from: u64, bytes: usize },
    OnDevice { to: u64, from: u64, bytes: usize },
    Fill { to: u64, value: u8, bytes: usize },
}

impl Transfer {
    pub fn what(&self) -> What {
        match *self {
            Self::ToDevice { bytes, .. } => What::Copy { direction: Direction::ToDevice, bytes },
            Self::ToHost { bytes, .. } => What::Copy { direction: Direction::ToHost, bytes },
            Self::OnDevice { bytes, .. } => What::Copy { direction: Direction::OnDevice, bytes },
            Self::Fill { bytes, .. } => What::Fill { bytes },
        }
    }

    fn estimate(&self) -> u64 {
        match *self {
            Self::ToDevice { bytes, .. } | Self::ToHost { bytes, .. } => costs::bus_traffic(bytes as u64),
            Self::OnDevice { bytes, .. } => costs::device_traffic((bytes as u64).saturating_mul(2)),
            Self::Fill { bytes, .. } => costs::device_traffic(bytes as u64),
        }
    }
}

struct Allocation {
    context: Handle,
    source: Source,
    size: usize,
    /// A graph's allocation has its address from the capture on, but takes memory only from each replay to its free.
    takes_memory: bool,
    /// Grows to the last byte touched, so that an allocation that only kernels use costs nothing.
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Memory {
    device: BTreeMap<u64, Allocation>,
    addresses_used: u64,
    /// Lengths by address.
    pinned: BTreeMap<usize, usize>,
}

impl Memory {
    pub fn forget_device_memory(&mut self) {
        self.device.clear();
    }

    /// Gives a new allocation its address.
    fn insert(&mut self, context: Handle, source: Source, size: usize) -> u64 {
        let address = FIRST_ADDRESS + self.addresses_used;
        self.addresses_used += (size as u64).next_multiple_of(ALIGNMENT);
        let takes_memory = !matches!(source, Source::Graph(_));
        self.device.insert(address, Allocation { context, source, size, takes_memory, bytes: Vec::new() });
        address
    }

    fn bytes(&mut self, address: u64, length: usize) -> Answer<&mut [u8]> {
        let (base, allocation) = self.device.range_mut(..=address).next_back().ok_or(INVALID_VALUE)?;
        let start = (address - base) as usize;
        let end = start.checked_add(length).filter(|&end| end <= allocation.size).ok_or(INVALID_VALUE)?;
        if allocation.bytes.len() < end {
            allocation.bytes.resize(end, 0);
        }
        Ok(&mut allocation.bytes[start..end])
    }

    fn is_pinned(&self, HostAddress(address): HostAddress) -> bool {
        self.pinned.range(..=address).next_back().is_some_and(|(base, length)| address - base < *length)
    }

    pub fn apply(&mut self, transfer: &Transfer) -> Answer {
        use Transfer::*;
        match *transfer {
            ToDevice { bytes: 0, .. } | ToHost { bytes: 0, .. } => {}
            OnDevice { bytes: 0, .. } | Fill { bytes: 0, .. } => {}
            ToDevice { from: HostAddress(0), .. } | ToHost { to: HostAddress(0), .. } => {
                return Err(INVALID_VALUE);
            }
            // SAFETY: see `HostAddress`.
            ToDevice { to, from, bytes } => unsafe {
                self.bytes(to, bytes)?.as_mut_ptr().copy_from(from.0 as *const u8, bytes);
            },
            // SAFETY: see `HostAddress`.
            ToHost { to, from, bytes } => unsafe {
                self.bytes(from, bytes)?.as_ptr().copy_to(to.0 as *mut u8, bytes);
            },
            OnDevice { to, from, bytes } => {
                let copy = self.bytes(from, bytes)?.to_vec();
                self.bytes(to, bytes)?.copy_from_slice(&copy);
            }
            Fill { to, value, bytes } => self.bytes(to, bytes)?.fill(value),
        }
        Ok(())
    }
}

impl Driver {
    pub fn memory_info(&mut self) -> Answer<DeviceMemory> {
        let context = self.current()?;
        self.forbid_during_captures()?;
        Ok(self.pools.of_device(self.device_of(context) as usize))
    }

    /// Frees what a context had from `cuMemAlloc`. Allocations from a pool belong to the device, and outlive it.
    pub fn free_memory_of(&mut self, context: Handle) {
        self.memory.device.retain(|_, allocation| {
            let is_freed = allocation.context == context && matches!(allocation.source, Source::Plain(_));
            if is_freed {
                self.pools.give_back(allocation.source, allocation.size as u64);
            }
            !is_freed
        });
    }

    pub fn allocate(&mut self, size: usize) -> Answer<u64> {
        self.forbid_during_captures()?;
        if size == 0 {
            return Err(INVALID_VALUE);
        }
        let stream = self.stream(LEGACY)?;
        let device = self.device_of(self.streams[stream].context);
        self.allocate_from(Source::Plain(device as usize), size, stream)
    }

    /// Allocates from `pool`, or else from the current pool of the stream's device.
    pub fn allocate_on(&mut self, size: usize, pool: Option<Handle>, stream: Handle) -> Answer<u64> {
        let stream = self.stream(stream)?;
        let context = self.streams[stream].context;
        let device = self.device_of(context);
        let source = self.pools.source(pool.unwrap_or(self.pools.current_pool(device)?))?;
        if size == 0 {
            return Ok(0);
        }
        if !self.is_capturing(stream) {
            return self.allocate_from(source, size, stream);
        }
        if size as u64 > self.pools.of_device(device as usize).total {
            return Err(OUT_OF_MEMORY);
        }
        let address = self.memory.insert(context.handle, Source::Graph(device as usize), size);
        self.submit(stream, Command::Alloc(address)).map(|()| address)
    }

    fn allocate_from(&mut self, source: Source, size: usize, stream: Handle) -> Answer<u64> {
        self.pools.take(source, size as u64)?;
        let address = self.memory.insert(self.streams[stream].context.handle, source, size);
        self.observe_memory(What::Alloc { address, bytes: size }, source, size as i64, stream);
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Answer {
        self.forbid_during_captures()?;
        self.free_on(address, LEGACY)?;
        let context = self.current()?;
        self.return_at(context, self.contexts[context.handle].all_work.clone());
        Ok(())
    }

    pub fn free_on(&mut self, address: u64, stream: Handle) -> Answer {
        let stream = self.stream(stream)?;
        if address == 0 {
            return Ok(());
        }
        let &Allocation { source, size, .. } = self.memory.device.get(&address).ok_or(INVALID_VALUE)?;
        match (source, self.is_capturing(stream)) {
            (Source::Graph(_), true) => return self.submit(stream, Command::Free(address)),
            (_, true) => return Err(INVALID_VALUE),
            // The address stays valid, since the next replay allocates at it again.
            (Source::Graph(_), false) => self.free_for_graph(address),
            (_, false) => {
                self.memory.device.remove(&address);
                self.pools.give_back(source, size as u64);
            }
        }
        self.observe_memory(What::Free { address, bytes: size }, source, -(size as i64), stream);
        Ok(())
    }

    /// Runs a graph's allocation node.
    pub fn allocate_for_graph(&mut self, address: u64) -> Answer {
        let allocation = self.memory.device.get_mut(&address).ok_or(INVALID_VALUE)?;
        if !allocation.takes_memory {
            self.pools.take(allocation.source, allocation.size as u64)?;
            allocation.takes_memory = true;
        }
        Ok(())
    }

    pub fn free_for_graph(&mut self, address: u64) {
        if let Some(allocation) = self.memory.device.get_mut(&address)
            && std::mem::take(&mut allocation.takes_memory)
        {
            self.pools.give_back(allocation.source, allocation.size as u64);
        }
    }

    fn is_capturing(&self, stream: Handle) -> bool {
        self.streams[stream].capture.is_some_and(|id| self.captures.iter().any(|open| open.id == id))
    }

    fn observe_memory(&mut self, what: What, source: Source, growth: i64, stream: Handle) {
        if let (Some(account), Source::Pool(_)) = (&mut self.account, source) {
            account.allocated(self.caller, growth);
        }
        self.observe(Activity { what, stream, end: &Moment::at(self.timeline.now()), nanos: 0, node: None });
    }

    pub fn allocate_pinned(&mut self, size: usize) -> Answer<*mut c_void> {
        self.current()?;
        self.forbid_during_captures()?;
        let mut pointer = std::ptr::null_mut();
        // SAFETY: `pointer` is valid for writing, and the alignment is a power of two.
        if unsafe { libc::posix_memalign(&mut pointer, ALIGNMENT as usize, size.max(1)) } != 0 {
            return Err(OUT_OF_MEMORY);
        }
        self.memory.pinned.insert(pointer as usize, size);
        Ok(pointer)
    }

    pub fn free_pinned(&mut self, HostAddress(address): HostAddress) -> Answer {
        self.forbid_during_captures()?;
        self.memory.pinned.remove(&address).ok_or(INVALID_VALUE)?;
        // SAFETY: it came from `posix_memalign`, and was still in the map.
        unsafe { libc::free(address as *mut c_void) };
        Ok(())
    }

    /// A transfer on a stream. Only a copy into pageable memory waits.
    pub fn transfer_on(&mut self, transfer: Transfer, stream: Handle) -> Answer {
        let waits = matches!(transfer, Transfer::ToHost { to, .. } if !self.memory.is_pinned(to));
        self.queue_transfer(transfer, stream, waits)
    }

    /// A "synchronous" transfer, on the legacy stream. Only one that involves the host waits.
    pub fn transfer(&mut self, transfer: Transfer) -> Answer {
        let waits = matches!(transfer, Transfer::ToHost { .. } | Transfer::ToDevice { .. });
        self.queue_transfer(transfer, LEGACY, waits)
    }

    fn queue_transfer(&mut self, transfer: Transfer, stream: Handle, waits: bool) -> Answer {
        let stream = self.stream(stream)?;
        if waits {
            self.forbid_if_capturing(stream)?;
        }
        let nanos = self.thread().next_transfer.unwrap_or_else(|| transfer.estimate());
        self.submit(stream, Command::Transfer { transfer, nanos })?;
        self.thread().next_transfer = None;
        if waits {
            self.return_when_idle(stream);
        }
        Ok(())
    }
}
