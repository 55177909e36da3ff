//! What is usual for one kind of step: its time, its split among spans, its fields and the idle time before it.

use crate::model::{Step, StepSpan, Value};

/// The usual time is the median of this many of the latest steps, and the means remember about as many.
const WINDOW: usize = 32;
/// A kind of step has no usual time until it has run this often. So a program's first steps are never called slow.
const LEAST_STEPS: usize = 5;
/// A slow step takes at least this many times the usual time, and at least this much longer.
const LEAST_RATIO: f64 = 1.5;
const LEAST_EXCESS_NS: f64 = 100e3;
/// A slow step is also this many interquartile ranges above the upper quartile, which is Tukey's "far out".
const FAR_OUT: f64 = 3.0;
/// Only one slow step in this many enters the window. A burst of slow steps therefore stays slow, while a lasting
/// change becomes usual in the end.
const SLOW_STEPS_PER_LESSON: u32 = 16;
const MAX_FIELDS: usize = 16;

/// The running mean of a numeric or boolean field, and the mean distance of its values from that.
#[derive(Debug)]
pub(super) struct UsualField {
    name: Box<str>,
    steps: usize,
    pub(super) mean: f64,
    pub(super) deviation: f64,
}

#[derive(Debug, Default)]
pub(super) struct UsualStep {
    /// The latest steps' times and amounts of work. Once the window is full, `oldest` is the next to be replaced.
    window: Vec<(f32, f32)>,
    oldest: usize,
    slow_steps: u32,
    /// How many ordinary steps the means below are made from.
    steps: usize,
    mean_ns: f64,
    queued_ns: f64,
    /// The mean self time of each call path, in the order of their ids.
    spans: Vec<(u32, f32)>,
    fields: Vec<UsualField>,
    /// The mean logarithm of the idle time, which one long pause hardly moves.
    log_idle_ns: Option<f64>,
}

/// What a step of some amount of work is expected to take, and the time above which it is slow.
#[derive(Clone, Copy, Debug)]
pub(super) struct ExpectedTime {
    pub(super) usual_ns: f64,
    pub(super) limit_ns: f64,
}

pub(super) fn step_ns(step: &Step) -> f64 {
    step.time().as_nanos() as f64
}

pub(super) fn queued_ns(step: &Step) -> f64 {
    step.spans().iter().map(|span| span.queued_time().as_nanos() as f64).sum()
}

/// The value of a finite number, and 0 or 1 for a boolean.
pub(super) fn field_number(value: &Value) -> Option<f64> {
    match value {
        Value::Bool(value) => Some(u8::from(*value).into()),
        value => value.as_f64().filter(|number| number.is_finite()),
    }
}

impl UsualStep {
    /// `None` while there have been too few steps.
    pub(super) fn expected_time(&self, work: Option<f64>) -> Option<ExpectedTime> {
        if self.window.len() < LEAST_STEPS {
            return None;
        }
        Some(self.time_in_window(work))
    }

    /// The window must not be empty.
    fn time_in_window(&self, work: Option<f64>) -> ExpectedTime {
        let (mut buffer, count) = ([0.0; WINDOW], self.window.len());
        let times = &mut buffer[..count];
        for (time, &(ns, its_work)) in times.iter_mut().zip(&self.window) {
            // A step with more work may take longer in proportion. One with less work need not be faster.
            let scale = work.map_or(1.0, |work| work / f64::from(its_work));
            *time = f64::from(ns) * if scale.is_finite() { scale.max(1.0) } else { 1.0 };
        }
        times.sort_unstable_by(f64::total_cmp);
        let [lower, usual_ns, upper] = [1, 2, 3].map(|quarter| times[(count - 1) * quarter / 4]);
        let least_ns = (LEAST_RATIO * usual_ns).max(usual_ns + LEAST_EXCESS_NS);
        ExpectedTime { usual_ns, limit_ns: least_ns.max(upper + FAR_OUT * (upper - lower)) }
    }

