//! Runs one part of `doctor` in a child process, with a deadline.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

const POLL: Duration = Duration::from_millis(20);
/// How many of its last lines on standard error describe a child that crashed.
const LAST_LINES: usize = 4;

/// Starts this program again with `arguments`. The child prints a `Result<T, String>` as its last line, in JSON.
/// `on_poll` is called again and again until the child has ended.
pub(super) fn ask<T: DeserializeOwned>(
    arguments: &[String],
    deadline: Duration,
    on_poll: impl Fn(),
) -> Result<T, String> {
    let (status, output, errors) =
        run(arguments, deadline, on_poll).map_err(|error| format!("cannot run a child process: {error}"))?;
    let Some(status) = status else {
        return Err(format!("it did not end within {} s (--timeout), and was killed", deadline.as_secs()));
    };
    // A crash at exit counts too, since it would also hit the user's program.
    if !status.success() {
        let lines: Vec<_> = errors.lines().collect();
        let last_lines = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
        return Err(format!("it crashed ({status})\n{last_lines}").trim_end().to_owned());
    }
    let answer = output.lines().last().unwrap_or_default();
    serde_json::from_str(answer).map_err(|error| format!("its answer cannot be read: {error}"))?
}

/// The child's exit status, unless it had to be killed, and what it wrote to standard output and standard error.
fn run(
    arguments: &[String],
    deadline: Duration,
    on_poll: impl Fn(),
) -> io::Result<(Option<ExitStatus>, String, String)> {
    // Unlike a pipe, a file never blocks the child that writes to it.
    let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = Command::new(std::env::current_exe()?)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(errors.try_clone()?)
        .spawn()?;
    let began = Instant::now();
    let mut status = None;
    while status.is_none() && began.elapsed() < deadline {
        on_poll();
        std::thread::sleep(POLL);
        status = child.try_wait()?;
    }
    if status.is_none() {
        // There is no wait after this, because a process that is stuck in the driver may never end.
        child.kill()?;
    }
    Ok((status, read(output)?, read(errors)?))
}

fn read(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
