//! Metrics through the `metrics` crate.

use metrics::{Counter, Gauge, Histogram, Label};

use super::Batch;
use super::instruments::{self as names, Instrument};
use super::meters::Backend;
use super::series::Labels;

pub(crate) struct Facade {
    pending: Gauge,
    pending_age: Gauge,
}

/// The facade's counters hold whole numbers, which would round GPU time to seconds. A gauge that only rises is
/// the one way to give it a fraction, and `rate` treats that as it does a counter.
pub(crate) struct Rising(Gauge);

impl Facade {
    pub(crate) fn new() -> Self {
        let none = Labels::new();
        Self {
            pending: gauge(&names::PENDING, "", &none),
            pending_age: gauge(&names::PENDING_AGE, "", &none),
        }
    }
}

/// The name that the OpenTelemetry series has in Prometheus, so that one dashboard serves both.
fn name(instrument: &Instrument, suffix: &str) -> String {
    let unit = if instrument.unit == "s" { "_seconds" } else { "" };
    format!("{}{unit}{suffix}", instrument.name.replace('.', "_"))
}

fn to_labels(labels: &Labels) -> Vec<Label> {
    labels.iter().map(|(key, value)| Label::new(key.replace('.', "_"), value.to_string())).collect()
}

fn gauge(instrument: &Instrument, suffix: &str, labels: &Labels) -> Gauge {
    metrics::describe_gauge!(name(instrument, suffix), instrument.description);
    metrics::gauge!(name(instrument, suffix), to_labels(labels))
}

impl Backend for Facade {
    type Count = Counter;
    type Sum = Rising;
    type Histogram = Histogram;

    fn count(&self, instrument: &Instrument, labels: &Labels) -> Counter {
        metrics::describe_counter!(name(instrument, "_total"), instrument.description);
        metrics::counter!(name(instrument, "_total"), to_labels(labels))
    }

    fn sum(&self, instrument: &Instrument, labels: &Labels) -> Rising {
        Rising(gauge(instrument, "_total", labels))
    }

    fn histogram(&self, instrument: &Instrument, labels: &Labels) -> Histogram {
        metrics::describe_histogram!(name(instrument, ""), instrument.description);
        metrics::histogram!(name(instrument, ""), to_labels(labels))
    }

    fn add_count(count: &Counter, amount: u64) {
        count.increment(amount);
    }

    fn add_sum(sum: &Rising, amount: f64) {
        sum.0.increment(amount);
    }

    fn record(histogram: &Histogram, value: f64) {
        histogram.record(value);
    }

    fn set_gauges(&self, batch: &Batch) {
        self.pending.set(batch.pending as f64);
        self.pending_age.set(batch.oldest_pending);
    }
}
