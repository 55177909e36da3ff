//! Sets of instants. Time in which several things ran at once counts once.

use std::ops::Range;

/// The union of some ranges of nanoseconds, kept as ranges that are in order, apart and not empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Intervals(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Intervals {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }
}

impl Intervals {
    pub(crate) fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    pub(crate) fn total_ns(&self) -> u64 {
        self.iter().map(|range| range.end - range.start).sum()
    }

    /// What lies between the ranges.
    pub(crate) fn gaps(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.windows(2).map(|pair| pair[0].end..pair[1].start)
    }

    /// How much time is in both sets.
    pub(crate) fn overlap_ns(&self, other: &Self) -> u64 {
        let either: Self = self.iter().chain(other.iter()).collect();
        self.total_ns() - (either.total_ns() - other.total_ns())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_gaps_and_overlaps_agree_with_counting_each_instant() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut ranges = || -> Vec<_> {
                let starts: Vec<_> = (0..random.u8(..8)).map(|_| random.u64(..50)).collect();
                starts.into_iter().map(|start| start..start + random.u64(..10)).collect()
            };
            let (a, b) = (ranges(), ranges());
            let has = |ranges: &[Range<u64>], at| ranges.iter().any(|range| range.contains(&at));
            let count = |test: &dyn Fn(u64) -> bool| (0..60).filter(|&at| test(at)).count() as u64;
            let [first, second] = [&a, &b].map(|ranges| ranges.iter().cloned().collect::<Intervals>());
            assert_eq!(first.total_ns(), count(&|at| has(&a, at)));
            assert_eq!(first.overlap_ns(&second), count(&|at| has(&a, at) && has(&b, at)));
            assert!(first.gaps().all(|gap| !gap.is_empty() && gap.clone().all(|at| !has(&a, at))));
        }
    }
}
