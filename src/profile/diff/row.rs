//! One span, kernel or total in two profiles. It is called slower or faster only by more than its noise.

use std::fmt;
use std::time::Duration;

use super::mean::{Mean, ROW_ERRORS, TOTAL_ERRORS};
use super::median::{MIN_SAMPLES, Median};
use super::samples::Samples;
use crate::profile::measure::Time;

/// Two runs of one program differ by this share, or this much, however steady each is.
const LEAST_SHARE: f64 = 0.02;
const LEAST_NS: u64 = 1_000;
/// Noise past this share could hide a change that matters.
const TOO_NOISY_SHARE: f64 = 0.10;

/// How a row differs between two profiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Change {
    /// It takes longer, by more than the noise.
    Slower,
    /// It takes less time, by more than the noise.
    Faster,
    /// Only the second profile has it.
    Added,
    /// Only the first profile has it.
    Removed,
    /// The noise is over a tenth of its time, and the difference is within that.
    TooNoisy,
    /// One profile has fewer than five times for it.
    TooFewSamples,
    /// The noise is low, and the difference is within it.
    Same,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Slower => "slower",
            Self::Faster => "faster",
            Self::Added => "added",
            Self::Removed => "removed",
            Self::TooNoisy => "too noisy",
            Self::TooFewSamples => "too few",
            Self::Same => "same",
        })
    }
}

/// One row of a [`Diff`](super::Diff). Its times include those of children. They are medians, except that totals
/// and times for a unit of work are means.
#[derive(Clone, Debug, PartialEq)]
pub struct DiffRow {
    name: String,
    pub(super) kind: RowKind,
    change: Change,
    per_step: bool,
    before: Option<Median>,
    after: Option<Median>,
    noise_ns: Option<u64>,
    /// What one nanosecond of this row adds to the length of the first profile's steps, as a share of that.
    pub(super) weight: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RowKind {
    Span,
    Kernel,
    /// The step's length, or all the time of one kind.
    Total,
    /// A figure that explains the others, and fails no check.
    Shown,
}

impl DiffRow {
    /// Compares two sets of independent times.
    pub(crate) fn new(name: &str, before: Option<&Samples>, after: Option<&Samples>) -> Self {
        Self::of_medians(name, [before, after], Median::of)
    }

    pub(super) fn of_medians(
        name: &str,
        sides: [Option<&Samples>; 2],
        median: fn(&[Time]) -> Option<Median>,
    ) -> Self {
        // A step's sum also shows a change in the number of calls, and evens out calls of different sizes.
        let per_step = sides.iter().flatten().all(|side| side.steps.len() >= MIN_SAMPLES);
        let medians = sides.map(|side| median(if per_step { &side?.steps } else { &side?.calls }));
        let mut row = Self::unjudged(name, per_step, medians);
        if let [Some(before), Some(after)] = medians
            && before.samples.min(after.samples) >= MIN_SAMPLES
        {
            // The noise is the difference at which the bounds of the two sides would just touch.
            let (lower, higher) = if before.ns <= after.ns { (before, after) } else { (after, before) };
            let mut noise_ns = (lower.high_ns - lower.ns).saturating_add(higher.ns - higher.low_ns);
            if let [Some(before), Some(after)] = sides
                && [before, after].iter().all(|side| !per_step || side.steps.len() == side.calls.len())
            {
                noise_ns = noise_ns.min(row.paired_noise_ns(&before.calls, &after.calls).unwrap_or(noise_ns));
            }
            row.judge(noise_ns);
        }
        row.mark_if_on_one_side(sides.map(|side| side.is_some()));
        row
    }

    /// Compares a span or kernel for a unit of work. Each side has the means of its time and its self time, if the
    /// profile has the row and those are known.
    pub(super) fn of_means(name: &str, sides: [Option<Option<[Mean; 2]>>; 2]) -> Self {
        let estimate = |[all, own]: &[Mean; 2]| Median::exactly(all.ns, own.ns, all.count());
        let mut row =
            Self::unjudged(name, true, sides.each_ref().map(|side| side.as_ref()?.as_ref().map(estimate)));
        if let [Some(Some([before, _])), Some(Some([after, _]))] = &sides
            && before.count().min(after.count()) >= MIN_SAMPLES
            && let Some(noise_ns) = before.noise_ns(after, ROW_ERRORS)
        {
            row.judge(noise_ns as u64);
        }
        row.mark_if_on_one_side(sides.map(|side| side.is_some()));
        row
    }

    /// Compares two means. Unlike a median, a mean shows a change in only some of the steps.
    pub(super) fn total(name: &str, means: &[Mean; 2]) -> Self {
        let estimates = means.each_ref().map(|mean| Some(Median::exactly(mean.ns, mean.ns, mean.count())));
        let mut row = Self { kind: RowKind::Total, ..Self::unjudged(name, means[0].count() > 0, estimates) };
        row.judge(means[0].noise_ns(&means[1], TOTAL_ERRORS).unwrap_or(0.0) as u64);
        row
    }

    fn unjudged(name: &str, per_step: bool, [before, after]: [Option<Median>; 2]) -> Self {
        let (name, change) = (name.to_owned(), Change::TooFewSamples);
        Self { name, kind: RowKind::Span, change, per_step, before, after, noise_ns: None, weight: 0.0 }
    }

