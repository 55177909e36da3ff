//! Decides which series get what from a batch, the same way for every backend.

use std::time::{Duration, Instant};

use super::instruments::{self as names, Instrument};
use super::series::{Labels, SeriesTable};
use crate::model::{Batch, IncidentKind, Sample, Sink, Untimed, Value, Verdict};

/// A metrics library.
pub(crate) trait Backend: Send + 'static {
    /// One counter or histogram with one set of labels.
    type Series: Send;

    fn series(&self, instrument: &'static Instrument, labels: &Labels) -> Self::Series;
    /// Adds to a counter, or puts a value in a histogram.
    fn record(series: &Self::Series, value: f64);
    /// Called last for each batch.
    fn set_gauges(&self, gauges: Gauges);
}

/// The gauges, as of one batch.
#[derive(Clone, Copy)]
pub(crate) struct Gauges {
    at: Instant,
    pending: u64,
    pending_age: Duration,
    split_error: f64,
}

impl Default for Gauges {
    fn default() -> Self {
        Self { at: Instant::now(), pending: 0, pending_age: Duration::ZERO, split_error: 0.0 }
    }
}

impl Gauges {
    /// Batches come at least this often, unless the worker is stuck.
    const FRESH_FOR: Duration = Duration::from_secs(2);

    /// `None` if `instrument` is no gauge.
    pub(super) fn read(&self, instrument: &Instrument) -> Option<f64> {
        match instrument.name {
            name if name == names::PENDING.name => Some(self.pending as f64),
            name if name == names::PENDING_AGE.name => Some(self.pending_age().as_secs_f64()),
            name if name == names::SPLIT_ERROR.name => Some(self.split_error),
            _ => None,
        }
    }

    /// A hung GPU can block the worker inside the driver, and the age must go on rising for an alert to fire.
    fn pending_age(&self) -> Duration {
        let since = self.at.elapsed();
        let is_stuck = since > Self::FRESH_FOR && !self.pending_age.is_zero();
        if is_stuck { self.pending_age + since } else { self.pending_age }
    }
}

/// The series that share a set of labels, each made when it first has a value.
struct Labelled<B: Backend> {
    labels: Labels,
    series: Vec<(&'static str, B::Series)>,
}

impl<B: Backend> Labelled<B> {
    fn new(labels: Labels) -> Self {
        Self { labels, series: Vec::new() }
    }

