//! Judges whether this thread is the one that captures on a stream, when CUPTI did not see the capture begin.
//!
//! The driver does not say. But a capture that this thread makes cannot end while the thread waits here, and a thread
//! that is in the middle of one is running. So the capture is taken for this thread's only once every other thread of
//! the program has been seen asleep, with the capture still open.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::clock::{self, MILLISECOND, SECOND};
use crate::cuda::Stream;
use crate::cuda::graph::OpenCapture;
use crate::cuda::process::thread_id;

const LOOK_EVERY: Duration = Duration::from_millis(1);
const LONGEST_WATCH: u64 = 100 * MILLISECOND;
/// A thread can sleep for a moment on one of the driver's locks, so it has to be asleep at this many looks in a row.
const LOOKS_ASLEEP: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Capturer {
    ThisThread,
    /// Some other thread ran throughout the watch.
    Unknown,
    AnotherThread,
}

impl Capturer {
    /// How long the answer holds for later captures on the stream, so that a program which captures at every step
    /// spends little time watching.
    fn holds_for_ns(self) -> u64 {
        match self {
            Self::ThisThread => SECOND,
            Self::Unknown => 60 * SECOND,
            Self::AnotherThread => 3600 * SECOND,
        }
    }
}

thread_local! {
    /// The handle of the stream that was last watched, the answer, and until when that holds.
    static LAST_ANSWER: Cell<(usize, Capturer, u64)> = const { Cell::new((0, Capturer::Unknown, 0)) };
}

/// Whether this thread may read the capture with this id, which is open on `stream`.
pub(super) fn is_own_capture(stream: &Stream, id: u64) -> bool {
    let (handle, (last_handle, mut capturer, until_ns)) = (stream.as_raw().addr(), LAST_ANSWER.get());
    if handle != last_handle || clock::now() >= until_ns {
        capturer = watch(stream, id);
        LAST_ANSWER.set((handle, capturer, clock::now() + capturer.holds_for_ns()));
    }
    capturer == Capturer::ThisThread
}

fn watch(stream: &Stream, id: u64) -> Capturer {
    let (own, start_ns) = (thread_id().to_string(), clock::now());
    let tasks = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let mut others: Vec<(PathBuf, u32)> =
        tasks.filter(|task| task.file_name() != *own).map(|task| (task.path().join("stat"), 0)).collect();
    loop {
        others.retain_mut(|(stat, looks_asleep)| {
            *looks_asleep = if is_running(stat) { 0 } else { *looks_asleep + 1 };
            *looks_asleep < LOOKS_ASLEEP
        });
        if !matches!(OpenCapture::on(stream), Ok(Some(open)) if open.id == id) {
            return Capturer::AnotherThread;
        }
        if others.is_empty() {
            return Capturer::ThisThread;
        }
        if clock::now() >= start_ns + LONGEST_WATCH
            && others.iter().any(|(_, looks_asleep)| *looks_asleep == 0)
        {
            return Capturer::Unknown;
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

/// The file reads `id (name) state ...`. The layer's own threads never capture, and their names all begin alike.
fn is_running(stat: &Path) -> bool {
    let text = std::fs::read_to_string(stat).unwrap_or_default();
    text.rsplit_once(") ")
        .is_some_and(|(name, state)| state.starts_with('R') && !name.contains("(tracing-cu"))
}
