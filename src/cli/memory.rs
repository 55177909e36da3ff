//! `tracing-cuda memory`: what holds the GPU memory of a running process.

use std::process::ExitCode;

use super::console::{CliResult, print};
use super::remote;
use crate::profile::text::escape::Printable;

#[derive(clap::Args)]
pub struct MemoryArgs {
    /// Where the process listens (TRACING_CUDA_LISTEN): PORT, HOST:PORT or a URL
    address: String,
    /// JSON has every span, and text only the largest
    #[arg(long, default_value = "text", value_parser = ["text", "json"])]
    format: String,
}

pub fn run(args: MemoryArgs) -> CliResult<ExitCode> {
    let separator = if args.address.contains('?') { '&' } else { '?' };
    let url = remote::url(&format!("{}{separator}format={}", args.address.trim(), args.format), "/memory")?;
    let report = remote::text(&url)?;
    print(|out| report.lines().try_for_each(|line| writeln!(out, "{}", Printable(line))))?;
    Ok(ExitCode::SUCCESS)
}
