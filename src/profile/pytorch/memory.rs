//! Finds the allocations made during an event.

use super::Interval;

/// Memory records of any type, indexed by when they happened.
#[derive(Clone, Debug)]
pub struct MemRecordsAcc<T> {
    by_start: Vec<(f64, T)>,
}

impl<T> MemRecordsAcc<T> {
    /// `start_us` gives a record's time.
    pub fn new(records: impl IntoIterator<Item = T>, mut start_us: impl FnMut(&T) -> f64) -> Self {
        // Adding zero makes -0.0 sort with 0.0. A record at NaN is in no interval.
        let timed = records.into_iter().map(|record| (start_us(&record) + 0.0, record));
        let mut by_start: Vec<_> = timed.filter(|(start, _)| !start.is_nan()).collect();
        by_start.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self { by_start }
    }

    /// The records in the interval, both ends included, by time and then as they were given.
    pub fn in_interval(&self, interval: Interval) -> impl Iterator<Item = &T> {
        let first = self.by_start.partition_point(|(start, _)| *start < interval.start);
        self.by_start[first..]
            .iter()
            .take_while(move |(start, _)| *start <= interval.end)
            .map(|(_, record)| record)
    }
}
