//! The `tracing-cuda` command: summaries, tables, flame graphs, comparisons and merges of saved profiles.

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
use tracing_cuda::profile::{Diff, GroupBy, Measure, Ranks, Reader};

use self::args::{Cli, Command, Format, Sort, SummaryFormat, Time};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SLOWER: u8 = 1;
/// As for clap's own errors.
const FAILED: u8 = 2;

fn main() -> ExitCode {
    let Cli { command, max_size } = Cli::parse();
    let reader = max_size.map_or_else(Reader::new, |bytes| Reader::new().max_size(bytes));
    let outcome = match command {
        Command::Summary(args) => summary(reader, args),
        Command::Table(args) => table(reader, args),
        Command::Flame(args) => flame(reader, args),
        Command::Diff(args) => diff(reader, args),
        Command::Merge(args) => merge(reader, args),
        Command::Top(args) => top::run(args),
    };
    outcome.unwrap_or_else(|error| {
        warn(format_args!("error: {error}"));
        ExitCode::from(FAILED)
    })
}

fn summary(reader: Reader, args: args::Summary) -> Result<ExitCode> {
    let profiles = input::all(reader, &args.files)?;
    let summary = match profiles.len() > 1 && args.choice.process.is_none() {
        true => Ranks::new(profiles).summary().ok_or("there is no profile")?,
        false => input::choose(profiles, "the input", &args.choice)?.summary(),
    };
    match args.format {
        SummaryFormat::Text => print(|out| write!(out, "{summary}"))?,
        SummaryFormat::Json => print(|out| summary.write_json(out))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn table(reader: Reader, args: args::Table) -> Result<ExitCode> {
    let profile = input::one(reader, &args.file, &args.choice)?;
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
            warn_of_caveats(&profile);
            print(|out| report.write_csv(out))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn flame(reader: Reader, args: args::Flame) -> Result<ExitCode> {
    let profile = input::one(reader, &args.file, &args.choice)?;
    let measure = measure(&profile, args.time)?;
    warn_of_caveats(&profile);
    match args.output {
        Some(output) => {
            input::protect([args.file.as_path()], &profile.process().expand_path(&output))?;
            profile.export_flame_graph(output, measure)?;
        }
        None => print(|out| profile.write_folded_stacks(out, measure))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn diff(reader: Reader, args: args::Diff) -> Result<ExitCode> {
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
    Ok(ExitCode::from(SLOWER))
}

fn merge(reader: Reader, args: args::Merge) -> Result<ExitCode> {
    if let Some(output) = &args.output {
        input::protect(args.files.iter().map(PathBuf::as_path), output)?;
    }
    let mut ranks = Ranks::new(input::all(reader, &args.files)?);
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

fn warn_of_caveats(profile: &Profile) {
    for caveat in profile.caveats() {
        warn(caveat);
    }
}

fn warn(message: impl Display) {
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "{message}");
}
