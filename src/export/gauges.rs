//! The values of all gauges as of one batch. A new gauge needs only an instrument and a call of `set` in `Gauges::of`.

use std::time::{Duration, Instant};

use super::instruments::{self as names, Instrument};
use super::series::{SeriesLabels, text_label};
use crate::model::{Batch, Problem};

/// Batches come at least once a second, unless the worker is blocked.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// Values that are this old show [`Problem::WorkerStuck`].
const STUCK_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Gauges {
    /// When the values were taken. `None` once the layer has stopped, since no later batch is due.
    taken_at: Option<Instant>,
    values: Vec<GaugeValue>,
}

#[derive(Clone)]
struct GaugeValue {
    instrument: &'static Instrument,
    labels: SeriesLabels,
    value: f64,
}

impl Default for Gauges {
    fn default() -> Self {
        Self::of(&Batch::default(), false)
    }
}

impl Gauges {
    /// `has_lost_labels` says that the exporter has reached a limit of its own.
    pub(super) fn of(batch: &Batch, has_lost_labels: bool) -> Self {
        let mut gauges = Self { taken_at: Some(Instant::now()), values: Vec::new() };
        gauges.set(names::PENDING, SeriesLabels::new(), batch.pending() as f64);
        gauges.set(names::PENDING_AGE, SeriesLabels::new(), batch.oldest_pending().as_secs_f64());
        gauges.set(names::SPLIT_ERROR, SeriesLabels::new(), batch.split_error());
        if let Some(error) = batch.kernel_time_error() {
            gauges.set(names::KERNEL_TIME_ERROR, SeriesLabels::new(), error);
        }
        for &problem in Problem::ALL {
            let holds =
                batch.problems().contains(&problem) || (problem == Problem::LabelLimit && has_lost_labels);
            gauges.set(names::PROBLEMS, problem_labels(problem), f64::from(holds));
        }
        if let Some(report) = batch.memory() {
            super::memory::each_gauge(report, |instrument, labels, value| {
                gauges.set(instrument, labels, value)
            });
        }
        gauges
    }

    fn set(&mut self, instrument: &'static Instrument, labels: SeriesLabels, value: f64) {
        self.values.push(GaugeValue { instrument, labels, value });
    }

    /// Keeps these values from growing old.
    pub(super) fn into_final(self) -> Self {
        Self { taken_at: None, ..self }
    }

    /// How long ago the values were taken, if a later batch is overdue.
    pub(super) fn overdue_age(&self) -> Option<Duration> {
        self.taken_at.map(|at| at.elapsed()).filter(|&age| age > FRESH_FOR)
    }

    /// The series of one instrument, as of now. A hung GPU can block the worker inside the driver, and no batch can
    /// tell of that. So the age of the values themselves keeps the age of pending work rising, and shows the problem.
    pub(super) fn read(&self, instrument: &Instrument) -> impl Iterator<Item = (&SeriesLabels, f64)> {
        let age = self.overdue_age().unwrap_or_default();
        self.values.iter().filter(move |it| it.instrument.name == instrument.name).map(move |it| {
            let is = |other: &Instrument| it.instrument.name == other.name;
            let value = if is(names::PENDING_AGE) && it.value > 0.0 {
                it.value + age.as_secs_f64()
            } else if is(names::PROBLEMS)
                && age > STUCK_AFTER
                && it.labels == problem_labels(Problem::WorkerStuck)
            {
                1.0
            } else {
                it.value
            };
            (&it.labels, value)
        })
    }
}

fn problem_labels(problem: Problem) -> SeriesLabels {
    vec![text_label("kind", problem.label())]
}
