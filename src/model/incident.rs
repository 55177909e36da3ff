//! Faults and stalls, and what each stream was doing at the time.

use std::fmt;
use std::time::Duration;

use super::Device;

/// A fault or a stall, with the entries that could have caused it.
#[derive(Clone, Debug)]
pub struct Incident {
    pub(crate) kind: IncidentKind,
    pub(crate) summary: String,
    pub(crate) streams: Vec<StreamStatus>,
}

/// What went wrong in an [`Incident`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IncidentKind {
    /// A kernel crashed, and every call in its context now fails.
    Fault,
    /// A stream made no progress for [`Builder::stall_timeout`](crate::Builder::stall_timeout).
    Stall,
}

impl IncidentKind {
    /// Every kind, so that an exporter can start its counters at zero.
    pub const ALL: &[Self] = &[Self::Fault, Self::Stall];

    /// The name used in metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Fault => "fault",
            Self::Stall => "stall",
        }
    }
}

impl Incident {
    /// Whether it is a fault or a stall.
    pub fn kind(&self) -> IncidentKind {
        self.kind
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
        self.streams.iter().try_for_each(|stream| write!(f, "\n{stream}"))
    }
}

/// One thread's work on one stream.
#[derive(Clone, Debug)]
pub struct StreamStatus {
    pub(crate) thread_id: u64,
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
}

impl StreamStatus {
    /// The operating system's id of the launching thread.
    pub fn thread_id(&self) -> u64 {
        self.thread_id
    }

    /// The device and the driver's id of the stream. `None` for a step that is not timed, of which only the name
    /// is known.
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
    /// The names of the entry and of the timed entries around it, such as `decode/block/attn`.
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
}

impl fmt::Display for StreamStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.stream {
            Some((device, id)) => write!(f, "{device} stream {id}, thread {}:", self.thread_id)?,
            None => write!(f, "thread {}, whose latest step was not timed:", self.thread_id)?,
        }
        if let Some(EntryStatus { path, age, .. }) = &self.last_finished {
            write!(f, "\n  finished  {path:?}, {age:.1?} ago")?;
        }
        for EntryStatus { path, age, has_started } in &self.in_flight {
            let state = match (has_started, self.stream) {
                (true, _) => "running ",
                (false, Some(_)) => "waiting ",
                (false, None) => "unknown ",
            };
            write!(f, "\n  {state}  {path:?}, entered {age:.1?} ago")?;
        }
        if self.unlisted > 0 {
            write!(f, "\n  and {} more", self.unlisted)?;
        }
        Ok(())
    }
}