    fn mark_if_on_one_side(&mut self, is_present: [bool; 2]) {
        match is_present {
            [false, _] => self.change = Change::Added,
            [_, false] => self.change = Change::Removed,
            _ => {}
        }
    }

    /// Calls of many sizes have a vague median. If both runs made as many, each is set against its counterpart,
    /// and a change counts if the ratios confirm at least half of it.
    fn paired_noise_ns(&self, before: &[Time], after: &[Time]) -> Option<u64> {
        if before.len() != after.len() {
            return None;
        }
        let (before_ns, after_ns) = (self.before?.ns, self.after?.ns);
        let scaled = |(old, new): (&Time, &Time)| {
            Time::all_self((new.total_ns as f64 / old.total_ns.max(1) as f64 * before_ns as f64) as u64)
        };
        let paired = Median::of(&before.iter().zip(after).map(scaled).collect::<Vec<_>>())?;
        let confirmed_ns = match after_ns > before_ns {
            true => paired.low_ns.checked_sub(before_ns)?,
            false => before_ns.checked_sub(paired.high_ns)?,
        };
        let change_ns = before_ns.abs_diff(after_ns);
        (confirmed_ns > change_ns / 2).then(|| change_ns.saturating_sub(confirmed_ns))
    }

    /// Sets the row's noise, and the verdict that follows from it.
    pub(super) fn judge(&mut self, noise_ns: u64) {
        let [before_ns, after_ns] = self.ns();
        let noise_ns = noise_ns.max(LEAST_NS).max((before_ns as f64 * LEAST_SHARE) as u64);
        self.noise_ns = Some(noise_ns);
        self.change = if before_ns.abs_diff(after_ns) > noise_ns {
            if after_ns > before_ns { Change::Slower } else { Change::Faster }
        } else if noise_ns > LEAST_NS && noise_ns as f64 > before_ns as f64 * TOO_NOISY_SHARE {
            Change::TooNoisy
        } else {
            Change::Same
        };
    }

    /// Makes the row's noise, if that is known, at least this share of its time.
    pub(super) fn raise_noise(&mut self, share: f64) {
        if let Some(noise_ns) = self.noise_ns {
            self.judge(noise_ns.max((self.ns()[0] as f64 * share) as u64));
        }
    }

    /// Judges the row as a part of `whole`, so that a change that is lost in the whole's noise is none.
    pub(super) fn shown_as_part_of(mut self, whole: &Self) -> Self {
        let [before_ns, after_ns] = self.ns();
        if before_ns.abs_diff(after_ns) as f64 <= whole.ns()[0] as f64 * LEAST_SHARE {
            self.change = Change::Same;
        }
        Self { kind: RowKind::Shown, ..self }
    }

    fn ns(&self) -> [u64; 2] {
        [self.before, self.after].map(|median| median.map_or(0, |median| median.ns))
    }

    pub(crate) fn noise_ns(&self) -> Option<u64> {
        self.noise_ns
    }

    /// The size of the row's change, as a share of the steps' length.
    pub(super) fn share_of_steps(&self) -> f64 {
        let [before_ns, after_ns] = self.ns();
        before_ns.abs_diff(after_ns) as f64 * self.weight
    }

    /// What rows of one verdict are ordered by. A change in self time comes first, since it tells a cause from the spans
    /// around it.
    pub(super) fn importance(&self) -> [u64; 2] {
        let calls = self.before.or(self.after).map_or(0, |median| median.samples as u64);
        let [before, after] =
            [self.before, self.after].map(|side| side.map_or([0; 2], |median| [median.self_ns, median.ns]));
        let [own_ns, all_ns] = [0, 1].map(|time| before[time].abs_diff(after[time]));
        [if Some(own_ns) > self.noise_ns { own_ns } else { 0 }, all_ns].map(|ns| ns.saturating_mul(calls))
    }

    pub(super) fn is_span_or_kernel(&self) -> bool {
        matches!(self.kind, RowKind::Span | RowKind::Kernel)
    }

    /// Whether the row is of a kernel, copy or fill, and not of a span.
    pub fn is_kernel(&self) -> bool {
        self.kind == RowKind::Kernel
    }

    /// The row's name or path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The verdict.
    pub fn change(&self) -> Change {
        self.change
    }

    /// Whether the times are sums over a step, or for one unit of work. With fewer than five steps they are those of single calls.
    pub fn is_per_step(&self) -> bool {
        self.per_step
    }

    /// The time in the first profile.
    pub fn before(&self) -> Option<Duration> {
        self.before.map(|median| Duration::from_nanos(median.ns))
    }

    /// The time in the second profile.
    pub fn after(&self) -> Option<Duration> {
        self.after.map(|median| Duration::from_nanos(median.ns))
    }

    /// How much longer it takes now. It is infinite if it took no time before.
    pub fn percent(&self) -> Option<f64> {
        let (before, after) = (self.before?.ns as f64, self.after?.ns as f64);
        Some(if before == after { 0.0 } else { (after - before) * 100.0 / before })
    }
}
