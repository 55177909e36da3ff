//! `tracing-cuda flame`: a flame graph, or the folded stacks for one.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};

use super::console::{CliResult, print, warn_of_caveats};
use super::input::{self, ProcessChoice};
use super::options::{TimeArg, file, measure};
use crate::profile::Reader;

#[derive(Args)]
pub(super) struct FlameArgs {
    /// A profile or trace
    file: PathBuf,
    /// The SVG file to write. Without it, folded stacks are printed
    #[arg(long, short, value_name = "SVG", value_parser = PathBufValueParser::new().try_map(picture))]
    output: Option<PathBuf>,
    /// What widths stand for [default: the first that the profile has of gpu, kernel and host]
    #[arg(long)]
    time: Option<TimeArg>,
    #[command(flatten)]
    choice: ProcessChoice,
}

fn picture(path: PathBuf) -> Result<PathBuf, &'static str> {
    let is = |other: &str| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(other));
    match ["png", "jpg", "jpeg", "pdf"].into_iter().any(is) {
        true => Err("a flame graph is written as SVG: end the name in .svg"),
        false => file(path),
    }
}

pub(super) fn run(reader: Reader, args: FlameArgs) -> CliResult<ExitCode> {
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
