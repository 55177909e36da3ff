//! What the exporters need of a metrics library.

use super::gauges::Gauges;
use super::instruments::Instrument;
use super::series::SeriesLabels;

/// A metrics library.
pub(crate) trait Backend: Send + 'static {
    /// One counter or histogram with one set of labels.
    type Series: Send;

    /// How many series one instrument may have. The default leaves room for as many nodes as the call tree keeps.
    fn max_series(&self) -> usize {
        100_000
    }

    fn series(&self, instrument: &'static Instrument, labels: &SeriesLabels) -> Self::Series;
    /// Adds to a counter, or puts a value in a histogram.
    fn record(series: &Self::Series, value: f64);
    /// Replaces the values of all gauges. It is called last for each batch.
    fn set_gauges(&self, gauges: Gauges);
}
