//! `tracing-cuda diff`: what got slower between two profiles.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::console::{CHECK_FAILED, CliResult, print, warn};
use super::input::{self, ProcessChoice};
use super::options::{Grouping, TimeArg, require_field};
use crate::profile::{Diff, Measure, Reader};

#[derive(Args)]
pub(super) struct DiffArgs {
    /// The baseline
    before: PathBuf,
    /// The profile to judge
    after: PathBuf,
    #[command(flatten)]
    grouping: Grouping,
    /// The time to compare [default: the best that both have]
    #[arg(long)]
    time: Option<TimeArg>,
    /// Compare the time for a unit of work: `step`, the name of a span, or a numeric field such as `tokens`
    #[arg(long, value_name = "UNIT")]
    per: Option<String>,
    /// Exit with 1 if all the GPU's time, or a span or kernel beyond its noise, is slower by more than this
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    fail_above: Option<f64>,
    #[command(flatten)]
    choice: ProcessChoice,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse().ok();
    percent
        .filter(|percent| (0.0..f64::INFINITY).contains(percent))
        .ok_or("use a number from 0 up, such as 5 or 2.5%")
}

pub(super) fn run(reader: Reader, args: DiffArgs) -> CliResult<ExitCode> {
    let (before, after) =
        (input::one(reader, &args.before, &args.choice)?, input::one(reader, &args.after, &args.choice)?);
    require_field(&[&before, &after], &args.grouping.by)?;
    let (by, measure) = (args.grouping.by, args.time.map(Measure::from));
    let diff = match &args.per {
        Some(unit) => Diff::per(&before, &after, by, measure, unit)?,
        None => Diff::new(&before, &after, by, measure)?,
    };
    print(|out| write!(out, "{diff}"))?;
    let Some(percent) = args.fail_above else { return Ok(ExitCode::SUCCESS) };
    // Falling back on host time would pass a run whose GPU timing broke.
    if args.time.is_none() && before.main_measure() != Measure::Host && after.main_measure() == Measure::Host
    {
        return Err("the second profile has no times from a GPU: use --time host to judge it anyway".into());
    }
    let slower = diff.slower_than(percent)?;
    if slower.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    let (totals, rows): (Vec<_>, Vec<_>) = slower.into_iter().partition(|row| diff.totals().contains(row));
    let mut parts: Vec<_> =
        totals.iter().map(|total| total.name().trim_matches(['(', ')']).to_owned()).collect();
    if !rows.is_empty() {
        parts.push(format!("{} of {} rows", rows.len(), diff.rows().len()));
    }
    warn(format_args!("Slower by more than {percent}%: {}.", parts.join(", ")));
    Ok(ExitCode::from(CHECK_FAILED))
}
