//! The conditions under which a thread's boundaries may take the counted path. Each general boundary sets them anew.

use crate::cuda;
use crate::shared::{RecordingMask, Recordings, Turn};

pub(super) struct CountedPath {
    /// The layer's epoch and the thread's barriers, as the last general boundary saw them.
    epoch: u64,
    barriers: u64,
    turn: Turn,
    /// The count of boundaries at which the general path is needed again.
    until: u32,
    /// Full recordings, which want to know how many entries they miss, and the boundary and depth at which that began.
    dropped_by: RecordingMask,
    opened_at: (u32, usize),
    /// One enter in each tick is timed, to learn what counting costs. It is the first from this count of boundaries on.
    /// The path then stays closed until that enter, and `until_after_probe` says how far to open it.
    probe_at: Option<u32>,
    until_after_probe: Option<u32>,
}

impl CountedPath {
    pub(super) fn new(epoch: u64) -> Self {
        let (turn, dropped_by) = (Turn::uncontested(), RecordingMask::default());
        Self {
            epoch,
            barriers: 0,
            turn,
            until: 0,
            dropped_by,
            opened_at: (0, 0),
            probe_at: None,
            until_after_probe: None,
        }
    }

    /// A stack that has seen this `epoch` belongs to the layer that it is from, since layers have separate ranges.
    #[inline(always)]
    pub(super) fn is_open(&self, epoch: u64, boundaries: u32) -> bool {
        self.epoch == epoch
            && boundaries != self.until
            && self.barriers == cuda::barriers()
            && self.turn.is_held()
    }

    /// Says whether the epoch is a new one.
    #[inline]
    pub(super) fn see_epoch(&mut self, epoch: u64) -> bool {
        std::mem::replace(&mut self.epoch, epoch) != epoch
    }

    /// Lets `unseen` more boundaries be counted.
    #[inline]
    pub(super) fn open(
        &mut self,
        boundaries: u32,
        unseen: u32,
        turn: Turn,
        dropped_by: RecordingMask,
        depth: usize,
    ) {
        (self.barriers, self.turn, self.dropped_by, self.opened_at) =
            (cuda::barriers(), turn, dropped_by, (boundaries, depth));
        match self.probe_at.map(|at| at.wrapping_sub(boundaries).cast_signed()) {
            Some(..=0) => self.until_after_probe = Some(boundaries.wrapping_add(unseen)),
            Some(ahead) => self.until = boundaries.wrapping_add(unseen.min(ahead.cast_unsigned())),
            None => self.until = boundaries.wrapping_add(unseen),
        }
    }

    /// Call at the start of a general boundary, and [`Self::keep_closed`] once that has been counted.
    #[inline]
    pub(super) fn close(&mut self, boundaries: u32, depth: usize, recordings: &Recordings) {
        let dropped_by = std::mem::take(&mut self.dropped_by);
        if !dropped_by.is_empty() {
            // Each counted boundary was an enter or an exit, and the change in depth is their difference.
            let passed = boundaries.wrapping_sub(self.opened_at.0) as usize;
            recordings.add_dropped(dropped_by, ((passed + depth - self.opened_at.1) / 2) as u64);
        }
        self.until_after_probe = None;
        self.keep_closed(boundaries);
    }

    #[inline]
    pub(super) fn keep_closed(&mut self, boundaries: u32) {
        self.until = boundaries;
    }

    pub(super) fn ask_for_probe(&mut self, at: u32) {
        self.probe_at = Some(at);
    }

    /// Opens the path if it was closed only so that one enter can be timed, and says whether it was.
    pub(super) fn start_probe(&mut self) -> bool {
        let Some(until) = self.until_after_probe.take() else { return false };
        (self.until, self.probe_at) = (until, None);
        true
    }
}
