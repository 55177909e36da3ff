//! The functions that CUPTI calls, on its own threads and on the program's.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{LazyLock, Mutex, OnceLock};

use super::api::Api;
use super::inbox::{self, Call, Launch};
use super::record::{Decoder, Record};
use super::{abi, scope};
use crate::clock;
use crate::cuda::process::Origin;
use crate::link::lock;

/// CUDA 13 has under 900.
pub(super) const MAX_CALL_IDS: u32 = 2048;
/// About 1,200 kernels. A buffer comes back only when all in it have ended, so a larger one is later.
const BUFFER: Layout = match Layout::from_size_align(256 * 1024, abi::BUFFER_ALIGNMENT) {
    Ok(layout) => layout,
    Err(_) => panic!("the alignment is a power of two"),
};

static API: Mutex<Option<Api>> = Mutex::new(None);
static ORIGIN: OnceLock<Origin> = OnceLock::new();
static DECODER: LazyLock<Mutex<Decoder>> = LazyLock::new(Mutex::default);
/// By callback id: zero, or one more than the [`Call`].
static CALLS: [AtomicU8; MAX_CALL_IDS as usize] = [const { AtomicU8::new(0) }; MAX_CALL_IDS as usize];

static OPEN_CAPTURES: AtomicU32 = AtomicU32::new(0);
/// Never cleared: `cuptiFinalize` breaks every graph that was launched since CUPTI entered the driver.
static MUST_STAY: AtomicBool = AtomicBool::new(false);
static WANTS_FINALIZE: AtomicBool = AtomicBool::new(false);
static FINALIZING: AtomicU32 = AtomicU32::new(0);
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

/// Gets the callbacks ready for this library, and gives the ids of the calls that they follow.
pub(super) fn prepare(api: Api) -> Vec<(u32, Call)> {
    ORIGIN.get_or_init(Origin::here);
    *lock(&API) = Some(api);
    OPEN_CAPTURES.store(0, SeqCst);
    let follow = |(id, slot): (u32, &AtomicU8)| {
        let call = api.driver_call(id).and_then(Call::named);
        slot.store(call.map_or(0, |call| call as u8 + 1), Relaxed);
        Some((id, call?))
    };
    (0..).zip(&CALLS).filter_map(follow).collect()
}

/// Whether this is a forked child of a process that used CUPTI, whose locks may be held for ever.
pub(super) fn is_inherited() -> bool {
    ORIGIN.get().is_some_and(|origin| origin.is_forked())
}

/// Whether the program is capturing a graph, which waiting for the GPU could ruin.
pub(super) fn is_capturing() -> bool {
    OPEN_CAPTURES.load(SeqCst) > 0
}

/// Rules out `cuptiFinalize` for the rest of the process.
pub(super) fn forbid_finalizing() {
    MUST_STAY.store(true, SeqCst);
}

