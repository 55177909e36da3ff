//! Opens a file and reads the profiles in it.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{chrome, source};
use crate::error::{Error, ErrorKind, Result};
use crate::profile::Profile;

impl Profile {
    /// Reads a saved profile, a trace from torch.profiler, or any other Chrome trace in JSON, gzipped or not.
    ///
    /// A file that is cut short gives what it has, with a warning among its [caveats](Profile::caveats).
    /// A merged file is an error: use [`Profile::read_all`]. So is one over the limits of a [`Reader`].
    ///
    /// From torch.profiler, `Input Dims` becomes the field `shapes`. As in PyTorch's table, `ProfilerStep#N` becomes
    /// `ProfilerStep*`, an operator whose only child has its name counts once, and Python frames are left out. Calls
    /// and times equal those of `key_averages()` to the nanosecond, with these exceptions:
    ///
    /// - PyTorch can give a kernel both to its operator and to its own `Activity Buffer Request`. Here each kernel
    ///   counts once.
    /// - The trace has each annotation on the GPU 2 ns longer than PyTorch's table does.
    /// - With `with_stack=True`, the self time of a `record_function` range or a step includes the Python frames in
    ///   it. PyTorch's is less, and can be negative.
    /// - An operator inside another of its name is not added to the row's total again, and a merged duplicate keeps
    ///   the kernels of both.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display();
        let reader = Reader::new();
        let [profile] = reader.read(reader.open(&path)?, &name)?.try_into().map_err(|all: Vec<_>| {
            Error::new(ErrorKind::InvalidData, format!("{name} holds {} merged profiles, not one", all.len()))
        })?;
        Ok(profile)
    }

    /// Reads what [`Profile::load`] reads, or a merged trace, which gives a profile for each process.
    /// There is always at least one. Errors and warnings call the source `name`.
    pub fn read_all(source: impl Read, name: impl Display) -> Result<Vec<Self>> {
        Reader::new().read(source, name)
    }
}

/// Reads trace files with a limit on their size.
///
/// By default it refuses a file that unpacks to over 16 GiB, or to over 200 times its packed size and 16 MiB.
///
/// ```
/// use tracing_cuda::profile::Reader;
///
/// let trace = br#"[{"ph": "X", "name": "step", "ts": 0, "dur": 5}]"#;
/// assert_eq!(Reader::new().max_size(64 << 30).read(&trace[..], "trace")?.len(), 1);
/// assert!(Reader::new().max_size(10).read(&trace[..], "trace").is_err());
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Reader {
    max_bytes: Option<u64>,
}

impl Reader {
    /// A reader with the default limits, which are those of [`Profile::load`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows this many bytes after unpacking, however well they were packed.
    #[must_use]
    pub fn max_size(self, bytes: u64) -> Self {
        Self { max_bytes: Some(bytes) }
    }

    /// Opens a file for [`read`](Self::read). One that is over the limit as it stands is refused at once.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        let open = || {
            let file = File::open(&path)?;
            source::check_size(file.metadata()?.len(), self.max_bytes)?;
            Ok(file)
        };
        open().map_err(|error| chrome::read_error(&path.as_ref().display(), error))
    }

    /// Like [`Profile::read_all`].
    pub fn read(&self, source: impl Read, name: impl Display) -> Result<Vec<Profile>> {
        chrome::read(Box::new(source), &name, self.max_bytes)
    }
}

#[cfg(feature = "cli")]
impl Reader {
    /// Reads an SQLite export of Nsight Systems, which gives a profile for each process.
    pub(crate) fn read_nsight(&self, path: &Path, name: impl Display) -> Result<Vec<Profile>> {
        self.open(path)?;
        super::nsight::read(path).map_err(|cause| {
            let cause = crate::profile::text::escape::printable(&cause.to_string());
            Error::new(ErrorKind::InvalidData, format!("{name}: {cause}"))
        })
    }

    /// Copies `source` to `out`, and unpacks it if it is gzipped. It fails at the reader's limit on size.
    pub(crate) fn unpack(&self, source: impl Read, out: &mut File, name: impl Display) -> Result<()> {
        let source = source::UnpackedBytes::new(Box::new(source), self.max_bytes);
        let copied = source.and_then(|mut source| std::io::copy(&mut source, out));
        copied.map(drop).map_err(|error| chrome::read_error(&name, error))
    }
}
