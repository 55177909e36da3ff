//! Reads profiles, with a progress bar for long files.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::console::CliResult;
use super::remote;
use crate::profile::{Profile, Reader};

/// Smaller files are read before a bar could be.
const LONG_FILE_BYTES: u64 = 8 << 20;

#[derive(Args)]
pub(super) struct ProcessChoice {
    /// Which profile of a merged file to use, counting from 0 in the order of rank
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
    if path == Path::new("-") {
        return Ok(reader.read(io::stdin().lock(), "standard input")?);
    }
    if let Some(url) =
        path.to_str().filter(|path| path.starts_with("http://") || path.starts_with("https://"))
    {
        return Ok(reader.read(remote::profile(url)?, url)?);
    }
    let file = reader.open(path)?;
    let bytes = file.metadata().map_or(0, |metadata| metadata.len());
    Ok(reader.read(with_progress(file, bytes, path)?, path.display())?)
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
fn with_progress(file: File, bytes: u64, path: &Path) -> CliResult<impl Read> {
    let bar = if bytes < LONG_FILE_BYTES { ProgressBar::hidden() } else { ProgressBar::new(bytes) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar =
        bar.with_style(style).with_message(path.display().to_string()).with_finish(ProgressFinish::AndClear);
    Ok(bar.wrap_read(file))
}
