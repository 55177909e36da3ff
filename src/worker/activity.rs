//! What each stream is doing, as far as the host knows.

use std::fmt;
use std::time::Duration;

use super::paths::Paths;
use super::reader::{Opened, Reader};
use super::replay::{Op, Replay};
use crate::link::LatestStep;
use crate::profile::Untimed;
use crate::{Device, clock, text};

const MAX_LISTED: usize = 32;

/// One thread's work on one stream.
#[derive(Clone, Debug)]
pub struct StreamStatus {
    thread_id: u64,
    stream: Option<(Device, u64)>,
    last_finished: Option<EntryStatus>,
    in_flight: Vec<EntryStatus>,
    unlisted: usize,
}

/// An entry in a [`StreamStatus`].
#[derive(Clone, Debug)]
pub struct EntryStatus {
    path: String,
    age: Duration,
    has_started: bool,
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

/// Whether the GPU is known to be past a boundary. Launching threads can know that before the replay does.
fn is_passed(op: &Op, finished: u64) -> bool {
    op.mark().map_or_else(|reason| reason != Untimed::ContextLost, |mark| mark <= finished)
}

/// When the host recorded the oldest mark that the GPU is not known to have reached.
pub(super) fn oldest_unfinished_mark(lane: &Replay) -> Option<u64> {
    let finished = lane.link.finished();
    lane.ops.iter().find(|op| !is_passed(op, finished)).map(Op::host_ns)
}

pub(super) fn of_lane(lane: &Replay, paths: &Paths, now: u64) -> StreamStatus {
    let finished = lane.link.finished();
    let mut started: Vec<&Opened> = lane.running.iter().map(|running| &running.entry).collect();
    let mut last_finished = lane.last_finished;
    let mut ops = lane.ops.iter().peekable();
    while let Some(op) = ops.next_if(|op| is_passed(op, finished)) {
        match op {
            Op::Enter { entry, .. } => started.push(entry),
            Op::Exit { entry, .. } => {
                let depth = started.iter().rposition(|opened| opened.id == entry.entry.id);
                last_finished =
                    depth.map(|depth| (started.remove(depth).path, op.host_ns())).or(last_finished);
            }
        }
    }
    let waiting =
        ops.filter_map(|op| if let Op::Enter { entry, .. } = op { Some((entry, false)) } else { None });
    let mut in_flight = started.into_iter().rev().map(|entry| (entry, true)).chain(waiting);

    let status = |path, since, has_started| EntryStatus {
        path: paths.text(path),
        age: clock::between(since, now),
        has_started,
    };
    let listed = in_flight.by_ref().take(MAX_LISTED);
    StreamStatus {
        thread_id: lane.thread_id,
        stream: Some((lane.link.location.device.device, lane.link.location.stream_id)),
        last_finished: last_finished.map(|(path, at)| status(path, at, true)),
        in_flight: listed
            .map(|(entry, has_started)| status(entry.path, entry.host_ns, has_started))
            .collect(),
        unlisted: in_flight.count(),
    }
}

/// A thread's step, if no lane knows of it.
pub(super) fn of_untimed_step(reader: &Reader, step: LatestStep, now: u64) -> Option<StreamStatus> {
    (!step.is_timed).then(|| StreamStatus {
        thread_id: reader.thread.id,
        stream: None,
        last_finished: None,
        in_flight: vec![EntryStatus {
            path: text::bounded(step.metadata.name()),
            age: clock::between(step.entered_at, now),
            has_started: false,
        }],
        unlisted: 0,
    })
}