    fn record(&mut self, backend: &B, instrument: &'static Instrument, value: f64) {
        let index = self.series.iter().position(|(name, _)| *name == instrument.name).unwrap_or_else(|| {
            self.series.push((instrument.name, backend.series(instrument, &self.labels)));
            self.series.len() - 1
        });
        let (_, series) = &self.series[index];
        B::record(series, value);
    }
}

/// A counter with one label, whose values are known at the start.
struct Tally<B: Backend>(Vec<(&'static str, B::Series)>);

impl<B: Backend> Tally<B> {
    /// Each series starts at zero, so that a backend sees its first increase as one.
    fn new(
        backend: &B,
        instrument: &'static Instrument,
        label: &str,
        values: impl Iterator<Item = &'static str>,
    ) -> Self {
        let start = |value: &'static str| {
            let series = backend.series(instrument, &vec![(label.to_owned(), Value::Text(value.into()))]);
            B::record(&series, 0.0);
            (value, series)
        };
        Self(values.map(start).collect())
    }

    fn add(&self, value: &str, amount: u64) {
        if let Some((_, series)) = self.0.iter().find(|(own, _)| *own == value) {
            B::record(series, amount as f64);
        }
    }
}

pub(crate) struct Meters<B: Backend> {
    backend: B,
    spans: SeriesTable<Labelled<B>>,
    kernels: SeriesTable<Labelled<B>>,
    verdicts: SeriesTable<Labelled<B>>,
    untimed: Tally<B>,
    incidents: Tally<B>,
    layer: Labelled<B>,
}

impl<B: Backend> Meters<B> {
    /// `attributes` are the span fields that become labels.
    pub(crate) fn new(backend: B, attributes: &[String]) -> Self {
        // These reasons occur only in profiles.
        let never_live = [Untimed::Pending, Untimed::InGraph, Untimed::Imported, Untimed::Unknown];
        let reasons =
            Untimed::ALL.iter().filter(|reason| !never_live.contains(reason)).map(|reason| reason.label());
        let kinds = IncidentKind::ALL.iter().map(|kind| kind.label());
        Self {
            spans: SeriesTable::new(attributes),
            kernels: SeriesTable::new(&["kernel.name".into()]),
            verdicts: SeriesTable::new(&["verdict".into()]),
            untimed: Tally::new(&backend, names::UNTIMED, "reason", reasons),
            incidents: Tally::new(&backend, names::INCIDENTS, "kind", kinds),
            layer: Labelled::new(Labels::new()),
            backend,
        }
    }

    fn add_sample(&mut self, sample: &Sample) {
        let (backend, entry) = (&self.backend, sample.entry());
        if let Some(verdict) = sample.verdict() {
            let label = Value::Text(verdict_label(verdict).into());
            let series = self.verdicts.find(entry.name(), entry.device_id(), |_| Some(&label), Labelled::new);
            series.record(backend, names::VERDICTS, 1.0);
        }
        let Some(time) = sample.typical_time() else { return };
        let series =
            self.spans.find(entry.name(), entry.device_id(), |name| sample.node().label(name), Labelled::new);
        series.record(backend, names::DURATION, time.as_secs_f64());
        if entry.is_step() {
            series.record(backend, names::HOST_DURATION, entry.host_time().as_secs_f64());
            if let Some(lag) = entry.lag() {
                series.record(backend, names::LAG, lag.as_secs_f64());
            }
        }
    }

    fn add_totals(&mut self, batch: &Batch) {
        let backend = &self.backend;
        for calls in batch.calls() {
            let series =
                self.spans.find(calls.name(), calls.device_id(), |name| calls.field(name), Labelled::new);
            series.record(backend, names::CALLS, calls.count() as f64);
            if let Some(work) = calls.work() {
                series.record(backend, names::WORK, work);
            }
        }
        for time in batch.times() {
            let series =
                self.spans.find(time.name(), time.device_id(), |name| time.field(name), Labelled::new);
            series.record(backend, names::TIME, time.time().as_secs_f64());
        }
        for time in batch.kernel_times() {
            let kernel = time.kernel().map(|name| Value::Text(name.into()));
            let series = self.kernels.find(time.name(), time.device_id(), |_| kernel.as_ref(), Labelled::new);
            series.record(backend, names::KERNEL_TIME, time.time().as_secs_f64());
        }
        self.layer.record(backend, names::OVERHEAD, batch.overhead().as_secs_f64());
        self.layer.record(backend, names::UNSAMPLED_TIME, batch.unsampled_time().as_secs_f64());
    }
}

fn verdict_label(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::HostBound => "host_bound",
        Verdict::GpuBound => "gpu_bound",
        _ => "cannot_tell",
    }
}

impl<B: Backend> Sink for Meters<B> {
    fn consume(&mut self, batch: &Batch) {
        let mut left_out = 0;
        for sample in batch.samples() {
            self.add_sample(sample);
            left_out += u64::from(sample.typical_time().is_none());
        }
        self.add_totals(batch);
        for (reason, count) in batch.untimed() {
            self.untimed.add(reason.label(), count);
        }
        self.untimed.add(Untimed::SampledOut.label(), left_out);
        for kind in IncidentKind::ALL {
            let count = batch.incidents().iter().filter(|incident| incident.kind() == *kind).count();
            self.incidents.add(kind.label(), count as u64);
        }
        self.backend.set_gauges(Gauges {
            at: Instant::now(),
            pending: batch.pending(),
            pending_age: batch.oldest_pending(),
            split_error: batch.split_error(),
        });
    }
}
