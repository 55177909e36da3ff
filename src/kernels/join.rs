//! Pairs records with their launches, as a stream and in bounded memory, for the metric and for each recording.
//!
//! A graph's records come in any order and over several buffers, so they wait here until their replay is whole.

use std::collections::BTreeMap;
use std::fmt;

use foldhash::HashMap;

use super::collected::CollectedKernels;
use super::inbox::{CallbackInbox, DroppedMessages, InboxMessage};
use super::launch::LaunchCall;
use super::marker::CAPTURES;
use super::metric::MetricRecords;
use super::placement::{KernelPlacement, Unplaced};
use super::timed_on::LaunchStream;
use crate::clock;
use crate::cupti::{ActivityRecord, CallKind, WorkRecord};

/// When this many launches are remembered, half are forgotten.
const MAX_LAUNCHES: usize = 100_000;
/// One call can give several records, in different buffers, so the latest launches stay although they have one.
const RECENT_LAUNCHES: u64 = 16 * 1024;
/// Beyond this many waiting records, the oldest replays are placed with what they have.
const MAX_WAITING_RECORDS: usize = 256 * 1024;

#[derive(Debug)]
struct RememberedLaunch {
    launch: LaunchCall,
    number: u64,
    has_record: bool,
    /// How many records had been lost before it was launched.
    losses_before: u64,
}

/// The records so far of one launch of a graph.
#[derive(Debug)]
struct PendingReplay {
    launch: LaunchCall,
    records: Vec<WorkRecord>,
    /// CUPTI took the buffers for all its records before it returned the first.
    first_seen_ns: u64,
    losses_before: u64,
}

/// What became of all the kernels, copies and fills so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RecordCounts {
    tied: u64,
    /// Of those, kernels on another stream than the one that their entry was timed on.
    on_other_stream: u64,
    /// The stream that the latest of those kernels ran on.
    other_stream: Option<LaunchStream>,
    /// Of those that are tied, nodes of graphs whose own span is not known.
    unplaced: u64,
    outside: u64,
    unmatched: u64,
    dropped: u64,
}

#[derive(Default)]
pub(super) struct RecordJoin {
    launches: HashMap<u32, RememberedLaunch>,
    launched: u64,
    /// By the number of their launch.
    replays: BTreeMap<u64, PendingReplay>,
    waiting_records: usize,
    messages: Vec<InboxMessage>,
    pub(super) recordings: Vec<CollectedKernels>,
    pub(super) sums: Option<MetricRecords>,
    pub(super) counts: RecordCounts,
}

impl RecordJoin {
    /// Before this call, CUPTI must have returned all the buffers that it got before `returned_until`.
    pub(super) fn read(&mut self, inbox: &CallbackInbox, returned_until: u64) {
        let mut messages = std::mem::take(&mut self.messages);
        let DroppedMessages { records: dropped, has_launches } = inbox.take(&mut messages);
        self.counts.dropped += dropped;
        for recording in &mut self.recordings {
            recording.losses.dropped += dropped;
        }
        if (dropped > 0 || has_launches)
            && let Some(sums) = &mut self.sums
        {
            sums.lacks_records = true;
        }
        let now = clock::now();
        for message in messages.drain(..) {
            match message {
                InboxMessage::Attached { clock_offset } => self.restart(clock_offset),
                InboxMessage::Launch(launch) => self.remember(launch, dropped),
                InboxMessage::Record(record) => self.pair(record, now),
                InboxMessage::Piece(piece) => {
                    if let Some(sums) = &mut self.sums {
                        sums.add_piece(piece);
                    }
                }
                InboxMessage::SlowCall(call) => {
                    for recording in &mut self.recordings {
                        recording.add_slow_call(call);
                    }
                }
            }
        }
        self.messages = messages;
        self.place_replays(|replay| replay.first_seen_ns < returned_until);
    }

    /// For when CUPTI has returned all the buffers that it had at this time, and they have been read.
    pub(super) fn place_replays_until(&mut self, until_ns: u64) {
        self.place_replays(|replay| replay.launch.at_ns <= until_ns);
    }

    /// Frees what was remembered, for when no record can come any more.
    pub(super) fn forget_launches(&mut self) {
        (self.launches, self.messages) = Default::default();
    }

    fn restart(&mut self, clock_offset: i64) {
        self.launches.clear();
        for recording in &mut self.recordings {
            recording.clock_offset = clock_offset;
        }
    }

    /// `just_dropped` records were lost among the same messages, and may be this launch's.
    fn remember(&mut self, launch: LaunchCall, just_dropped: u64) {
        if self.launches.len() >= MAX_LAUNCHES {
            self.forget_half();
        }
        for recording in &mut self.recordings {
            recording.expect(&launch);
        }
        if let Some(sums) = &mut self.sums {
            sums.note_launch(&launch);
        }
        self.launched += 1;
        let (correlation, losses_before) = (launch.correlation, self.counts.dropped - just_dropped);
        self.launches.insert(
            correlation,
            RememberedLaunch { launch, number: self.launched, has_record: false, losses_before },
        );
    }

