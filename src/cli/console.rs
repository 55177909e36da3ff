//! What a command prints, and how it ends.

use std::fmt::Display;
use std::io::{self, Write};

use crate::profile::Profile;

pub(super) type CliResult<T> = Result<T, Box<dyn std::error::Error>>;

/// The exit code of a command that ran and found a fault, such as a slower step.
pub(super) const CHECK_FAILED: u8 = 1;
/// The exit code of a command that could not do its work. clap uses the same one for bad arguments.
pub(super) const ERROR: u8 = 2;

/// A reader that has seen enough, such as `head`, is no error.
pub(super) fn print(content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> CliResult<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match content(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to standard output: {error}").into())
        }
        _ => Ok(()),
    }
}

pub(super) fn warn_of_caveats(profile: &Profile) {
    for caveat in profile.caveats() {
        warn(caveat);
    }
}

pub(super) fn warn(message: impl Display) {
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "{message}");
}
