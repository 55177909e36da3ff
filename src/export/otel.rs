//! Metrics through OpenTelemetry. The worker never takes the lock that a collection holds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};

use super::instruments::{self as names, Instrument, Kind};
use super::meters::{Backend, Gauges};
use super::series::Labels;
use crate::model::Value;
use crate::shared::lock;

pub(crate) struct Otel {
    /// All are made at once, on the caller's thread: the SDK needs its collection lock to make one, and a
    /// collection waits for the worker.
    recorders: HashMap<&'static str, Recorder>,
    gauges: Arc<Mutex<Gauges>>,
}

#[derive(Clone)]
enum Recorder {
    Count(Counter<u64>),
    Sum(Counter<f64>),
    Histogram(Histogram<f64>),
}

pub(crate) struct Series {
    recorder: Recorder,
    attributes: Vec<KeyValue>,
}

macro_rules! describe {
    ($meter:ident.$kind:ident($instrument:expr)) => {
        $meter.$kind($instrument.name).with_unit($instrument.unit).with_description($instrument.description)
    };
}

impl Otel {
    /// `before_collection` is called on the reader's thread.
    pub(crate) fn new(meter: &Meter, before_collection: impl Fn() + Send + Sync + 'static) -> Self {
        let gauges = Arc::new(Mutex::new(Gauges::default()));
        // The gauges end with the layer, though the meter keeps their callbacks.
        let reader = |instrument: &'static Instrument| {
            let gauges = Arc::downgrade(&gauges);
            move || lock(&*gauges.upgrade()?).read(instrument)
        };
        // The SDK calls callbacks in the order in which they were made, and then reads the other instruments.
        let pending = reader(names::PENDING);
        describe!(meter.u64_observable_gauge(names::PENDING))
            .with_callback(move |gauge| {
                before_collection();
                if let Some(count) = pending() {
                    gauge.observe(count as u64, &[]);
                }
            })
            .build();
        for instrument in [names::PENDING_AGE, names::SPLIT_ERROR] {
            let read = reader(instrument);
            describe!(meter.f64_observable_gauge(instrument))
                .with_callback(move |gauge| {
                    if let Some(value) = read() {
                        gauge.observe(value, &[]);
                    }
                })
                .build();
        }

        let mut recorders = HashMap::new();
        for instrument in names::ALL {
            let recorder = match instrument.kind {
                Kind::Count => Recorder::Count(describe!(meter.u64_counter(instrument)).build()),
                Kind::Sum => Recorder::Sum(describe!(meter.f64_counter(instrument)).build()),
                Kind::Histogram(bounds) => Recorder::Histogram(
                    describe!(meter.f64_histogram(instrument)).with_boundaries(bounds()).build(),
                ),
                Kind::Gauge => continue,
            };
            recorders.insert(instrument.name, recorder);
        }
        Self { recorders, gauges }
    }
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
    type Series = Series;

    fn series(&self, instrument: &Instrument, labels: &Labels) -> Series {
        let attributes = labels.iter().map(|(key, value)| attribute(key, value)).collect();
        Series { recorder: self.recorders[instrument.name].clone(), attributes }
    }

    fn record(Series { recorder, attributes }: &Series, value: f64) {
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
