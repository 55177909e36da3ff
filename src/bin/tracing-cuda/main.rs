//! The `tracing-cuda` command: tables, flame graphs, comparisons and merges of saved profiles.

mod args;
mod input;
mod remote;
mod top;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tracing_cuda::Profile;
use tracing_cuda::profile::{Diff, GroupBy, Measure, Ranks};

use self::args::{Cli, Command, Format, Sort, Time};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SLOWER: u8 = 1;
/// As for clap's own errors.
const FAILED: u8 = 2;

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Table(args) => table(args),
        Command::Flame(args) => flame(args),
        Command::Diff(args) => diff(args),
        Command::Merge(args) => merge(args),
        Command::Top(args) => top::run(args),
    };
    outcome.unwrap_or_else(|error| {
        warn(format_args!("error: {error}"));
        ExitCode::from(FAILED)
    })
}

fn table(args: args::Table) -> Result<ExitCode> {
    let profile = input::one(&args.file, &args.choice)?;
    let by = args.grouping.by;
    require_field(&[&profile], &by)?;
    let sort = args.sort.unwrap_or(if by == GroupBy::Path { Sort::Total } else { Sort::Own });
    let mut report = profile.report(by).sort(sort.order(measure(&profile, args.time)?));
    if let Some(rows) = args.limit {
        report = report.limit(rows);
    }
    match args.format {
        Format::Text => print(|out| write!(out, "{report}"))?,
        Format::Json => print(|out| report.write_json(out))?,
        Format::Csv => {
            profile.caveats().iter().for_each(warn);
            print(|out| report.write_csv(out))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn flame(args: args::Flame) -> Result<ExitCode> {
    let profile = input::one(&args.file, &args.choice)?;
    let measure = measure(&profile, args.time)?;
    profile.caveats().iter().for_each(warn);
    match args.output {
        Some(output) => {
            input::protect([args.file.as_path()], &profile.process().expand_path(&output))?;
            profile.export_flame_graph(output, measure)?;
        }
        None => print(|out| profile.write_folded_stacks(out, measure))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn diff(args: args::Diff) -> Result<ExitCode> {
    let (before, after) = (input::one(&args.before, &args.choice)?, input::one(&args.after, &args.choice)?);
    require_field(&[&before, &after], &args.grouping.by)?;
    let diff = Diff::new(&before, &after, args.grouping.by.clone(), args.time.map(Measure::from))?;
    print(|out| write!(out, "{diff}"))?;
    let Some(percent) = args.fail_above else { return Ok(ExitCode::SUCCESS) };
    // Falling back on host time would pass a run whose GPU timing broke.
    if args.time.is_none() && before.main_measure() != Measure::Host && after.main_measure() == Measure::Host
    {
        return Err("the second profile has no times from a GPU: use --time host to judge it anyway".into());
    }
    match diff.slower_than(percent)?.len() {
        0 => Ok(ExitCode::SUCCESS),
        rows => {
            warn(format_args!("Slower by more than {percent}%: {rows} of {} rows.", diff.rows().len()));
            Ok(ExitCode::from(SLOWER))
        }
    }
}

fn merge(args: args::Merge) -> Result<ExitCode> {
    if let Some(output) = &args.output {
        input::protect(args.files.iter().map(PathBuf::as_path), output)?;
    }
    let mut profiles = Vec::new();
    for file in &args.files {
        profiles.extend(input::all(file)?);
    }
    let mut ranks = Ranks::new(profiles);
    if args.align {
        ranks.align_steps()?;
    }
    if let Some(output) = args.output {
        ranks.export_chrome_trace(output)?;
    }
    print(|out| write!(out, "{ranks}"))?;
    Ok(ExitCode::SUCCESS)
}

fn measure(profile: &Profile, asked: Option<Time>) -> Result<Measure> {
    match asked.map(Measure::from) {
        Some(measure) if !profile.has(measure) => Err(format!("the profile has no {measure}").into()),
        asked => Ok(asked.unwrap_or_else(|| profile.main_measure())),
    }
}

/// A misspelt field would otherwise group by name, and say nothing.
fn require_field(profiles: &[&Profile], by: &GroupBy) -> Result<()> {
    let mut entries = profiles.iter().flat_map(|profile| profile.entries());
    match by {
        GroupBy::Field(name) if entries.all(|entry| entry.field(name).is_none()) => {
            Err(format!("no span has the field {name:?}").into())
        }
        _ => Ok(()),
    }
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match content(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to standard output: {error}").into())
        }
        _ => Ok(()),
    }
}

fn warn(message: impl Display) {
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "{message}");
}
