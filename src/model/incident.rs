//! Faults, stalls and failed calls, and what each stream was doing at the time.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::device::Device;
use super::entry::Thread;
use super::fields::{Fields, Value};
use super::memory::MemoryReport;

/// A fault, a stall or a failed call, with the entries that could have caused it.
#[derive(Clone, Debug)]
pub struct Incident {
    pub(crate) kind: IncidentKind,
    pub(crate) summary: String,
    pub(crate) streams: Vec<StreamStatus>,
    pub(crate) memory: Option<Arc<MemoryReport>>,
}

/// What went wrong in an [`Incident`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IncidentKind {
    /// A kernel crashed, and every call in its context now fails.
    Fault,
    /// A stream made no progress for [`Builder::stall_timeout`](crate::Builder::stall_timeout).
    Stall,
    /// The driver refused an allocation. Only drivers for CUDA 12.9 and later tell the layer of this.
    OutOfMemory,
    /// The driver logged another error for a call that the program made inside a span. This too needs CUDA 12.9.
    DriverError,
}

impl IncidentKind {
    /// Every kind, so that an exporter can start its counters at zero.
    pub const ALL: &[Self] = &[Self::Fault, Self::Stall, Self::OutOfMemory, Self::DriverError];

    /// The name used in metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Fault => "fault",
            Self::Stall => "stall",
            Self::OutOfMemory => "out_of_memory",
            Self::DriverError => "driver_error",
        }
    }
}

impl Incident {
    /// What went wrong.
    pub fn kind(&self) -> IncidentKind {
        self.kind
    }

    /// What held the memory, if an allocation failed.
    pub fn memory(&self) -> Option<&MemoryReport> {
        self.memory.as_deref()
    }

    /// The streams that were affected.
    pub fn streams(&self) -> &[StreamStatus] {
        &self.streams
    }

    /// The entries that were unfinished, the likeliest first. With
    /// [`Builder::synchronize`](crate::Builder::synchronize), the first on each stream is the guilty one.
    pub fn suspects(&self) -> impl Iterator<Item = &EntryStatus> {
        self.streams.iter().flat_map(StreamStatus::in_flight)
    }
}

impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)?;
        for stream in &self.streams {
            write!(f, "\n{stream}")?;
        }
        if let Some(memory) = &self.memory {
            write!(f, "\n{memory}")?;
        }
        Ok(())
    }
}

/// One thread's work on one stream.
#[derive(Clone, Debug)]
pub struct StreamStatus {
    pub(crate) thread: Arc<Thread>,
    pub(crate) stream: Option<(Device, u64)>,
    pub(crate) last_finished: Option<EntryStatus>,
    pub(crate) in_flight: Vec<EntryStatus>,
    pub(crate) unlisted: usize,
}

/// An entry in a [`StreamStatus`].
#[derive(Clone, Debug)]
pub struct EntryStatus {
    pub(crate) path: String,
    pub(crate) age: Duration,
    pub(crate) has_started: bool,
    pub(crate) fields: Fields,
}

impl StreamStatus {
    /// The operating system's id of the launching thread.
    pub fn thread_id(&self) -> u64 {
        self.thread.id
    }

    pub(crate) fn thread_label(&self) -> String {
        match &self.thread.name {
            Some(name) => format!("thread {} {name:?}", self.thread.id),
            None => format!("thread {}", self.thread.id),
        }
    }

    /// The device and the driver's id of the stream. `None` for the spans that a thread has open,
    /// where the GPU's progress is not known.
    pub fn stream(&self) -> Option<(Device, u64)> {
        self.stream
    }

    /// The last entry that the GPU was seen to finish.
    pub fn last_finished(&self) -> Option<&EntryStatus> {
        self.last_finished.as_ref()
    }

    /// Up to 32 unfinished entries: the one that the GPU was last known to be in, those around it, and then those
    /// queued behind it.
    pub fn in_flight(&self) -> &[EntryStatus] {
        &self.in_flight
    }
}

impl EntryStatus {
    /// The names of the entry and of the entries around it, such as `decode/block/attn`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// How long ago the host entered it or, for a finished entry, the GPU finished it.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// Whether the GPU is known to have reached it.
    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Its [attributes](crate::Builder::attributes) and its [work field](crate::Builder::work_field).
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.fields.iter()
    }
}

/// The path and the fields, quoted.
impl fmt::Display for EntryStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.path)?;
        for (name, value) in self.fields() {
            match value {
                Value::Text(text) => write!(f, " {name}={text:?}")?,
                _ => write!(f, " {name}={value}")?,
            }
        }
        Ok(())
    }
}

impl fmt::Display for StreamStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.stream {
            Some((device, id)) => write!(f, "{device} stream {id}, {}:", self.thread_label())?,
            None => write!(f, "{}, in spans that are not all timed:", self.thread_label())?,
        }
        if let Some(EntryStatus { path, age, .. }) = &self.last_finished {
            write!(f, "\n  finished  {path:?}, {age:.1?} ago")?;
        }
        for entry in &self.in_flight {
            let state = match (entry.has_started, self.stream) {
                (true, _) => "running ",
                (false, Some(_)) => "waiting ",
                (false, None) => "open    ",
            };
            write!(f, "\n  {state}  {entry}, entered {:.1?} ago", entry.age)?;
        }
        if self.unlisted > 0 {
            write!(f, "\n  and {} more", self.unlisted)?;
        }
        Ok(())
    }
}
