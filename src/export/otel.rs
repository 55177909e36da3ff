//! Metrics through OpenTelemetry. The worker never takes the lock that a collection holds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};

use super::backend::Backend;
use super::gauges::Gauges;
use super::instruments::{self as names, Instrument, InstrumentKind};
use super::series::SeriesLabels;
use crate::model::Value;
use crate::shared::lock;

pub(crate) struct Otel {
    /// All are made at once, on the caller's thread: the SDK needs its collection lock to make one, and a
    /// collection waits for the worker.
    recorders: HashMap<&'static str, Recorder>,
    gauges: Arc<Mutex<Gauges>>,
    max_series: usize,
}

#[derive(Clone)]
enum Recorder {
    Count(Counter<u64>),
    Sum(Counter<f64>),
    Histogram(Histogram<f64>),
}

pub(crate) struct OtelSeries {
    recorder: Recorder,
    attributes: Vec<KeyValue>,
}

macro_rules! describe {
    ($meter:ident.$kind:ident($instrument:expr)) => {
        $meter.$kind($instrument.name).with_unit($instrument.unit).with_description($instrument.description)
    };
}

impl Otel {
    /// The SDK's default limit on the series of one instrument. It merges later ones into one with no attributes at
    /// all, and a meter does not tell whether its provider has another limit.
    pub(crate) const DEFAULT_MAX_SERIES: usize = 2000;

    /// `max_series` is the provider's limit for counters. `before_collection` is called on the reader's thread.
    pub(crate) fn new(
        meter: &Meter,
        max_series: usize,
        before_collection: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let gauges = Arc::new(Mutex::new(Gauges::default()));
        // The gauges end with the layer, though the meter keeps their callbacks.
        let reader = |instrument: &'static Instrument| {
            let gauges = Arc::downgrade(&gauges);
            move || -> Vec<(f64, Vec<KeyValue>)> {
                let Some(gauges) = gauges.upgrade() else { return Vec::new() };
                lock(&gauges).read(instrument).map(|(labels, value)| (value, attributes(labels))).collect()
            }
        };
        // The SDK calls callbacks in the order in which they were made, and then reads the other instruments.
        let pending = reader(names::PENDING);
        describe!(meter.u64_observable_gauge(names::PENDING))
            .with_callback(move |gauge| {
                before_collection();
                for (count, attributes) in pending() {
                    gauge.observe(count as u64, &attributes);
                }
            })
            .build();
        for instrument in names::gauges().filter(|gauge| gauge.name != names::PENDING.name) {
            let read = reader(instrument);
            describe!(meter.f64_observable_gauge(instrument))
                .with_callback(move |gauge| {
                    for (value, attributes) in read() {
                        gauge.observe(value, &attributes);
                    }
                })
                .build();
        }

        let mut recorders = HashMap::new();
        for instrument in names::ALL {
            let recorder = match instrument.kind {
                InstrumentKind::Count => Recorder::Count(describe!(meter.u64_counter(instrument)).build()),
                InstrumentKind::Sum => Recorder::Sum(describe!(meter.f64_counter(instrument)).build()),
                InstrumentKind::Histogram(bounds) => Recorder::Histogram(
                    describe!(meter.f64_histogram(instrument)).with_boundaries(bounds()).build(),
                ),
                InstrumentKind::Gauge => continue,
            };
            recorders.insert(instrument.name, recorder);
        }
        Self { recorders, gauges, max_series }
    }
}

fn attributes(labels: &SeriesLabels) -> Vec<KeyValue> {
    labels.iter().map(|(key, value)| attribute(key, value)).collect()
}

pub(crate) fn attribute(key: &str, value: &Value) -> KeyValue {
    let key = Arc::<str>::from(key);
    match value {
        Value::Bool(value) => KeyValue::new(key, *value),
        Value::Int(value) => KeyValue::new(key, *value),
        // NaN equals nothing, so as a float it would start a new series every time.
        Value::Float(value) if !value.is_nan() => KeyValue::new(key, *value),
        Value::Text(value) => KeyValue::new(key, Arc::clone(value)),
        other => KeyValue::new(key, other.to_string()),
    }
}

impl Backend for Otel {
    type Series = OtelSeries;

    fn max_series(&self) -> usize {
        self.max_series
    }

    fn series(&self, instrument: &Instrument, labels: &SeriesLabels) -> OtelSeries {
        OtelSeries { recorder: self.recorders[instrument.name].clone(), attributes: attributes(labels) }
    }

    fn record(OtelSeries { recorder, attributes }: &OtelSeries, value: f64) {
        match recorder {
            Recorder::Count(counter) => counter.add(value as u64, attributes),
            Recorder::Sum(counter) => counter.add(value, attributes),
            Recorder::Histogram(histogram) => histogram.record(value, attributes),
        }
    }

    fn set_gauges(&self, gauges: Gauges) {
        *lock(&self.gauges) = gauges;
    }
}
