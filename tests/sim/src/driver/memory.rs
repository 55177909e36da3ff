//! Device and pinned memory, copies and fills.

use std::ffi::c_void;

use super::codes::{Answer, INVALID_VALUE, OUT_OF_MEMORY};
use super::counters::DeviceMemory;
use super::pool::Source;
use super::state::activity::{Activity, What};
use super::state::command::Command;
use super::state::driver::DriverState;
use super::state::memory::{ALIGNMENT, Allocation, HostAddress, Transfer};
use super::stream::LEGACY;
use super::table::Handle;
use super::timeline::Moment;

impl DriverState {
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
