//! The crate's one error type.

use std::fmt;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type ErrorSource = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. Its text names the cause in full.
///
/// So that reporters do not print the cause twice, only an [`ErrorKind::Callback`] has a `source`: the caller's own error.
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    message: String,
    io_kind: Option<std::io::ErrorKind>,
    source: Option<ErrorSource>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no usable CUDA driver, or it is too old for this call.
    NoDriver,
    /// The driver refused the call with this `CUresult`.
    Driver(u32),
    /// An argument or setting is not allowed.
    InvalidInput,
    /// A file's content is not what it should be.
    InvalidData,
    /// Reading or writing failed.
    Io,
    /// A deadline passed.
    TimedOut,
    /// Code that the caller supplied returned an error or panicked.
    Callback,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner { kind, message: message.into(), io_kind: None, source: None }))
    }

    pub(crate) fn invalid_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// `doing` says what was tried, such as `cannot write decode.json`.
    pub(crate) fn io(doing: impl fmt::Display, source: std::io::Error) -> Self {
        let mut error = Self::new(ErrorKind::Io, format!("{doing}: {source}"));
        error.0.io_kind = Some(source.kind());
        error
    }

    /// For an error of the caller's own, which they can get back in no other way.
    pub(crate) fn with_source(mut self, source: impl Into<ErrorSource>) -> Self {
        self.0.source = Some(source.into());
        self
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What the operating system said, if the kind is [`ErrorKind::Io`].
    pub fn io_kind(&self) -> Option<std::io::ErrorKind> {
        self.0.io_kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `main` prints a returned error with `Debug`, so that is readable too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
