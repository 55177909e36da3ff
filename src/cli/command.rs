//! The command line: the list of commands, and the options that all of them take.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use super::console::{ERROR, warn};
use super::{diff, doctor, flame, memory, merge, slow, summary, table, top};
use crate::profile::Reader;

/// Reports on profiles saved by tracing-cuda, recordings of Nsight Systems, and traces from torch.profiler
/// and other tools.
///
/// Files may be gzipped, and `-` is standard input. A URL such as
/// http://localhost:9400/profile?seconds=2 records a running process. The exit code is 0 on success, 1 when
/// `diff --fail-above` finds something slower, and 2 on an error.
#[derive(Parser)]
#[command(name = "tracing-cuda", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The most that a file may unpack to, such as 40G [default: 16G, and 200 times its packed size]
    #[arg(long, global = true, value_name = "SIZE", value_parser = size, help_heading = "Reading")]
    max_size: Option<u64>,
}

#[derive(Subcommand)]
enum Command {
    /// Check the layer on this machine's GPU, in about 20 seconds
    ///
    /// It runs kernels of known length, and compares the layer's readings with the truth. The exit code is 0 if
    /// no check fails, 1 if one does, and 2 if the checks cannot run.
    Doctor(doctor::DoctorArgs),
    /// Say on one screen why a run is slow, and what to try
    Summary(summary::SummaryArgs),
    /// Print every span and kernel with its times
    Table(table::TableArgs),
    /// Draw a flame graph, or write a pprof profile
    Flame(flame::FlameArgs),
    /// Show what got slower
    Diff(diff::DiffArgs),
    /// Line up the ranks of a job, and name the straggler
    Merge(merge::MergeArgs),
    /// Watch the spans of a running process
    Top(top::TopArgs),
    /// List the slow steps of a running process, and what made each slow
    Slow(slow::SlowArgs),
    /// Show what holds the GPU memory of a running process
    Memory(memory::MemoryArgs),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Cli { command, max_size } = Cli::parse();
    let reader = max_size.map_or_else(Reader::new, |bytes| Reader::new().max_size(bytes));
    let outcome = match command {
        Command::Doctor(args) => doctor::run(args),
        Command::Summary(args) => summary::run(reader, args),
        Command::Table(args) => table::run(reader, args),
        Command::Flame(args) => flame::run(reader, args),
        Command::Diff(args) => diff::run(reader, args),
        Command::Merge(args) => merge::run(reader, args),
        Command::Top(args) => top::run(args),
        Command::Slow(args) => slow::run(args),
        Command::Memory(args) => memory::run(args),
    };
    outcome.unwrap_or_else(|error| {
        warn(format_args!("error: {error}"));
        ExitCode::from(ERROR)
    })
}

/// Bytes, or a number of K, M, G or T in powers of 1,024. `40GiB` and `40gb` are the same as `40G`.
fn size(text: &str) -> Result<u64, &'static str> {
    const HELP: &str = "use a number of bytes, or one with K, M, G or T, such as 40G";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(&unit);
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == unit).ok_or(HELP)?;
    let number = number.trim().parse().ok().filter(|&number: &f64| number > 0.0).ok_or(HELP)?;
    Ok((number * 1024f64.powi(power as i32)) as u64)
}