    /// Keeps those that are most likely to get a record yet.
    #[cold]
    fn forget_half(&mut self) {
        let recent = self.launched - RECENT_LAUNCHES;
        let worth = |known: &RememberedLaunch| {
            (!known.has_record || known.launch.kind == CallKind::Graph || known.number > recent, known.number)
        };
        let mut all: Vec<_> = self.launches.values().map(worth).collect();
        let (_, &mut median, _) = all.select_nth_unstable(MAX_LAUNCHES / 2);
        // Removing in place would leave tombstones, for which the table would double.
        let kept: Vec<_> = self.launches.drain().filter(|(_, known)| worth(known) >= median).collect();
        self.launches.extend(kept);
    }

    fn pair(&mut self, record: ActivityRecord, now: u64) {
        let (ActivityRecord::Work(WorkRecord { correlation, .. })
        | ActivityRecord::Memory { correlation, .. }
        | ActivityRecord::Untimed { correlation }) = record;
        // Some releases of CUPTI can give a graph's records the id of another call.
        let is_node = matches!(record, ActivityRecord::Work(WorkRecord { node: Some(_), .. }));
        let known = self
            .launches
            .get_mut(&correlation)
            .filter(|known| !is_node || known.launch.kind == CallKind::Graph);
        if let Some(known) = known.as_ref().filter(|known| known.launch.kind == CallKind::Graph)
            && let ActivityRecord::Work(work) = record
        {
            let replay = self.replays.entry(known.number).or_insert_with(|| PendingReplay {
                launch: known.launch.clone(),
                records: Vec::new(),
                first_seen_ns: now,
                losses_before: known.losses_before,
            });
            replay.records.push(work);
            self.waiting_records += 1;
            return;
        }
        let mut is_first = false;
        let launch = known.map(|known| {
            is_first =
                known.launch.kind != CallKind::Graph && !std::mem::replace(&mut known.has_record, true);
            &known.launch
        });
        for recording in &mut self.recordings {
            if is_first && let Some(launch) = launch {
                recording.stop_expecting(launch);
            }
            recording.add(&record, launch);
        }
        match (record, launch) {
            (ActivityRecord::Work(work), Some(launch)) => {
                self.counts.add(&work, launch);
                if let Some(sums) = &mut self.sums {
                    sums.add(&work, launch, None);
                }
            }
            (ActivityRecord::Work(_), None) => self.counts.unmatched += 1,
            (ActivityRecord::Untimed { .. }, launch) => {
                self.counts.dropped += 1;
                if let Some((sums, launch)) = self.sums.as_mut().zip(launch) {
                    sums.lacks_records |= sums.during_ns.contains(&launch.at_ns);
                }
            }
            (ActivityRecord::Memory { .. }, _) => {}
        }
    }

    fn place_replays(&mut self, has_all: impl Fn(&PendingReplay) -> bool) {
        for (number, replay) in std::mem::take(&mut self.replays) {
            let has_all = has_all(&replay);
            if !has_all && self.waiting_records <= MAX_WAITING_RECORDS {
                self.replays.insert(number, replay);
                continue;
            }
            let PendingReplay { launch, records, losses_before, .. } = replay;
            let known = self.launches.get_mut(&launch.correlation).filter(|known| known.number == number);
            let is_remainder = known.is_some_and(|known| std::mem::replace(&mut known.has_record, true));
            self.waiting_records -= records.len();
            let placement = if is_remainder {
                KernelPlacement::nowhere(records.len(), Unplaced::LateRecord)
            } else {
                KernelPlacement::find(
                    &CAPTURES,
                    &records,
                    launch.at_ns,
                    has_all && losses_before == self.counts.dropped,
                )
            };
            let paths = self.sums.as_mut().map(|sums| sums.paths_in_replay(&launch, &placement.spans));
            for (work, place) in records.iter().zip(&placement.places) {
                self.counts.add(work, &launch);
                self.counts.unplaced += u64::from(place.is_err() && launch.owner.is_some());
                if let Some((sums, paths)) = self.sums.as_mut().zip(paths.as_ref()) {
                    sums.add(work, &launch, place.ok().flatten().and_then(|span| paths[span as usize]));
                }
            }
            for recording in &mut self.recordings {
                if !is_remainder {
                    recording.stop_expecting(&launch);
                }
                recording.add_replay(&launch, &records, &placement);
            }
        }
    }
}

impl RecordCounts {
    /// How many records have come.
    pub(super) fn records(&self) -> u64 {
        self.tied + self.outside + self.unmatched + self.dropped
    }

    fn add(&mut self, work: &WorkRecord, launch: &LaunchCall) {
        if launch.owner.is_some() {
            self.tied += 1;
            if let Some(stream) = launch.other_stream(work) {
                self.on_other_stream += 1;
                self.other_stream = Some(stream);
            }
        } else {
            self.outside += 1;
        }
    }
}

impl fmt::Display for RecordCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} kernels, copies and fills tied to a span", self.tied)?;
        let others = [
            (self.on_other_stream, "of them on another stream than the bound one"),
            (self.unplaced, "of them in graphs whose captured spans are not known"),
            (self.outside, "outside any span"),
            (self.unmatched, "of no known launch"),
            (self.dropped, "dropped"),
        ];
        for (count, what) in others.into_iter().filter(|&(count, _)| count > 0) {
            write!(f, ", {count} {what}")?;
        }
        if let Some(stream) = self.other_stream {
            write!(f, "; the last kernel to miss the bound stream ran on {stream}")?;
        }
        Ok(())
    }
}
