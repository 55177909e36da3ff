//! A thread's last event, which the next span boundaries share if no launch fits between them.

use crate::cuda;

/// The cheapest launch takes over 800 ns to queue, so none was made between two boundaries this close.
const SHARING_GAP_NS: u64 = 600;
/// How much of the program's time a chain of such boundaries may add up to.
const LONGEST_SHARING_NS: u64 = 1500;

#[derive(Default)]
pub(super) struct LastEvent {
    /// The key of the event's stream, and the thread's count of binds and waits at the record.
    stream: u64,
    barriers: u64,
    /// The thread's boundaries that have had the event. It is empty before the first event.
    boundaries: std::ops::Range<u32>,
    /// The host's time at the boundary that recorded the event.
    pub(super) host_ns: u64,
    /// The time up to which the layer's own work is accounted for. Between boundaries, the program's time begins here.
    pub(super) left_at: u64,
    /// The program's own time between the boundaries that have had the event.
    shared_for_ns: u64,
}

impl LastEvent {
    /// The event was recorded for a boundary at `host_ns`, and the record returned at `left_at`.
    #[inline(always)]
    pub(super) fn new(stream: u64, boundary: u32, host_ns: u64, left_at: u64) -> Self {
        let (barriers, boundaries) = (cuda::barriers(), boundary..boundary.wrapping_add(1));
        Self { stream, barriers, boundaries, host_ns, left_at, shared_for_ns: 0 }
    }

    /// Whether the latest boundary to have the event is the one that recorded it.
    #[inline(always)]
    pub(super) fn is_new(&self) -> bool {
        self.boundaries.end.wrapping_sub(self.boundaries.start) == 1
    }

    /// Gives the event to the boundary at `now` if it may have it, and says whether it did. The layer's own work does not
    /// count towards the gap. At an exit, `entered_at` is the boundary of the enter.
    #[inline(always)]
    pub(super) fn share(&mut self, stream: u64, boundary: u32, now: u64, entered_at: Option<u32>) -> bool {
        let gap_ns = now.saturating_sub(self.left_at);
        // A span's exit must not reuse the event of its own enter, since its time would be zero.
        let has_enter = |entered_at: u32| {
            boundary.wrapping_sub(entered_at) <= boundary.wrapping_sub(self.boundaries.start)
        };
        // A boundary takes the host time of the event that it shares, so there must be none between them that has no event.
        let may_share = gap_ns <= SHARING_GAP_NS
            && self.shared_for_ns + gap_ns <= LONGEST_SHARING_NS
            && (self.boundaries.end, self.stream, self.barriers) == (boundary, stream, cuda::barriers())
            && !entered_at.is_some_and(has_enter);
        if may_share {
            (self.left_at, self.shared_for_ns) = (now, self.shared_for_ns + gap_ns);
            self.boundaries.end = boundary.wrapping_add(1);
        }
        may_share
    }
}
