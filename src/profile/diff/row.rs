//! One span, kernel or total in two profiles. It is called slower or faster only by more than its noise.

use std::fmt;
use std::time::Duration;

use super::median::{MIN_SAMPLES, Median, NORMAL_99_PERCENT};
use super::samples::Samples;
use crate::profile::measure::Time;
use crate::profile::text::format::{MISSING, format_ns};

/// Two runs of one program differ by this share, or this much, however steady each is.
const LEAST_SHARE: f64 = 0.02;
const LEAST_NS: u64 = 1_000;
/// Noise past this share could hide a change that matters.
const TOO_NOISY_SHARE: f64 = 0.10;
/// Short kernels differ from run to run by more than within one. A row that adds less than this share to all the
/// kernel time fails a check only if it has doubled.
const MINOR_SHARE: f64 = 0.005;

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

/// One row of a [`Diff`](super::Diff). Its times are medians, children included, or for a total, means.
#[derive(Clone, Debug, PartialEq)]
pub struct DiffRow {
    name: String,
    pub(super) kind: Kind,
    change: Change,
    per_step: bool,
    before: Option<Median>,
    after: Option<Median>,
    noise_ns: Option<u64>,
    /// For kernel time, the row's share of all of it in the first profile.
    pub(super) kernel_share: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Span,
    Kernel,
    Total,
}

impl DiffRow {
    pub(crate) fn new(name: &str, before: Option<&Samples>, after: Option<&Samples>) -> Self {
        // A step's sum also shows a change in the number of calls, and evens out calls of different sizes.
        let per_step = before.iter().chain(&after).all(|side| side.steps.len() >= MIN_SAMPLES);
        let are_calls = |side: &&Samples| !per_step || side.steps.len() == side.calls.len();
        Self::of(name, before, after, per_step, before.iter().chain(&after).all(are_calls))
    }

    /// A call's time grows with the work in it, so only sums that were divided by the work are compared.
    pub(super) fn per_unit(name: &str, before: Option<&Samples>, after: Option<&Samples>) -> Self {
        Self::of(name, before, after, true, false)
    }

    fn of(
        name: &str,
        before: Option<&Samples>,
        after: Option<&Samples>,
        per_step: bool,
        are_calls: bool,
    ) -> Self {
        let median = |side: &Samples| Median::of(if per_step { &side.steps } else { &side.calls });
        let mut row = Self::unjudged(name, per_step, before.and_then(median), after.and_then(median));
        if let Some((before, after)) = before.zip(after).filter(|_| are_calls) {
            let paired_ns = row.paired_noise_ns(&before.calls, &after.calls);
            row.noise_ns = row.noise_ns.map(|ns| ns.min(paired_ns.unwrap_or(ns)));
        }
        row.noise_ns = row.noise_ns.map(|ns| ns.max(row.least_noise_ns()));
        row.change = match row.noise_ns {
            _ if before.is_none() => Change::Added,
            _ if after.is_none() => Change::Removed,
            Some(noise_ns) => row.judge(noise_ns),
            None => Change::TooFewSamples,
        };
        row
    }

    /// Each side is a mean and the samples that show its noise. A mean, unlike a median, shows a rare slow step.
    pub(super) fn total(name: &str, per_step: bool, sides: [(f64, &[f64]); 2]) -> Self {
        let [before, after] = sides.map(|(mean_ns, each_ns)| {
            let (ns, count) = (mean_ns.round() as u64, each_ns.len() as f64);
            let center = each_ns.iter().sum::<f64>() / count;
            let variance = each_ns.iter().map(|ns| (ns - center).powi(2)).sum::<f64>() / (count - 1.0);
            let error_ns = (NORMAL_99_PERCENT * (variance / count).sqrt()) as u64;
            let (low_ns, high_ns) = (ns.saturating_sub(error_ns), ns.saturating_add(error_ns));
            Median { low_ns, ns, high_ns, self_ns: ns, samples: each_ns.len() }
        });
        let mut row = Self { kind: Kind::Total, ..Self::unjudged(name, per_step, Some(before), Some(after)) };
        row.change = row.judge(row.noise_ns.unwrap_or(0).max(row.least_noise_ns()));
        row
    }

