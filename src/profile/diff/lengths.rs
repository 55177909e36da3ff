//! The rows that lead a comparison: how long a step took.

use super::mean::{Mean, TOTAL_ERRORS};
use super::median::Median;
use super::row::{DiffRow, RowKind};
use super::samples::{DiffSide, Samples};
use crate::profile::measure::Time;
use crate::profile::text::format::count;
use crate::profile::text::short::quoted;

#[derive(Default)]
pub(super) struct StepLengths {
    pub(super) rows: Vec<DiffRow>,
    pub(super) caveats: Vec<String>,
    /// If the steps drift, the noise of their length as a share of it. No median is known better than that.
    pub(super) drift_share: f64,
}

impl StepLengths {
    /// `has_unit` says whether the caller chose a unit of work.
    pub(super) fn of(sides: &[DiffSide<'_>; 2], has_unit: bool) -> Self {
        let mut this = Self::default();
        let [Some(before), Some(after)] = sides.each_ref().map(|side| side.mean(side.lengths_ns())) else {
            this.rows.extend(whole_runs(sides));
            return this;
        };
        let steps = &sides[0].steps;
        this.caveats.push(format!(
            "The step's length and the totals are means over {} and {} {} {}.",
            before.count(),
            count(after.count() as u64, "step"),
            if steps.kind.is_phase && !has_unit { "that begin with" } else { "of" },
            quoted(steps.row_name(steps.list[0].entry)),
        ));
        if sides[0].shared_size.is_some() {
            this.caveats.push(
                "The runs' steps differ in size only by chance, so both are taken at the same mean size."
                    .to_owned(),
            );
        }
        if before.drifts() || after.drifts() {
            this.drift_share = before.noise_ns(&after, TOTAL_ERRORS).unwrap_or(0.0) / before.ns.max(1.0);
            if !has_unit {
                this.caveats.push("The steps' length drifts. If the load does that, compare with --per and a field such as tokens.".to_owned());
            }
        }
        let means = [before, after];
        this.rows.push(DiffRow::total("(step length)", &means));
        if sides.iter().flat_map(|side| side.units.iter().flatten()).all(|&units| units == 1.0) {
            this.rows.extend(medians(sides, this.drift_share));
            this.rows.extend(at_same_size(sides, &means));
        }
        this
    }
}

/// Stands in for the step's length if the profiles share no step.
fn whole_runs(sides: &[DiffSide<'_>; 2]) -> Option<DiffRow> {
    let [before, after] = sides.each_ref().map(|side| {
        let busy = side.busy();
        Some(Mean::of_run(busy.iter().last()?.end - busy.iter().next()?.start))
    });
    let mut row = DiffRow::total("(first to last kernel)", &[before?, after?]);
    row.kind = RowKind::Shown;
    Some(row)
}

/// A few stalls make a mean too noisy to show anything, and leave the median as it is.
fn medians(sides: &[DiffSide<'_>; 2], drift_share: f64) -> Option<DiffRow> {
    let samples = sides.each_ref().map(|side| Samples {
        steps: side.lengths_ns().into_iter().flatten().map(Time::all_self).collect(),
        calls: Vec::new(),
    });
    let mut row = DiffRow::of_medians("(median step)", samples.each_ref().map(Some), Median::of_series);
    row.kind = RowKind::Total;
    row.raise_noise(drift_share);
    if row.is_per_step() { Some(row) } else { None }
}

/// Under random traffic, most of the noise is in the sizes that a run's steps happened to have. If a field explains
/// half of the scatter in both runs, this compares their steps at the same value of that field.
fn at_same_size(sides: &[DiffSide<'_>; 2], plain: &[Mean; 2]) -> Option<DiffRow> {
    let by_field = |field: &'_ str| {
        let [before, after] = sides.each_ref().map(|side| {
            let size = |step| {
                side.steps.entry(step).field(field)?.as_f64().filter(|size| size.is_finite() && *size >= 0.0)
            };
            (0..side.steps.list.len()).map(size).collect::<Option<Vec<_>>>()
        });
        let sizes = [before?, after?];
        let shared = Mean::shared_size([&sizes[0], &sizes[1]])?;
        let [before, after] = [0, 1].map(|side| {
            let steps = sides[side].lengths_ns().into_iter().zip(&sizes[side]);
            let mean = Mean::of(steps.map(|(ns, size)| Some((ns? as f64, size / shared))), Some(1.0))?;
            if mean.scatter() < plain[side].scatter() / 2.0 { Some(mean) } else { None }
        });
        Some([before?, after?])
    };
    let fits = sides[0].steps.entry(0).fields().filter_map(|(field, _)| Some((field, by_field(field)?)));
    let (field, means) = fits.min_by(|(_, a), (_, b)| a[0].scatter().total_cmp(&b[0].scatter()))?;
    Some(DiffRow::total(&format!("(step at the same {field})"), &means))
}
