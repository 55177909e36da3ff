//! Metrics through the `metrics` crate.
//!
//! Series are looked up at each use. A kept handle would be dead for good if the recorder was installed late, or
//! had dropped the series for being idle.

use metrics::{Key, Label, Level, Metadata, with_recorder};

use super::Batch;
use super::instruments::{self as names, Instrument};
use super::meters::Backend;
use super::series::Labels;

static SOURCE: Metadata = Metadata::new("tracing_cuda", Level::INFO, Some(module_path!()));

pub(crate) struct Facade {
    pending: Key,
    pending_age: Key,
}

impl Facade {
    pub(crate) fn new() -> Self {
        let none = Labels::new();
        Self {
            pending: gauge(&names::PENDING, "", &none),
            pending_age: gauge(&names::PENDING_AGE, "", &none),
        }
    }
}

/// The names that the OpenTelemetry series has in Prometheus, so that one dashboard serves both.
fn key(instrument: &Instrument, suffix: &str, labels: &Labels) -> Key {
    let unit = if instrument.unit == "s" { "_seconds" } else { "" };
    let labels = labels.iter().map(|(key, value)| Label::new(key.replace('.', "_"), value.to_string()));
    Key::from_parts(format!("{}{unit}{suffix}", instrument.name.replace('.', "_")), Vec::from_iter(labels))
}

fn gauge(instrument: &Instrument, suffix: &str, labels: &Labels) -> Key {
    let key = key(instrument, suffix, labels);
    metrics::describe_gauge!(key.name_shared(), instrument.description);
    key
}

fn find_gauge(key: &Key) -> metrics::Gauge {
    with_recorder(|recorder| recorder.register_gauge(key, &SOURCE))
}

impl Backend for Facade {
    type Count = Key;
    type Sum = Key;
    type Histogram = Key;

    fn count(&self, instrument: &Instrument, labels: &Labels) -> Key {
        let key = key(instrument, "_total", labels);
        metrics::describe_counter!(key.name_shared(), instrument.description);
        key
    }

    /// The facade's counters hold whole numbers, which would round GPU time to seconds. A gauge that only rises is
    /// the one way to give it a fraction, and `rate` treats that as it does a counter.
    fn sum(&self, instrument: &Instrument, labels: &Labels) -> Key {
        gauge(instrument, "_total", labels)
    }

    fn histogram(&self, instrument: &Instrument, labels: &Labels) -> Key {
        let key = key(instrument, "", labels);
        metrics::describe_histogram!(key.name_shared(), instrument.description);
        key
    }

    fn add_count(count: &Key, amount: u64) {
        with_recorder(|recorder| recorder.register_counter(count, &SOURCE)).increment(amount);
    }

    fn add_sum(sum: &Key, amount: f64) {
        find_gauge(sum).increment(amount);
    }

    fn record(histogram: &Key, value: f64) {
        with_recorder(|recorder| recorder.register_histogram(histogram, &SOURCE)).record(value);
    }

    fn set_gauges(&self, batch: &Batch) {
        find_gauge(&self.pending).set(batch.pending as f64);
        find_gauge(&self.pending_age).set(batch.oldest_pending);
    }
}
