//! What got slower between two profiles.

pub(crate) mod samples;

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use self::samples::{MIN_SAMPLES, Median, Samples};
use super::escape::Printable;
use super::format::{MISSING, format_ns};
use super::grid::Grid;
use super::table::shortened;
use super::{GroupBy, Measure, Profile};
use crate::{Error, Result};

/// Two runs of one program differ by this share, or this much, however steady each is.
const LEAST_SHARE: f64 = 0.02;
const LEAST_NS: u64 = 1_000;
/// Noise past this share could hide a change that matters.
const TOO_NOISY_SHARE: f64 = 0.10;

/// Two profiles compared row by row. It prints as a table, with what got slower first.
#[derive(Clone, Debug)]
pub struct Diff {
    measures: [Measure; 2],
    rows: Vec<DiffRow>,
    caveats: Vec<String>,
}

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

/// One row of a [`Diff`]. Its times are medians, children included.
#[derive(Clone, Debug, PartialEq)]
pub struct DiffRow {
    name: String,
    change: Change,
    per_step: bool,
    before: Option<Median>,
    after: Option<Median>,
}

impl Diff {
    /// Compares one kind of time, or by default the best that the two have. That is kernel time on one side and
    /// GPU time on the other when a trace from torch.profiler meets a recording, and the table then says so.
    ///
    /// It fails if a profile has none of that kind of time.
    pub fn new(before: &Profile, after: &Profile, by: GroupBy, measure: Option<Measure>) -> Result<Self> {
        let shared =
            [Measure::Gpu, Measure::Kernel].into_iter().find(|&kind| before.has(kind) && after.has(kind));
        let main = [before.main_measure(), after.main_measure()];
        let measures = match measure.or(shared) {
            Some(measure) => [measure; 2],
            None if main.contains(&Measure::Host) => [Measure::Host; 2],
            None => main,
        };
        let mut caveats = Vec::new();
        for ((side, profile), own) in [("first", before), ("second", after)].into_iter().zip(measures) {
            if !profile.has(own) {
                return Err(Error::invalid_input(format!("the {side} profile has no {own} to compare")));
            }
            if measure.is_none() && own == Measure::Host && profile.main_measure() != Measure::Host {
                caveats.push(format!(
                    "Only the {side} profile has times from a GPU, so those are not compared."
                ));
            }
            caveats.extend(profile.caveats().iter().map(|caveat| format!("In the {side} profile: {caveat}")));
        }

        let (before, after) =
            (samples::by_row(before, &by, measures[0]), samples::by_row(after, &by, measures[1]));
        let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let mut rows: Vec<_> =
            names.into_iter().map(|name| DiffRow::new(name, before.get(name), after.get(name))).collect();
        let ns = |median: Option<Median>| median.map_or(0, |median| median.ns);
        let size = |row: &DiffRow| (row.own_change_ns(), ns(row.before).abs_diff(ns(row.after)));
        rows.sort_by_key(|row| (row.change, std::cmp::Reverse(size(row))));
        Ok(Self { measures, rows, caveats })
    }

    /// The rows, by their [`Change`]. Those whose self time changed come first, then the largest difference.
    pub fn rows(&self) -> &[DiffRow] {
        &self.rows
    }

    /// The rows that are slower by more than their noise and more than `percent`.
    ///
    /// It fails if no row could be judged, so that a check of two unrelated or tiny profiles does not pass.
    pub fn slower_than(&self, percent: f64) -> Result<Vec<&DiffRow>> {
        if !(0.0..f64::INFINITY).contains(&percent) {
            return Err(Error::invalid_input(format!(
                "the threshold has to be 0 or more percent, not {percent}"
            )));
        }
        if !self.rows.iter().any(|row| matches!(row.change, Change::Slower | Change::Faster | Change::Same)) {
            return Err(Error::invalid_input(format!(
                "nothing could be compared: no span has {MIN_SAMPLES} or more steady times in both profiles"
            )));
        }
        let slower = self.rows.iter().filter(|row| row.change == Change::Slower);
        Ok(slower.filter(|row| row.percent().is_some_and(|own| own > percent)).collect())
    }
}

