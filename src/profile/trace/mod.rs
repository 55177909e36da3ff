//! Chrome traces: a timeline for Perfetto, and the saved form of a profile.

mod event;
mod import;
mod input;
mod lanes;
mod link;
mod read;
mod restore;
mod saved;
mod skim;
mod write;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

pub(crate) use write::write;

use super::{Profile, write_whole};
use crate::{Error, ErrorKind, Result};

impl Profile {
    /// Saves the profile as a timeline for Perfetto. [`Profile::load`] reads it back with nothing lost.
    ///
    /// The file appears whole or not at all. A path that ends in `.gz` is compressed, and `%p`, `%h` and `%r`
    /// in it stand for the process id, host and rank (see [`Process::expand_path`](super::Process::expand_path)).
    pub fn export_chrome_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        write_whole(&self.process.expand_path(path), |out| write(&[self], out))
    }

    /// Writes what [`Profile::export_chrome_trace`] saves, uncompressed.
    pub fn write_chrome_trace(&self, out: impl Write) -> io::Result<()> {
        let mut out = io::BufWriter::new(out);
        write(&[self], &mut out)?;
        out.flush()
    }

    /// Reads a saved profile, a trace from torch.profiler, or any other Chrome trace in JSON, gzipped or not.
    ///
    /// A file that is cut short gives what it has, with a warning among its [caveats](Profile::caveats).
    /// A merged file is an error: use [`Profile::read_all`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display();
        let file = File::open(&path).map_err(|error| Error::io(format_args!("cannot read {name}"), error))?;
        let [profile] = Self::read_all(file, &name)?.try_into().map_err(|all: Vec<_>| {
            Error::new(ErrorKind::InvalidData, format!("{name} holds {} merged profiles, not one", all.len()))
        })?;
        Ok(profile)
    }

    /// Reads what [`Profile::load`] reads, or a merged trace, which gives a profile for each process.
    /// There is always at least one. Errors and warnings call the source `name`.
    pub fn read_all(source: impl Read, name: impl Display) -> Result<Vec<Self>> {
        read::read(source, &name)
    }
}
