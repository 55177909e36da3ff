//! `tracing-cuda merge`: the ranks of a job side by side.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};

use super::console::{CliResult, print};
use super::input;
use super::options::file;
use crate::profile::{Ranks, Reader};

#[derive(Args)]
pub(super) struct MergeArgs {
    /// A profile or trace for each rank
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Write one timeline of all ranks, for Perfetto
    #[arg(long, short, value_name = "JSON", value_parser = PathBufValueParser::new().try_map(file))]
    output: Option<PathBuf>,
    /// Make the steps end together, if the machines' clocks disagree
    #[arg(long)]
    align: bool,
}

pub(super) fn run(reader: Reader, args: MergeArgs) -> CliResult<ExitCode> {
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
