//! The buffers that CUPTI fills with records. Each is decoded and freed as soon as it comes back.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex};

use super::api::CuptiApi;
use super::callbacks::{guarded, with_subscription};
use super::record::{ActivityRecord, RecordDecoder, WorkRecord};
use super::{abi, hazards};
use crate::clock;
use crate::model::lock;

/// About 1,200 kernels. A buffer comes back only when all in it have ended, so a larger one is later.
const BUFFER: Layout = match Layout::from_size_align(256 * 1024, abi::BUFFER_ALIGNMENT) {
    Ok(layout) => layout,
    Err(_) => panic!("the alignment is a power of two"),
};

struct LentBuffer {
    address: usize,
    at_ns: u64,
}

static LENT: Mutex<Vec<LentBuffer>> = Mutex::new(Vec::new());
static DECODER: LazyLock<Mutex<RecordDecoder>> = LazyLock::new(Mutex::default);

/// When CUPTI got the oldest buffer that it still has, of those that it got since `since_ns`.
pub(super) fn oldest_lent(since_ns: u64) -> Option<u64> {
    lock(&LENT).iter().map(|lent| lent.at_ns).filter(|&at_ns| at_ns >= since_ns).min()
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
        guarded(|| lock(&LENT).push(LentBuffer { address: address.addr(), at_ns: clock::now() }));
    }
}

pub(super) unsafe extern "C" fn on_complete(_: *mut c_void, _: u32, buffer: *mut u8, _: usize, valid: usize) {
    guarded(|| {
        with_subscription(|subscription| {
            // SAFETY: CUPTI has written `valid` bytes of records there.
            let (records, dropped) = unsafe { read(&subscription.api, buffer, valid) };
            // A launch that began just before the callbacks were enabled shows only here.
            if records
                .iter()
                .any(|record| matches!(record, ActivityRecord::Work(WorkRecord { node: Some(_), .. })))
            {
                hazards::note_graph();
            }
            subscription.listener.on_records(records, dropped);
        });
        // Only now does the buffer count as returned, so that whoever sees that finds its records.
        let mut lent = lock(&LENT);
        // One that an earlier client lent is not ours to free.
        if let Some(position) = lent.iter().position(|lent| lent.address == buffer.addr()) {
            lent.swap_remove(position);
            // SAFETY: `on_request` allocated it with this layout, and CUPTI is done with it.
            unsafe { alloc::dealloc(buffer, BUFFER) };
        }
    });
}

/// The buffer's records, and how many CUPTI has lost. Names are copied now, while they are sure to exist.
///
/// # Safety
/// `buffer` must hold `valid` bytes of records, and this must run inside CUPTI's callback.
unsafe fn read(api: &CuptiApi, buffer: *mut u8, valid: usize) -> (Vec<ActivityRecord>, u64) {
    let (mut places, mut place, mut dropped) = (Vec::new(), std::ptr::null(), 0);
    // SAFETY: the caller vouches for the buffer, and each `place` is the last one that CUPTI gave.
    unsafe {
        let _ = api.dropped(std::ptr::null_mut(), 0, &mut dropped);
        if valid > 0 {
            let end = loop {
                match api.next_record(buffer, valid, &mut place) {
                    Ok(()) => places.push(place),
                    Err(error) => break error.code,
                }
            };
            // How many follow an unreadable record is not known.
            dropped += usize::from(end != abi::NO_MORE_RECORDS);
        }
        let mut decoder = lock(&DECODER);
        (places.into_iter().filter_map(|place| decoder.decode(place)).collect(), dropped as u64)
    }
}
