//! Notices faults and stalls, once each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::activity;
use super::paths::Paths;
use super::reader::Reader;
use super::replay::Replay;
use crate::link::LaneKey;
use crate::{Incident, IncidentKind, StreamStatus, clock};

const MAX_STREAMS_LISTED: usize = 16;
const MAX_CONTEXTS_REMEMBERED: usize = 256;

pub(super) struct Watch {
    timeout: Duration,
    /// Lanes whose failure the last call of `find_faults` saw.
    failed_lanes: BTreeSet<LaneKey>,
    faulted_contexts: VecDeque<u64>,
    /// Many streams stall for one cause, so reports are a timeout apart.
    quiet_until: u64,
    pub(super) last: Option<Incident>,
}

impl Watch {
    pub(super) fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            failed_lanes: BTreeSet::new(),
            faulted_contexts: VecDeque::new(),
            quiet_until: 0,
            last: None,
        }
    }

    /// A lane can fail at any moment. It is cleared only once its suspects have been taken down.
    pub(super) fn has_seen_failure(&self, lane: &Replay) -> bool {
        self.failed_lanes.contains(&lane.link.key)
    }

    pub(super) fn find_faults(
        &mut self,
        lanes: &BTreeMap<LaneKey, Replay>,
        readers: &[Reader],
        paths: &Paths,
        now: u64,
        found: &mut Vec<Incident>,
    ) {
        self.failed_lanes.clear();
        for lane in lanes.values() {
            let Some(error) = lane.link.failure.get() else { continue };
            self.failed_lanes.insert(lane.link.key);
            let location = &lane.link.location;
            if !error.is_fault() || self.faulted_contexts.contains(&location.context_id) {
                continue;
            }
            self.faulted_contexts.truncate(MAX_CONTEXTS_REMEMBERED);
            self.faulted_contexts.push_front(location.context_id);
            let affected = lanes.values().filter(|lane| lane.link.location.context_id == location.context_id);
            let mut streams: Vec<_> = affected.map(|lane| activity::of_lane(lane, paths, now)).collect();
            let threads: BTreeSet<_> = streams.iter().map(StreamStatus::thread_id).collect();
            let untimed =
                |reader: &Reader| activity::of_untimed_step(reader, reader.link.latest_step()?, now);
            streams.extend(readers.iter().filter(|r| threads.contains(&r.thread.id)).filter_map(untimed));
            let summary = format!("{} has faulted, and is no longer timed: {error}", location.device.device);
            self.report(IncidentKind::Fault, summary, streams, found);
        }
    }

    pub(super) fn find_stalls(
        &mut self,
        lanes: &mut BTreeMap<LaneKey, Replay>,
        readers: &mut [Reader],
        paths: &Paths,
        now: u64,
        found: &mut Vec<Incident>,
    ) {
        if now < self.quiet_until {
            return;
        }
        let timeout = self.timeout;
        let is_overdue = |since| clock::between(since, now) >= timeout;
        let mut stalled = BTreeSet::new();
        for lane in lanes.values().filter(|lane| !lane.stall_reported) {
            if activity::oldest_unfinished_mark(lane)
                .is_some_and(|since| is_overdue(since.max(lane.progress_at)))
            {
                stalled.insert(lane.link.key);
            }
        }
        let is_certain = !stalled.is_empty();

        // A thread that blocks on a hung kernel inside a step records no mark that could be seen not to finish.
        let mut streams = Vec::new();
        for reader in readers {
            let Some(step) = reader.link.open_step() else { continue };
            let since = step.entered_at;
            let own = || lanes.values().filter(|lane| lane.thread_id == reader.thread.id);
            let is_known = |lane: &Replay| lane.stall_reported || stalled.contains(&lane.link.key);
            let is_quiet = |lane: &Replay| lane.ops.is_empty() && is_overdue(lane.progress_at);
            if reader.reported_step != Some(since)
                && is_overdue(since)
                && !own().any(is_known)
                && own().all(is_quiet)
            {
                reader.reported_step = Some(since);
                stalled.extend(own().filter(|lane| !lane.running.is_empty()).map(|lane| lane.link.key));
                streams.extend(activity::of_untimed_step(reader, step, now));
            }
        }
        for lane in lanes.values_mut().filter(|lane| stalled.contains(&lane.link.key)) {
            lane.stall_reported = true;
            streams.push(activity::of_lane(lane, paths, now));
        }
        if !streams.is_empty() {
            self.quiet_until = now.saturating_add(clock::nanos(timeout));
            let summary = if is_certain {
                format!("a GPU stream has made no progress for {timeout:?}")
            } else {
                format!(
                    "a step has been open for {timeout:?}: the GPU has hung, or the thread waits for something else"
                )
            };
            self.report(IncidentKind::Stall, summary, streams, found);
        }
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
        found.push(self.last.insert(Incident { kind, summary, streams }).clone());
    }
}
