//! One thread's events on one stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use crate::cuda::{self, DriverError, Location, Stream};
use crate::link::{LaneLink, Mark};

pub(super) struct Lane {
    pub(super) link: Arc<LaneLink>,
    /// The lane's latest marks, oldest first. The oldest are free once the worker has let go of them.
    marks: VecDeque<Arc<Mark>>,
    known_free: usize,
    /// How many marks were ever recorded, which is also the number of the last.
    pub(super) recorded: u64,
    /// Timed entries that have not exited.
    pub(super) open: u32,
    /// Held while entries are open, so that their exits find the stream alive and in the same context.
    pub(super) stream: Option<Stream>,
    pub(super) last_bound_at: u64,
}

impl Lane {
    pub(super) fn new(location: Location) -> Self {
        let link = Arc::new(LaneLink::new(location));
        Self {
            link,
            marks: VecDeque::new(),
            known_free: 0,
            recorded: 0,
            open: 0,
            stream: None,
            last_bound_at: 0,
        }
    }

    /// Whether its context was destroyed, so that the same handles may now mean another stream.
    #[inline]
    pub(super) fn is_torn_down(&self) -> bool {
        self.link.failure.get().is_some_and(|error| error.is_teardown())
    }

    pub(super) fn pooled(&self) -> usize {
        self.marks.len()
    }

    #[inline]
    pub(super) fn take_free_mark(&mut self) -> Option<Arc<Mark>> {
        if self.known_free == 0 {
            // The worker touched them last, so each is a cache miss. Looking at many at once overlaps those.
            self.known_free =
                self.marks.iter().take(32).take_while(|mark| Arc::strong_count(mark) == 1).count();
            // Orders the worker's last reading of each event before our next record of it.
            fence(Acquire);
        }
        self.known_free = self.known_free.checked_sub(1)?;
        self.marks.pop_front()
    }

    #[inline]
    pub(super) fn note_recorded(&mut self, mark: &Arc<Mark>) {
        self.marks.push_back(Arc::clone(mark));
        self.recorded += 1;
    }

    /// Call once the latest mark has been sent.
    #[inline]
    pub(super) fn note_returned(&self, now: u64, host_cost_ns: f64) {
        self.marks.back().into_iter().for_each(|mark| mark.recorded_at.store(now, Relaxed));
        // Seldom, since the worker reads that cache line for every mark.
        if self.recorded < 64 || self.recorded.is_multiple_of(64) {
            self.link.host_cost_ns.store(host_cost_ns as u32, Relaxed);
        }
    }

    /// Promises room for an entry's marks, if the GPU is no more than `limit` marks behind on this stream.
    #[inline]
    pub(super) fn reserve(&self, limit: u32) -> Result<bool, DriverError> {
        Ok(self.link.reserve_pair(limit) || (self.check_progress()? && self.link.reserve_pair(limit)))
    }

    /// Asks the GPU how far it is, so that a slow worker is not mistaken for a full queue.
    #[cold]
    fn check_progress(&self) -> Result<bool, DriverError> {
        let first = self.recorded - self.marks.len() as u64;
        let known = self.link.finished().max(first);
        let (mut reached, mut unreached) = (known, self.recorded + 1);
        let _relaxed = cuda::Relaxed::enter();
        // The oldest goes first: on a full queue that one answer settles it.
        let mut probe = reached + 1;
        while probe < unreached {
            if self.marks[(probe - first - 1) as usize].event.is_finished()? {
                reached = probe;
            } else {
                unreached = probe;
            }
            probe = (reached + unreached).div_ceil(2);
        }
        self.link.note_finished(reached);
        Ok(reached > known)
    }

    /// What an event costs where it costs most.
    #[inline]
    pub(super) fn event_cost_ns(&self, host_cost_ns: f64) -> f64 {
        host_cost_ns.max(self.link.stream_cost_ns.load(Relaxed).into())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.link.release(self.open);
        self.link.close(self.recorded);
    }
}
