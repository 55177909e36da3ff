//! Remembers the ids of cudarc streams. Asking the driver for one ruins a capture that another thread has just begun on
//! that stream, so each stream is asked once in the process.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cudarc::driver::CudaStream;

use super::driver::DriverResult;

/// By the address of the stream, which its `Weak` keeps from being used again.
static IDS: Mutex<BTreeMap<usize, (Weak<CudaStream>, u64)>> = Mutex::new(BTreeMap::new());

/// `stream` must not be a default one, whose id depends on the thread. The lock is not held during `ask`.
pub(super) fn get_or_ask(
    stream: &Arc<CudaStream>,
    ask: impl FnOnce() -> DriverResult<u64>,
) -> DriverResult<u64> {
    let ids = || IDS.lock().unwrap_or_else(PoisonError::into_inner);
    let address = Arc::as_ptr(stream) as usize;
    if let Some(&(_, id)) = ids().get(&address) {
        return Ok(id);
    }
    let id = ask()?;
    let mut ids = ids();
    ids.retain(|_, (stream, _)| stream.strong_count() > 0);
    ids.insert(address, (Arc::downgrade(stream), id));
    Ok(id)
}
