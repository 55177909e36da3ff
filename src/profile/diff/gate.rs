//! The rule by which a comparison fails a check.

use super::compare::Diff;
use super::median::MIN_SAMPLES;
use super::row::{Change, DiffRow, RowKind};
use crate::error::{Error, Result};

/// A span or kernel fails a check only if it adds at least this part of the threshold to the step.
const ROW_PART: f64 = 1.0 / 3.0;

impl Diff {
    /// What fails a check with this threshold: [rows](Self::rows), then [totals](Self::totals), then the
    /// [step's length](Self::step_lengths).
    ///
    /// The step's length or a total fails if it grew by more than `percent` and by more than its noise. A span or
    /// kernel fails on the same terms, but only if its growth also adds a third of `percent` to the step.
    ///
    /// It is an error if nothing fails and a pass would mean nothing: the profiles are unrelated or tiny, or one lacks
    /// the records of its kernels.
    pub fn slower_than(&self, percent: f64) -> Result<Vec<&DiffRow>> {
        let refuse = |why: String| Err(Error::invalid_input(why));
        if !(0.0..f64::INFINITY).contains(&percent) {
            return refuse(format!("the threshold has to be 0 or more percent, not {percent}"));
        }
        let fails = |row: &&DiffRow| {
            let matters = match row.kind {
                RowKind::Span | RowKind::Kernel => row.share_of_steps() * 100.0 >= percent * ROW_PART,
                RowKind::Total => true,
                RowKind::Shown => false,
            };
            matters && row.change() == Change::Slower && row.percent() > Some(percent)
        };
        let slower: Vec<_> =
            self.rows.iter().chain(&self.totals).chain(&self.lengths).filter(fails).collect();
        if !slower.is_empty() {
            return Ok(slower);
        }
        if let Some(side) = self.lacks_records {
            return refuse(format!(
                "the {side} profile has launches with no kernel record, so its kernel time is not known: record it \
                 again, or use --time host"
            ));
        }
        if self.fewest_steps >= MIN_SAMPLES {
            return Ok(slower);
        }
        let is_judged =
            |row: &DiffRow| matches!(row.change(), Change::Slower | Change::Faster | Change::Same);
        let has_unit_total = self.unit.is_some() && !self.totals.is_empty();
        if !has_unit_total && !self.rows.iter().any(is_judged) {
            return refuse(format!(
                "nothing could be compared: no span or kernel has {MIN_SAMPLES} or more steady times in both profiles"
            ));
        }
        if let Some(row) = self.in_doubt(percent).next() {
            return refuse(format!(
                "{} grew by more than {percent}%, but there are too few steps to tell that from noise: record \
                 {MIN_SAMPLES} or more",
                row.name().trim_matches(['(', ')'])
            ));
        }
        Ok(slower)
    }

    /// By how many percent the [peak of GPU memory](crate::Profile::peak_memory) rose. `None` unless both profiles have one.
    pub fn peak_memory_percent(&self) -> Option<f64> {
        self.peak_bytes.map(|(before, after)| 100.0 * (after as f64 - before as f64) / before.max(1) as f64)
    }

    /// The step's length and the totals, as far as they grew by more than `percent` but within their noise.
    pub(crate) fn in_doubt(&self, percent: f64) -> impl Iterator<Item = &DiffRow> {
        let totals = self.lengths.iter().chain(&self.totals).filter(|row| row.kind == RowKind::Total);
        totals.filter(move |row| row.change() == Change::TooNoisy && row.percent() > Some(percent))
    }
}
