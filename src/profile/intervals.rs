//! Sets of instants. Time in which several things ran at once counts once.

use std::ops::Range;

/// The union of some ranges of nanoseconds, kept as ranges that are in order, apart and not empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Intervals {
    ranges: Vec<Range<u64>>,
    /// For each range, its length and that of all before it.
    totals_ns: Vec<u64>,
}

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
        let (mut totals_ns, mut total_ns) = (Vec::with_capacity(ranges.len()), 0);
        for range in &ranges {
            total_ns += range.end - range.start;
            totals_ns.push(total_ns);
        }
        Self { ranges, totals_ns }
    }
}

impl Intervals {
    pub(crate) fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.ranges.iter().cloned()
    }

    pub(crate) fn total_ns(&self) -> u64 {
        self.totals_ns.last().copied().unwrap_or(0)
    }

    /// How much time is in both sets.
    pub(crate) fn overlap_ns(&self, other: &Self) -> u64 {
        self.iter().map(|range| other.within_ns(range)).sum()
    }

    /// How much of the set lies in `time`. It costs two searches.
    pub(crate) fn within_ns(&self, time: Range<u64>) -> u64 {
        self.until_ns(time.end) - self.until_ns(time.start)
    }

    fn until_ns(&self, at_ns: u64) -> u64 {
        let Some(last) = self.ranges.partition_point(|range| range.start < at_ns).checked_sub(1) else {
            return 0;
        };
        self.totals_ns[last] - self.ranges[last].end.saturating_sub(at_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_and_overlaps_agree_with_counting_each_instant() {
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
        }
    }
}
