//! What got slower between two profiles. A check passes only if all the GPU's time together is within it too.

pub(crate) mod median;
mod row;
pub(crate) mod samples;
mod text;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::HashMap;

use self::median::MIN_SAMPLES;
use self::row::Kind;
pub use self::row::{Change, DiffRow};
use self::samples::{Samples, Side, Total};
use super::measure::Tree;
use super::steps::{self, Steps};
use super::{Entry, GroupBy, Measure, Profile, Value};
use crate::error::{Error, Result};
use crate::profile::text::escape::Printable;
use crate::profile::text::format::{count, format_ns};

/// A unit of work that takes less than this is counted in thousands, to stay clear of the least noise.
const LEAST_UNIT_NS: f64 = 100_000.0;

/// Two profiles compared span by span, kernel by kernel and in total. It prints as a table, with what got slower
/// first.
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
    measures: [Measure; 2],
    /// What the caller chose to compare the time of, such as `tokens` or `1000 tokens`.
    unit: Option<String>,
    rows: Vec<DiffRow>,
    totals: Vec<DiffRow>,
    caveats: Vec<String>,
}

impl Diff {
    /// Compares one kind of time, or by default the best that the two have. That is kernel time on one side and
    /// GPU time on the other when a trace from torch.profiler meets a recording, and the table then says so.
    ///
    /// It fails if a profile has none of that kind of time.
    pub fn new(before: &Profile, after: &Profile, by: GroupBy, measure: Option<Measure>) -> Result<Self> {
        let (trees, name) = ([before, after].map(Tree::new), steps::shared_name(&[before, after]));
        let sides = trees.each_ref().map(|tree| Side { steps: Steps::named(tree, name), units: None });
        Self::compare(&sides, &by, measure, None)
    }

    /// Like [`new`](Self::new), with every time divided by the work done, so that runs of different lengths or
    /// batch sizes compare.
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
        let amount = |entry: &Entry| {
            entry.field(unit).and_then(Value::as_f64).filter(|amount| amount.is_finite() && *amount > 0.0)
        };
        let both_have =
            |test: &dyn Fn(&Entry) -> bool| profiles.iter().all(|profile| profile.entries.iter().any(test));
        let is_span = both_have(&|entry| entry.name() == unit);
        // A field named `step` numbers the steps, and is no amount of work.
        let is_field = !is_span && unit != "step" && both_have(&|entry| amount(entry).is_some());
        let step_name = steps::shared_name(&profiles).filter(|_| unit == "step");
        if !is_span && !is_field && step_name.is_none() {
            return Err(Error::invalid_input(format!(
                "the profiles do not both have a span named {unit:?}, or a field of that name with a number above 0"
            )));
        }
        let mut sides = trees.each_ref().map(|tree| {
            let steps = match (is_span, is_field) {
                (true, _) => Steps::new(tree, |entry| entry.name() == unit),
                (_, true) => Steps::new(tree, |entry| amount(entry).is_some()),
                _ => Steps::named(tree, step_name),
            };
            let units = steps.iter().map(|step| amount(step).filter(|_| is_field).unwrap_or(1.0)).collect();
            Side { steps, units: Some(units) }
        });

