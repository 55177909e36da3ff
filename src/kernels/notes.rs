//! The sentences of a footer that say which kernels a profile lacks or could not place, and why.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::collected::{CollectedKernels, GraphReplay, RecordLosses, WorkRun};
use super::launch::{LaunchCall, OwnerEntry};
use super::placement::Unplaced;
use super::timed_on::LaunchStream;
use crate::model::Entry;
use crate::profile::ActivityKind;
use crate::profile::text::format::{format_memory, format_ns};

/// What a CUPTI that cannot be finalized cost on an H100.
pub(super) const LASTING_COST: &str =
    "for the rest of the run, graph replays can take 7 to 10% longer and host-bound steps 4 to 11%";
pub(super) const LIBTORCH_WARNING: &str =
    "PyTorch is loaded, and its profiler takes CUPTI's records for itself: do not run both at once";
pub(super) const WRONG_REPLAY_WARNING: &str = "CUPTI was started more than once in this process, which before CUDA 13.1 \
    Update 1 can put a graph's kernels under the wrong replay";
/// The most spans or threads that a note lists.
const MAX_NAMES: usize = 5;

#[derive(Default)]
struct SpanKernels {
    on_other_stream: u64,
    all: u64,
}

#[derive(Default)]
pub(super) struct KernelNotes<'a> {
    losses: RecordLosses,
    is_scheduled: bool,
    has_helpers: bool,
    spans: BTreeMap<&'a str, SpanKernels>,
    /// How many kernels ran on each stream other than the bound one.
    other_streams: BTreeMap<LaunchStream, u64>,
    /// The time of work outside any span, by the launching thread's id and name.
    outside_ns: BTreeMap<(u64, &'a str), u64>,
    unplaced: BTreeMap<Unplaced, u64>,
    /// The time of helper threads' work that went to an outermost span.
    under_outermost_ns: u64,
    has_conditional: bool,
    memory_elsewhere: i64,
}

impl<'a> KernelNotes<'a> {
    pub(super) fn new(collected: &CollectedKernels) -> Self {
        let CollectedKernels { losses, is_scheduled, has_helpers, .. } = *collected;
        Self { losses, is_scheduled, has_helpers, ..Self::default() }
    }

    pub(super) fn add_run(&mut self, run: &'a WorkRun, entry: Option<&'a Entry>) {
        if run.work.kind == ActivityKind::Kernel
            && let Some(entry) = entry
        {
            let kernels = self.spans.entry(entry.name()).or_default();
            if let Some(stream) = run.launch.as_ref().and_then(|launch| launch.other_stream(&run.work)) {
                kernels.on_other_stream += 1;
                *self.other_streams.entry(stream).or_default() += 1;
            }
            kernels.all += 1;
        }
        if let Some(launch) = &run.launch {
            self.add_if_outside(launch, entry, run.work.duration_ns);
        }
    }

    pub(super) fn add_replay(&mut self, replayed: &'a GraphReplay, entry: Option<&Entry>) {
        self.has_conditional |= replayed.has_conditional;
        for (work, place) in &replayed.nodes {
            if let Err(why) = place {
                *self.unplaced.entry(*why).or_default() += 1;
            }
            if !matches!(place, Ok(Some(_))) {
                self.add_if_outside(&replayed.launch, entry, work.duration_ns);
            }
        }
    }

    fn add_if_outside(&mut self, launch: &'a LaunchCall, entry: Option<&Entry>, duration_ns: u64) {
        if entry.is_some()
            && launch.owner.is_some_and(|owner| matches!(owner.entry, OwnerEntry::OutermostOn(_)))
        {
            self.under_outermost_ns += duration_ns;
        }
        if let (None, Some(thread)) = (launch.owner, &launch.thread) {
            *self.outside_ns.entry((thread.id, thread.name.as_deref().unwrap_or("thread"))).or_default() +=
                duration_ns;
        }
    }

    pub(super) fn add_memory_elsewhere(&mut self, bytes: i64) {
        self.memory_elsewhere = self.memory_elsewhere.saturating_add(bytes);
    }

