//! `tracing-cuda slow`: the slow steps of a running process.

use std::process::ExitCode;

use clap::Args;

use super::console::{CliResult, print};
use super::remote;
use crate::profile::text::escape::Printable;

#[derive(Args)]
pub(super) struct SlowArgs {
    /// Where the process listens: PORT, HOST:PORT or a URL
    address: String,
}

pub(super) fn run(args: SlowArgs) -> CliResult<ExitCode> {
    let text = remote::text(&remote::url(&args.address, "/slow")?)?;
    // The layer escapes its answer, but any other program may be listening at the address.
    print(|out| text.lines().try_for_each(|line| writeln!(out, "{}", Printable(line))))?;
    Ok(ExitCode::SUCCESS)
}
