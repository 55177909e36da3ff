//! A report: its rows, and their order.

use std::cmp::Reverse;

use super::group::GroupBy;
use super::row::{Row, Times};
use super::sum;
use crate::profile::{Measure, Profile};

/// A profile's entries summed into rows. It prints as a table with quantiles, rates and a footer.
///
/// ```
/// use tracing_cuda::profile::{GroupBy, Profile};
///
/// let trace = br#"[{"ph": "X", "name": "mlp", "ts": 0, "dur": 9}, {"ph": "X", "name": "up", "ts": 1, "dur": 5}]"#;
/// let profile = Profile::read_all(&trace[..], "trace")?.remove(0);
/// let report = profile.report(GroupBy::Path).limit(20);
/// assert_eq!(report.row("mlp/up").unwrap().calls(), 1);
/// println!("{report}");
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Report<'a> {
    pub(super) profile: &'a Profile,
    pub(super) by: GroupBy,
    pub(super) measure: Measure,
    /// In the order first seen, which is how rows refer to their parents.
    pub(super) rows: Vec<Row>,
    pub(super) order: Vec<usize>,
    pub(super) limit: Option<usize>,
}

/// The order of a report's rows. In a tree it is the order of siblings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// The most self time first.
    SelfTime(Measure),
    /// The most time first, children included.
    TotalTime(Measure),
    /// The highest mean first.
    Mean(Measure),
    /// The highest 99th percentile first.
    P99(Measure),
    /// The most calls first.
    Calls,
    /// As first entered.
    FirstSeen,
}

impl Order {
    /// Rows that lack the time come last, by their host time or else their kernel time.
    fn key(self, row: &Row) -> [Option<u64>; 3] {
        let by = |measure, pick: fn(&Times) -> u64| {
            let fallback = row.is_kernel().then_some(Measure::Kernel);
            [Some(measure), Some(Measure::Host), fallback].map(|measure| row.times(measure?).map(pick))
        };
        match self {
            Self::SelfTime(measure) => by(measure, |times| times.self_ns),
            Self::TotalTime(measure) => by(measure, |times| times.total_ns),
            Self::Mean(measure) => by(measure, |times| times.mean_ns),
            Self::P99(measure) => by(measure, |times| times.p99_ns),
            Self::Calls => [Some(row.calls), None, None],
            Self::FirstSeen => [None; 3],
        }
    }
}

impl Profile {
    /// Sums the entries into rows, with the most self time first (in a tree, the most total time).
    pub fn report(&self, by: GroupBy) -> Report<'_> {
        let measure = self.main_measure();
        let order = if by == GroupBy::Path { Order::TotalTime(measure) } else { Order::SelfTime(measure) };
        Report { profile: self, rows: sum::rows(self, &by), by, measure, order: Vec::new(), limit: None }
            .sort(order)
    }
}

impl Report<'_> {
    /// Reorders the rows. Ties stay as first entered.
    #[must_use]
    pub fn sort(mut self, order: Order) -> Self {
        self.order = (0..self.rows.len()).collect();
        self.order.sort_by_key(|&row| Reverse(order.key(&self.rows[row])));
        if self.by == GroupBy::Path {
            let (mut children, mut pending) = (vec![Vec::new(); self.rows.len()], Vec::new());
            for row in self.order.drain(..).rev() {
                self.rows[row].group.parent.map_or(&mut pending, |parent| &mut children[parent]).push(row);
            }
            while let Some(row) = pending.pop() {
                self.order.push(row);
                pending.append(&mut children[row]);
            }
        }
        self
    }

    /// Keeps the first `rows` rows. Without this a table shows 100, and the data has them all.
    #[must_use]
    pub fn limit(mut self, rows: usize) -> Self {
        self.limit = Some(rows);
        self
    }

    /// The rows, in order.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &Row> {
        self.order.iter().take(self.limit.unwrap_or(usize::MAX)).map(|&row| &self.rows[row])
    }

    /// The first row with this [path](Row::path).
    pub fn row(&self, path: &str) -> Option<&Row> {
        self.rows().find(|row| row.path() == path)
    }
}
