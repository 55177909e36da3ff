//! What a segment of one call path takes in the steps that are too short for all to be measured.

/// The estimate is made from about this many measured steps.
const MEMORY: f64 = 16.0;

/// A path's part of one measured step.
#[derive(Clone, Copy, Default)]
pub(super) struct Observed {
    pub(super) ns: f64,
    pub(super) segments: f64,
    /// The segments times the step's work field.
    pub(super) work: f64,
}

/// A path's segments in steps that were not measured.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Skipped {
    pub(crate) segments: u64,
    /// The segments, each times its step's work field.
    pub(crate) work: f64,
}

#[derive(Default)]
pub(super) struct Rate {
    latest: Observed,
    /// The mean of the samples that stand for skipped steps, their mean weight, and their number.
    usual: Observed,
    weight: f64,
    samples: f64,
    trend: Trend,
}

/// How a segment's time follows the work field: fading means and moments of the two, for a least-squares line.
#[derive(Default)]
struct Trend {
    work: f64,
    ns: f64,
    variance: f64,
    covariance: f64,
}

impl Rate {
    /// `weight` is the number of skipped steps that this one stands for.
    pub(super) fn learn(&mut self, observed: Observed, weight: f64) {
        let change = if self.latest.segments == 0.0 { 1.0 } else { 1.0 / MEMORY };
        self.trend.learn(observed.work / observed.segments, observed.ns / observed.segments, change);
        self.latest = observed;
        if weight == 0.0 {
            return;
        }
        // A sample fades with the skipped steps that it is used for, and not with the number of later samples. So each
        // gets its weight, even if a long step changes how many are skipped after it.
        self.samples += 1.0;
        self.weight += (weight - self.weight) / self.samples.min(4.0 * MEMORY);
        let change = (weight / (self.weight * self.samples.min(MEMORY))).min(1.0);
        self.usual.ns += (observed.ns - self.usual.ns) * change;
        self.usual.segments += (observed.segments - self.usual.segments) * change;
        self.usual.work += (observed.work - self.usual.work) * change;
    }

    /// Whether any sample stands for skipped steps. Until then the latest step has to do.
    pub(super) fn is_sampled(&self) -> bool {
        self.samples > 0.0
    }

    /// `None` until the path has been in a measured step.
    pub(super) fn estimate(&self, skipped: Skipped) -> Option<f64> {
        let sample =
            Some(if self.is_sampled() { self.usual } else { self.latest }).filter(|it| it.segments > 0.0)?;
        let steps = skipped.segments as f64 / sample.segments;
        let correction = self.trend.slope() * (skipped.work - steps * sample.work);
        // One path holds work within a factor of four, so no true correction goes further.
        Some((steps * sample.ns + correction).clamp(steps * sample.ns / 4.0, steps * sample.ns * 4.0))
    }
}

impl Trend {
    fn learn(&mut self, work: f64, ns: f64, change: f64) {
        let (more_work, more_ns) = (work - self.work, ns - self.ns);
        self.work += more_work * change;
        self.ns += more_ns * change;
        self.variance = (1.0 - change) * (self.variance + change * more_work * more_work);
        self.covariance = (1.0 - change) * (self.covariance + change * more_work * more_ns);
    }

    /// Zero if the work hardly varies, since the line would then follow noise.
    fn slope(&self) -> f64 {
        if self.variance > 1e-4 * self.work * self.work { self.covariance / self.variance } else { 0.0 }
    }
}
