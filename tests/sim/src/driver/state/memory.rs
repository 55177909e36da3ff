//! Allocations, their bytes, and the copies and fills that change those.

use std::collections::BTreeMap;

use super::activity::{Direction, What};
use crate::driver::codes::{Answer, INVALID_VALUE};
use crate::driver::costs;
use crate::driver::pool::Source;
use crate::driver::table::Handle;

/// Device addresses start here, outside the host's address space, and are never used twice.
pub const FIRST_ADDRESS: u64 = 1 << 56;
pub const ALIGNMENT: u64 = 512;

/// An address at which the caller of the driver promised memory for the length of its transfer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct HostAddress(pub(in crate::driver) usize);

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

    pub fn estimate(&self) -> u64 {
        match *self {
            Self::ToDevice { bytes, .. } | Self::ToHost { bytes, .. } => costs::bus_traffic(bytes as u64),
            Self::OnDevice { bytes, .. } => costs::device_traffic((bytes as u64).saturating_mul(2)),
            Self::Fill { bytes, .. } => costs::device_traffic(bytes as u64),
        }
    }
}

pub struct Allocation {
    pub context: Handle,
    pub source: Source,
    pub size: usize,
    /// A graph's allocation has its address from the capture on, but takes memory only from each replay to its free.
    pub takes_memory: bool,
    /// Grows to the last byte touched, so that an allocation that only kernels use costs nothing.
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Memory {
    pub device: BTreeMap<u64, Allocation>,
    pub addresses_used: u64,
    /// Lengths by address.
    pub pinned: BTreeMap<usize, usize>,
}

impl Memory {
    pub fn forget_device_memory(&mut self) {
        self.device.clear();
    }

    /// Gives a new allocation its address.
    pub fn insert(&mut self, context: Handle, source: Source, size: usize) -> u64 {
        let address = FIRST_ADDRESS + self.addresses_used;
        self.addresses_used += (size as u64).next_multiple_of(ALIGNMENT);
        let takes_memory = !matches!(source, Source::Graph(_));
        self.device.insert(address, Allocation { context, source, size, takes_memory, bytes: Vec::new() });
        address
    }

    pub fn bytes(&mut self, address: u64, length: usize) -> Answer<&mut [u8]> {
        let (base, allocation) = self.device.range_mut(..=address).next_back().ok_or(INVALID_VALUE)?;
        let start = (address - base) as usize;
        let end = start.checked_add(length).filter(|&end| end <= allocation.size).ok_or(INVALID_VALUE)?;
        if allocation.bytes.len() < end {
            allocation.bytes.resize(end, 0);
        }
        Ok(&mut allocation.bytes[start..end])
    }

    pub fn is_pinned(&self, HostAddress(address): HostAddress) -> bool {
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
