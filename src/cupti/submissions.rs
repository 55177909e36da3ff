//! Keeps the program from submitting work during `cuptiFinalize`.
//!
//! NVIDIA allows two ways to finalize: every thread calls `cuptiFinalize` in its exit callback, or nothing is submitted
//! meanwhile. Finalizing waits for queued work, and that work can be waiting for a launch from another thread, as in an
//! all-reduce. The first way would then hang for ever. So threads are held in their entry callback, up to a deadline.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crate::clock::{self, MILLISECOND, SECOND};

/// Finalizing takes 2 ms once the queued work has ended. Threads go on after this long even if it has not.
const LONGEST_HOLD: u64 = SECOND;
/// A call that takes longer than this to return is waiting for the GPU. Other threads are not held meanwhile.
const LONGEST_CALL: u64 = 5 * MILLISECOND;
const POLL: Duration = Duration::from_micros(100);

thread_local! {
    /// The correlation id of the call for which this thread is counted in `running_calls`.
    static RUNNING_CALL: Cell<Option<u32>> = const { Cell::new(None) };
}

/// One subscription's gate for calls that submit work.
///
/// A call counts itself before it reads the deadline, and [`Self::while_closed`] sets the deadline before it reads the
/// count. So either the call is held, or it is waited for.
#[derive(Debug, Default)]
pub(super) struct SubmissionGate {
    /// When the gate opens at the latest. Zero while it is open.
    closed_until_ns: AtomicU64,
    running_calls: AtomicU32,
}

impl SubmissionGate {
    fn is_closed(&self) -> bool {
        let until_ns = self.closed_until_ns.load(SeqCst);
        until_ns != 0 && clock::now() < until_ns
    }

    /// Holds this thread while the gate is closed.
    pub(super) fn wait(&self) {
        while self.is_closed() {
            std::thread::sleep(POLL);
        }
    }

    /// Holds this thread while the gate is closed, and then counts its call as running until [`Self::leave`].
    pub(super) fn enter(&self, correlation: u32) {
        self.running_calls.fetch_add(1, SeqCst);
        while self.is_closed() {
            self.running_calls.fetch_sub(1, SeqCst);
            self.wait();
            self.running_calls.fetch_add(1, SeqCst);
        }
        RUNNING_CALL.set(Some(correlation));
    }

    /// A call that began before the subscription has an exit and no entry, and is ignored.
    pub(super) fn leave(&self, correlation: u32) {
        if RUNNING_CALL.take() == Some(correlation) {
            let _ = self.running_calls.fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
        }
    }

    /// Runs `work` while no call is running and new ones are held. Gives `None` if a running call did not return soon.
    pub(super) fn while_closed<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let closed_at = clock::now();
        self.closed_until_ns.store(closed_at + LONGEST_HOLD, SeqCst);
        let result = loop {
            if clock::now() > closed_at + LONGEST_CALL {
                break None;
            }
            if self.running_calls.load(SeqCst) == 0 {
                break Some(work());
            }
            std::thread::sleep(POLL);
        };
        self.closed_until_ns.store(0, SeqCst);
        result
    }
}