    /// Takes in a step that has been judged. `expected` is what it was judged by.
    pub(super) fn learn(&mut self, step: &Step, expected: Option<ExpectedTime>) {
        let ns = step_ns(step);
        if expected.is_some_and(|expected| ns > expected.limit_ns) {
            self.slow_steps = self.slow_steps.wrapping_add(1);
            if self.slow_steps.is_multiple_of(SLOW_STEPS_PER_LESSON) {
                self.add_to_window(step);
            }
            return;
        }
        self.add_to_window(step);
        let expected = expected.unwrap_or_else(|| self.time_in_window(step.work()));
        if ns > LEAST_RATIO * expected.usual_ns {
            return;
        }
        // Means that are far from the median come from warm-up, or from before a lasting change.
        if self.mean_ns > LEAST_RATIO * expected.usual_ns || LEAST_RATIO * self.mean_ns < expected.usual_ns {
            self.steps = 0;
            self.fields.clear();
        }
        self.add_to_means(step);
    }

    fn add_to_window(&mut self, step: &Step) {
        let latest = (step_ns(step) as f32, step.work().unwrap_or(0.0) as f32);
        if self.window.len() < WINDOW {
            self.window.push(latest);
        } else {
            self.window[self.oldest] = latest;
            self.oldest = (self.oldest + 1) % WINDOW;
        }
    }

    fn add_to_means(&mut self, step: &Step) {
        self.steps = (self.steps + 1).min(WINDOW);
        let weight = 1.0 / self.steps as f64;
        self.mean_ns += weight * (step_ns(step) - self.mean_ns);
        self.queued_ns += weight * (queued_ns(step) - self.queued_ns);
        if let Some(idle) = step.idle_before() {
            let log_ns = (idle.as_nanos() as f64).ln_1p();
            let mean = self.log_idle_ns.get_or_insert(log_ns);
            *mean += weight * (log_ns - *mean);
        }

        // A path that this step did not enter took no time in it. It is forgotten once its mean is under 1 ns.
        self.spans.retain_mut(|(_, ns)| {
            *ns *= 1.0 - weight as f32;
            *ns >= 1.0
        });
        for span in step.spans() {
            let part_ns = (weight * span.time().as_nanos() as f64) as f32;
            match self.find_span(span) {
                Ok(index) => self.spans[index].1 += part_ns,
                Err(index) => self.spans.insert(index, (span.path().id() as u32, part_ns)),
            }
        }

        for (name, value) in step.entry().fields() {
            let Some(number) = field_number(value) else { continue };
            if let Some(field) = self.fields.iter_mut().find(|field| *field.name == *name) {
                field.deviation += ((number - field.mean).abs() - field.deviation) / field.steps as f64;
                field.steps = (field.steps + 1).min(WINDOW);
                field.mean += (number - field.mean) / field.steps as f64;
            } else if self.fields.len() < MAX_FIELDS {
                self.fields.push(UsualField { name: name.into(), steps: 1, mean: number, deviation: 0.0 });
            }
        }
    }

    fn find_span(&self, span: &StepSpan) -> Result<usize, usize> {
        self.spans.binary_search_by_key(&span.path().id(), |&(id, _)| id as usize)
    }

    /// The share of a usual step that is this span's own time.
    pub(super) fn share_of(&self, span: &StepSpan) -> f64 {
        self.find_span(span).map_or(0.0, |index| f64::from(self.spans[index].1)) / self.mean_ns.max(1.0)
    }

    /// The share of a usual step for which the host is known to be ahead of the GPU.
    pub(super) fn queued_share(&self) -> f64 {
        self.queued_ns / self.mean_ns.max(1.0)
    }

    pub(super) fn field(&self, name: &str) -> Option<&UsualField> {
        self.fields.iter().find(|field| *field.name == *name)
    }

    pub(super) fn idle_ns(&self) -> Option<f64> {
        self.log_idle_ns.map(f64::exp_m1)
    }

    /// Roughly how much memory this takes.
    pub(super) fn bytes(&self) -> usize {
        let fields: usize = self.fields.iter().map(|field| size_of::<UsualField>() + field.name.len()).sum();
        size_of::<Self>() + 8 * (self.window.capacity() + self.spans.capacity()) + fields
    }
}
