//! Turns batches into metrics, the same way for every backend.

use super::instruments::{self as names, Instrument};
use super::series::{Labels, SeriesTable};
use super::{Batch, Sink};
use crate::IncidentKind;
use crate::profile::{Fields, Untimed, Value};
use crate::settings::Settings;
use crate::text;

/// The `reason` of a step that was timed, and left out of the histogram because timing its tree slowed it.
const SLOWED: &str = "slowed_by_timing";

const KERNEL_NAME: &str = "kernel.name";

/// A metrics library. Each of its types is one instrument's series with one set of labels.
pub(crate) trait Backend: Send + 'static {
    type Count: Send;
    type Sum: Send;
    type Histogram: Send;

    fn count(&self, instrument: &'static Instrument, labels: &Labels) -> Self::Count;
    fn sum(&self, instrument: &'static Instrument, labels: &Labels) -> Self::Sum;
    fn histogram(&self, instrument: &'static Instrument, labels: &Labels) -> Self::Histogram;

    fn add_count(count: &Self::Count, amount: u64);
    fn add_sum(sum: &Self::Sum, amount: f64);
    fn record(histogram: &Self::Histogram, value: f64);
    fn set_gauges(&self, _batch: &Batch) {}
}

/// A span's series, each made when it first has a value.
struct SpanSeries<B: Backend> {
    labels: Labels,
    calls: Option<B::Count>,
    time: Option<B::Sum>,
    work: Option<B::Sum>,
    duration: Option<B::Histogram>,
    host_duration: Option<B::Histogram>,
    lag: Option<B::Histogram>,
    /// Summed over a batch, since one addition costs the backend as much as the rest of a sample does.
    unsent_time: Option<f64>,
}

impl<B: Backend> SpanSeries<B> {
    fn new(labels: Labels) -> Self {
        Self {
            labels,
            calls: None,
            time: None,
            work: None,
            duration: None,
            host_duration: None,
            lag: None,
            unsent_time: None,
        }
    }
}

pub(crate) struct Meters<B: Backend> {
    backend: B,
    work_field: Option<String>,
    spans: SeriesTable<SpanSeries<B>>,
    kernels: SeriesTable<B::Sum>,
    untimed: Vec<(&'static str, B::Count)>,
    incidents: Vec<(IncidentKind, B::Count)>,
    overhead: B::Sum,
}

impl<B: Backend> Meters<B> {
    pub(crate) fn new(backend: B, settings: &Settings) -> Self {
        // These start at zero, so that a backend sees their first increase as one.
        let count = |instrument, key: &str, value: &str| {
            let count = backend.count(instrument, &vec![(key.to_owned(), Value::Text(value.into()))]);
            B::add_count(&count, 0);
            count
        };
        let reasons =
            Untimed::ALL.into_iter().filter(|reason| *reason != Untimed::Pending).map(Untimed::label);
        Self {
            work_field: settings.work_field.clone(),
            spans: SeriesTable::new(&settings.attributes),
            kernels: SeriesTable::new(&[KERNEL_NAME.into()]),
            untimed: reasons
                .chain([SLOWED])
                .map(|reason| (reason, count(&names::UNTIMED, "reason", reason)))
                .collect(),
            incidents: IncidentKind::ALL
                .iter()
                .map(|&kind| (kind, count(&names::INCIDENTS, "kind", kind.label())))
                .collect(),
            overhead: backend.sum(&names::OVERHEAD, &Labels::new()),
            backend,
        }
    }

    fn add_untimed(&self, reason: &str, amount: u64) {
        self.untimed
            .iter()
            .filter(|(label, _)| *label == reason)
            .for_each(|(_, count)| B::add_count(count, amount));
    }

    fn add_samples(&mut self, batch: &Batch) {
        let backend = &self.backend;
        let mut slowed = 0;
        for sample in batch.samples() {
            let entry = sample.entry();
            let series = self.spans.find(entry.name(), entry.device_id(), &entry.fields, SpanSeries::new);
            let labels = &series.labels;
            let record = |histogram: &mut Option<_>, instrument, time: std::time::Duration| {
                B::record(
                    histogram.get_or_insert_with(|| backend.histogram(instrument, labels)),
                    time.as_secs_f64(),
                );
            };
            match sample.typical_time() {
                None => slowed += 1,
                Some(time) => {
                    record(&mut series.duration, &names::DURATION, time);
                    if entry.is_step() {
                        record(&mut series.host_duration, &names::HOST_DURATION, entry.host_time());
                        entry.lag().into_iter().for_each(|lag| record(&mut series.lag, &names::LAG, lag));
                    }
                }
            }
            if sample.weight() > 0.0 {
                *series.unsent_time.get_or_insert(0.0) += sample.scaled_self_time().as_secs_f64();
                let work =
                    self.work_field.as_ref().and_then(|field| entry.field(field)).and_then(amount_of_work);
                if let Some(work) = work {
                    let sum = series.work.get_or_insert_with(|| backend.sum(&names::WORK, labels));
                    B::add_sum(sum, work * sample.weight());
                }
            }
        }
        for series in &mut self.spans.series {
            if let Some(time) = series.unsent_time.take() {
                B::add_sum(
                    series.time.get_or_insert_with(|| backend.sum(&names::TIME, &series.labels)),
                    time,
                );
            }
        }
        self.add_untimed(SLOWED, slowed);
    }
}

/// A counter can take only finite amounts that are not negative. A number recorded with `%` or `?` is text.
fn amount_of_work(value: &Value) -> Option<f64> {
    let amount = if let Value::Text(text) = value { text.parse().ok() } else { value.as_f64() };
    amount.filter(|amount| amount.is_finite() && *amount >= 0.0)
}

impl<B: Backend> Sink for Meters<B> {
    fn consume(&mut self, batch: &Batch) {
        self.add_samples(batch);
        for calls in batch.calls() {
            let series =
                self.spans.find(calls.name(), calls.device_id(), &calls.series.fields, SpanSeries::new);
            let count = series.calls.get_or_insert_with(|| self.backend.count(&names::CALLS, &series.labels));
            B::add_count(count, calls.count());
        }
        for time in &batch.kernel_times {
            let mut fields = Fields::default();
            time.kernel.iter().for_each(|name| fields.set(KERNEL_NAME.into(), Value::Text(name.clone())));
            let create = |labels| self.backend.sum(&names::KERNEL_TIME, &labels);
            let sum = self.kernels.find(&text::bounded(time.span), time.device_id, &fields, create);
            B::add_sum(sum, time.ns as f64 / 1e9);
        }
        batch.untimed().for_each(|(reason, count)| self.add_untimed(reason.label(), count));
        for (kind, count) in &self.incidents {
            B::add_count(
                count,
                batch.incidents().iter().filter(|incident| incident.kind() == *kind).count() as u64,
            );
        }
        B::add_sum(&self.overhead, batch.cost_ns as f64 / 1e9);
        self.backend.set_gauges(batch);
    }
}
