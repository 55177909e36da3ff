//! What each stream and each thread is doing, as far as the host knows.

use std::sync::Arc;

use super::entries::ExitedEntry;
use super::reader::ThreadReader;
use super::timeline::{Timeline, TimelineOp};
use crate::clock;
use crate::model::{EntryStatus, Fields, StreamStatus, Untimed};
use crate::settings::Settings;
use crate::shared::{Enter, Path, PathId};

const MAX_LISTED: usize = 32;

/// Describes entries at one moment.
#[derive(Clone, Copy)]
pub(super) struct ActivityView<'a> {
    pub(super) paths: &'a [Arc<Path>],
    pub(super) readers: &'a [ThreadReader],
    pub(super) settings: &'a Settings,
    pub(super) now: u64,
}

/// How many of the timeline's operations the GPU has passed. Launching threads can know of progress before the worker
/// reads the events.
fn passed_ops(timeline: &Timeline) -> usize {
    let mut finished = timeline.stream.finished().saturating_sub(timeline.position.event);
    let is_unfinished = |op: &TimelineOp| match op {
        TimelineOp::Exit(exited) => exited.exit.untimed == Some(Untimed::ContextLost),
        TimelineOp::Event(mark) if mark.slot.is_some() => {
            finished.checked_sub(1).map(|left| finished = left).is_none()
        }
        _ => false,
    };
    timeline.ops.iter().position(is_unfinished).unwrap_or(timeline.ops.len())
}

/// When the host recorded the oldest event that the GPU is not known to have reached.
pub(super) fn oldest_unfinished_event(timeline: &Timeline) -> Option<u64> {
    let host_ns = |op: &TimelineOp| if let TimelineOp::Event(mark) = op { Some(mark.host_ns) } else { None };
    timeline.ops.range(passed_ops(timeline)..).find_map(host_ns)
}

impl<'a> ActivityView<'a> {
    /// A path and those around it, innermost first.
    pub(super) fn ancestors(self, path: PathId) -> impl Iterator<Item = &'a Path> {
        let get = |id: PathId| self.paths.get(id as usize).map(|path| &**path);
        std::iter::successors(get(path), move |path| get(path.key.parent?))
    }

    /// Such as `decode/block/attn`. Only the innermost names of a very deep path are given.
    fn text(self, path: PathId) -> String {
        let mut ancestors = self.ancestors(path);
        let mut names: Vec<_> = ancestors.by_ref().take(MAX_LISTED).map(|path| path.public.name()).collect();
        names.extend(ancestors.next().map(|_| "…"));
        names.reverse();
        names.join("/")
    }

    fn status(self, path: PathId, since: u64, has_started: bool, all_fields: &Fields) -> EntryStatus {
        let mut fields = Fields::default();
        for name in self.settings.attributes.iter().chain(&self.settings.work_field) {
            if let Some(value) = all_fields.get(name) {
                fields.set(name.clone().into(), value.clone());
            }
        }
        EntryStatus { path: self.text(path), age: clock::between(since, self.now), has_started, fields }
    }

    pub(super) fn of_stream(self, timeline: &Timeline) -> StreamStatus {
        let (passed, mut last_finished) = (passed_ops(timeline), timeline.last_finished);
        let mut started: Vec<&Enter> = timeline.running.iter().map(|running| &running.entry.enter).collect();
        for op in timeline.ops.range(..passed) {
            match op {
                TimelineOp::Enter(entry) => started.push(&entry.enter),
                TimelineOp::Exit(ExitedEntry { entered, exit }) => {
                    started.retain(|enter| enter.id != exit.id);
                    if exit.untimed.is_none() {
                        last_finished = Some((entered.enter.path, exit.host_ns));
                    }
                }
                _ => {}
            }
        }
        let waiting = timeline.ops.range(passed..).filter_map(|op| match op {
            TimelineOp::Enter(entry) => Some((&entry.enter, false)),
            _ => None,
        });
        let mut in_flight = started.into_iter().rev().map(|enter| (enter, true)).chain(waiting);

        let reader = self.readers.iter().find(|reader| Arc::ptr_eq(&reader.thread, &timeline.thread));
        let status = |(enter, has_started): (&Enter, bool)| {
            // Fields that were recorded since the enter are with the exit, or with the thread's open entries.
            let at_exit =
                timeline.exited().find(|exited| exited.exit.id == enter.id).map(|exited| &exited.exit.fields);
            let open =
                reader.and_then(|reader| reader.open.iter().find(|(open, _)| open.enter.id == enter.id));
            let fields = at_exit.or(open.map(|(open, _)| &open.enter.fields)).unwrap_or(&enter.fields);
            self.status(enter.path, enter.host_ns, has_started, fields)
        };
        let location = &timeline.stream.location;
        StreamStatus {
            thread: Arc::clone(&timeline.thread),
            stream: Some((location.device.device, location.stream_id)),
            last_finished: last_finished.map(|(path, at)| self.status(path, at, true, &Fields::default())),
            in_flight: in_flight.by_ref().take(MAX_LISTED).map(status).collect(),
            unlisted: in_flight.count(),
        }
    }

    /// The spans around `path` on a thread, timed or not.
    pub(super) fn of_thread(self, reader: &ThreadReader, path: PathId) -> StreamStatus {
        let status = |path: &Path| {
            let since =
                reader.counts().find(|counts| counts.path.id == path.id).map_or(0, |it| it.entered_at.get());
            let sent = reader.open.iter().rfind(|(open, _)| open.enter.path == path.id);
            self.status(
                path.id,
                since,
                false,
                &sent.map(|(open, _)| open.enter.fields.clone()).unwrap_or_default(),
            )
        };
        let mut open = self.ancestors(path);
        StreamStatus {
            thread: Arc::clone(&reader.thread),
            stream: None,
            last_finished: None,
            in_flight: open.by_ref().take(MAX_LISTED).map(status).collect(),
            unlisted: open.count(),
        }
    }

    /// The spans that a bound thread is in, unless a stream's status has the innermost of them.
    pub(super) fn of_open_spans(self, reader: &ThreadReader) -> Option<StreamStatus> {
        let path = reader.position.path?;
        let is_known =
            reader.open.last().is_some_and(|(entry, stream)| entry.enter.path == path && stream.is_some());
        (self.ancestors(path).next()?.key.place.is_bound() && !is_known).then(|| self.of_thread(reader, path))
    }
}
