//! Notices faults and stalls, once each. A stall needs evidence from this pass, so a slow worker makes none up.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::activity::ActivityView;
use super::reader::{ThreadReader, Timelines};
use super::timeline::Timeline;
use crate::clock::{self, SECOND};
use crate::cuda::ContextId;
use crate::model::{Incident, IncidentKind, Problem, StreamStatus};
use crate::shared::PathId;

const MAX_STREAMS_LISTED: usize = 16;
const MAX_CONTEXTS_REMEMBERED: usize = 256;

/// Why a thread may be passing no span boundary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ThreadWait {
    /// It is in no step, or has no stream.
    Harmless,
    /// It is directly in a span that it has never exited, and that looks like a loop waiting for requests.
    InLoop,
    InStep,
}

/// The streams, by key, and the threads, by their place among the readers, that a stall was found in.
#[derive(Default)]
pub(super) struct Stalled {
    pub(super) streams: BTreeSet<u64>,
    pub(super) threads: Vec<(usize, Problem)>,
}

pub(super) struct Watch {
    timeout: Duration,
    /// Streams whose failure the last call of `find_faults` saw.
    failed_streams: BTreeSet<u64>,
    faulted_contexts: VecDeque<ContextId>,
    /// Many streams stall for one cause, so reports are a timeout apart.
    quiet_until: u64,
    pub(super) last: Option<Incident>,
}

pub(super) fn wait_of(reader: &ThreadReader, view: ActivityView) -> ThreadWait {
    let innermost = reader.position.path.and_then(|path| view.ancestors(path).next());
    let Some(path) = innermost.filter(|path| path.key.place.is_bound()) else { return ThreadWait::Harmless };
    if !view.settings.steps.is_empty() {
        return if view.ancestors(path.id).any(|path| path.is_named_step) {
            ThreadWait::InStep
        } else {
            ThreadWait::Harmless
        };
    }
    let mut same_span = reader.counts().filter(|counts| counts.path.key.site == path.key.site);
    let has_exited = same_span.any(|counts| counts.calls.get() > 0);
    let is_outermost = !view.ancestors(path.id).skip(1).any(|outer| outer.key.place.is_bound());
    let has_run_for_long =
        reader.counts().any(|it| it.path.id == path.id && it.entered_at.get() + SECOND < reader.moved_at);
    if !has_exited && (is_outermost || has_run_for_long) { ThreadWait::InLoop } else { ThreadWait::InStep }
}

pub(super) fn streams_of<'a>(
    reader: &'a ThreadReader,
    timelines: &'a Timelines,
) -> impl Iterator<Item = &'a Timeline> {
    timelines.values().filter(|timeline| Arc::ptr_eq(&timeline.thread, &reader.thread))
}

