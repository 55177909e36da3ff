//! The callback that CUPTI makes around the program's driver calls. It lets no panic out, and it holds a thread only
//! while CUPTI is being finalized.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use super::api::CuptiApi;
use super::call::{CallKind, DriverCall};
use super::record::ActivityRecord;
use super::submissions::SubmissionGate;
use super::{abi, hazards};
use crate::cuda::process::Origin;
use crate::text::bounded;

/// An upper bound on callback ids. CUDA 13 has under 900.
pub(super) const MAX_CALL_IDS: u32 = 2048;
/// The results of `cuStreamEndCapture` that leave the capture open: the wrong stream, and the wrong thread.
const CAPTURE_GOES_ON: [u32; 2] = [903, 908];

/// Hears what CUPTI sees, on CUPTI's threads and the program's. It must not wait, or call CUPTI or the driver.
pub(crate) trait CuptiListener: Send + Sync {
    /// A new attachment numbers its calls from 1 again. `clock_offset` leads from its clock to the host's.
    fn on_attach(&self, clock_offset: i64);
    /// Comes before the driver sees the call, and so before its records, which have the same `correlation`.
    fn on_call(&self, call: DriverCall, correlation: u32);
    fn on_return(&self, call: DriverCall, correlation: u32);
    fn on_records(&self, records: Vec<ActivityRecord>, dropped: u64);
}

pub(super) struct Subscription {
    pub(super) api: CuptiApi,
    pub(super) listener: Arc<dyn CuptiListener>,
    /// By callback id.
    pub(super) calls: Vec<Option<DriverCall>>,
    pub(super) gate: Arc<SubmissionGate>,
}

/// How far this thread has got with `cuptiFinalize`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FinalizeRequest {
    NotWanted,
    Wanted,
    /// Another thread was in a call that submits work. A later attempt may do better.
    Postponed,
    Done,
}

static SUBSCRIPTION: RwLock<Option<Subscription>> = RwLock::new(None);
static ORIGIN: OnceLock<Origin> = OnceLock::new();
static FATAL_ERROR: OnceLock<String> = OnceLock::new();

thread_local!(static FINALIZE: Cell<FinalizeRequest> = const { Cell::new(FinalizeRequest::NotWanted) });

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

/// Has `cuptiFinalize` called in the exit callback of the driver call that `make_call` makes, as NVIDIA asks.
pub(super) fn finalize_during(make_call: impl FnOnce()) -> FinalizeRequest {
    FINALIZE.set(FinalizeRequest::Wanted);
    make_call();
    FINALIZE.replace(FinalizeRequest::NotWanted)
}

/// Calls that involve a graph note that before they come to the gate. So either they are seen here, or they are held.
#[cold]
fn finalize() {
    FINALIZE.set(FinalizeRequest::NotWanted);
    let Some((api, gate)) = with_subscription(|it| (it.api, Arc::clone(&it.gate))) else { return };
    let is_finalized = gate.while_closed(|| {
        // SAFETY: this is an exit callback, on the thread that owns the attachment, and nothing is being submitted.
        !hazards::is_capturing() && !hazards::is_finalizing_forbidden() && unsafe { api.finalize() }.is_ok()
    });
    FINALIZE.set(match is_finalized {
        Some(true) => FinalizeRequest::Done,
        Some(false) => FinalizeRequest::NotWanted,
        None => FinalizeRequest::Postponed,
    });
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
    if is_exit && FINALIZE.get() == FinalizeRequest::Wanted {
        return finalize();
    }
    with_subscription(|Subscription { listener, calls, gate, .. }| {
        let Some(&Some(call)) = calls.get(id as usize) else { return };
        // SAFETY: at an exit the result is a `CUresult`.
        let result = || unsafe { abi::CALL_RESULT.read(data).cast::<u32>().read() };
        // SAFETY: this is used only for calls whose first argument is a stream.
        let stream = || unsafe { abi::CALL_ARGUMENTS.read(data).cast::<*mut c_void>().read() };
        if !is_exit {
            return before_call(call, correlation, gate, listener.as_ref());
        }
        gate.leave(correlation);
        match call.kind {
            CallKind::BeginCapture => hazards::capture_began((result() == 0).then(stream)),
            CallKind::EndCapture | CallKind::DestroyStream => {
                if !CAPTURE_GOES_ON.contains(&result()) {
                    hazards::forget_capture_on(stream());
                }
            }
            CallKind::DestroyContext => hazards::forget_captures(),
            CallKind::ReleaseContext => hazards::forget_own_captures(),
            CallKind::Order | CallKind::PrepareGraph => {}
            _ => listener.on_return(call, correlation),
        }
    });
}

fn before_call(call: DriverCall, correlation: u32, gate: &SubmissionGate, listener: &dyn CuptiListener) {
    match call.kind {
        CallKind::Launch | CallKind::Copy | CallKind::Free => {
            gate.enter(correlation);
            listener.on_call(call, correlation);
        }
        CallKind::Graph => {
            hazards::note_graph();
            gate.wait();
            listener.on_call(call, correlation);
        }
        // The callbacks of these two kinds are not always on, so an exit could be missed. The gate does not count them.
        CallKind::Memory => {
            gate.wait();
            listener.on_call(call, correlation);
        }
        CallKind::Order => gate.wait(),
        CallKind::Synchronize => listener.on_call(call, correlation),
        CallKind::BeginCapture => {
            hazards::capture_is_beginning();
            gate.wait();
        }
        // A capture that ends now can have begun before CUPTI was attached.
        CallKind::EndCapture | CallKind::PrepareGraph => {
            hazards::note_graph();
            gate.wait();
        }
        CallKind::DestroyContext => hazards::forget_captures(),
        CallKind::ReleaseContext => hazards::forget_own_captures(),
        CallKind::DestroyStream => {}
    }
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