    /// Whether work is known to have run without a record.
    pub(super) fn lacks_kernels(&self) -> bool {
        let RecordLosses { untimed, dropped, over_limit, .. } = self.losses;
        untimed + dropped + over_limit > 0 || self.has_conditional
    }

    pub(super) fn finish(self, has_no_kernel: bool) -> Vec<String> {
        let mut notes = self.losses();
        if notes.is_empty() && has_no_kernel {
            notes.push("CUPTI was on, and saw no kernel, copy or fill.".into());
        }
        notes.extend(self.other_streams());
        notes.extend(self.outside());
        if self.under_outermost_ns > 0 {
            notes.push(format!(
                "Work launched by helper threads: {}. It is all under the outermost spans, because it can be launched \
                 after an inner span has ended. If each span waits until its work is launched, set Options::spans_wait.",
                format_ns(self.under_outermost_ns)
            ));
        }
        for (why, count) in &self.unplaced {
            notes.push(format!("Kernels of graphs left under their replay: {count} ({}).", why.reason()));
        }
        if self.has_conditional {
            notes.push(
                "A replayed graph has a conditional node. CUPTI may record only one pass of a loop, so kernel time can \
                 be too low and idle time too high."
                    .into(),
            );
        }
        if self.memory_elsewhere != 0 && !self.is_scheduled {
            let bytes = format_memory(self.memory_elsewhere);
            notes.push(format!("CUDA memory allocated less freed outside these spans: {bytes}."));
        }
        notes
    }

    fn losses(&self) -> Vec<String> {
        let RecordLosses { awaited, untimed, dropped, over_limit, unmatched } = self.losses;
        let losses = [
            (
                awaited,
                "Launches without a kernel record",
                "not finished yet, failed, or captured into a graph",
            ),
            (untimed, "Kernel records without a time", "not finished at the deadline, or not timed by CUPTI"),
            (dropped, "Kernel records dropped", "CUPTI or the worker had no room for them"),
            (over_limit, "Kernel records dropped", "the recording had reached its memory limit"),
            (unmatched, "Kernel records of no known launch", "they are tied to no span"),
        ];
        let losses = losses.into_iter().filter(|(count, ..)| *count > 0);
        losses.map(|(count, what, why)| format!("{what}: {count} ({why}).")).collect()
    }

    /// Names the spans whose kernels their events could not see.
    fn other_streams(&self) -> Option<String> {
        let spans = self.spans.iter().filter(|(_, kernels)| kernels.on_other_stream > 0);
        let spans = spans.map(|(name, SpanKernels { on_other_stream, all })| {
            (*on_other_stream, format!("{name} ({on_other_stream} of {all})"))
        });
        let names = largest(spans.collect(), "spans")?;
        let (busiest, _) = self.other_streams.iter().max_by_key(|&(_, kernels)| kernels)?;
        let how_many = if self.other_streams.len() == 1 { "They" } else { "The most" };
        Some(format!(
            "Kernels ran on another stream than the bound one, so GPU time can miss them: {names}. {how_many} ran on \
             {busiest}."
        ))
    }

    fn outside(&self) -> Option<String> {
        let threads =
            self.outside_ns.iter().map(|((id, name), &ns)| (ns, format!("{name} {id} ({})", format_ns(ns))));
        let (names, total) =
            (largest(threads.collect(), "threads")?, format_ns(self.outside_ns.values().sum()));
        let advice = if self.has_helpers {
            "No span was open then, or spans were on several threads."
        } else {
            "If a span was waiting for it, Options::helper_threads gives it to the outermost span."
        };
        Some(format!("Work launched outside any span: {total}, by the threads {names}. {advice}"))
    }
}

/// Lists the texts with the largest amounts. `None` if there are none.
fn largest(mut all: Vec<(u64, String)>, plural: &str) -> Option<String> {
    all.sort_by_key(|&(amount, _)| Reverse(amount));
    let more = all.len().saturating_sub(MAX_NAMES);
    let mut texts: Vec<_> = all.into_iter().take(MAX_NAMES).map(|(_, text)| text).collect();
    if more > 0 {
        texts.push(format!("{more} more {plural}"));
    }
    if texts.is_empty() { None } else { Some(texts.join(", ")) }
}