    /// The noise is the difference at which the bounds of the two sides would just touch.
    fn unjudged(name: &str, per_step: bool, before: Option<Median>, after: Option<Median>) -> Self {
        let enough = |median: &Median| median.samples >= MIN_SAMPLES;
        let noise_ns = before.filter(enough).zip(after.filter(enough)).map(|(before, after)| {
            let (lower, higher) = if before.ns <= after.ns { (before, after) } else { (after, before) };
            (lower.high_ns - lower.ns).saturating_add(higher.ns - higher.low_ns)
        });
        let (name, change) = (name.to_owned(), Change::TooFewSamples);
        Self { name, kind: Kind::Span, change, per_step, before, after, noise_ns, kernel_share: None }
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

    fn least_noise_ns(&self) -> u64 {
        LEAST_NS.max((self.ns()[0] as f64 * LEAST_SHARE) as u64)
    }

    fn judge(&self, noise_ns: u64) -> Change {
        let [before_ns, after_ns] = self.ns();
        if before_ns.abs_diff(after_ns) > noise_ns {
            if after_ns > before_ns { Change::Slower } else { Change::Faster }
        } else if noise_ns > LEAST_NS && noise_ns as f64 > before_ns as f64 * TOO_NOISY_SHARE {
            Change::TooNoisy
        } else {
            Change::Same
        }
    }

    fn ns(&self) -> [u64; 2] {
        [self.before, self.after].map(|median| median.map_or(0, |median| median.ns))
    }

    pub(crate) fn noise_ns(&self) -> Option<u64> {
        self.noise_ns
    }

    /// Whether the row fails a check with this threshold.
    pub(super) fn is_slower_than(&self, threshold: f64) -> bool {
        let Some(percent) = self.percent().filter(|&percent| percent > threshold) else { return false };
        if self.kind == Kind::Total {
            let [before_ns, after_ns] = self.ns();
            return percent >= LEAST_SHARE * 100.0 || after_ns - before_ns > self.noise_ns.unwrap_or(0);
        }
        let is_minor = self.kernel_share.is_some_and(|share| share * percent / 100.0 < MINOR_SHARE);
        self.change == Change::Slower && (!is_minor || percent >= 100.0)
    }

    /// What rows of one verdict are ordered by. A change in self time tells a cause from the spans around it.
    pub(super) fn size(&self) -> (Option<u64>, u64) {
        let own_change_ns = || {
            let change_ns = self.before?.self_ns.abs_diff(self.after?.self_ns);
            (change_ns > self.noise_ns?).then_some(change_ns)
        };
        let [before_ns, after_ns] = self.ns();
        (own_change_ns(), before_ns.abs_diff(after_ns))
    }

    /// Whether the row is of a kernel, copy or fill, and not of a span.
    pub fn is_kernel(&self) -> bool {
        self.kind == Kind::Kernel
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

    /// `name` is the row's name as it is to be shown, and `unit` what a step is called.
    pub(super) fn cells(&self, name: String, unit: &str) -> Vec<String> {
        let signed = |pick: fn(Median) -> u64| {
            let (before, after) = (pick(self.before?), pick(self.after?));
            Some(format!("{}{}", if after < before { '-' } else { '+' }, format_ns(before.abs_diff(after))))
        };
        let per = match self.kind {
            _ if self.per_step => unit,
            Kind::Total => "run",
            Kind::Span | Kind::Kernel => "call",
        };
        let cells = [
            Some(name),
            Some(self.change.to_string()),
            self.before.map(|median| format_ns(median.ns)),
            self.after.map(|median| format_ns(median.ns)),
            Some(per.to_owned()),
            self.percent().map(|percent| format!("{percent:+.1}%")),
            signed(|median| median.ns),
            self.noise_ns.map(format_ns),
            signed(|median| median.self_ns).filter(|_| self.kind == Kind::Span),
        ];
        cells.into_iter().map(|cell| cell.unwrap_or_else(|| MISSING.to_owned())).collect()
    }
}