/// Has `cuptiFinalize` called on the way out of any driver call, the one place where that is safe while other
/// threads launch. `provoke` makes such a call. Says whether CUPTI was finalized.
pub(super) fn finalize_during(provoke: impl FnOnce()) -> bool {
    IS_FINALIZED.store(false, SeqCst);
    WANTS_FINALIZE.store(true, SeqCst);
    provoke();
    WANTS_FINALIZE.store(false, SeqCst);
    // A straggler must not finalize the next attachment.
    while FINALIZING.load(SeqCst) > 0 {
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    IS_FINALIZED.load(SeqCst)
}

#[cold]
fn finalize() {
    FINALIZING.fetch_add(1, SeqCst);
    let api = lock(&API).filter(|_| !is_capturing() && !MUST_STAY.load(SeqCst));
    // SAFETY: this is an exit callback, and the swap lets only one thread make the call.
    if api.is_some_and(|api| WANTS_FINALIZE.swap(false, SeqCst) && unsafe { api.finalize() }.is_ok()) {
        IS_FINALIZED.store(true, SeqCst);
    }
    FINALIZING.fetch_sub(1, SeqCst);
}

/// Keeps a panic from unwinding into C.
fn guarded(work: impl FnOnce()) {
    if !is_inherited() {
        let _ = catch_unwind(AssertUnwindSafe(work));
    }
}

pub(super) unsafe extern "C" fn on_call(_: *mut c_void, domain: u32, id: u32, data: *const u8) {
    if domain != abi::DRIVER_API || data.is_null() {
        return;
    }
    // SAFETY: in this domain `data` is a `CUpti_CallbackData`.
    let (site, correlation) = unsafe { (abi::CALL_SITE.read(data), abi::CALL_CORRELATION.read(data)) };
    let known = CALLS.get(id as usize).map_or(0, |slot| slot.load(Relaxed));
    let call = Call::ALL.into_iter().find(|&call| call as u8 + 1 == known);
    if call == Some(Call::Graph) {
        forbid_finalizing();
    }
    match (site == abi::API_ENTER, call) {
        (true, Some(Call::BeginCapture)) => _ = OPEN_CAPTURES.fetch_add(1, SeqCst),
        (false, Some(Call::EndCapture)) => {
            _ = OPEN_CAPTURES.fetch_update(SeqCst, SeqCst, |open| open.checked_sub(1))
        }
        (true, Some(call @ (Call::Work | Call::Graph | Call::Memory))) => guarded(|| {
            let Some(reader) = inbox::reader() else { return };
            inbox::post_launch(Launch {
                correlation,
                call,
                at_ns: clock::now(),
                scope: scope::innermost(reader),
            });
        }),
        (false, _) if WANTS_FINALIZE.load(Relaxed) => guarded(finalize),
        _ => {}
    }
}

/// Never declines, whatever the backlog: the bound is on what is read out of buffers.
pub(super) unsafe extern "C" fn on_request(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    // SAFETY: the layout is not empty, and CUPTI passes places for the three results.
    let address = unsafe {
        let address = alloc::alloc_zeroed(BUFFER);
        (*buffer, *size, *max_records) = (address, if address.is_null() { 0 } else { BUFFER.size() }, 0);
        address
    };
    if !address.is_null() {
        guarded(|| inbox::lend(address.addr(), clock::now()));
    }
}

pub(super) unsafe extern "C" fn on_complete(_: *mut c_void, _: u32, buffer: *mut u8, _: usize, valid: usize) {
    guarded(|| {
        let api = inbox::reader().and(*lock(&API));
        // SAFETY: CUPTI has written `valid` bytes of records there.
        let (records, dropped) = api.map(|api| unsafe { read(&api, buffer, valid) }).unwrap_or_default();
        // One that an earlier client lent is not ours to free.
        if inbox::post_buffer(buffer.addr(), records, dropped) {
            // SAFETY: `on_request` allocated it with this layout, and CUPTI is done with it.
            unsafe { alloc::dealloc(buffer, BUFFER) };
        }
    });
}

/// The buffer's records, and how many CUPTI has lost. Names are copied now, while they are sure to exist.
///
/// # Safety
/// `buffer` must hold `valid` bytes of records, and this must run inside CUPTI's callback.
unsafe fn read(api: &Api, buffer: *mut u8, valid: usize) -> (Vec<Record>, u64) {
    let (mut places, mut place, mut dropped) = (Vec::new(), std::ptr::null(), 0);
    // SAFETY: the caller vouches for the buffer, and each `place` is the last one that CUPTI gave.
    unsafe {
        let _ = api.dropped(std::ptr::null_mut(), 0, &mut dropped);
        let mut next = || api.next_record(buffer, valid, &mut place).map(|()| places.push(place));
        let end = (valid > 0).then(|| std::iter::repeat_with(&mut next).find_map(Result::err)).flatten();
        // How many follow an unreadable record is not known.
        dropped += usize::from(end.is_some_and(|error| error.code != abi::NO_MORE_RECORDS));
        let mut decoder = lock(&DECODER);
        (places.into_iter().filter_map(|place| decoder.decode(place)).collect(), dropped as u64)
    }
}
