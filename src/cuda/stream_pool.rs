//! The streams that `Stream::new` hands out in turn.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, PoisonError};

use super::context::{Context, Relaxed};
use super::context_id::ContextId;
use super::driver::{self, DriverResult, RawHandle};
use crate::Result;
use crate::model::Device;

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

#[derive(Clone, Copy)]
pub(super) struct PooledStream {
    pub(super) raw: RawHandle,
    pub(super) context: ContextId,
    /// Read before anybody could capture the stream, since asking then would ruin the capture.
    pub(super) id: Option<u64>,
}

struct DevicePools {
    context: ContextId,
    low: StreamRotation,
    high: StreamRotation,
}

#[derive(Default)]
struct StreamRotation {
    streams: Vec<PooledStream>,
    turn: usize,
}

pub(super) fn next(device: Device, priority: Priority) -> Result<PooledStream> {
    static POOLS: Mutex<BTreeMap<Device, DevicePools>> = Mutex::new(BTreeMap::new());
    let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    // A device reset destroys the streams, and may bring the context back under its old handle.
    pools.retain(|own, pools| *own != device || pools.context.check().is_ok());
    let DevicePools { context, low, high } = match pools.entry(device) {
        Entry::Occupied(pools) => pools.into_mut(),
        Entry::Vacant(slot) => {
            let primary = device.active_primary()?;
            let context = ContextId::of(primary.context)?;
            // The pool's streams are never destroyed, so it keeps their context for good.
            std::mem::forget(primary);
            slot.insert(DevicePools {
                context,
                low: StreamRotation::default(),
                high: StreamRotation::default(),
            })
        }
    };
    let pool = if priority == Priority::High { high } else { low };
    if pool.turn == pool.streams.len() {
        let (raw, mut id) = (create_stream(context.handle, priority)?, 0);
        // SAFETY: the stream has just been created.
        let id = unsafe { driver::stream_id(raw, &mut id) }.ok().map(|()| id);
        pool.streams.push(PooledStream { raw, context: *context, id });
    }
    let stream = pool.streams[pool.turn];
    pool.turn = (pool.turn + 1) % STREAMS_PER_POOL;
    Ok(stream)
}

pub(super) fn create_stream(context: Context, priority: Priority) -> DriverResult<RawHandle> {
    const CU_STREAM_NON_BLOCKING: u32 = 1;
    let _relaxed = Relaxed::enter();
    let mut raw = RawHandle::default();
    // SAFETY: the call takes no handle.
    context.enter(|| unsafe { driver::stream_create(&mut raw, CU_STREAM_NON_BLOCKING, priority.into()) })?;
    Ok(raw)
}
