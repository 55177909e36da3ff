//! Viewers need the slices of a track to nest or be disjoint. Those that do neither go to a lane beside it.

use std::cmp::Reverse;

/// Past this many lanes of one track, slices are drawn cut short.
const MAX_LANES: usize = 256;

pub(super) struct Slice {
    /// The caller's number for the slice. Of two equal slices the lower one is outside.
    pub(super) item: usize,
    /// Only slices of one owner nest: two threads' entries on one stream are not inside each other.
    pub(super) owner: u64,
    pub(super) start_ns: u64,
    pub(super) end_ns: u64,
}

impl Slice {
    /// The true duration, if the slice is not drawn with it.
    pub(super) fn lost_duration(&self, duration_ns: u64) -> Option<u64> {
        (self.end_ns - self.start_ns != duration_ns).then_some(duration_ns)
    }
}

/// Calls `place` with each of a track's slices and its lane, outer ones first.
pub(super) fn assign<E>(
    mut slices: Vec<Slice>,
    mut place: impl FnMut(&Slice, usize) -> Result<(), E>,
) -> Result<(), E> {
    slices.sort_unstable_by_key(|slice| (slice.start_ns, Reverse(slice.end_ns), slice.item));
    // Each lane's open slices, as end and owner.
    let mut lanes: Vec<Vec<(u64, u64)>> = Vec::new();
    for mut slice in slices {
        let fits = |open: &mut Vec<(u64, u64)>| {
            while open.pop_if(|(end_ns, _)| *end_ns <= slice.start_ns).is_some() {}
            open.last().is_none_or(|&(end_ns, owner)| slice.end_ns <= end_ns && slice.owner == owner)
        };
        let lane = lanes.iter_mut().position(fits).unwrap_or(lanes.len().min(MAX_LANES - 1));
        if lane == lanes.len() {
            lanes.push(Vec::new());
        }
        slice.end_ns = lanes[lane].last().map_or(slice.end_ns, |&(end_ns, _)| slice.end_ns.min(end_ns));
        lanes[lane].push((slice.end_ns, slice.owner));
        place(&slice, lane)?;
    }
    Ok(())
}
