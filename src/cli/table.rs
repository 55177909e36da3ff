//! `tracing-cuda table`: every span and kernel with its times.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::console::{CliResult, print, warn_of_caveats};
use super::input::{self, ProcessChoice};
use super::options::{Grouping, TimeArg, measure, require_field};
use crate::profile::{GroupBy, Measure, Order, Reader};

#[derive(Args)]
pub(super) struct TableArgs {
    /// A profile or trace
    file: PathBuf,
    #[command(flatten)]
    grouping: Grouping,
    /// The order of the rows [default: self, or total in a tree]
    #[arg(long)]
    sort: Option<SortArg>,
    /// The time to sort by [default: the first that the profile has of gpu, kernel and host]
    #[arg(long)]
    time: Option<TimeArg>,
    /// The most rows [default: 100 as text, all as CSV or JSON]
    #[arg(long, short = 'n', value_name = "ROWS")]
    limit: Option<usize>,
    /// How to write the rows
    #[arg(long, default_value = "text")]
    format: TableFormat,
    #[command(flatten)]
    choice: ProcessChoice,
}

#[derive(Clone, Copy, ValueEnum)]
enum SortArg {
    #[value(name = "self")]
    Own,
    Total,
    Mean,
    P99,
    Calls,
    FirstSeen,
}

impl SortArg {
    fn order(self, measure: Measure) -> Order {
        match self {
            Self::Own => Order::SelfTime(measure),
            Self::Total => Order::TotalTime(measure),
            Self::Mean => Order::Mean(measure),
            Self::P99 => Order::P99(measure),
            Self::Calls => Order::Calls,
            Self::FirstSeen => Order::FirstSeen,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum TableFormat {
    Text,
    Csv,
    Json,
}

pub(super) fn run(reader: Reader, args: TableArgs) -> CliResult<ExitCode> {
    let profile = input::one(reader, &args.file, &args.choice)?;
    let by = args.grouping.by;
    require_field(&[&profile], &by)?;
    let sort = args.sort.unwrap_or(if by == GroupBy::Path { SortArg::Total } else { SortArg::Own });
    let mut report = profile.report(by).sort(sort.order(measure(&profile, args.time)?));
    if let Some(rows) = args.limit {
        report = report.limit(rows);
    }
    match args.format {
        TableFormat::Text => print(|out| write!(out, "{report}"))?,
        TableFormat::Json => print(|out| report.write_json(out))?,
        TableFormat::Csv => {
            warn_of_caveats(&profile);
            print(|out| report.write_csv(out))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
