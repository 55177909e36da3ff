//! What each stream and each thread is doing, as far as the host knows.

use std::sync::Arc;

use super::outputs::Opened;
use super::reader::Reader;
use super::timeline::{Op, Timeline};
use crate::clock;
use crate::model::{EntryStatus, Fields, StreamStatus, Untimed};
use crate::settings::Settings;
use crate::shared::{Path, PathId, lock};

const MAX_LISTED: usize = 32;

/// Describes entries at one moment.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub(super) paths: &'a [Arc<Path>],
    pub(super) readers: &'a [Reader],
    pub(super) settings: &'a Settings,
    pub(super) now: u64,
}

/// What the GPU has not been seen to pass. Launching threads can know of progress before the worker reads the events.
fn split_ops(timeline: &Timeline) -> (impl Iterator<Item = &Op>, impl Iterator<Item = &Op>) {
    let mut finished = timeline.stream.finished().saturating_sub(timeline.position.event);
    let is_unfinished = |op: &Op| match (op, op.new_event()) {
        (Op::Exit(_, Err(Untimed::ContextLost)), _) => true,
        (_, Some(_)) => finished.checked_sub(1).map(|left| finished = left).is_none(),
        _ => false,
    };
    let passed = timeline.ops.iter().position(is_unfinished).unwrap_or(timeline.ops.len());
    (timeline.ops.range(..passed), timeline.ops.range(passed..))
}

/// When the host recorded the oldest event that the GPU is not known to have reached.
pub(super) fn oldest_unfinished_event(timeline: &Timeline) -> Option<u64> {
    split_ops(timeline).1.find_map(Op::new_event).map(|(_, host_ns)| host_ns)
}

impl<'a> View<'a> {
    /// A path and those around it, innermost first.
    pub(super) fn ancestors(self, path: PathId) -> impl Iterator<Item = &'a Path> {
        let get = |id: PathId| self.paths.get(id as usize).map(|path| &**path);
        std::iter::successors(get(path), move |path| get(path.key.parent?))
    }

    /// Such as `decode/block/attn`. Only the innermost names of a very deep path are given.
    fn text(self, path: PathId) -> String {
        let mut ancestors = self.ancestors(path);
        let mut names: Vec<_> =
            ancestors.by_ref().take(MAX_LISTED).map(|path| &*path.series.site.name).collect();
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
        let (passed, unfinished) = split_ops(timeline);
        let mut started: Vec<&Opened> = timeline.running.iter().map(|running| &running.entry).collect();
        let mut last_finished = timeline.last_finished;
        for op in passed {
            match op {
                Op::Enter(entry, _) => started.push(entry),
                Op::Exit(exited, event) => {
                    started.retain(|entry| entry.id != exited.entry.id);
                    last_finished = event.ok().map(|_| (exited.path, exited.host_ns)).or(last_finished);
                }
                _ => {}
            }
        }
        let waiting = unfinished
            .filter_map(|op| if let Op::Enter(entry, _) = op { Some((entry, false)) } else { None });
        let mut in_flight = started.into_iter().rev().map(|entry| (entry, true)).chain(waiting);

        let reader = self.readers.iter().find(|reader| Arc::ptr_eq(&reader.thread, &timeline.thread));
        let status = |(entry, has_started): (&Opened, bool)| {
            let fields = match timeline.exited().find(|exited| exited.entry.id == entry.id) {
                Some(exited) => exited.fields.clone(),
                None => reader
                    .and_then(|it| it.counts_of(entry.path))
                    .map(|it| lock(&it.fields).clone())
                    .unwrap_or_default(),
            };
            self.status(entry.path, entry.host_ns, has_started, &fields)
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
    pub(super) fn of_thread(self, reader: &Reader, path: PathId) -> StreamStatus {
        let status = |path: &Path| {
            // A parent's path has no attribute values, so its entry can be counted under a path that differs in those.
            let entries = reader.counts().filter(|counts| counts.path.key == path.key);
            let latest = entries.max_by_key(|counts| counts.entered_at.get());
            let (since, fields) =
                latest.map(|it| (it.entered_at.get(), lock(&it.fields).clone())).unwrap_or_default();
            self.status(path.id, since, false, &fields)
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
    pub(super) fn of_open_spans(self, reader: &Reader) -> Option<StreamStatus> {
        let path = reader.position.path?;
        let is_known =
            reader.open.last().is_some_and(|(entry, stream)| entry.path == path && stream.is_some());
        (self.ancestors(path).next()?.key.place.is_bound() && !is_known).then(|| self.of_thread(reader, path))
    }
}