        let mut unit = Printable(unit).to_string();
        let time_ns: f64 = sides[0].steps.iter().map(|step| steps::length_ns(step) as f64).sum();
        let unit_ns = time_ns / sides[0].units.iter().flatten().sum::<f64>();
        if is_field && (f64::MIN_POSITIVE..LEAST_UNIT_NS).contains(&unit_ns) {
            let thousands = (LEAST_UNIT_NS / unit_ns).log(1000.0).ceil();
            for units in sides.iter_mut().flat_map(|side| side.units.iter_mut().flatten()) {
                *units /= 1000f64.powf(thousands);
            }
            unit = format!("{} {unit}", 1000f64.powf(thousands));
        }
        Self::compare(&sides, &by, measure, Some(unit))
    }

    fn compare(
        sides: &[Side<'_>; 2],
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
        let mut diff = Self { measures, unit, rows: Vec::new(), totals: Vec::new(), caveats: Vec::new() };
        for ((side, profile), own) in ["first", "second"].into_iter().zip(profiles).zip(measures) {
            if !profile.has(own) {
                return Err(Error::invalid_input(format!("the {side} profile has no {own} to compare")));
            }
            if measure.is_none() && own == Measure::Host && profile.main_measure() != Measure::Host {
                diff.caveats.push(format!(
                    "Only the {side} profile has times from a GPU, so those are not compared."
                ));
            }
            diff.caveats
                .extend(profile.caveats().iter().map(|caveat| format!("In the {side} profile: {caveat}")));
        }

        let has_kernels = measures[0] != Measure::Host && both_have(Measure::Kernel);
        let kernel_ns = has_kernels.then(|| sides[0].total(Measure::Kernel).all_ns);
        let [mut before, after] = [0, 1].map(|side| sides[side].spans(by, measures[side]));
        if sides[0].steps.entries.is_empty() {
            // Without steps, a sum that is one call on both sides is shown as a call.
            let is_one_call = |row: &Samples| row.steps.len() == row.calls.len();
            for (name, row) in before.iter_mut().filter(|(_, row)| is_one_call(row)) {
                if after.get(name).is_some_and(is_one_call) {
                    row.steps.clear();
                }
            }
        }
        diff.add_rows(Kind::Span, [before, after], kernel_ns.filter(|_| measures[0] == Measure::Kernel));
        if measures.contains(&Measure::Gpu) {
            diff.add_total("(all GPU time)", sides, measures);
        }
        if has_kernels {
            diff.add_rows(Kind::Kernel, sides.each_ref().map(Side::kernels), kernel_ns);
            diff.add_total("(all kernel time)", sides, [Measure::Kernel; 2]);
        }
        diff.rows.sort_by_key(|row| (row.change(), Reverse(row.size())));
        Ok(diff)
    }

    /// `kernel_ns` is all the kernel time of the first profile, if that is what the rows have.
    fn add_rows(
        &mut self,
        kind: Kind,
        [before, after]: [HashMap<String, Samples>; 2],
        kernel_ns: Option<u64>,
    ) {
        for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            let (before, after) = (before.get(name), after.get(name));
            let mut row = match self.unit {
                Some(_) => DiffRow::per_unit(name, before, after),
                None => DiffRow::new(name, before, after),
            };
            let own_ns = |side: &Samples| side.calls.iter().map(|call| call.total_ns as f64).sum::<f64>();
            row.kernel_share = before.zip(kernel_ns).map(|(before, all_ns)| own_ns(before) / all_ns as f64);
            row.kind = kind;
            self.rows.push(row);
        }
    }

    fn add_total(&mut self, name: &str, sides: &[Side<'_>; 2], measures: [Measure; 2]) {
        let totals = [0, 1].map(|side| sides[side].total(measures[side]));
        let [before, after] = &totals;
        if totals.iter().any(|total| total.units == 0.0) {
            self.totals.push(DiffRow::total(name, false, totals.map(|total| (total.all_ns as f64, &[][..]))));
            self.caveats.push(format!(
                "The profiles share no step, so {name} is that of each whole run. If their lengths differ, give a \
                 unit of work (--per)."
            ));
            return;
        }
        // Start-up work, divided by more steps in one run than in the other, would look like a change.
        let outside_ns = |total: &Total| total.all_ns - total.in_steps_ns;
        let steps_only = before.units != after.units
            && (self.unit.is_some() || totals.iter().all(|total| total.in_steps_ns >= outside_ns(total)));
        if steps_only && totals.iter().any(|total| outside_ns(total) > 0) {
            let [before, after] = totals.each_ref().map(|total| format_ns(outside_ns(total)));
            self.caveats.push(format!(
                "The runs differ in length, so {name} leaves out what ran outside the steps: {before} and {after}."
            ));
        }
        if self.totals.is_empty() {
            let [first, second] = totals.each_ref().map(|total| total.each_ns.len() as u64);
            let step = Printable(sides[0].steps.entry(0).name());
            self.caveats
                .insert(0, format!("Totals are means over {first} and {} of {step}.", count(second, "step")));
        }
        let mean_ns =
            |total: &Total| (if steps_only { total.in_steps_ns } else { total.all_ns }) as f64 / total.units;
        self.totals.push(DiffRow::total(
            name,
            true,
            totals.each_ref().map(|total| (mean_ns(total), &*total.each_ns)),
        ));
    }

    /// The spans and kernels, by their [`Change`]. Those whose self time changed come first, then the largest
    /// difference.
    pub fn rows(&self) -> &[DiffRow] {
        &self.rows
    }

    /// All the GPU time, and all the kernel time, as far as the profiles have them: for a step or unit if they
    /// share one, or else for the whole run.
    pub fn totals(&self) -> &[DiffRow] {
        &self.totals
    }

    /// The rows that are slower by more than their noise and more than `percent`, and then the
    /// [totals](Self::totals) that are slower by more than `percent`.
    ///
    /// Noise excuses a total only if it changed by less than 2%. A row of kernel time that adds less than 0.5% to
    /// all of it is listed only if it has doubled.
    ///
    /// It fails if nothing is slower and no row could be judged, so that a check of two unrelated or tiny profiles
    /// does not pass.
    pub fn slower_than(&self, percent: f64) -> Result<Vec<&DiffRow>> {
        if !(0.0..f64::INFINITY).contains(&percent) {
            return Err(Error::invalid_input(format!(
                "the threshold has to be 0 or more percent, not {percent}"
            )));
        }
        let slower: Vec<_> =
            self.rows.iter().chain(&self.totals).filter(|row| row.is_slower_than(percent)).collect();
        let is_judged =
            |row: &DiffRow| matches!(row.change(), Change::Slower | Change::Faster | Change::Same);
        let has_unit_total = self.unit.is_some() && !self.totals.is_empty();
        if slower.is_empty() && !has_unit_total && !self.rows.iter().any(is_judged) {
            return Err(Error::invalid_input(format!(
                "nothing could be compared: no span or kernel has {MIN_SAMPLES} or more steady times in both profiles"
            )));
        }
        Ok(slower)
    }
}
