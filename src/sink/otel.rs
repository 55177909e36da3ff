//! Metrics through OpenTelemetry.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};

use super::instruments::{self as names, Instrument};
use super::meters::Backend;
use super::series::Labels;
use crate::profile::Value;

/// The instruments, by name. All are made at once, on the caller's thread: the SDK needs its collection lock to
/// make one, and a collection waits for the worker.
pub(crate) struct Otel {
    counts: HashMap<&'static str, Counter<u64>>,
    sums: HashMap<&'static str, Counter<f64>>,
    histograms: HashMap<&'static str, Histogram<f64>>,
}

macro_rules! describe {
    ($meter:ident.$kind:ident($instrument:expr)) => {
        $meter.$kind($instrument.name).with_unit($instrument.unit).with_description($instrument.description)
    };
}

impl Otel {
    /// `pending` and `pending_age` are called on the reader's thread, before each collection.
    pub(crate) fn new(
        meter: &Meter,
        pending: impl Fn() -> Option<u64> + Send + Sync + 'static,
        pending_age: impl Fn() -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        describe!(meter.u64_observable_gauge(names::PENDING))
            .with_callback(move |gauge| pending().into_iter().for_each(|count| gauge.observe(count, &[])))
            .build();
        describe!(meter.f64_observable_gauge(names::PENDING_AGE))
            .with_callback(move |gauge| {
                pending_age().iter().for_each(|age| gauge.observe(age.as_secs_f64(), &[]))
            })
            .build();

        let count = |of: Instrument| (of.name, describe!(meter.u64_counter(of)).build());
        let sum = |of: Instrument| (of.name, describe!(meter.f64_counter(of)).build());
        let histogram = |of: Instrument, bounds| {
            (of.name, describe!(meter.f64_histogram(of)).with_boundaries(bounds).build())
        };
        Self {
            counts: [names::CALLS, names::UNTIMED, names::INCIDENTS].map(count).into(),
            sums: [names::TIME, names::KERNEL_TIME, names::WORK, names::OVERHEAD].map(sum).into(),
            histograms: HashMap::from([
                histogram(names::DURATION, names::duration_buckets()),
                histogram(names::HOST_DURATION, names::coarse_buckets()),
                histogram(names::LAG, names::coarse_buckets()),
            ]),
        }
    }
}

pub(crate) fn attribute(key: &str, value: &Value) -> KeyValue {
    let key = Arc::<str>::from(key);
    match value {
        Value::Bool(value) => KeyValue::new(key, *value),
        Value::Int(value) => KeyValue::new(key, *value),
        // NaN equals nothing, so as a float it would start a new series every time.
        Value::Float(value) if value.is_nan() => KeyValue::new(key, "NaN"),
        Value::Float(value) => KeyValue::new(key, *value),
        Value::Text(value) => KeyValue::new(key, Arc::clone(value)),
    }
}

fn series<T: Clone>(all: &HashMap<&str, T>, instrument: &Instrument, labels: &Labels) -> (T, Vec<KeyValue>) {
    (all[instrument.name].clone(), labels.iter().map(|(key, value)| attribute(key, value)).collect())
}

impl Backend for Otel {
    type Count = (Counter<u64>, Vec<KeyValue>);
    type Sum = (Counter<f64>, Vec<KeyValue>);
    type Histogram = (Histogram<f64>, Vec<KeyValue>);

    fn count(&self, instrument: &Instrument, labels: &Labels) -> Self::Count {
        series(&self.counts, instrument, labels)
    }

    fn sum(&self, instrument: &Instrument, labels: &Labels) -> Self::Sum {
        series(&self.sums, instrument, labels)
    }

    fn histogram(&self, instrument: &Instrument, labels: &Labels) -> Self::Histogram {
        series(&self.histograms, instrument, labels)
    }

    fn add_count((counter, attributes): &Self::Count, amount: u64) {
        counter.add(amount, attributes);
    }

    fn add_sum((counter, attributes): &Self::Sum, amount: f64) {
        counter.add(amount, attributes);
    }

    fn record((histogram, attributes): &Self::Histogram, value: f64) {
        histogram.record(value, attributes);
    }
}
