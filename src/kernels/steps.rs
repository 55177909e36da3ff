//! Cuts each launching thread's time at the ends of its steps, for sampled kernel time.
//!
//! While a window is open, a thread counts the calls in each piece. The window learns only from pieces that lie wholly
//! inside it, so no call is parted from its kernels. A step with no stream also reports its host time, window or not.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use crate::clock;
use crate::model::{EntryId, lock};
use crate::shared::{OpenEntry, PathId};

/// With this many host times waiting, further steps are added to the latest one of their path.
const MAX_HOST_TIMES: usize = 4096;

/// A whole step of one thread, the time between two steps, or a part of a step that is too long for a window.
#[derive(Debug)]
pub(super) struct WindowPiece {
    pub(super) thread: u64,
    pub(super) during_ns: Range<u64>,
    pub(super) step: Option<WholeStep>,
    /// The piece ended because the worker asked for a cut.
    pub(super) is_cut: bool,
    /// The entries that exited in the piece.
    pub(super) calls: HashMap<PathId, u64>,
}

/// How the length of a step that is one piece becomes known.
#[derive(Clone, Copy, Debug)]
pub(super) enum WholeStep {
    /// Events measure this entry.
    Timed(EntryId),
    /// The step has a stream, but got no events.
    Counted,
    /// The step of this path has no stream, so its host time stands in.
    OnHost(PathId),
}

/// The host time of steps with no stream.
pub(super) struct HostTime {
    pub(super) path: PathId,
    /// A moment inside the first of the steps, which gives their labels.
    pub(super) at_ns: u64,
    pub(super) ns: u64,
}

/// What the worker asks of all threads: zero while no window is open, and a new number for each cut.
#[derive(Default)]
pub(super) struct WindowSignal(AtomicU64);

impl WindowSignal {
    pub(super) fn set(&self, number: u64) {
        self.0.store(number, Relaxed);
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One thread's present piece.
#[derive(Default)]
pub(super) struct PieceCounter {
    start_ns: u64,
    /// The step whose enter began the piece, by its count of boundaries.
    step: Option<u32>,
    /// The signal that the thread last saw.
    signal: u64,
    /// Set if the piece began while a window was open.
    calls: Option<HashMap<PathId, u64>>,
}

impl PieceCounter {
    /// Whether the thread has to report every boundary.
    pub(super) fn is_counting(&self) -> bool {
        self.calls.is_some()
    }

    /// Gives the piece that this boundary ends, if a window wants it.
    pub(super) fn on_boundary(
        &mut self,
        (entry, is_enter): (&OpenEntry, bool),
        signal: u64,
        thread: u64,
        host_times: &Mutex<Vec<HostTime>>,
    ) -> Option<WindowPiece> {
        // Each window begins with the signal 1, which asks for no cut.
        let is_cut = std::mem::replace(&mut self.signal, signal) != signal && signal > 1;
        if signal == 0 {
            self.calls = None;
        }
        if !is_enter && let Some(calls) = &mut self.calls {
            *calls.entry(entry.path).or_default() += 1;
        }
        if !entry.is_outermost && !is_cut {
            return None;
        }
        if signal == 0 && entry.has_stream {
            self.step = None;
            return None;
        }
        let now = clock::now();
        let during_ns = std::mem::replace(&mut self.start_ns, now)..now;
        let begun_by = self.step.take();
        let mut step = None;
        if is_enter && entry.is_outermost {
            self.step = Some(entry.entered_at);
        } else if !is_enter && begun_by == Some(entry.entered_at) {
            step = Some(match entry.id {
                Some(id) if entry.is_timed => WholeStep::Timed(id),
                _ if entry.has_stream => WholeStep::Counted,
                _ => WholeStep::OnHost(entry.path),
            });
        }
        if let Some(WholeStep::OnHost(path)) = step {
            add_host_time(&mut lock(host_times), path, &during_ns);
        }
        let calls = std::mem::replace(&mut self.calls, (signal != 0).then(HashMap::default))?;
        Some(WindowPiece { thread, during_ns, step, is_cut, calls })
    }
}

fn add_host_time(times: &mut Vec<HostTime>, path: PathId, during_ns: &Range<u64>) {
    let ns = during_ns.end.saturating_sub(during_ns.start);
    if times.len() >= MAX_HOST_TIMES
        && let Some(latest) = times.iter_mut().rfind(|time| time.path == path)
    {
        latest.ns += ns;
    } else {
        times.push(HostTime { path, at_ns: during_ns.start + ns / 2, ns });
    }
}
