//! Device and pinned memory, copies and fills.

use std::collections::BTreeMap;
use std::ffi::c_void;

use super::activity::{Activity, Direction, What};
use super::codes::*;
use super::context::Owner;
use super::stream::LEGACY;
use super::table::Handle;
use super::timeline::Moment;
use super::work::Command;
use super::{Driver, costs, device};
use crate::DEVICES;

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
    context: Owner,
    device: usize,
    size: usize,
    /// Grows to the last byte touched, so that an allocation that only kernels use costs nothing.
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Memory {
    device: BTreeMap<u64, Allocation>,
    used: [usize; DEVICES],
    addresses_used: u64,
    /// Lengths by address.
    pinned: BTreeMap<usize, usize>,
}

impl Memory {
    pub fn free_device_memory(&mut self, of: impl Fn(Owner) -> bool) {
        self.device.retain(|_, allocation| {
            let free = of(allocation.context);
            self.used[allocation.device] -= if free { allocation.size } else { 0 };
            !free
        });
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
    pub fn free_memory(&mut self) -> Answer<usize> {
        let context = self.current()?;
        Ok(device::MEMORY - self.memory.used[self.device_of(context) as usize])
    }

    pub fn allocate(&mut self, size: usize) -> Answer<u64> {
        self.forbid_during_captures()?;
        if size == 0 { Err(INVALID_VALUE) } else { self.allocate_on(size, LEGACY) }
    }

    pub fn allocate_on(&mut self, size: usize, stream: Handle) -> Answer<u64> {
        let stream = self.stream(stream)?;
        let context = self.streams[stream].context;
        let device = self.device_of(context) as usize;
        let memory = &mut self.memory;
        if size == 0 {
            return Ok(0);
        }
        if size > device::MEMORY - memory.used[device] {
            return Err(OUT_OF_MEMORY);
        }
        let address = FIRST_ADDRESS + memory.addresses_used;
        memory.addresses_used += (size as u64).next_multiple_of(ALIGNMENT);
        memory.used[device] += size;
        memory.device.insert(address, Allocation { context, device, size, bytes: Vec::new() });
        self.observe_now(What::Alloc { address, bytes: size }, Command::Alloc, stream)?;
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
        if address != 0 {
            let Allocation { device, size, .. } = self.memory.device.remove(&address).ok_or(INVALID_VALUE)?;
            self.memory.used[device] -= size;
            self.observe_now(What::Free { address, bytes: size }, Command::Free, stream)?;
        }
        Ok(())
    }

    /// On a capturing stream, adds `node` instead.
    fn observe_now(&mut self, what: What, node: Command, stream: Handle) -> Answer {
        if self.streams[stream].capture.is_some_and(|id| self.captures.iter().any(|open| open.id == id)) {
            return self.submit(stream, node);
        }
        self.observe(Activity { what, stream, end: &Moment::at(self.timeline.now()), nanos: 0, node: None });
        Ok(())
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
