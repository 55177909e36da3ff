//! One enter-to-exit of a span on one thread.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::fields::{Fields, Value};
use super::untimed::Untimed;

/// Tells the entries of one process apart. Unlike `span::Id`, it is never reused.
pub(crate) type EntryId = NonZeroU64;

/// One enter-to-exit of a span on one thread.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub(crate) id: EntryId,
    /// The entry that was open around this one. A profile need not hold it.
    pub(crate) parent: Option<EntryId>,
    pub(crate) is_step: bool,
    pub(crate) site: Arc<Site>,
    pub(crate) thread: Arc<Thread>,
    pub(crate) fields: Fields,
    /// Nanoseconds since the Unix epoch, so that processes line up.
    pub(crate) host_start_ns: u64,
    pub(crate) host_ns: u64,
    pub(crate) gpu: Result<GpuTime, Untimed>,
}

/// Where a span is written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Site {
    pub(crate) name: String,
    pub(crate) target: String,
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Thread {
    /// The operating system's id.
    pub(crate) id: u64,
    pub(crate) name: Option<String>,
}

/// A stream, and the device that it is on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Track {
    pub(crate) stream_id: u64,
    pub(crate) device_index: u32,
    pub(crate) device_name: String,
    /// `GPU-<uuid>`.
    pub(crate) device_id: String,
}

impl Track {
    /// Tells the streams of one process apart.
    pub(crate) fn key(&self) -> (u32, u64) {
        (self.device_index, self.stream_id)
    }
}

/// What an entry's two events showed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GpuTime {
    pub(crate) track: Arc<Track>,
    /// On the host's clock, like [`Entry::host_start_ns`].
    pub(crate) start_ns: u64,
    pub(crate) total_ns: u64,
    /// The part during which this was the thread's innermost timed entry on the stream.
    pub(crate) self_ns: u64,
    /// `None` if the GPU's clock could not be tied to the host's. `start_ns` is then only a lower bound.
    pub(crate) lag: Option<Lag>,
}

impl GpuTime {
    pub(crate) fn end_ns(&self) -> u64 {
        self.start_ns.saturating_add(self.total_ns)
    }
}

/// How long after the host recorded each event the GPU reached it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lag {
    pub(crate) start_ns: u64,
    pub(crate) end_ns: u64,
    /// Both figures may be too high by up to this much.
    pub(crate) error_ns: u32,
}

fn system_time(unix_ns: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(unix_ns)
}

impl Entry {
    /// A number that no other entry of the same process has.
    pub fn id(&self) -> u64 {
        self.id.get()
    }

    /// The id of the entry that was open around this one on its thread, if that one was seen too.
    pub fn parent_id(&self) -> Option<u64> {
        self.parent.map(EntryId::get)
    }

    /// The span's name.
    pub fn name(&self) -> &str {
        &self.site.name
    }

    /// The span's target.
    pub fn target(&self) -> &str {
        &self.site.target
    }

    /// Whether this is a step: an outermost entry, or one named in [`Builder::steps`](crate::Builder::steps).
    pub fn is_step(&self) -> bool {
        self.is_step
    }

    /// The span's fields as they were at exit.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.fields.iter()
    }

    /// One of the span's fields.
    pub fn field(&self, name: &str) -> Option<&Value> {
        self.fields.get(name)
    }

    /// The operating system's id of the thread.
    pub fn thread_id(&self) -> u64 {
        self.thread.id
    }

    /// When the host entered the span.
    pub fn host_start(&self) -> SystemTime {
        system_time(self.host_start_ns)
    }

    /// Enter to exit on the host.
    pub fn host_time(&self) -> Duration {
        Duration::from_nanos(self.host_ns)
    }

    /// Time between the entry's two events on its stream. It includes gaps in which the stream was idle.
    pub fn gpu_time(&self) -> Option<Duration> {
        self.timed().map(|gpu| Duration::from_nanos(gpu.total_ns))
    }

    /// GPU time less that of the timed entries inside this one on the same stream.
    pub fn self_gpu_time(&self) -> Option<Duration> {
        self.timed().map(|gpu| Duration::from_nanos(gpu.self_ns))
    }

    /// When the GPU reached the entry, on the host's clock.
    pub fn gpu_start(&self) -> Option<SystemTime> {
        self.timed().filter(|gpu| gpu.lag.is_some()).map(|gpu| system_time(gpu.start_ns))
    }

    /// How long after the host exited the span the GPU got there. Near zero, the GPU had run out of work.
    pub fn lag(&self) -> Option<Duration> {
        self.timed()?.lag.map(|lag| Duration::from_nanos(lag.end_ns))
    }

    /// Why there is no GPU time, if there is none.
    pub fn untimed(&self) -> Option<Untimed> {
        self.gpu.as_ref().err().copied()
    }

    /// The driver's id of the stream that the entry was timed on.
    pub fn stream_id(&self) -> Option<u64> {
        self.timed().map(|gpu| gpu.track.stream_id)
    }

    /// `GPU-<uuid>` of the device that the entry was timed on.
    pub fn device_id(&self) -> Option<&str> {
        self.timed().map(|gpu| gpu.track.device_id.as_str())
    }

    pub(crate) fn host_end_ns(&self) -> u64 {
        self.host_start_ns.saturating_add(self.host_ns)
    }

    pub(crate) fn timed(&self) -> Option<&GpuTime> {
        self.gpu.as_ref().ok()
    }
}
