//! Brings the files of Nsight Systems into the form that SQLite needs: a plain file on a disk.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use flate2::read::GzDecoder;
use indicatif::ProgressBar;

use super::console::CliResult;
use crate::profile::text::escape::printable;
use crate::profile::{NSYS_REPORT_MAGIC, Profile, Reader, SQLITE_MAGIC};

/// Whether a file that begins with `head` is an SQLite database, gzipped or not.
pub(super) fn is_database(head: &[u8]) -> bool {
    let mut unpacked = [0; SQLITE_MAGIC.len()];
    head.starts_with(SQLITE_MAGIC)
        || GzDecoder::new(head).read_exact(&mut unpacked).is_ok() && unpacked == SQLITE_MAGIC
}

/// Whether this is a report that `nsys profile` wrote.
pub(super) fn is_report(head: &[u8], path: &Path) -> bool {
    head.starts_with(NSYS_REPORT_MAGIC) || path.extension().is_some_and(|extension| extension == "nsys-rep")
}

/// An export holds the recorded program's environment, so a copy goes where only this user can read it.
fn private_folder() -> io::Result<tempfile::TempDir> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    builder.prefix("tracing-cuda-").tempdir()
}

/// Reads an export that is gzipped or comes through a pipe, by way of a temporary file.
pub(super) fn read_stream(reader: Reader, source: impl Read, name: &str) -> CliResult<Vec<Profile>> {
    let folder = private_folder()?;
    let export = folder.path().join("export.sqlite");
    reader.unpack(source, &mut File::create(&export)?, name)?;
    Ok(reader.read_nsight(&export, name)?)
}

/// Has `nsys` export a report to a temporary file, and reads that.
pub(super) fn read_report(reader: Reader, report: &Path, name: &str) -> CliResult<Vec<Profile>> {
    let folder = private_folder()?;
    let export = folder.path().join("export.sqlite");
    let spinner = ProgressBar::new_spinner().with_message(format!("nsys is exporting {name}"));
    spinner.enable_steady_tick(Duration::from_millis(200));
    let mut nsys = Command::new("nsys");
    nsys.args(["export", "--type", "sqlite", "--output"]).arg(&export).arg(std::path::absolute(report)?);
    let outcome = nsys.stdin(Stdio::null()).output();
    spinner.finish_and_clear();
    match outcome {
        Ok(output) if output.status.success() && export.exists() => Ok(reader.read_nsight(&export, name)?),
        Ok(output) => {
            let said = [output.stdout, output.stderr].concat();
            let said = String::from_utf8_lossy(&said);
            let mut lines: Vec<_> =
                said.lines().rev().filter(|line| !line.trim().is_empty()).take(3).collect();
            lines.reverse();
            Err(format!(
                "`nsys export` failed on {name} ({}): {}",
                output.status,
                printable(&lines.join(" "))
            )
            .into())
        }
        Err(error) => {
            let why =
                if error.kind() == io::ErrorKind::NotFound { "is not on the path" } else { "cannot be run" };
            Err(format!(
                "{name} is a report of Nsight Systems, and `nsys` {why}. Run `nsys export --type sqlite {name}` where \
                 it is installed, and give this command the `.sqlite` file"
            )
            .into())
        }
    }
}
