//! Pairs records with their launches, as a stream and in bounded memory.

use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;

use super::harvest::Harvest;
use super::inbox::{self, Call, Launch, Message};
use super::record::{Record, Work};
use super::scope::TracerId;
use crate::profile::ActivityKind;

/// When this many launches are remembered, half are forgotten.
const MAX_LAUNCHES: usize = 100_000;
/// One call can give several records, in different buffers, so the latest launches stay although they have one.
const RECENT_LAUNCHES: u64 = 16 * 1024;

/// A span's name, a device and, if asked for, a kernel's name.
pub(super) type Series = (&'static str, u32, Option<Arc<str>>);

#[derive(Debug)]
struct Remembered {
    launch: Launch,
    number: u64,
    has_record: bool,
}

/// What became of all the kernels, copies and fills so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Counts {
    tied: u64,
    /// Of those, kernels on another stream than the one that their entry was timed on.
    strayed: u64,
    outside: u64,
    unmatched: u64,
    dropped: u64,
}

#[derive(Debug, Default)]
pub(super) struct Join {
    launches: HashMap<u32, Remembered>,
    launched: u64,
    messages: Vec<Message>,
    pub(super) harvests: Vec<Harvest>,
    /// Set if the metric is wanted: whether it has kernels' names.
    metric: Option<bool>,
    /// Nanoseconds since the worker last took them.
    pub(super) times: HashMap<Series, u64>,
    pub(super) counts: Counts,
}

impl Join {
    pub(super) fn new(metric: Option<bool>) -> Self {
        Self { metric, ..Self::default() }
    }

    /// Frees what was remembered. The next attachment may number its launches from 1 again.
    pub(super) fn forget_launches(&mut self) {
        (self.launches, self.messages) = Default::default();
    }

    pub(super) fn read_inbox(&mut self, tracer: TracerId) {
        let mut messages = std::mem::take(&mut self.messages);
        self.drop_records(inbox::take(tracer, &mut messages));
        for message in messages.drain(..) {
            match message {
                Message::Launch(launch) => self.remember(launch),
                Message::Record(record) => self.pair(record),
            }
        }
        self.messages = messages;
    }

    fn drop_records(&mut self, count: u64) {
        self.counts.dropped += count;
        self.harvests.iter_mut().for_each(|harvest| harvest.dropped += count);
    }

    fn remember(&mut self, launch: Launch) {
        if self.launches.len() >= MAX_LAUNCHES {
            self.forget_half();
        }
        self.launched += 1;
        self.launches
            .insert(launch.correlation, Remembered { launch, number: self.launched, has_record: false });
        self.harvests.iter_mut().for_each(|harvest| harvest.expect(&launch));
    }

    /// Keeps those that are most likely to get a record yet.
    #[cold]
    fn forget_half(&mut self) {
        let recent = self.launched - RECENT_LAUNCHES;
        let worth = |known: &Remembered| {
            (!known.has_record || known.launch.call == Call::Graph || known.number > recent, known.number)
        };
        let mut all: Vec<_> = self.launches.values().map(worth).collect();
        let median = *all.select_nth_unstable(MAX_LAUNCHES / 2).1;
        // Removing in place would leave tombstones, for which the table would double.
        let kept: Vec<_> = self.launches.drain().filter(|(_, known)| worth(known) >= median).collect();
        self.launches.extend(kept);
    }

    fn pair(&mut self, record: Record) {
        let (Record::Work(Work { correlation, .. })
        | Record::Memory { correlation, .. }
        | Record::Untimed { correlation }) = record;
        let launch = self.launches.get_mut(&correlation).map(|known| {
            if !std::mem::replace(&mut known.has_record, true) {
                self.harvests.iter_mut().for_each(|harvest| harvest.stop_expecting(&known.launch));
            }
            known.launch
        });
        self.harvests.iter_mut().for_each(|harvest| harvest.add(&record, launch.as_ref()));
        match (record, launch) {
            (Record::Work(work), Some(launch)) => self.count(work, &launch),
            (Record::Work(_), None) => self.counts.unmatched += 1,
            (Record::Untimed { .. }, _) => self.counts.dropped += 1,
            (Record::Memory { .. }, _) => {}
        }
    }

    fn count(&mut self, work: Work, launch: &Launch) {
        let Some(scope) = launch.scope else { return self.counts.outside += 1 };
        self.counts.tied += 1;
        self.counts.strayed += u64::from(has_strayed(&work, launch));
        if let Some(has_names) = self.metric {
            let sum =
                self.times.entry((scope.name, work.device, has_names.then_some(work.name))).or_default();
            *sum = sum.saturating_add(work.duration_ns);
        }
    }
}

/// Whether this is a kernel that its entry's events could not see. A graph's branches have streams of their own and
/// a blocking copy has the legacy one, and both are waited for.
pub(super) fn has_strayed(work: &Work, launch: &Launch) -> bool {
    let timed_on = launch.scope.and_then(|scope| scope.stream);
    launch.call == Call::Work
        && work.kind == ActivityKind::Kernel
        && timed_on.is_some_and(|id| id != work.stream)
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} kernels, copies and fills tied to a span", self.tied)?;
        let others = [
            (self.strayed, "of them on another stream than the bound one"),
            (self.outside, "outside any span"),
            (self.unmatched, "of no known launch"),
            (self.dropped, "dropped"),
        ];
        others
            .iter()
            .filter(|(count, _)| *count > 0)
            .try_for_each(|(count, what)| write!(f, ", {count} {what}"))
    }
}
