//! Compares two profiles: the step's length first, then the totals, and then each span and kernel.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::lengths::StepLengths;
use super::mean::Mean;
use super::median::Median;
use super::row::{Change, DiffRow, RowKind};
use super::samples::{DiffSide, RowTimes, TotalTime};
use crate::error::{Error, Result};
use crate::profile::measure::Tree;
use crate::profile::steps::{StepKind, Steps};
use crate::profile::text::escape::printable;
use crate::profile::text::format::format_ns;

use crate::profile::{Entry, GroupBy, Measure, Profile, Value};

const SIDES: [&str; 2] = ["first", "second"];
/// A unit of work that takes less than this is counted in thousands, to stay clear of the least noise.
const LEAST_UNIT_NS: f64 = 100_000.0;

/// Two profiles compared: by the length of a step, in total, and for each span and kernel. It prints as a table on one
/// screen.
///
/// ```
/// use tracing_cuda::profile::{Diff, GroupBy, Profile};
///
/// let run = |us: u32| {
///     let trace = format!(r#"[{{"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": {us}}}]"#);
///     Profile::read_all(trace.as_bytes(), "trace")
/// };
/// let diff = Diff::new(&run(100)?[0], &run(130)?[0], GroupBy::Name, None)?;
/// assert_eq!(diff.slower_than(10.0)?[0].percent(), Some(30.0));
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Diff {
    pub(super) measures: [Measure; 2],
    /// What the caller chose to compare the time of, such as `tokens` or `1000 tokens`.
    pub(super) unit: Option<String>,
    pub(super) lengths: Vec<DiffRow>,
    pub(super) totals: Vec<DiffRow>,
    pub(super) idle: Option<DiffRow>,
    pub(super) rows: Vec<DiffRow>,
    /// Whether the rows' names are call paths.
    pub(super) has_paths: bool,
    /// The number of measured steps in the profile that has fewer.
    pub(super) fewest_steps: usize,
    /// If the steps drift, the noise of their length as a share of it. No median is known better than that.
    drift_share: f64,
    /// Which profile, if any, lacks the records for the kernel time that is compared.
    pub(super) lacks_records: Option<&'static str>,
    /// The peak of GPU memory before and after, if both profiles have one.
    pub(super) peak_bytes: Option<(u64, u64)>,
    pub(super) caveats: Vec<String>,
}

impl Diff {
    /// Compares one kind of time, or by default the best that the two have. That is kernel time on one side and
    /// GPU time on the other when a trace from torch.profiler meets a recording, and the table then says so.
    ///
    /// It fails if a profile has none of that kind of time.
    pub fn new(before: &Profile, after: &Profile, by: GroupBy, measure: Option<Measure>) -> Result<Self> {
        let trees = [before, after].map(Tree::new);
        let kind = StepKind::of(&trees.each_ref());
        let sides = trees.each_ref().map(|tree| DiffSide::new(Steps::new(tree, &kind), None));
        Self::compare(&sides, &by, measure, None)
    }

    /// Like [`new`](Self::new), with every time divided by the work done, so that runs of different lengths or
    /// batch sizes compare.
    ///
    /// If the steps' sizes differ between the runs only by chance, both are compared at the same mean size.
    ///
    /// `unit` names a span, each outermost entry of which is one unit, or else a numeric field such as `tokens`.
    /// If there is no such span or field, `step` stands for the profiles' steps, and any other name is an error.
    pub fn per(
        before: &Profile,
        after: &Profile,
        by: GroupBy,
        measure: Option<Measure>,
        unit: &str,
    ) -> Result<Self> {
        let (profiles, trees) = ([before, after], [before, after].map(Tree::new));
        let kind = StepKind::of(&trees.each_ref());
        let amount = |entry: &Entry| {
            entry.field(unit).and_then(Value::as_f64).filter(|amount| amount.is_finite() && *amount > 0.0)
        };
        let both_have =
            |test: &dyn Fn(&Entry) -> bool| profiles.iter().all(|profile| profile.entries.iter().any(test));
        let is_span = both_have(&|entry| entry.name() == unit);
        // A field named `step` numbers the steps, and is no amount of work.
        let is_field = !is_span && unit != "step" && both_have(&|entry| amount(entry).is_some());
        let is_step = unit == "step" && kind.label.is_some();
        if !is_span && !is_field && !is_step {
            return Err(Error::invalid_input(format!(
                "the profiles do not both have a span named {unit:?}, or a field of that name with a number above 0"
            )));
        }
        let mut sides = trees.each_ref().map(|tree| {
            let steps = match (is_span, is_field) {
                (true, _) => Steps::chosen(tree, &kind, |entry| entry.name() == unit),
                (_, true) => Steps::chosen(tree, &kind, |entry| amount(entry).is_some()),
                _ => Steps::new(tree, &kind),
            };
            let units = |step| if is_field { amount(steps.entry(step)).unwrap_or(1.0) } else { 1.0 };
            let units = (0..steps.list.len()).map(units).collect();
            DiffSide::new(steps, Some(units))
        });

        let mut unit = printable(unit);
        let time_ns: f64 = sides[0].steps.list.iter().map(|step| step.length_ns() as f64).sum();
        let unit_ns = time_ns / sides[0].units.iter().flatten().sum::<f64>();
        if is_field && (f64::MIN_POSITIVE..LEAST_UNIT_NS).contains(&unit_ns) {
            let thousands = (LEAST_UNIT_NS / unit_ns).log(1000.0).ceil();
            for units in sides.iter_mut().flat_map(|side| side.units.iter_mut().flatten()) {
                *units /= 1000f64.powf(thousands);
            }
            unit = format!("{} {unit}", 1000f64.powf(thousands));
        }
        let shared_size =
            Mean::shared_size(sides.each_ref().map(|side| side.units.as_deref().unwrap_or_default()));
        sides.iter_mut().for_each(|side| side.shared_size = shared_size);
        Self::compare(&sides, &by, measure, Some(unit))
    }

