//! What CUPTI calls around the program's driver calls. No panic leaves it, and it waits only for finalizing.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use super::api::Api;
use super::call::{Call, CallKind};
use super::record::Record;
use super::{abi, hazards};
use crate::cuda::process::Origin;
use crate::text::bounded;

/// CUDA 13 has under 900.
pub(super) const MAX_CALL_IDS: u32 = 2048;
/// The results of `cuStreamEndCapture` that leave the capture open: the wrong stream, and the wrong thread.
const CAPTURE_GOES_ON: [u32; 2] = [903, 908];

/// Hears what CUPTI sees, on CUPTI's threads and the program's. It must not wait, or call CUPTI or the driver.
pub(crate) trait Listener: Send + Sync {
    /// A new attachment numbers its calls from 1 again. `clock_offset` leads from its clock to the host's.
    fn on_attach(&self, clock_offset: i64);
    /// Comes before the driver sees the call, and so before its records, which have the same `correlation`.
    fn on_call(&self, call: Call, correlation: u32);
    fn on_return(&self, call: Call, correlation: u32);
    fn on_records(&self, records: Vec<Record>, dropped: u64);
}

pub(super) struct Subscription {
    pub(super) api: Api,
    pub(super) listener: Arc<dyn Listener>,
    /// By callback id.
    pub(super) calls: Vec<Option<Call>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Finalize {
    NotWanted,
    Wanted,
    Done,
}

static SUBSCRIPTION: RwLock<Option<Subscription>> = RwLock::new(None);
static ORIGIN: OnceLock<Origin> = OnceLock::new();
static FATAL_ERROR: OnceLock<String> = OnceLock::new();

thread_local!(static FINALIZE: Cell<Finalize> = const { Cell::new(Finalize::NotWanted) });

pub(super) fn set_subscription(subscription: Option<Subscription>) {
    ORIGIN.get_or_init(Origin::here);
    *SUBSCRIPTION.write().unwrap_or_else(PoisonError::into_inner) = subscription;
    hazards::forget_callbacks();
}

pub(super) fn with_subscription<T>(work: impl FnOnce(&Subscription) -> T) -> Option<T> {
    SUBSCRIPTION.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(work)
}

/// Whether this is a forked child of a process that used CUPTI, whose locks may be held for ever.
pub(super) fn is_inherited() -> bool {
    ORIGIN.get().is_some_and(|origin| origin.is_forked())
}

/// Set for good once CUPTI has failed and finalized itself. No call into it is safe after that.
pub(super) fn fatal_error() -> Option<&'static str> {
    FATAL_ERROR.get().map(String::as_str)
}

/// Has `cuptiFinalize` called on the way out of a driver call, the one place where that is safe while other threads
/// launch. `make_call` makes such a call. Only this thread is used, since finalizing waits for queued work.
pub(super) fn finalize_during(make_call: impl FnOnce()) -> bool {
    FINALIZE.set(Finalize::Wanted);
    make_call();
    FINALIZE.replace(Finalize::NotWanted) == Finalize::Done
}

#[cold]
fn finalize() {
    FINALIZE.set(Finalize::NotWanted);
    let Some(api) = with_subscription(|subscription| subscription.api) else { return };
    // SAFETY: this is an exit callback, on the thread that owns the attachment.
    if hazards::finalize_if_safe(|| unsafe { api.finalize() }.is_ok()) {
        FINALIZE.set(Finalize::Done);
    }
}

/// Keeps a panic from unwinding into C.
pub(super) fn guarded(work: impl FnOnce()) {
    if !is_inherited() {
        let _ = catch_unwind(AssertUnwindSafe(work));
    }
}

pub(super) unsafe extern "C" fn on_call(_: *mut c_void, domain: u32, id: u32, data: *const u8) {
    // SAFETY: each domain has its own type of data.
    guarded(|| unsafe {
        match (domain, id) {
            _ if data.is_null() => {}
            (abi::DRIVER_API, _) => on_driver_call(id, data),
            (abi::STATE, abi::FATAL_ERROR) => on_fatal_error(data),
            _ => {}
        }
    });
}

/// # Safety
/// `data` must be a `CUpti_CallbackData`.
unsafe fn on_driver_call(id: u32, data: *const u8) {
    // SAFETY: the caller vouches for the type.
    let (site, correlation) = unsafe { (abi::CALL_SITE.read(data), abi::CALL_CORRELATION.read(data)) };
    let is_exit = site != abi::API_ENTER;
    if is_exit && FINALIZE.get() == Finalize::Wanted {
        return finalize();
    }
    with_subscription(|Subscription { listener, calls, .. }| {
        let Some(&Some(call)) = calls.get(id as usize) else { return };
        // SAFETY: at an exit the result is a `CUresult`.
        let result = || unsafe { abi::CALL_RESULT.read(data).cast::<u32>().read() };
        // SAFETY: this is used only for calls whose first argument is a stream.
        let stream = || unsafe { abi::CALL_ARGUMENTS.read(data).cast::<*mut c_void>().read() };
        match call.kind {
            CallKind::BeginCapture if is_exit => hazards::capture_began((result() == 0).then(stream)),
            CallKind::BeginCapture => hazards::capture_is_beginning(),
            CallKind::EndCapture | CallKind::DestroyStream => {
                if is_exit && !CAPTURE_GOES_ON.contains(&result()) {
                    hazards::forget_capture_on(stream());
                }
            }
            CallKind::DestroyContext => hazards::forget_captures(),
            CallKind::ReleaseContext => hazards::forget_own_captures(),
            _ if is_exit => listener.on_return(call, correlation),
            CallKind::Graph => {
                hazards::graph_is_launching();
                listener.on_call(call, correlation);
            }
            _ => listener.on_call(call, correlation),
        }
    });
}

/// # Safety
/// `data` must be a `CUpti_StateData`.
unsafe fn on_fatal_error(data: *const u8) {
    // SAFETY: the caller vouches for the type, in which the message is null or a C string.
    let (code, message) = unsafe {
        let message = abi::STATE_MESSAGE.read(data);
        (abi::STATE_RESULT.read(data), if message.is_null() { c"" } else { CStr::from_ptr(message.cast()) })
    };
    let message = bounded(message.to_string_lossy());
    FATAL_ERROR.get_or_init(|| format!("it stopped after a fatal error ({code}: {message})"));
}
