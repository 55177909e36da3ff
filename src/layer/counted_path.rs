//! The conditions under which a thread's boundaries may take the counted path. Each general boundary sets them anew.

use crate::cuda;
use crate::shared::{RecordingMask, Recordings, Turn};

/// The sum of the layer's epoch and the thread's count of binds and waits. Both only rise, so it changes when either does.
/// Layers have separate ranges of epochs, so a stack that has seen a version belongs to the layer that it is from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Version(u64);

impl Version {
    #[inline(always)]
    pub(super) fn now(epoch: u64) -> Self {
        Self(epoch.wrapping_add(cuda::barriers()))
    }
}

/// The fields that every counted boundary reads come first, so that they share a cache line.
#[repr(C)]
pub(super) struct CountedPath {
    /// As the last general boundary saw it.
    version: Version,
    turn: Turn,
    /// How many more boundaries may be counted. Zero closes the path.
    left: u32,
    /// One enter in each tick is timed, to learn what counting costs. It is the first from the count of boundaries in
    /// `probe_at` on. The path stays closed until that enter, and `left_after_probe` says how far to open it then.
    left_after_probe: u32,
    probe_at: Option<u32>,
    /// Full recordings, which want to know how many entries they miss, and the boundary and depth at which that began.
    dropped_by: RecordingMask,
    opened_at: (u32, usize),
    /// The layer's epoch, as the last general boundary saw it.
    epoch: u64,
}

impl CountedPath {
    pub(super) fn new(epoch: u64) -> Self {
        let (turn, dropped_by, opened_at) = (Turn::uncontested(), RecordingMask::default(), (0, 0));
        Self {
            epoch,
            version: Version::now(epoch),
            turn,
            left: 0,
            left_after_probe: 0,
            probe_at: None,
            dropped_by,
            opened_at,
        }
    }

    #[inline(always)]
    pub(super) fn is_open(&self, version: Version) -> bool {
        self.left != 0 && self.version == version && self.turn.is_held()
    }

    #[inline(always)]
    pub(super) fn pass(&mut self) {
        self.left -= 1;
    }

    /// Says whether the epoch is a new one.
    #[inline]
    pub(super) fn see_epoch(&mut self, epoch: u64) -> bool {
        std::mem::replace(&mut self.epoch, epoch) != epoch
    }

    /// Lets `unseen` more boundaries be counted.
    #[inline]
    pub(super) fn open(&mut self, unseen: u32, turn: Turn, dropped_by: RecordingMask, at: (u32, usize)) {
        (self.version, self.turn, self.dropped_by, self.opened_at) =
            (Version::now(self.epoch), turn, dropped_by, at);
        match self.probe_at.map(|probe_at| probe_at.wrapping_sub(at.0).cast_signed()) {
            Some(..=0) => self.left_after_probe = unseen,
            Some(ahead) => self.left = unseen.min(ahead.cast_unsigned()),
            None => self.left = unseen,
        }
    }

    /// Call at the start of a general boundary.
    #[inline(always)]
    pub(super) fn close(&mut self, boundaries: u32, depth: usize, recordings: &Recordings) {
        (self.left, self.left_after_probe) = (0, 0);
        if !self.dropped_by.is_empty() {
            self.report_dropped(boundaries, depth, recordings);
        }
    }

    #[cold]
    fn report_dropped(&mut self, boundaries: u32, depth: usize, recordings: &Recordings) {
        // Each counted boundary was an enter or an exit, and the change in depth is their difference.
        let passed = boundaries.wrapping_sub(self.opened_at.0) as usize;
        let enters = (passed + depth - self.opened_at.1) / 2;
        recordings.add_dropped(std::mem::take(&mut self.dropped_by), enters as u64);
    }

    pub(super) fn ask_for_probe(&mut self, at: u32) {
        self.probe_at = Some(at);
    }

    /// Whether the path is open as far as the last general boundary knew, or is closed only for a probe.
    #[inline(always)]
    pub(super) fn has_boundaries_left(&self) -> bool {
        self.left != 0 || self.left_after_probe != 0
    }

    /// Opens the path if it was closed only so that one enter can be timed, and says whether it was.
    pub(super) fn start_probe(&mut self) -> bool {
        let is_due = self.left_after_probe != 0;
        if is_due {
            (self.left, self.probe_at) = (std::mem::take(&mut self.left_after_probe), None);
        }
        is_due
    }
}
