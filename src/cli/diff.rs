//! `tracing-cuda diff`: what got slower between two profiles.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::console::{CHECK_FAILED, CliResult, print, warn};
use super::input::{self, ProcessChoice};
use super::options::{Grouping, TimeArg, require_field};
use crate::profile::text::escape::printable;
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
    /// Exit with 1 if the step, a total, or a span or kernel that matters is slower by more than this and its noise
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    fail_above: Option<f64>,
    /// Exit with 1 if the peak of GPU memory is higher by more than this
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    fail_memory_above: Option<f64>,
    /// List every span and kernel, and not only those that changed most
    #[arg(long)]
    all: bool,
    /// How to write the table
    #[arg(long, default_value = "text")]
    format: DiffFormat,
    #[command(flatten)]
    choice: ProcessChoice,
}

#[derive(Clone, Copy, ValueEnum)]
enum DiffFormat {
    Text,
    Markdown,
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
    let table: &dyn Display = match args.format {
        DiffFormat::Text => &diff,
        DiffFormat::Markdown => &diff.markdown(),
    };
    print(|out| if args.all { write!(out, "{table:#}") } else { write!(out, "{table}") })?;
    if let Some(allowed) = args.fail_memory_above {
        let percent =
            diff.peak_memory_percent().ok_or("the profiles do not both have a peak of GPU memory")?;
        if percent > allowed {
            warn(format_args!(
                "The peak of GPU memory is higher by {percent:.1}%, which is more than {allowed}%."
            ));
            return Ok(ExitCode::from(CHECK_FAILED));
        }
    }
    let Some(percent) = args.fail_above else { return Ok(ExitCode::SUCCESS) };
    // Falling back on host time would pass a run whose GPU timing broke.
    if args.time.is_none() && before.main_measure() != Measure::Host && after.main_measure() == Measure::Host
    {
        return Err("the second profile has no times from a GPU: use --time host to judge it anyway".into());
    }
    let slower = diff.slower_than(percent)?;
    if slower.is_empty() {
        if let Some(row) = diff.in_doubt(percent).next() {
            let name = printable(row.name().trim_matches(['(', ')']));
            warn(format_args!(
                "Passed, though {name} grew by more than {percent}%: that is within its noise. Record more steps to be sure."
            ));
        }
        return Ok(ExitCode::SUCCESS);
    }
    let totals = diff.step_lengths().iter().chain(diff.totals()).filter(|total| slower.contains(total));
    let mut parts: Vec<_> = totals.map(|total| printable(total.name().trim_matches(['(', ')']))).collect();
    if slower.len() > parts.len() {
        parts.push(format!("{} of {} rows", slower.len() - parts.len(), diff.rows().len()));
    }
    warn(format_args!("Slower by more than {percent}%: {}.", parts.join(", ")));
    Ok(ExitCode::from(CHECK_FAILED))
}
