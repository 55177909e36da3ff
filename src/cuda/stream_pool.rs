//! The streams that `Stream::new` hands out in turn.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, PoisonError};

use super::Life;
use super::driver::Raw;
use super::{Device, stream};
use crate::Result;

const STREAMS_PER_POOL: usize = 32;

/// Which stream's kernels the GPU starts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// CUDA's priority 0.
    #[default]
    Low,
    /// CUDA's priority -1.
    High,
}

/// Any negative number is high, as in PyTorch.
impl From<i32> for Priority {
    fn from(priority: i32) -> Self {
        if priority < 0 { Self::High } else { Self::Low }
    }
}

impl From<Priority> for i32 {
    fn from(priority: Priority) -> Self {
        -i32::from(priority == Priority::High)
    }
}

struct DevicePools {
    life: Life,
    low: Pool,
    high: Pool,
}

#[derive(Default)]
struct Pool {
    streams: Vec<Raw>,
    turn: usize,
}

pub(super) fn next(device: Device, priority: Priority) -> Result<(Life, Raw)> {
    static POOLS: Mutex<BTreeMap<Device, DevicePools>> = Mutex::new(BTreeMap::new());
    let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    // A device reset destroys the streams, and may bring the context back under its old handle.
    pools.retain(|own, pools| *own != device || pools.life.check().is_ok());
    let DevicePools { life, low, high } = match pools.entry(device) {
        Entry::Occupied(pools) => pools.into_mut(),
        Entry::Vacant(slot) => {
            let context = device.retain_active_primary()?;
            slot.insert(DevicePools { life: Life::of(context)?, low: Pool::default(), high: Pool::default() })
        }
    };
    let pool = if priority == Priority::High { high } else { low };
    if pool.turn == pool.streams.len() {
        pool.streams.push(stream::create(life.context, priority)?);
    }
    let raw = pool.streams[pool.turn];
    pool.turn = (pool.turn + 1) % STREAMS_PER_POOL;
    Ok((*life, raw))
}
