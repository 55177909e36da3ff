//! Reads profiles, with a progress bar for long files.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::console::CliResult;
use super::{nsight, remote};
use crate::profile::{Profile, Reader, SQLITE_MAGIC};

/// A smaller file is read before anyone could see a progress bar.
const LONG_FILE_BYTES: u64 = 8 << 20;
/// This much of a file tells its format, even if it is gzipped.
const HEAD_BYTES: u64 = 4096;

#[derive(Args)]
pub(super) struct ProcessChoice {
    /// Which profile of a file with several to use, counting from 0 in the order of rank
    #[arg(long, value_name = "N")]
    pub(super) process: Option<usize>,
}

pub(super) fn all(reader: Reader, paths: &[PathBuf]) -> CliResult<Vec<Profile>> {
    let mut profiles = Vec::new();
    for path in paths {
        profiles.extend(read(reader, path)?);
    }
    Ok(profiles)
}

pub(super) fn one(reader: Reader, path: &Path, choice: &ProcessChoice) -> CliResult<Profile> {
    choose(read(reader, path)?, path.display(), choice)
}

pub(super) fn choose(
    mut profiles: Vec<Profile>,
    source: impl Display,
    choice: &ProcessChoice,
) -> CliResult<Profile> {
    profiles.sort_by_key(|profile| (profile.process().rank().is_none(), profile.process().rank()));
    match choice.process {
        None if profiles.len() == 1 => Ok(profiles.remove(0)),
        Some(n) if n < profiles.len() => Ok(profiles.remove(n)),
        _ => {
            let line = |(n, profile): (usize, &Profile)| {
                let content = if profile.entries().is_empty() { ", with no spans" } else { "" };
                format!("\n  {n}: {}{content}", profile.process())
            };
            let list: String = profiles.iter().enumerate().map(line).collect();
            Err(format!("choose a profile of {source} with --process N:{list}").into())
        }
    }
}

fn read(reader: Reader, path: &Path) -> CliResult<Vec<Profile>> {
    let url = path.to_str().filter(|path| path.starts_with("http://") || path.starts_with("https://"));
    let (mut name, mut is_plain_file) = (path.display().to_string(), false);
    let mut source: Box<dyn Read> = if path == Path::new("-") {
        name = "standard input".to_owned();
        Box::new(io::stdin().lock())
    } else if let Some(url) = url {
        Box::new(remote::profile(url)?)
    } else {
        let file = reader.open(path)?;
        let metadata = file.metadata()?;
        is_plain_file = metadata.is_file();
        Box::new(with_progress(file, metadata.len(), path)?)
    };
    let mut head = Vec::new();
    match source.by_ref().take(HEAD_BYTES).read_to_end(&mut head) {
        // The reader makes what it can of a download that broke off.
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
            return Err(format!("cannot read {name}: {error}").into());
        }
        _ => {}
    }
    if is_plain_file && head.starts_with(SQLITE_MAGIC) {
        Ok(reader.read_nsight(path, &name)?)
    } else if nsight::is_database(&head) {
        nsight::read_stream(reader, head.chain(source), &name)
    } else if is_plain_file && nsight::is_report(&head, path) {
        drop(source);
        nsight::read_report(reader, path, &name)
    } else {
        Ok(reader.read(head.chain(source), &name)?)
    }
}

/// Refuses to write over one of the `inputs`.
pub(super) fn protect<'a>(inputs: impl IntoIterator<Item = &'a Path>, output: &Path) -> CliResult<()> {
    let Ok(target) = fs::canonicalize(output) else { return Ok(()) };
    match inputs.into_iter().any(|input| fs::canonicalize(input).is_ok_and(|input| input == target)) {
        true => Err(format!("{} is also an input: choose another output", output.display()).into()),
        false => Ok(()),
    }
}

/// The bar is drawn only on a terminal.
fn with_progress(file: File, bytes: u64, path: &Path) -> CliResult<impl Read + use<>> {
    let bar = if bytes < LONG_FILE_BYTES { ProgressBar::hidden() } else { ProgressBar::new(bytes) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar =
        bar.with_style(style).with_message(path.display().to_string()).with_finish(ProgressFinish::AndClear);
    Ok(bar.wrap_read(file))
}
