//! What the calling threads share during one phase: its calls and its clock.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use super::gpu;
use crate::Result;
use crate::cuda::Context;
use crate::link::lock;

/// The warm-up, or one timed round.
pub(super) struct Round {
    pub(super) calls: u64,
    /// How many timed calls came before.
    pub(super) first: u64,
    claimed: AtomicU64,
    absent: AtomicUsize,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    calls_done: u64,
    start: Option<Instant>,
    contexts: Vec<Context>,
    timing: Option<Timing>,
}

#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// From the first call until the GPU had finished.
    pub(super) wall: Duration,
    /// The end of that, when the threads and their bound streams were already idle.
    pub(super) overhang: Duration,
    pub(super) waited_for_gpu: bool,
}

impl Round {
    pub(super) fn new(first: u64, calls: u64, threads: usize) -> Self {
        Self { calls, first, claimed: 0.into(), absent: threads.into(), ledger: Mutex::default() }
    }

    /// Returns once every thread is here. Waking from a sleep would take longer than a short round.
    pub(super) fn line_up(&self) {
        self.absent.fetch_sub(1, Relaxed);
        while self.absent.load(Relaxed) > 0 {
            std::thread::yield_now();
        }
    }

    /// The number of the next call that nobody has made.
    #[inline]
    pub(super) fn claim(&self) -> Option<u64> {
        let call = self.claimed.fetch_add(1, Relaxed);
        (call < self.calls).then(|| self.first + call)
    }

    pub(super) fn claimed(&self) -> u64 {
        self.claimed.load(Relaxed).min(self.calls)
    }

    /// Says that a thread, which began at `start`, is through with its `calls`. The last one waits for the GPU and
    /// stops the clock: any earlier, that wait could ruin another thread's graph capture.
    pub(super) fn finish(&self, calls: u64, start: Instant, contexts: [Option<Context>; 2]) -> Result<()> {
        let idle_at = Instant::now();
        let mut ledger = lock(&self.ledger);
        let start = ledger.start.map_or(start, |earlier| earlier.min(start));
        ledger.start = Some(start);
        for context in contexts.into_iter().flatten() {
            if !ledger.contexts.contains(&context) {
                ledger.contexts.push(context);
            }
        }
        ledger.calls_done += calls;
        if ledger.calls_done == self.calls {
            gpu::finish_all(&ledger.contexts)?;
            let (end, waited_for_gpu) = (Instant::now(), !ledger.contexts.is_empty());
            ledger.timing = Some(Timing { wall: end - start, overhang: end - idle_at, waited_for_gpu });
        }
        Ok(())
    }

    /// `None` if a thread failed.
    pub(super) fn timing(&self) -> Option<Timing> {
        lock(&self.ledger).timing
    }
}
