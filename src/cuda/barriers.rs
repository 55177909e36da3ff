//! Counts the binds and waits on each thread. Two span boundaries with one between them cannot share an event.

use std::cell::Cell;

thread_local! {
    static BARRIERS: Cell<u64> = const { Cell::new(0) };
}

/// How many binds and waits this thread has made.
#[inline]
pub(crate) fn barriers() -> u64 {
    BARRIERS.get()
}

pub(crate) fn note_barrier() {
    BARRIERS.set(BARRIERS.get() + 1);
}
