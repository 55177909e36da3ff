//! What the program does with graphs, as far as it makes attaching or finalizing CUPTI unsafe.
//!
//! CUPTI belongs to the process, so all of this does too.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::clock::{self, MILLISECOND};
use crate::cuda::Stream;

/// A capture that CUPTI did not see begin is taken to go on for this long after its last span boundary.
const CAPTURE_LINGERS: u64 = 250 * MILLISECOND;

/// Never cleared: `cuptiFinalize` breaks every graph that was launched since CUPTI entered the driver.
static MUST_STAY: AtomicBool = AtomicBool::new(false);
static OPEN_CAPTURES: AtomicU32 = AtomicU32::new(0);
static LAST_SEEN_CAPTURING: AtomicU64 = AtomicU64::new(0);
/// Rises when a capture may have ended without its own thread seeing it.
static EPOCH: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
struct Begun {
    stream: *mut c_void,
    epoch: u64,
}

thread_local!(static BEGUN: Cell<Option<Begun>> = const { Cell::new(None) });

/// Rules out `cuptiFinalize` for the rest of the process.
pub(super) fn forbid_finalizing() {
    MUST_STAY.store(true, SeqCst);
}

pub(super) fn is_finalizing_forbidden() -> bool {
    MUST_STAY.load(SeqCst)
}

/// Notes that a span boundary found its stream capturing.
pub(crate) fn note_capture() {
    LAST_SEEN_CAPTURING.store(clock::now(), Relaxed);
}

/// Whether the program may be capturing a graph, which waiting for the GPU could ruin.
pub(crate) fn is_capturing() -> bool {
    OPEN_CAPTURES.load(SeqCst) > 0 || clock::now() < LAST_SEEN_CAPTURING.load(Relaxed) + CAPTURE_LINGERS
}

/// Counts the capture before it exists, so that nothing is finalized while it begins.
pub(super) fn capture_is_beginning() {
    OPEN_CAPTURES.fetch_add(1, SeqCst);
}

pub(super) fn capture_failed_to_begin() {
    // A capture from before the attachment was never counted.
    let _ = OPEN_CAPTURES.fetch_update(SeqCst, SeqCst, |open| open.checked_sub(1));
}

pub(super) fn capture_began(stream: *mut c_void) {
    BEGUN.set(Some(Begun { stream, epoch: EPOCH.load(SeqCst) }));
}

pub(super) fn capture_ended() {
    capture_failed_to_begin();
    if BEGUN.take().is_none() {
        EPOCH.fetch_add(1, SeqCst);
    }
}

/// For when the callbacks have stopped, so that no capture will be seen to end.
pub(super) fn forget_captures() {
    OPEN_CAPTURES.store(0, SeqCst);
    EPOCH.fetch_add(1, SeqCst);
}

/// The stream on which this thread began a capture that is still open, if CUPTI saw that. Use it at once.
#[inline]
pub(crate) fn capturing_stream() -> Option<Stream> {
    let begun = BEGUN.get().filter(|begun| begun.epoch == EPOCH.load(SeqCst))?;
    // The legacy stream cannot capture, so null is the per-thread stream of a program built for those.
    if begun.stream.is_null() {
        return Some(Stream::per_thread());
    }
    // SAFETY: a stream is alive while it captures.
    Some(unsafe { Stream::from_raw(begun.stream) })
}
