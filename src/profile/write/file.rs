//! Writes a file whole or not at all.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::error::{Error, Result};
use crate::profile::Process;

const BUFFER_BYTES: usize = 256 * 1024;

impl Process {
    /// The file that an export to `pattern` writes: `%p` becomes the process id, `%h` the host's name,
    /// `%r` the rank (0 without one) and `%%` a percent sign. Anything else stays as it is.
    pub fn expand_path(&self, pattern: impl AsRef<Path>) -> PathBuf {
        let Some(pattern) = pattern.as_ref().to_str() else { return pattern.as_ref().to_owned() };
        // A loaded profile's host name must not lead to another folder.
        let safe = |c: char| if c.is_alphanumeric() || "-._".contains(c) { c } else { '_' };
        let host = self.host().filter(|host| host.contains(char::is_alphanumeric)).unwrap_or("unknown");
        let mut path = String::new();
        let mut rest = pattern;
        while let Some((before, after)) = rest.split_once('%') {
            let (value, used) = match after.as_bytes().first() {
                Some(b'p') => (self.pid.unwrap_or(0).to_string(), 1),
                Some(b'h') => (host.chars().map(safe).collect(), 1),
                Some(b'r') => (self.rank.unwrap_or(0).to_string(), 1),
                next => ("%".to_owned(), usize::from(next == Some(&b'%'))),
            };
            path.extend([before, &value]);
            rest = &after[used..];
        }
        (path + rest).into()
    }
}

/// Streams `content` to a file beside `path` and renames it. A path that ends in `.gz` is compressed.
pub(crate) fn write_whole(path: &Path, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let gzip = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    replace(path, |file| {
        if !gzip {
            return buffered(file, content);
        }
        let mut encoder = GzEncoder::new(file, Compression::fast());
        buffered(&mut encoder, content)?;
        encoder.try_finish()
    })
    .map_err(|error| Error::io(format_args!("cannot write {}", path.display()), error))
}

fn buffered(out: impl Write, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, out);
    content(&mut out)?;
    out.flush()
}

fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let existing = fs::metadata(path).ok();
    // A rename would put a plain file in the place of a device or a pipe.
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return fill(&File::options().write(true).open(path)?);
    }
    // A symbolic link goes on pointing at the new content.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let name = OsString::from(format!(".tracing-cuda-{}-{:016x}.tmp", std::process::id(), fastrand::u64(..)));
    let temporary = path.with_file_name(name);
    let file = File::create_new(&temporary)?;
    if let Some(existing) = existing {
        // Some file systems have no permissions, which is no reason to lose a profile.
        let _ = file.set_permissions(existing.permissions());
    }
    let written = fill(&file).and_then(|()| file.sync_all());
    drop(file);
    written.and_then(|()| fs::rename(&temporary, &path)).inspect_err(|_| {
        // The error that matters is the first one.
        let _ = fs::remove_file(&temporary);
    })
}