impl DiffRow {
    pub(crate) fn new(name: &str, before: Option<&Samples>, after: Option<&Samples>) -> Self {
        // A step's sum also shows a change in the number of calls, and evens out calls of different sizes.
        let per_step = before.iter().chain(&after).all(|side| side.steps.len() >= MIN_SAMPLES);
        let median = |side: &Samples| Median::of(if per_step { &side.steps } else { &side.calls });
        let (name, change) = (name.to_owned(), Change::TooFewSamples);
        let mut row =
            Self { name, change, per_step, before: before.and_then(median), after: after.and_then(median) };
        row.change = match (row.before.zip(row.after), row.noise_ns()) {
            _ if before.is_none() => Change::Added,
            _ if after.is_none() => Change::Removed,
            (Some((before, after)), Some(noise_ns)) => judge(before.ns, after.ns, noise_ns),
            _ => Change::TooFewSamples,
        };
        row
    }

    /// The difference at which the bounds of the two medians would just touch.
    pub(crate) fn noise_ns(&self) -> Option<u64> {
        let enough = |median: &Median| median.samples >= MIN_SAMPLES;
        let (before, after) = (self.before.filter(enough)?, self.after.filter(enough)?);
        let (lower, higher) = if before.ns <= after.ns { (before, after) } else { (after, before) };
        let spread_ns = (lower.high_ns - lower.ns).saturating_add(higher.ns - higher.low_ns);
        Some(spread_ns.max(LEAST_NS).max((before.ns as f64 * LEAST_SHARE) as u64))
    }

    /// The change in self time, if it is past the noise. It tells a cause from the spans around it.
    fn own_change_ns(&self) -> Option<u64> {
        let (change_ns, noise_ns) = (self.before?.self_ns.abs_diff(self.after?.self_ns), self.noise_ns()?);
        (change_ns > noise_ns).then_some(change_ns)
    }

    /// The row's name or path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The verdict.
    pub fn change(&self) -> Change {
        self.change
    }

    /// Whether the times are sums over a step. With fewer than five steps they are those of single calls.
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

    fn cells(&self) -> Vec<String> {
        let signed = |pick: fn(Median) -> u64| {
            let (before, after) = (pick(self.before?), pick(self.after?));
            Some(format!("{}{}", if after < before { '-' } else { '+' }, format_ns(before.abs_diff(after))))
        };
        let cells = [
            Some(shortened(&Printable(&self.name).to_string())),
            Some(self.change.to_string()),
            self.before.map(|median| format_ns(median.ns)),
            self.after.map(|median| format_ns(median.ns)),
            Some((if self.per_step { "step" } else { "call" }).to_owned()),
            self.percent().map(|percent| format!("{percent:+.1}%")),
            signed(|median| median.ns),
            self.noise_ns().map(format_ns),
            signed(|median| median.self_ns),
        ];
        cells.into_iter().map(|cell| cell.unwrap_or_else(|| MISSING.to_owned())).collect()
    }
}

fn judge(before_ns: u64, after_ns: u64, noise_ns: u64) -> Change {
    if before_ns.abs_diff(after_ns) > noise_ns {
        if after_ns > before_ns { Change::Slower } else { Change::Faster }
    } else if noise_ns > LEAST_NS && noise_ns as f64 > before_ns as f64 * TOO_NOISY_SHARE {
        Change::TooNoisy
    } else {
        Change::Same
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let titles =
            ["Name", "Verdict", "Before", "After", "Per", "Change %", "Change", "Noise", "Self change"];
        Grid::write_fitted(f, &titles, &self.rows.iter().map(DiffRow::cells).collect::<Vec<_>>())?;
        match self.measures {
            [before, after] if before != after => writeln!(
                f,
                "Medians of {before} before and {after} after, which differ: GPU time includes idle gaps."
            )?,
            [Measure::Gpu, _] => writeln!(f, "Medians of GPU time, which includes idle gaps.")?,
            [measure, _] => writeln!(f, "Medians of {measure}.")?,
        }
        self.caveats.iter().try_for_each(|caveat| writeln!(f, "{caveat}"))
    }
}
