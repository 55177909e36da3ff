//! Viewers need the slices of a track to nest or be disjoint. Those that do neither go to a track beside it.

use std::cmp::Reverse;

/// Past this many tracks side by side, slices are drawn cut short.
const MAX_TRACKS: usize = 256;

pub(super) struct Slice {
    /// The caller's number for the slice. Of two equal slices the lower one is outside.
    pub(super) item: usize,
    /// Only slices of one owner nest: two threads' entries on one stream are not inside each other.
    owner: u64,
    pub(super) start_ns: u64,
    pub(super) end_ns: u64,
    /// 0 for the track itself, and from 1 up for those beside it.
    pub(super) side: usize,
    /// A later slice of its track starts at the same time, so an arrow at that time would bind to that one.
    pub(super) shares_start: bool,
}

impl Slice {
    pub(super) fn new(item: usize, owner: u64, time_ns: std::ops::Range<u64>) -> Self {
        Self { item, owner, start_ns: time_ns.start, end_ns: time_ns.end, side: 0, shares_start: false }
    }

    /// The true duration, if the slice is not drawn with it.
    pub(super) fn lost_duration(&self, duration_ns: u64) -> Option<u64> {
        (self.end_ns - self.start_ns != duration_ns).then_some(duration_ns)
    }
}

/// Orders one track's slices, outer ones first, and gives each its side.
pub(super) fn arrange(slices: &mut [Slice]) {
    #[derive(Default)]
    struct Side {
        open: Vec<usize>,
        latest: Option<usize>,
    }

    slices.sort_unstable_by_key(|slice| (slice.start_ns, Reverse(slice.end_ns), slice.item));
    let mut sides: Vec<Side> = Vec::new();
    for index in 0..slices.len() {
        let Slice { owner, start_ns, end_ns, .. } = slices[index];
        let fits = |side: &mut Side| {
            while side.open.pop_if(|outer| slices[*outer].end_ns <= start_ns).is_some() {}
            side.open
                .last()
                .is_none_or(|&outer| end_ns <= slices[outer].end_ns && owner == slices[outer].owner)
        };
        let position = sides.iter_mut().position(fits).unwrap_or(sides.len().min(MAX_TRACKS - 1));
        if position == sides.len() {
            sides.push(Side::default());
        }
        let side = &mut sides[position];
        slices[index].side = position;
        slices[index].end_ns = side.open.last().map_or(end_ns, |&outer| end_ns.min(slices[outer].end_ns));
        side.open.push(index);
        if let Some(latest) = side.latest.replace(index) {
            slices[latest].shares_start = slices[latest].start_ns == start_ns;
        }
    }
}