impl Watch {
    pub(super) fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            failed_streams: BTreeSet::new(),
            faulted_contexts: VecDeque::new(),
            quiet_until: 0,
            last: None,
        }
    }

    /// A stream can fail at any moment. Its entries are given up only after they have been listed as suspects.
    pub(super) fn has_seen_failure(&self, timeline: &Timeline) -> bool {
        self.failed_streams.contains(&timeline.stream.key)
    }

    pub(super) fn find_faults(
        &mut self,
        timelines: &Timelines,
        view: ActivityView,
        found: &mut Vec<Incident>,
    ) {
        self.failed_streams.clear();
        for timeline in timelines.values() {
            let Some(error) = timeline.stream.failure.get() else { continue };
            self.failed_streams.insert(timeline.stream.key);
            let location = &timeline.stream.location;
            if !error.is_fault() || self.faulted_contexts.contains(&location.context) {
                continue;
            }
            self.faulted_contexts.truncate(MAX_CONTEXTS_REMEMBERED);
            self.faulted_contexts.push_front(location.context);
            let is_affected = |timeline: &&Timeline| timeline.stream.location.context == location.context;
            let mut streams: Vec<_> =
                timelines.values().filter(is_affected).map(|it| view.of_stream(it)).collect();
            for reader in
                view.readers.iter().filter(|reader| streams_of(reader, timelines).any(|it| is_affected(&it)))
            {
                let untimed_step = (reader.shared.untimed_step.get() as PathId).checked_sub(1);
                streams.extend(
                    untimed_step.map(|step| view.of_thread(reader, reader.position.path.unwrap_or(step))),
                );
            }
            let summary = format!("{} has faulted, and is no longer timed: {error}", location.device.device);
            self.report(IncidentKind::Fault, summary, streams, found);
        }
    }

    fn is_overdue(&self, since: u64, now: u64) -> bool {
        clock::between(since, now) >= self.timeout
    }

    /// Whether neither the thread nor its streams have moved for the timeout, and no event of it is unfinished.
    pub(super) fn is_silent(&self, reader: &ThreadReader, timelines: &Timelines, now: u64) -> bool {
        let is_quiet =
            |timeline: &Timeline| timeline.ops.is_empty() && self.is_overdue(timeline.moved_at, now);
        now >= self.quiet_until
            && !reader.is_position_judged
            && self.is_overdue(reader.moved_at, now)
            && streams_of(reader, timelines).all(is_quiet)
    }

    /// Whether work that the driver finds on this stream would be its own thread's. The answer for a default stream covers
    /// the other streams of its context, so those have to be silent too.
    pub(super) fn is_only_user(&self, timeline: &Timeline, timelines: &Timelines, now: u64) -> bool {
        let own = &timeline.stream.location;
        timelines.values().filter(|other| other.stream.key != timeline.stream.key).all(|other| {
            let location = &other.stream.location;
            let is_silent = other.ops.is_empty() && self.is_overdue(other.moved_at, now);
            let answers_too = own.is_default && location.context == own.context;
            location.stream_id != own.stream_id && (is_silent || !answers_too)
        })
    }

    /// `busy_streams` are those of silent loops that the driver has just said have unfinished work.
    pub(super) fn find_stalls(
        &mut self,
        timelines: &Timelines,
        busy_streams: &[u64],
        view: ActivityView,
        found: &mut Vec<Incident>,
    ) -> Stalled {
        let mut stalled = Stalled::default();
        if view.now < self.quiet_until {
            return stalled;
        }
        let is_stuck = |it: &&Timeline| {
            !it.is_stall_reported && it.stuck_since.is_some_and(|at| self.is_overdue(at, view.now))
        };
        stalled.streams.extend(timelines.values().filter(is_stuck).map(|timeline| timeline.stream.key));
        // The work that was found on a default stream may be that of a thread which the layer does not see.
        let is_surely_busy = |key: &u64| {
            busy_streams.contains(key) && timelines.get(key).is_some_and(|it| !it.stream.location.is_default)
        };
        let is_certain = !stalled.streams.is_empty() || busy_streams.iter().any(is_surely_busy);

        // A thread that blocks on a hung kernel may have recorded no event that could be seen not to finish.
        let (mut streams, mut blocked_in) = (Vec::new(), String::new());
        for (index, reader) in view.readers.iter().enumerate() {
            let Some(path) = reader.position.path else { continue };
            let keys = || streams_of(reader, timelines).map(|timeline| timeline.stream.key);
            let is_loop_stuck = keys().any(|key| is_surely_busy(&key));
            let is_blocked = keys().any(|key| busy_streams.contains(&key) || stalled.streams.contains(&key))
                || (self.is_silent(reader, timelines, view.now)
                    && wait_of(reader, view) == ThreadWait::InStep);
            if !is_blocked {
                continue;
            }
            let open = view.of_thread(reader, path);
            if let Some(innermost) =
                open.in_flight.first().filter(|_| stalled.threads.len() < MAX_STREAMS_LISTED)
            {
                blocked_in += &format!("\n{} is in {innermost}", open.thread_label());
            }
            stalled
                .threads
                .push((index, if is_loop_stuck { Problem::GpuStalled } else { Problem::StepBlocked }));
            match view.of_open_spans(reader) {
                Some(open) => streams.push(open),
                None => stalled.streams.extend(reader.open.last().and_then(|(_, stream)| *stream)),
            }
        }
        streams
            .extend(stalled.streams.iter().filter_map(|key| timelines.get(key)).map(|it| view.of_stream(it)));
        if !streams.is_empty() {
            let timeout = self.timeout;
            self.quiet_until = view.now.saturating_add(clock::nanos(timeout));
            let summary = if is_certain {
                format!("a GPU stream has made no progress for {timeout:?}")
            } else {
                format!(
                    "a step has made no progress for {timeout:?}: the GPU has hung, or the thread waits for something else"
                )
            };
            self.report(IncidentKind::Stall, summary + &blocked_in, streams, found);
        }
        stalled
    }

    fn report(
        &mut self,
        kind: IncidentKind,
        summary: String,
        mut streams: Vec<StreamStatus>,
        found: &mut Vec<Incident>,
    ) {
        streams.sort_by_key(|stream| stream.in_flight().is_empty());
        streams.truncate(MAX_STREAMS_LISTED);
        found.push(self.last.insert(Incident { kind, summary, streams, memory: None }).clone());
    }
}
