//! What has to happen before the program exits.

use std::fmt;
use std::ops::Deref;
use std::time::{Duration, Instant};

#[cfg(feature = "otlp")]
use super::otlp::OtlpExporter;
use super::profile_file::ProfileFile;
use super::warning::warn;
use crate::{Error, ErrorKind, Handle, Result};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(5);

/// A [`Handle`] that flushes when it is dropped. Keep it until the end of `main`.
///
/// Dropping it does what [`finish`](Self::finish) does, within 5 seconds, and prints any error. The layer and its
/// periodic exports go on afterwards.
#[must_use = "the last samples are flushed when the guard is dropped"]
pub struct Guard {
    /// Dropped before the handle, so that the exporter's shutdown, which has no deadline, is left to the worker.
    #[cfg(feature = "otlp")]
    exporter: Option<OtlpExporter>,
    handle: Handle,
    profile: Option<ProfileFile>,
    is_finished: bool,
}

impl Guard {
    pub(crate) fn new(handle: Handle, profile: Option<ProfileFile>) -> Self {
        Self {
            profile,
            handle,
            #[cfg(feature = "otlp")]
            exporter: None,
            is_finished: false,
        }
    }

    #[cfg(feature = "otlp")]
    pub(crate) fn with_exporter(mut self, exporter: Option<OtlpExporter>) -> Self {
        self.exporter = exporter.inspect(|exporter| exporter.attach(&self.handle));
        self
    }

    /// Waits for the GPU to finish the entries that have exited, exports the metrics once more, and writes the file
    /// that `TRACING_CUDA_PROFILE` names.
    ///
    /// The waits for the GPU and the backend take `timeout` at most between them. Writing the file is not cut short.
    ///
    /// # Errors
    /// If the file cannot be written, the export fails, or time runs out. Each step is tried whatever became of
    /// the others.
    pub fn finish(mut self, timeout: Duration) -> Result<()> {
        self.flush_all(timeout)
    }

    fn flush_all(&mut self, timeout: Duration) -> Result<()> {
        // A forked child has neither the worker nor the exporter's thread, and the file is its parent's.
        if std::mem::replace(&mut self.is_finished, true) || self.handle.shared().origin.is_forked() {
            std::mem::forget(self.profile.take());
            return Ok(());
        }
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());

        // A hung GPU must leave time for the export that shows it.
        #[cfg(feature = "otlp")]
        let timeout = if self.exporter.is_some() { timeout / 2 } else { timeout };
        let flushed = if self.handle.flush(timeout) {
            Ok(())
        } else {
            let pending = self.handle.status().pending();
            let message = format!("the last samples did not arrive within {timeout:?} ({pending} pending)");
            Err(Error::new(ErrorKind::TimedOut, message))
        };
        #[cfg(feature = "otlp")]
        let flushed = self.exporter.as_ref().map_or(Ok(()), |exporter| exporter.flush(left())).and(flushed);

        self.profile.take().map_or(Ok(()), |profile| profile.finish(left())).and(flushed)
    }
}

impl Deref for Guard {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Err(error) = self.flush_all(DEFAULT_DEADLINE) {
            warn(error);
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("handle", &self.handle).finish_non_exhaustive()
    }
}
