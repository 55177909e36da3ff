//! Metrics through the `metrics` crate.
//!
//! Series are looked up at each use. A kept handle would be dead for good if the recorder was installed late, or
//! had dropped the series for being idle.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use metrics::{Key, Label, Level, Metadata, Recorder, with_recorder};

use super::backend::Backend;
use super::delivery::Delivery;
use super::gauges::Gauges;
use super::instruments::{self as names, Instrument, InstrumentKind};
use super::series::{SeriesLabels, prometheus_label};
use crate::shared::lock;

static SOURCE: Metadata = Metadata::new("tracing_cuda", Level::INFO, Some(module_path!()));

pub(crate) struct Facade {
    gauges: Arc<Mutex<Gauges>>,
    pub(crate) delivery: Delivery,
}

pub(crate) struct FacadeSeries {
    instrument: &'static Instrument,
    key: Key,
}

impl Facade {
    pub(crate) fn new() -> Self {
        let advice = "none is installed, or the program uses another version of that crate (see `cargo tree -d`). \
                      Builder::prometheus works beside any version";
        let gauges = Arc::default();
        let watched = Arc::downgrade(&gauges);
        // If no thread can be started, the worker could not start either, and the status says so.
        drop(std::thread::Builder::new().name("tracing-cuda-gauges".into()).spawn(move || watch(&watched)));
        Self { gauges, delivery: Delivery::new("a recorder of `metrics` 0.25", advice) }
    }
}

/// A recorder never asks for values, so while the worker is blocked only another thread can tell it of that.
fn watch(gauges: &Weak<Mutex<Gauges>>) {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let Some(gauges) = gauges.upgrade() else { return };
        let gauges = lock(&gauges);
        if gauges.overdue_age().is_some() {
            publish(&gauges);
        }
    }
}

fn publish(gauges: &Gauges) {
    for instrument in names::gauges() {
        for (labels, value) in gauges.read(instrument) {
            Facade::record(&FacadeSeries::new(instrument, labels), value);
        }
    }
}

impl FacadeSeries {
    fn new(instrument: &'static Instrument, labels: &SeriesLabels) -> Self {
        let labels = labels.iter().map(|(key, value)| Label::new(prometheus_label(key), value.to_string()));
        let key = Key::from_parts(instrument.prometheus_name(), Vec::from_iter(labels));
        let (name, description) = (key.name_shared(), instrument.description.into());
        with_recorder(|recorder| match instrument.kind {
            InstrumentKind::Count => recorder.describe_counter(name, None, description),
            InstrumentKind::Sum | InstrumentKind::Gauge => recorder.describe_gauge(name, None, description),
            InstrumentKind::Histogram(_) => recorder.describe_histogram(name, None, description),
        });
        Self { instrument, key }
    }
}

impl Backend for Facade {
    type Series = FacadeSeries;

    fn series(&self, instrument: &'static Instrument, labels: &SeriesLabels) -> FacadeSeries {
        FacadeSeries::new(instrument, labels)
    }

    fn record(FacadeSeries { instrument, key }: &FacadeSeries, value: f64) {
        with_recorder(|recorder| match instrument.kind {
            InstrumentKind::Count => recorder.register_counter(key, &SOURCE).increment(value as u64),
            // The crate's counters hold whole numbers, which would round GPU time to seconds. A gauge that only
            // rises is the one way to give it a fraction, and `rate` treats that as it does a counter.
            InstrumentKind::Sum => recorder.register_gauge(key, &SOURCE).increment(value),
            InstrumentKind::Histogram(_) => recorder.register_histogram(key, &SOURCE).record(value),
            InstrumentKind::Gauge => recorder.register_gauge(key, &SOURCE).set(value),
        });
    }

    fn set_gauges(&self, gauges: Gauges) {
        // Both threads publish under the lock, so that old values cannot replace new ones.
        let mut latest = lock(&self.gauges);
        *latest = gauges;
        publish(&latest);
        if with_recorder(is_installed) {
            self.delivery.received();
        }
    }
}

/// The crate cannot be asked whether it has a recorder. Its stand-in is a static of no size, whereas an installed
/// recorder is boxed, and the address of a box of no size is its alignment.
fn is_installed(recorder: &dyn Recorder) -> bool {
    size_of_val(recorder) > 0 || std::ptr::from_ref(recorder).addr() == align_of_val(recorder)
}