    fn compare(
        sides: &[DiffSide<'_>; 2],
        by: &GroupBy,
        measure: Option<Measure>,
        unit: Option<String>,
    ) -> Result<Self> {
        let profiles = sides.each_ref().map(|side| side.steps.tree.profile);
        let both_have = |measure| profiles.iter().all(|profile| profile.has(measure));
        let main = profiles.map(Profile::main_measure);
        let measures =
            match measure.or([Measure::Gpu, Measure::Kernel].into_iter().find(|&kind| both_have(kind))) {
                Some(measure) => [measure; 2],
                None if main.contains(&Measure::Host) => [Measure::Host; 2],
                None => main,
            };
        let StepLengths { rows: lengths, caveats, drift_share } = StepLengths::of(sides, unit.is_some());
        let (totals, idle, rows) = Default::default();
        let mut diff = Self {
            measures,
            unit,
            lengths,
            totals,
            idle,
            rows,
            has_paths: matches!(by, GroupBy::Path | GroupBy::Instance),
            fewest_steps: sides.iter().map(|side| side.steps.measured.len()).min().unwrap_or(0),
            drift_share,
            lacks_records: None,
            peak_bytes: profiles[0].peak_memory().zip(profiles[1].peak_memory()),
            caveats,
        };

        for ((name, side), own) in SIDES.into_iter().zip(sides).zip(measures) {
            let profile = side.steps.tree.profile;
            if !profile.has(own) {
                return Err(Error::invalid_input(format!("the {name} profile has no {own} to compare")));
            }
            if measure.is_none() && own == Measure::Host && profile.main_measure() != Measure::Host {
                diff.caveats.push(format!(
                    "Only the {name} profile has times from a GPU, so those are not compared."
                ));
            }
            if side.lacks_records && own == Measure::Kernel {
                diff.lacks_records = Some(name);
            }
            if let Some(odd) = side.steps.odd {
                diff.caveats.push(format!(
                    "In the {name} profile: Step {} took {}, over three times as long as any other. The length of a \
                     step leaves it out.",
                    odd + 1,
                    format_ns(side.steps.list[odd].length_ns()),
                ));
            }
            diff.caveats
                .extend(profile.caveats().iter().map(|caveat| format!("In the {name} profile: {caveat}")));
        }

        let total = |side: usize, measure| match measure {
            Measure::Host => {
                let outermost = profiles[side].entries.iter().filter(|entry| entry.parent.is_none());
                let all_ns = outermost.fold(0, |sum, entry| entry.host_ns.saturating_add(sum));
                TotalTime { all_ns, outside_ns: 0, steps_ns: sides[side].lengths_ns() }
            }
            _ => sides[side].total(measure),
        };
        let totals = [0, 1].map(|side| total(side, measures[side]));
        diff.add_rows(
            RowKind::Span,
            sides,
            [0, 1].map(|side| sides[side].spans(by, measures[side])),
            &totals,
        );
        if measures.contains(&Measure::Gpu) {
            diff.add_total("(all GPU time)", sides, &totals, Measure::Gpu);
        }
        if measures[0] != Measure::Host && both_have(Measure::Kernel) {
            let totals = [0, 1].map(|side| total(side, Measure::Kernel));
            diff.add_rows(RowKind::Kernel, sides, sides.each_ref().map(DiffSide::kernels), &totals);
            if sides.iter().any(|side| side.lacks_records) {
                // A kernel that only one profile has may be one whose records the other lost.
                diff.rows.retain(|row| {
                    !row.is_kernel() || !matches!(row.change(), Change::Added | Change::Removed)
                });
            }
            diff.add_total("(all kernel time)", sides, &totals, Measure::Kernel);
            if let [Some(before), Some(after)] = sides.each_ref().map(|side| side.mean(side.idle_ns())) {
                let idle = DiffRow::total("(idle time)", &[before, after]);
                diff.idle = diff.lengths.first().map(|length| idle.shown_as_part_of(length));
            }
        }
        diff.rows.sort_by_key(|row| (row.change(), std::cmp::Reverse(row.importance())));
        Ok(diff)
    }

    fn add_rows(
        &mut self,
        kind: RowKind,
        sides: &[DiffSide<'_>; 2],
        mut times: [HashMap<String, RowTimes>; 2],
        totals: &[TotalTime; 2],
    ) {
        let steps_ns: f64 = sides[0].lengths_ns().into_iter().flatten().map(|ns| ns as f64).sum();
        let has_steps = !sides[0].steps.list.is_empty();
        let names: BTreeSet<_> = times.iter().flat_map(HashMap::keys).cloned().collect();
        for name in names {
            let own = times.each_mut().map(|rows| rows.remove(&name));
            let mut row;
            if self.unit.is_some() {
                let means = |side: usize, times: &RowTimes| {
                    let mean = |pick| sides[side].row_mean(times, &totals[side].steps_ns, pick);
                    Some([mean(|time| time.total_ns)?, mean(|time| time.self_ns)?])
                };
                row = DiffRow::of_means(&name, [0, 1].map(|side| Some(means(side, own[side].as_ref()?))));
                let unit_ns = self.lengths.first().and_then(DiffRow::before).unwrap_or_default().as_nanos();
                row.weight = 1.0 / unit_ns.max(1) as f64;
            } else {
                let mut samples = own.map(|times| times.map(RowTimes::into_samples));
                // Without steps, a sum that is one call on both sides is shown as a call.
                if !has_steps && samples.iter().flatten().all(|side| side.steps.len() == side.calls.len()) {
                    samples.iter_mut().flatten().for_each(|side| side.steps.clear());
                }
                row = DiffRow::of_medians(&name, samples.each_ref().map(Option::as_ref), Median::of_series);
                let whole_ns = if has_steps { steps_ns } else { totals[0].all_ns as f64 };
                row.raise_noise(self.drift_share);
                // The median stands for all the row's time, so that is taken to change in proportion.
                let calls = samples
                    .iter()
                    .flatten()
                    .take(1)
                    .flat_map(|side| if row.is_per_step() { &side.steps } else { &side.calls });
                let median_ns = row.before().or(row.after()).unwrap_or_default().as_nanos().max(1) as f64;
                let medians: f64 = calls.map(|time| time.total_ns.max(1) as f64 / median_ns).sum();
                row.weight = medians / whole_ns.max(1.0);
            }
            row.kind = kind;
            self.rows.push(row);
        }
    }

    fn add_total(
        &mut self,
        name: &str,
        sides: &[DiffSide<'_>; 2],
        totals: &[TotalTime; 2],
        measure: Measure,
    ) {
        let means = [0, 1].map(|side| sides[side].mean(totals[side].steps_ns.iter().copied()));
        if let [Some(before), Some(after)] = means {
            // Kernels that take the same time in every step of the baseline have no noise, so even one slow step in
            // the second run is a change.
            let is_exact = measure == Measure::Kernel && before.is_steady();
            let mut row = DiffRow::total(name, &[before, after]);
            if is_exact {
                row.judge(0);
            }
            self.totals.push(row);
            if totals.iter().any(|total| total.outside_ns > 0) {
                let [before, after] = totals.each_ref().map(|total| format_ns(total.outside_ns));
                self.caveats
                    .push(format!("The {measure} outside the steps is left out: {before} and {after}."));
            }
        } else if measure == Measure::Kernel && sides.iter().any(|side| side.lacks_records) {
            self.caveats
                .push("Kernel time is not compared, since too many of its records are missing.".to_owned());
        } else {
            self.totals
                .push(DiffRow::total(name, &totals.each_ref().map(|total| Mean::of_run(total.all_ns))));
            self.caveats.push(format!(
                "The profiles share no step, so {name} is that of each whole run. If their lengths differ, give a \
                 unit of work (--per)."
            ));
        }
    }

    /// How long a step took, as its user felt it: the mean; with five steps or more, the median; and if a field
    /// such as `tokens` explains why steps differ, the mean at the same value of that field in both runs. If the
    /// profiles share no step, this has the time from the first kernel to the last, which fails no check.
    pub fn step_lengths(&self) -> &[DiffRow] {
        &self.lengths
    }

    /// All the GPU time, and all the kernel time, as far as the profiles have them: for a step or unit if they
    /// share one, or else for the whole run.
    pub fn totals(&self) -> &[DiffRow] {
        &self.totals
    }

    /// How long the GPU ran nothing during a step. It needs kernel records, and fails no check.
    pub fn idle_time(&self) -> Option<&DiffRow> {
        self.idle.as_ref()
    }

    /// The spans and kernels, by their [`Change`]. Those whose own time changed most come first.
    pub fn rows(&self) -> &[DiffRow] {
        &self.rows
    }
}
