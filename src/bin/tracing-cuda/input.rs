//! Reads profiles, with a progress bar for long files.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing_cuda::Profile;

use crate::Result;
use crate::args::Choice;

/// Smaller files are read before a bar could be.
const LONG_FILE_BYTES: u64 = 8 << 20;

pub fn all(path: &Path) -> Result<Vec<Profile>> {
    if path == Path::new("-") {
        return Ok(Profile::read_all(io::stdin().lock(), "standard input")?);
    }
    if let Some(url) =
        path.to_str().filter(|path| path.starts_with("http://") || path.starts_with("https://"))
    {
        return Ok(Profile::read_all(crate::remote::profile(url)?, url)?);
    }
    let file = File::open(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let bytes = file.metadata().map_or(0, |metadata| metadata.len());
    Ok(Profile::read_all(with_progress(file, bytes, path)?, path.display())?)
}

pub fn one(path: &Path, choice: &Choice) -> Result<Profile> {
    let mut profiles = all(path)?;
    match choice.process {
        _ if profiles.len() == 1 && choice.process.is_none_or(|n| n == 0) => Ok(profiles.remove(0)),
        Some(n) if n < profiles.len() => Ok(profiles.remove(n)),
        _ => {
            let list: Vec<_> = profiles
                .iter()
                .zip(0..)
                .map(|(profile, n)| format!("\n  {n}: {}", profile.process()))
                .collect();
            Err(format!("choose a profile of {} with --process N:{}", path.display(), list.concat()).into())
        }
    }
}

/// Refuses to write over one of the `inputs`.
pub fn protect<'a>(inputs: impl IntoIterator<Item = &'a Path>, output: &Path) -> Result<()> {
    let Ok(target) = fs::canonicalize(output) else { return Ok(()) };
    match inputs.into_iter().any(|input| fs::canonicalize(input).is_ok_and(|input| input == target)) {
        true => Err(format!("{} is also an input: choose another output", output.display()).into()),
        false => Ok(()),
    }
}

/// The bar is drawn only on a terminal.
fn with_progress(file: File, bytes: u64, path: &Path) -> Result<impl Read> {
    let bar = if bytes < LONG_FILE_BYTES { ProgressBar::hidden() } else { ProgressBar::new(bytes) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar =
        bar.with_style(style).with_message(path.display().to_string()).with_finish(ProgressFinish::AndClear);
    Ok(bar.wrap_read(file))
}
