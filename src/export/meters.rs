//! Decides which series get what from a batch, the same way for every backend.

use super::backend::Backend;
use super::gauges::Gauges;
use super::instruments::{self as names, Instrument};
use super::series::{SeriesKey, SeriesLabels, SeriesTable, text_label};
use crate::model::{Batch, IncidentKind, Sample, Sink, Untimed, Value, Verdict};

/// A histogram is about a hundred Prometheus series, so histograms lose their labels long before counters do.
const MAX_HISTOGRAMS_WITH_FIELDS: usize = 500;
const MAX_HISTOGRAMS: usize = 2000;
const VERDICT_LABELS: [&str; 3] = ["host_bound", "gpu_bound", "cannot_tell"];

/// The series that share a set of labels, each made when it first has a value.
struct Labelled<B: Backend> {
    labels: SeriesLabels,
    series: Vec<(&'static str, B::Series)>,
}

impl<B: Backend> Labelled<B> {
    fn new(labels: SeriesLabels) -> Self {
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

/// The series of a counter that differ in one label, whose values are known at the start.
struct Tally<B: Backend>(Vec<(&'static str, B::Series)>);

impl<B: Backend> Tally<B> {
    /// Each series starts at zero, so that a backend sees its first increase as one.
    fn new(
        backend: &B,
        instrument: &'static Instrument,
        shared_labels: &SeriesLabels,
        label: &str,
        values: impl IntoIterator<Item = &'static str>,
    ) -> Self {
        let start = |value: &'static str| {
            let mut labels = shared_labels.clone();
            labels.push(text_label(label, value));
            let series = backend.series(instrument, &labels);
            B::record(&series, 0.0);
            (value, series)
        };
        Self(values.into_iter().map(start).collect())
    }

    fn add(&self, value: &str, amount: u64) {
        if let Some((_, series)) = self.0.iter().find(|(own, _)| *own == value) {
            B::record(series, amount as f64);
        }
    }
}

pub(crate) struct Meters<B: Backend> {
    backend: B,
    counters: SeriesTable<Labelled<B>>,
    histograms: SeriesTable<Labelled<B>>,
    kernels: SeriesTable<Labelled<B>>,
    verdicts: SeriesTable<Tally<B>>,
    untimed: Tally<B>,
    incidents: Tally<B>,
    layer: Labelled<B>,
    /// The gauges of the last batch. `None` during a batch, and so after a panic in the backend.
    last_gauges: Option<Gauges>,
}

impl<B: Backend> Meters<B> {
    pub(crate) fn new(backend: B) -> Self {
        // These reasons occur only in profiles.
        let never_live = [Untimed::Pending, Untimed::InGraph, Untimed::Imported, Untimed::Unknown];
        let reasons =
            Untimed::ALL.iter().filter(|reason| !never_live.contains(reason)).map(|reason| reason.label());
        let kinds = IncidentKind::ALL.iter().map(|kind| kind.label());
        let max_series = backend.max_series();
        Self {
            counters: SeriesTable::new(max_series),
            histograms: SeriesTable::new(MAX_HISTOGRAMS).with_fields_up_to(MAX_HISTOGRAMS_WITH_FIELDS),
            kernels: SeriesTable::new(max_series),
            verdicts: SeriesTable::new(max_series / VERDICT_LABELS.len()),
            untimed: Tally::new(&backend, names::UNTIMED, &SeriesLabels::new(), "reason", reasons),
            incidents: Tally::new(&backend, names::INCIDENTS, &SeriesLabels::new(), "kind", kinds),
            layer: Labelled::new(SeriesLabels::new()),
            last_gauges: None,
            backend,
        }
    }

    fn add_sample(&mut self, sample: &Sample) {
        let (backend, entry) = (&self.backend, sample.entry());
        if let Some(verdict) = sample.verdict() {
            let create = |labels| Tally::new(backend, names::VERDICTS, &labels, "verdict", VERDICT_LABELS);
            let key = SeriesKey::of(sample.node()).without("verdict");
            self.verdicts.of_key(key, create).add(verdict_label(verdict), 1);
        }
        let Some(time) = sample.typical_time() else { return };
        let series = self.histograms.of_node(sample.node(), Labelled::new);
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
            let series = self.counters.of_node(calls.node(), Labelled::new);
            series.record(backend, names::CALLS, calls.count() as f64);
            if let Some(work) = calls.work() {
                series.record(backend, names::WORK, work);
            }
        }
        for time in batch.times() {
            let series = self.counters.of_node(time.node(), Labelled::new);
            series.record(backend, names::TIME, time.time().as_secs_f64());
        }
        for time in batch.kernel_times() {
            let kernel = time.kernel().map(|name| Value::Text(name.into()));
            // A span with no bound stream has no device of its own, but its kernels have one.
            let mut key = SeriesKey {
                device_id: time.device_id(),
                ..SeriesKey::of(time.node()).without("kernel_name")
            };
            key.fields.extend(kernel.as_ref().map(|name| ("kernel.name", name)));
            let series = self.kernels.of_key(key, Labelled::new);
            series.record(backend, names::KERNEL_TIME, time.time().as_secs_f64());
        }
        self.layer.record(backend, names::OVERHEAD, batch.overhead().as_secs_f64());
        self.layer.record(backend, names::UNSAMPLED_TIME, batch.unsampled_time().as_secs_f64());
        self.layer.record(backend, names::UNATTRIBUTED_TIME, batch.unattributed_time().as_secs_f64());
    }

    fn has_lost_labels(&self) -> bool {
        [&self.counters, &self.histograms, &self.kernels].iter().any(|table| table.has_reached_limit())
            || self.verdicts.has_reached_limit()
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
        self.last_gauges = None;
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
        let gauges = Gauges::of(batch, self.has_lost_labels());
        self.backend.set_gauges(gauges.clone());
        self.last_gauges = Some(gauges);
    }
}

/// A page can outlive its layer, and a worker that has ended is not stuck.
impl<B: Backend> Drop for Meters<B> {
    fn drop(&mut self) {
        if let Some(gauges) = self.last_gauges.take() {
            self.backend.set_gauges(gauges.into_final());
        }
    }
}
