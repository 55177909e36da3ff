//! Reads a device's memory, and listens to the driver's log. Every call here is optional.

use std::ffi::{c_char, c_void};
use std::panic::catch_unwind;
use std::sync::OnceLock;

use super::context::Relaxed;
use super::context_id::ContextGuard;
use super::driver::{self, DriverResult, RawHandle};
use super::process::{self, Origin};
use crate::model::MemoryTotals;

const CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: u32 = 5;
const CU_MEMPOOL_ATTR_USED_MEM_CURRENT: u32 = 7;
const CU_MEMPOOL_ATTR_USED_MEM_HIGH: u32 = 8;
const CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT: u32 = 2;
const CU_LOG_LEVEL_ERROR: u32 = 0;

/// The bytes in use in a pool, and their high mark. The mark is the program's, and is never reset here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PoolUse {
    pub(crate) used: u64,
    pub(crate) high: u64,
}

/// The device's current pool. It is looked up for each reading, since the program may replace or destroy it.
fn current_pool(device: i32) -> DriverResult<RawHandle> {
    let mut pool = RawHandle::default();
    // SAFETY: the driver checks device numbers.
    unsafe { driver::device_pool(&mut pool, device) }.map(|()| pool)
}

fn pool_attribute(pool: RawHandle, attribute: u32) -> DriverResult<u64> {
    let mut bytes = 0;
    // SAFETY: the driver has just given out the pool, and each attribute that is read here is a 64-bit number.
    unsafe { driver::pool_attribute(pool, attribute, &mut bytes) }.map(|()| bytes)
}

impl PoolUse {
    /// `device` is the driver's handle. This needs no context.
    pub(crate) fn read(device: i32) -> DriverResult<Self> {
        let _relaxed = Relaxed::enter()?;
        let pool = current_pool(device)?;
        let used = pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        Ok(Self { used, high: pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH)? })
    }
}

pub(crate) fn read_totals(guard: &ContextGuard) -> DriverResult<MemoryTotals> {
    let (context, _relaxed) = (guard.context(), Relaxed::enter()?);
    let pool = current_pool(context.device_handle)?;
    let pool_reserved_bytes = pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
    let (mut graph_bytes, mut free, mut total) = (0, 0, 0);
    // SAFETY: the driver checks device numbers, and the attribute is a 64-bit number.
    unsafe {
        driver::graph_memory(context.device_handle, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &mut graph_bytes)
    }?;
    // SAFETY: the call takes no handle.
    context.handle.enter(|| unsafe { driver::memory_info(&mut free, &mut total) })?;
    let (free_bytes, total_bytes) = (free as u64, total as u64);
    let outside_pool_bytes = total_bytes.saturating_sub(free_bytes + pool_reserved_bytes + graph_bytes);
    Ok(MemoryTotals { pool_reserved_bytes, graph_bytes, outside_pool_bytes, free_bytes, total_bytes })
}

type ErrorListener = fn(&str);

static LISTENER: OnceLock<(ErrorListener, Origin)> = OnceLock::new();
static CALLBACK_HANDLE: OnceLock<RawHandle> = OnceLock::new();

/// Passes the errors that the driver logs for the program's own calls to `listener`, on the thread whose call failed.
/// The listener must not call the driver. Only the first call in a process counts, and it does nothing before CUDA 12.9.
pub(crate) fn listen_to_errors(listener: ErrorListener) {
    if LISTENER.set((listener, Origin::here())).is_err() {
        return;
    }
    let mut handle = RawHandle::default();
    // SAFETY: `on_log` has the signature of a `CUlogsCallback`, and uses no user data.
    if unsafe { driver::register_log_callback(on_log, std::ptr::null_mut(), &mut handle) }.is_ok() {
        CALLBACK_HANDLE.get_or_init(|| handle);
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(stop_listening) };
    }
}

extern "C" fn stop_listening() {
    if let Some((&handle, (_, origin))) = CALLBACK_HANDLE.get().zip(LISTENER.get())
        && !origin.is_forked()
    {
        // SAFETY: the handle came from the driver, and exit handlers run once.
        let _ = unsafe { driver::unregister_log_callback(handle) };
    }
}

unsafe extern "C" fn on_log(_: *mut c_void, level: u32, message: *mut c_char, length: usize) {
    let Some(&(listener, origin)) = LISTENER.get() else { return };
    let is_unwanted = level != CU_LOG_LEVEL_ERROR || message.is_null() || driver::is_in_own_call();
    if is_unwanted || process::is_exiting() || origin.is_forked() {
        return;
    }
    // SAFETY: the driver passes a message of this length, which lives until the callback returns.
    let bytes = unsafe { std::slice::from_raw_parts(message.cast::<u8>(), length) };
    // A panic in the program's logger must not unwind into the driver.
    let _ = catch_unwind(|| listener(String::from_utf8_lossy(bytes).trim_end_matches(['\0', '\n'])));
}
