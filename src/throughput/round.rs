//! What the calling threads share during one phase: its calls and its clock.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use super::gpu;
use crate::cuda::Context;
use crate::error::Result;
use crate::shared::lock;

/// The warm-up, or one timed round.
pub(super) struct Round {
    pub(super) calls: u64,
    /// How many timed calls came before.
    pub(super) first: u64,
    claimed: AtomicU64,
    not_ready: AtomicUsize,
    finished: Mutex<Finished>,
}

#[derive(Default)]
struct Finished {
    calls_done: u64,
    start: Option<Instant>,
    contexts: Vec<Context>,
    timing: Option<Timing>,
}

#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// From the first call until the GPU had finished.
    pub(super) wall: Duration,
    /// The last part of that, in which the threads and their bound streams were idle and other streams were not.
    pub(super) other_streams: Duration,
    pub(super) waited_for_gpu: bool,
}

impl Round {
    pub(super) fn new(first: u64, calls: u64, threads: usize) -> Self {
        Self { calls, first, claimed: 0.into(), not_ready: threads.into(), finished: Mutex::default() }
    }

    /// Returns once every thread is here. Waking from a sleep would take longer than a short round.
    pub(super) fn line_up(&self) {
        self.not_ready.fetch_sub(1, Relaxed);
        while self.not_ready.load(Relaxed) > 0 {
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

    /// Says that a thread, which began at `start`, has made its `calls`. The last one waits for the GPU and
    /// stops the clock: any earlier, that wait could ruin another thread's graph capture.
    pub(super) fn finish(&self, calls: u64, start: Instant, contexts: [Option<Context>; 2]) -> Result<()> {
        let idle_at = Instant::now();
        let mut finished = lock(&self.finished);
        let start = finished.start.map_or(start, |earlier| earlier.min(start));
        finished.start = Some(start);
        for context in contexts.into_iter().flatten() {
            if !finished.contexts.contains(&context) {
                finished.contexts.push(context);
            }
        }
        finished.calls_done += calls;
        if finished.calls_done == self.calls {
            gpu::finish_all(&finished.contexts)?;
            let (end, waited_for_gpu) = (Instant::now(), !finished.contexts.is_empty());
            finished.timing =
                Some(Timing { wall: end - start, other_streams: end - idle_at, waited_for_gpu });
        }
        Ok(())
    }

    /// `None` if a thread failed.
    pub(super) fn timing(&self) -> Option<Timing> {
        lock(&self.finished).timing
    }
}
