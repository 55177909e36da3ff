//! The mean time for a step or a unit of work, and the change in it that chance could explain.

use super::noise::{BLOCKS, SURE_FACTOR, drift_factor, student_t, variance_of_mean};

/// Chance makes a total this many standard errors larger in 3 comparisons of 1,000.
pub(super) const TOTAL_ERRORS: f64 = 2.75;
/// A comparison has many rows, so each needs stronger evidence than a total does.
pub(super) const ROW_ERRORS: f64 = 3.5;
/// Steps that vary by less than this share do the same work each time.
const STEADY_SHARE: f64 = 0.02;
/// With fewer steps than this, it is not known how their time depends on their size.
const STEPS_FOR_A_LINE: usize = 10;

/// A sum of times divided by a sum of units.
pub(super) struct Mean {
    pub(super) ns: f64,
    /// For each step, how far its time is from what the mean predicts, as a share of a mean step's time.
    deviations: Vec<Option<f64>>,
}

/// The variance of a mean, as a share of its square, and the degrees of freedom with which that is known.
struct Uncertainty {
    variance: f64,
    freedom: f64,
}

impl Mean {
    /// `steps` has each step's time and units of work, or `None` if the step was not measured.
    ///
    /// A small step costs more for each unit than a large one, so the mean depends on the sizes that a run happened to
    /// get. With `at_size`, it is read off a straight line through the steps, for a step of that many units.
    pub(super) fn of(steps: impl Iterator<Item = Option<(f64, f64)>>, at_size: Option<f64>) -> Option<Self> {
        let steps: Vec<_> = steps.collect();
        let count = steps.iter().flatten().count() as f64;
        if count == 0.0 {
            return None;
        }
        let mean = |of: &dyn Fn(f64, f64) -> f64| {
            steps.iter().flatten().map(|&(ns, size)| of(ns, size)).sum::<f64>() / count
        };
        let (mean_ns, mean_size) = (mean(&|ns, _| ns), mean(&|_, size| size));
        let spread = mean(&|_, size| (size - mean_size).powi(2));
        let (slope, size, pull) = match at_size {
            Some(size) if spread > 0.0 => (
                mean(&|ns, size| (ns - mean_ns) * (size - mean_size)) / spread,
                size,
                (size - mean_size) / spread,
            ),
            _ if mean_size == 0.0 => return None,
            _ => (mean_ns / mean_size, mean_size, 0.0),
        };
        let line_ns = |size: f64| mean_ns + slope * (size - mean_size);
        let step_ns = line_ns(size).max(0.0);
        // A step counts for more the nearer its size is to the one that the line is read at.
        let deviation = |(ns, own): (f64, f64)| {
            (ns - line_ns(own)) * (1.0 + pull * (own - mean_size))
                / step_ns.max(mean_ns / 2.0).max(f64::MIN_POSITIVE)
        };
        Some(Self { ns: step_ns / size, deviations: steps.iter().map(|step| step.map(deviation)).collect() })
    }

    /// The size at which to compare two runs, given the sizes of their steps. It is `None` if the sizes differ by more
    /// than chance, as when the batch size was changed on purpose.
    pub(super) fn shared_size(sizes: [&[f64]; 2]) -> Option<f64> {
        let [before, after] = sizes.map(|sizes| Self::of(sizes.iter().map(|&size| Some((size, 1.0))), None));
        let (before, after) = (before?, after?);
        let is_chance = before.count().min(after.count()) >= STEPS_FOR_A_LINE
            && before.noise_ns(&after, ROW_ERRORS)? > (before.ns - after.ns).abs();
        if is_chance { Some((before.ns + after.ns) / 2.0) } else { None }
    }

    /// How much the steps vary around what this mean predicts for them, as a share of a mean step's time.
    pub(super) fn scatter(&self) -> f64 {
        (variance_of_mean(&self.measured()) * self.count() as f64).sqrt()
    }

    /// The mean of a run that is not made of steps.
    pub(super) fn of_run(ns: u64) -> Self {
        Self { ns: ns as f64, deviations: Vec::new() }
    }

    fn measured(&self) -> Vec<f64> {
        self.deviations.iter().flatten().copied().collect()
    }

    pub(super) fn count(&self) -> usize {
        self.deviations.iter().flatten().count()
    }

    /// Whether neighbouring steps are surely more alike than others.
    pub(super) fn drifts(&self) -> bool {
        drift_factor(&self.measured()) > SURE_FACTOR
    }

    /// Whether all the steps took nearly the same time, as those of a benchmark do.
    pub(super) fn is_steady(&self) -> bool {
        self.count() > 2 && self.scatter() < STEADY_SHARE
    }

    /// The largest change from this mean towards `after` that is within `errors` standard errors. It is `None` if a
    /// run has only one step.
    pub(super) fn noise_ns(&self, after: &Self, errors: f64) -> Option<f64> {
        let [first, second] = [Uncertainty::of(&self.measured())?, Uncertainty::of(&after.measured())?];
        // One run may happen to show much less of a drift than the other.
        let drifts = self.drifts() || after.drifts();
        let variance =
            if drifts { 2.0 * first.variance.max(second.variance) } else { first.variance + second.variance };
        // This is Welch and Satterthwaite's rule.
        let parts = first.variance.powi(2) / first.freedom + second.variance.powi(2) / second.freedom;
        let mut both = Uncertainty {
            variance,
            freedom: if parts > 0.0 { (first.variance + second.variance).powi(2) / parts } else { 1.0 },
        };

        // Two runs that replay the same requests vary together, and only the difference between them is noise.
        if self.deviations.len() == after.deviations.len() {
            let pairs = self.deviations.iter().zip(&after.deviations);
            let differences: Vec<_> = pairs.filter_map(|(&old, &new)| Some(new? - old?)).collect();
            if let Some(paired) = Uncertainty::of(&differences)
                && paired.variance < variance / 10.0
            {
                both = paired;
            }
        }
        let log_ratio = student_t(errors, both.freedom) * both.variance.sqrt();
        let change = if after.ns > self.ns { log_ratio.exp_m1() } else { -(-log_ratio).exp_m1() };
        Some(if self.ns > 0.0 { self.ns * change } else { after.ns * log_ratio })
    }
}

impl Uncertainty {
    fn of(deviations: &[f64]) -> Option<Self> {
        let count = deviations.len() as f64;
        if count < 2.0 {
            return None;
        }
        let drift = drift_factor(deviations);
        // If a few steps make up most of the variance, it is known only as well as from those few.
        let sum = |power| deviations.iter().map(|deviation| deviation.powi(power)).sum::<f64>();
        let by_tails = 2.0 * sum(2).powi(2) / (sum(4) - sum(2).powi(2) / count).max(f64::MIN_POSITIVE);
        let independent = if drift > 1.0 { (count / drift).clamp(2.0, BLOCKS as f64) } else { count };
        Some(Self {
            variance: variance_of_mean(deviations) * drift,
            freedom: by_tails.clamp(1.0, independent - 1.0),
        })
    }
}
