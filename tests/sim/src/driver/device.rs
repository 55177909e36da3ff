//! The two devices, which describe themselves much as an H100 does.

use cudarc::driver::sys::CUdevice_attribute::*;

use super::codes::{Answer, INVALID_DEVICE, INVALID_VALUE};

/// How many devices the simulated driver has.
pub const DEVICES: usize = 2;
pub const NAME: &str = "Simulated GPU";
/// The memory of each device, unless a test sets a limit.
pub const MEMORY: u64 = 80 << 30;
pub const MULTIPROCESSORS: u32 = 132;
pub const DRIVER_VERSION: i32 = 13_000;
/// The least and the greatest stream priority.
pub const PRIORITIES: (i32, i32) = (0, -5);

pub fn check(device: i32) -> Answer<usize> {
    usize::try_from(device).ok().filter(|&device| device < DEVICES).ok_or(INVALID_DEVICE)
}

pub fn uuid(device: i32) -> Answer<[u8; 16]> {
    Ok((0x51e0_c0da_0123_4567_89ab_cdef_0000_0000 + check(device)? as u128).to_be_bytes())
}

fn pci_bus(device: i32) -> Answer<i32> {
    Ok(0x10 + check(device)? as i32)
}

pub fn pci_bus_id(device: i32) -> Answer<String> {
    Ok(format!("0000:{:02X}:00.0", pci_bus(device)?))
}

/// Attributes that are not listed read zero.
pub fn attribute(attribute: u32, device: i32) -> Answer<i32> {
    let values = [
        (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1_024),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1_024),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1_024),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, i32::MAX),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65_535),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65_535),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10),
        (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65_536),
        (CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32),
        (CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1_980_000),
        (CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2_619_000),
        (CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5_120),
        (CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20),
        (CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, MULTIPROCESSORS as i32),
        (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2_048),
        (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9),
        (CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1),
        (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1),
        (CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED, 1),
        (CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1),
        (CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, pci_bus(device)?),
    ];
    if !(1..CU_DEVICE_ATTRIBUTE_MAX as u32).contains(&attribute) {
        return Err(INVALID_VALUE);
    }
    Ok(values.iter().find(|(known, _)| *known as u32 == attribute).map_or(0, |(_, value)| *value))
}
