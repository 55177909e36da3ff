//! What the estimator is given: consecutive intervals of one stream, each with its length and its segments.

use std::num::NonZeroU32;

use super::plan::Key;

/// A long step is split in several stretches, so that it reports as it goes and its memory is bounded.
const LONGEST_NS: f64 = 1e9;
const MOST_PARTS: usize = 4096;

/// Segments of one call path that followed each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotRange {
    /// One more than the slot of the first segment, or `None` if the segments are from several steps.
    after_first: Option<NonZeroU32>,
    pub(super) count: u32,
}

impl SlotRange {
    #[inline]
    pub(super) fn new(first: u32, count: u32) -> Self {
        Self { after_first: NonZeroU32::new(first.wrapping_add(1)), count }
    }

    /// The slot of the first segment, if the segments are all from one step.
    pub(super) fn first(self) -> Option<u32> {
        self.after_first.map(|after| after.get() - 1)
    }

    pub(crate) fn count(self) -> u32 {
        self.count
    }

    /// Adds segments that came later.
    #[inline]
    pub(super) fn extend(&mut self, more: Self) {
        if self.count == 0 {
            *self = more;
        } else if more.count > 0 {
            *self = Self { after_first: None, count: self.count.saturating_add(more.count) };
        }
    }
}

/// Time that the host spent in one path of an interval, and in which it may have left the stream idle.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pause {
    pub(crate) key: Key,
    pub(crate) ns: f64,
}

/// A number for each label of a segment, made from the label's name and value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LabelKeys {
    keys: [u32; 5],
    count: u8,
}

impl LabelKeys {
    pub(crate) fn of(key: u32) -> Self {
        let mut keys = Self::default();
        keys.push(key);
        keys
    }

    /// Labels beyond the fifth share its scale.
    pub(crate) fn push(&mut self, key: u32) {
        self.count = (self.count + 1).min(self.keys.len() as u8);
        self.keys[usize::from(self.count) - 1] ^= key;
    }

    pub(super) fn is_empty(self) -> bool {
        self.count == 0
    }

    pub(super) fn iter(self) -> impl Iterator<Item = u32> {
        self.keys.into_iter().take(self.count.into())
    }
}

/// One path's segments in one interval. `T` is whatever the caller wants back with the result.
#[derive(Debug)]
pub(crate) struct Part<T> {
    pub(crate) key: Key,
    pub(crate) tag: T,
    pub(crate) slots: SlotRange,
    pub(super) labels: LabelKeys,
    /// The part's time, once the stretch has been split.
    pub(crate) ns: f64,
    /// The square of about how far that may be off.
    pub(crate) variance: f64,
    /// How far the part was moved to make its interval add up, with no sample of this stretch to show that it should be.
    /// Such guesses are good over many steps, but say nothing of a single one.
    pub(crate) guessed_ns: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct IntervalEnd {
    /// Where the interval's parts end in the stretch's list.
    pub(super) parts: usize,
    /// The length, less the cost of the event. `None` if one of the interval's ends has no event that could be read.
    pub(super) ns: Option<f64>,
    pub(super) pause: Option<Pause>,
    /// The interval was timed because it was expected to be unusual, so it would bias the means.
    pub(super) is_extra: bool,
}

/// Intervals that are split together: one step, a run of short steps, or some of a long step.
#[derive(Debug)]
pub(crate) struct Stretch<T> {
    pub(super) parts: Vec<Part<T>>,
    pub(super) intervals: Vec<IntervalEnd>,
    ns: f64,
}

impl<T> Default for Stretch<T> {
    fn default() -> Self {
        Self { parts: Vec::new(), intervals: Vec::new(), ns: 0.0 }
    }
}

impl<T> Stretch<T> {
    /// Adds segments to the interval that has not ended yet.
    pub(crate) fn add(&mut self, key: Key, slots: SlotRange, tag: T) {
        let open = self.ended_parts()..;
        // With almost no budget an interval can go on for ever. Its later segments then join the last of their path.
        if self.parts[open.clone()].len() >= MOST_PARTS
            && let Some(part) = self.parts[open].iter_mut().rfind(|part| part.key == key)
        {
            return part.slots.extend(slots);
        }
        let labels = LabelKeys::default();
        self.parts.push(Part { key, tag, slots, labels, ns: 0.0, variance: 0.0, guessed_ns: 0.0 });
    }

    pub(crate) fn end_interval(&mut self, ns: Option<f64>, pause: Option<Pause>, is_extra: bool) {
        self.intervals.push(IntervalEnd { parts: self.parts.len(), ns, pause, is_extra });
        self.ns += ns.unwrap_or(0.0);
    }

    /// The parts of the interval that has not ended yet.
    pub(crate) fn open_parts(&mut self) -> &mut [Part<T>] {
        let ended = self.ended_parts();
        &mut self.parts[ended..]
    }

    /// Forgets the segments of the interval that has not ended yet.
    pub(crate) fn drop_open_parts(&mut self) {
        self.parts.truncate(self.ended_parts());
    }

    pub(super) fn ended_parts(&self) -> usize {
        self.intervals.last().map_or(0, |end| end.parts)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.intervals.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.ns >= LONGEST_NS || self.parts.len() >= MOST_PARTS
    }

    /// Removes the intervals that have ended, and gives their parts.
    pub(crate) fn take_parts(&mut self) -> impl Iterator<Item = Part<T>> {
        let ended = self.ended_parts();
        self.intervals.clear();
        self.ns = 0.0;
        self.parts.drain(..ended)
    }
}
