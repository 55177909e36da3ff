//! What each stream is doing, as far as the host knows.

use super::paths::Paths;
use super::reader::{Opened, Reader};
use super::replay::{Op, Replay};
use crate::link::LatestStep;
use crate::profile::Untimed;
use crate::{EntryStatus, StreamStatus, clock, text};

const MAX_LISTED: usize = 32;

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
