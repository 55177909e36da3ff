//! `tracing-cuda summary`: why a run is slow, on one screen.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::console::{CliResult, print};
use super::input::{self, ProcessChoice};
use crate::profile::{Ranks, Reader};

#[derive(Args)]
pub(super) struct SummaryArgs {
    /// A profile or trace, or one for each rank of a job
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How to write the summary
    #[arg(long, default_value = "text")]
    format: SummaryFormat,
    #[command(flatten)]
    choice: ProcessChoice,
}

#[derive(Clone, Copy, ValueEnum)]
enum SummaryFormat {
    Text,
    Json,
}

pub(super) fn run(reader: Reader, args: SummaryArgs) -> CliResult<ExitCode> {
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
