//! Messages on standard error.

use std::fmt;
use std::io::Write;

/// Prints a warning. This is for the start and the end of a program, when there may be no subscriber to log to.
pub(crate) fn warn(message: impl fmt::Display) {
    // `eprintln` would panic if standard error were closed.
    let _ = writeln!(std::io::stderr(), "tracing-cuda: {message}");
}
