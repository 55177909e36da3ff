//! What the program does with graphs, as far as it makes attaching or finalizing CUPTI unsafe.
//!
//! CUPTI belongs to the process, so this state is shared by all layers.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use crate::clock::{self, MILLISECOND};
use crate::cuda::process::{DriverAccess, thread_id};
use crate::cuda::{Stream, probe};
use crate::model::lock;

/// A capture that CUPTI did not see begin is taken to go on for this long after its last span boundary.
const CAPTURE_LINGERS: u64 = 250 * MILLISECOND;
/// A program can capture at every step, and must still get its kernels.
const LONGEST_WAIT_TO_ATTACH: Duration = Duration::from_secs(5);

/// Never cleared: `cuptiFinalize` breaks every graph that was launched since CUPTI entered the driver.
static MUST_STAY: AtomicBool = AtomicBool::new(false);
/// CUPTI has seen the program capture, prepare or launch a graph.
static HAS_GRAPHS: AtomicBool = AtomicBool::new(false);
/// Calls that are about to begin a capture.
static BEGINNING: AtomicU32 = AtomicU32::new(0);
static OPEN: Mutex<Vec<BegunCapture>> = Mutex::new(Vec::new());
static LAST_SEEN_CAPTURING: AtomicU64 = AtomicU64::new(0);

/// An open capture that CUPTI saw begin.
struct BegunCapture {
    /// `None` for the per-thread stream.
    stream: Option<usize>,
    thread: u64,
}

thread_local! {
    /// This thread, while it may have a capture in `OPEN`.
    static CAPTURER: Cell<Option<u64>> = const { Cell::new(None) };
}

/// The legacy stream cannot capture, so null is the per-thread stream of a program built for those.
fn created(stream: *mut c_void) -> Option<usize> {
    (!stream.is_null() && stream != Stream::per_thread().as_raw()).then_some(stream as usize)
}

/// Rules out `cuptiFinalize` for the rest of the process.
pub(super) fn forbid_finalizing() {
    MUST_STAY.store(true, SeqCst);
}

pub(super) fn is_finalizing_forbidden() -> bool {
    MUST_STAY.load(SeqCst)
}

/// Notes that a graph may now hold state of CUPTI's, which finalizing would free.
pub(super) fn note_graph() {
    HAS_GRAPHS.store(true, Relaxed);
    forbid_finalizing();
}

pub(super) fn has_graphs() -> bool {
    HAS_GRAPHS.load(Relaxed)
}

/// Notes that a span boundary found its stream capturing.
pub(crate) fn note_capture() {
    LAST_SEEN_CAPTURING.store(clock::now(), Relaxed);
}

/// Whether the program may be capturing a graph, which waiting for the GPU could ruin.
pub(crate) fn is_capturing() -> bool {
    BEGINNING.load(SeqCst) > 0
        || !lock(&OPEN).is_empty()
        || clock::now() < LAST_SEEN_CAPTURING.load(Relaxed) + CAPTURE_LINGERS
}

/// Like [`is_capturing`], but this also asks the driver for captures that neither CUPTI nor a span has seen.
pub(super) fn is_capturing_anywhere() -> bool {
    is_capturing()
        || DriverAccess::acquire_watched().is_some_and(|_access| probe::is_blocking_stream_capturing())
}

pub(super) fn wait_for_captures() {
    let start = Instant::now();
    while is_capturing_anywhere() && start.elapsed() < LONGEST_WAIT_TO_ATTACH {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(super) fn capture_is_beginning() {
    BEGINNING.fetch_add(1, SeqCst);
}

/// `stream` is `None` if the call failed.
pub(super) fn capture_began(stream: Option<*mut c_void>) {
    if let Some(stream) = stream {
        // Its graph will be instantiated with CUPTI in the driver, and is not known to survive finalizing.
        note_graph();
        let thread = thread_id();
        CAPTURER.set(Some(thread));
        // The barrier makes the thread's next span boundary reach the observers, which mark the capture.
        crate::cuda::note_barrier();
        lock(&OPEN).push(BegunCapture { stream: created(stream), thread });
    }
    // A call that began before the attachment was never counted.
    let _ = BEGINNING.fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
}

/// For a capture that was ended, and for a stream that was destroyed, which may have been capturing.
pub(super) fn forget_capture_on(stream: *mut c_void) {
    let (stream, own) = (created(stream), CAPTURER.get());
    lock(&OPEN).retain(|begun| begun.stream != stream || (stream.is_none() && Some(begun.thread) != own));
}

/// For when this thread may have ended the context that it was capturing in.
pub(super) fn forget_own_captures() {
    if let Some(own) = CAPTURER.take() {
        lock(&OPEN).retain(|begun| begun.thread != own);
    }
}

/// For when a context ends. Which captures were in it is not known.
pub(super) fn forget_captures() {
    lock(&OPEN).clear();
}

/// For when the callbacks have stopped, so that no call will be seen to return, and no capture to end.
pub(super) fn forget_callbacks() {
    BEGINNING.store(0, SeqCst);
    forget_captures();
}

/// Whether [`capturing_stream`] is worth asking.
#[inline]
pub(crate) fn has_begun_capture() -> bool {
    CAPTURER.get().is_some()
}

/// The stream on which this thread began a capture that is still open, if CUPTI saw that. Use it at once.
#[inline]
pub(crate) fn capturing_stream() -> Option<Stream> {
    let own = CAPTURER.take()?;
    let stream = lock(&OPEN).iter().rfind(|begun| begun.thread == own)?.stream;
    CAPTURER.set(Some(own));
    // SAFETY: a capture is forgotten when its stream or context is destroyed.
    Some(stream.map_or(Stream::per_thread(), |stream| unsafe { Stream::from_raw(stream as *mut c_void) }))
}

/// Whether CUPTI saw any thread begin the capture that is open on this stream. Never so for the per-thread stream.
pub(crate) fn saw_capture_begin_on(stream: &Stream) -> bool {
    created(stream.as_raw())
        .is_some_and(|stream| lock(&OPEN).iter().any(|begun| begun.stream == Some(stream)))
}
