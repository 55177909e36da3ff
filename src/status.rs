//! What the layer is doing and, if that is nothing, why.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use crate::clock::{self, SECOND};
use crate::model::{EMPTY_STREAM, Problem, Untimed, UntimedCounts};
use crate::running::RunningLayer;
use crate::worker::{EntryTotals, Worker};
use crate::{Incident, StreamStatus, cuda};

const MAX_STREAMS_SHOWN: usize = 16;

/// A layer's state at one moment. Print it when a report is not what you expected.
///
/// Once threads are at rest, `entered = timed + untimed + pending + open`, exactly.
#[derive(Clone, Debug)]
pub struct Status {
    is_enabled: bool,
    mode: String,
    has_nvtx_tool: bool,
    #[cfg(feature = "cupti")]
    cupti: String,
    exports: Vec<String>,
    omitted_gpu_spans: u64,
    totals: EntryTotals,
    split_error: f64,
    unsampled_time: Duration,
    pending: u64,
    open: u64,
    streams: Vec<StreamStatus>,
    last_incident: Option<Incident>,
    problems: Vec<String>,
}

impl Status {
    pub(crate) fn new(worker: &RunningLayer, has_nvtx_tool: bool, exports: Vec<String>) -> Self {
        let (shared, settings) = (&worker.shared, &worker.shared.settings);
        let mode = match settings.budget.share() {
            _ if settings.synchronize => "timing every entry and waiting for the GPU at each".into(),
            _ if !shared.recordings.running().is_empty() => "recording".into(),
            _ if !settings.samples() => "timing every entry".into(),
            share => format!("timing within a budget of {}%", (share * 100.0) as f32),
        };
        #[cfg(feature = "cupti")]
        let cupti = worker.kernels.describe();
        let tracker = worker.tracker();
        let mut kinds = tracker.as_ref().map(|tracker| tracker.problems()).unwrap_or_default();
        kinds.extend(worker.own_problems());
        let (split_error, unsampled_time) = tracker.as_ref().map(|it| it.split_quality()).unwrap_or_default();
        let seem_streams_empty = tracker.as_ref().is_some_and(|tracker| tracker.seem_streams_empty());
        let mut status = Self {
            split_error,
            unsampled_time,
            is_enabled: shared.is_on(),
            mode,
            has_nvtx_tool,
            #[cfg(feature = "cupti")]
            cupti,
            exports,
            omitted_gpu_spans: shared.omitted_gpu_spans.load(Relaxed),
            totals: tracker.as_ref().map(|tracker| tracker.totals()).unwrap_or_default(),
            pending: tracker.as_ref().map_or(0, |tracker| tracker.pending()),
            open: tracker.as_ref().map_or(0, |tracker| tracker.open()),
            streams: tracker.as_ref().map(|tracker| tracker.streams(clock::now())).unwrap_or_default(),
            last_incident: tracker.and_then(|tracker| tracker.last_incident()),
            problems: Vec::new(),
        };
        status.problems = explain(worker, status.totals.entered == 0, kinds);
        let memory_is_off =
            |reason| format!("GPU memory is not followed, because {reason}. Times are not affected.");
        status.problems.extend(worker.memory.off_reason().map(memory_is_off));
        status.problems.extend(seem_streams_empty.then(|| EMPTY_STREAM.into()));
        status
    }

    /// Whether the layer is switched on.
    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    /// Entries that the layer has seen while on.
    pub fn entered(&self) -> u64 {
        self.totals.entered
    }

    /// Entries that got a GPU time.
    pub fn timed(&self) -> u64 {
        self.totals.timed
    }

    /// Entries that will never get one, by reason.
    pub fn untimed(&self) -> impl Iterator<Item = (Untimed, u64)> {
        self.totals.untimed.iter()
    }

    /// Entries that the host has exited and the GPU has not been seen to finish.
    pub fn pending(&self) -> u64 {
        self.pending
    }

    /// Entries that are being timed and that the host has not exited.
    pub fn open(&self) -> u64 {
        self.open
    }

    /// Events recorded on the program's streams.
    pub fn events(&self) -> u64 {
        self.totals.events
    }

    /// What those events cost, each on the host or on its stream, whichever is more.
    pub fn overhead(&self) -> Duration {
        Duration::from_nanos(self.totals.cost_ns)
    }

    /// An estimate of the share of recent GPU time that the metrics have under the wrong span, from 0 to 1.
    pub fn split_error(&self) -> f64 {
        self.split_error
    }

    /// What each stream last finished, and what it has in flight.
    pub fn streams(&self) -> &[StreamStatus] {
        &self.streams
    }

    /// The latest fault, stall or failed call.
    pub fn last_incident(&self) -> Option<&Incident> {
        self.last_incident.as_ref()
    }

    /// What is wrong and what to do about it, in sentences for people.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let EntryTotals { entered, timed, untimed, events, .. } = self.totals;
        match self.is_enabled {
            true => writeln!(f, "tracing-cuda: on, {}", self.mode)?,
            false => writeln!(f, "tracing-cuda: off")?,
        }
        writeln!(
            f,
            "NVTX: {}",
            if self.has_nvtx_tool { "a tool is attached" } else { "no tool is attached" }
        )?;
        #[cfg(feature = "cupti")]
        writeln!(f, "CUPTI: {}", self.cupti)?;
        writeln!(f, "{}", self.exports.join("\n"))?;
        if self.omitted_gpu_spans > 0 {
            writeln!(f, "Traces: {} GPU spans omitted", self.omitted_gpu_spans)?;
        }
        writeln!(f, "Events: {events}, costing {:.1?}", self.overhead())?;
        if self.split_error > 0.0 || !self.unsampled_time.is_zero() {
            let (percent, unsampled) = (100.0 * self.split_error, self.unsampled_time);
            writeln!(
                f,
                "Split among spans: within about {percent:.1}% lately; {unsampled:.1?} in all was split with no sample"
            )?;
        }
        write!(f, "Entries: {entered} entered, {timed} timed, {} pending, {} open", self.pending, self.open)?;
        write!(f, ", {} untimed", untimed.total())?;
        for (reason, count) in untimed.iter() {
            write!(f, "\n  {count}: {reason}")?;
        }

        let mut streams: Vec<_> = self.streams.iter().collect();
        streams.sort_by_key(|stream| stream.in_flight().is_empty());
        for stream in streams.iter().take(MAX_STREAMS_SHOWN) {
            write!(f, "\n{stream}")?;
        }
        if streams.len() > MAX_STREAMS_SHOWN {
            write!(f, "\nand {} more streams", streams.len() - MAX_STREAMS_SHOWN)?;
        }
        if let Some(incident) = &self.last_incident {
            write!(f, "\nLast incident: {incident}")?;
        }
        for problem in &self.problems {
            write!(f, "\n{problem}")?;
        }
        Ok(())
    }
}

/// Explains the entries of one recording. `lacks_times` says that none of them got the GPU time that it needs.
pub(crate) fn explain_recording(
    worker: &Worker,
    is_empty: bool,
    lacks_times: bool,
    untimed: &UntimedCounts,
) -> Vec<String> {
    let conditions = [
        (Problem::Unbound, lacks_times && untimed.get(Untimed::Unbound) > 0),
        (Problem::NoContext, lacks_times && untimed.get(Untimed::NoContext) > 0),
        (Problem::WrongStream, untimed.get(Untimed::WrongStream) > 0),
    ];
    let of_entries = conditions.into_iter().filter(|&(_, holds)| holds).map(|(problem, _)| problem);
    explain(worker, is_empty, of_entries.chain(worker.own_problems()).collect())
}

/// Puts `kinds` into sentences, after what is wrong with the layer as a whole. `is_empty` says that no span was entered.
fn explain(worker: &Worker, is_empty: bool, kinds: Vec<Problem>) -> Vec<String> {
    let shared = &worker.shared;
    let Some(last_error) = worker.tracker().map(|tracker| tracker.last_error()) else {
        return vec![
            "This process was forked after the layer was built: build a new one in the child.".into(),
        ];
    };
    let mut problems = Vec::new();
    let mut say = |applies: bool, problem: &str| problems.extend(applies.then(|| problem.to_owned()));

    let is_on = shared.is_on();
    say(!is_on, "The layer is switched off: call Handle::set_enabled(true).");
    match (cuda::check_driver(), last_error) {
        (Err(error), _) => say(true, &format!("Only host times are available: {error}.")),
        (_, Some(error)) => say(true, &format!("Last driver error: {error}.")),
        _ => {}
    }
    let silent_for = clock::now().saturating_sub(worker.awake_at.load(Relaxed)) / SECOND;
    match worker.panic.get() {
        Some(cause) => say(true, &format!("The worker thread has stopped: {cause}.")),
        None => say(
            silent_for >= 2,
            &format!("The worker has been in a driver call or a sink for {silent_for} s."),
        ),
    }

    if is_empty && is_on {
        say(
            true,
            "No span was entered. If some should have been: a global filter such as EnvFilter(\"info\") hides TRACE \
             spans, like candle's, from every layer, so put it on the logging layer only; and spans created before \
             the subscriber was installed stay disabled, so install it before the model is built.",
        );
        let level = LevelFilter::current();
        say(level == LevelFilter::OFF, "No subscriber is installed, or its filter lets nothing through.");
        say(
            level > LevelFilter::OFF && level < LevelFilter::TRACE,
            &format!("The filter now stops at {level}."),
        );
    }
    // The driver's own error, above, says more than that there is no driver.
    problems.extend(kinds.iter().filter(|kind| **kind != Problem::NoDriver).map(Problem::to_string));
    problems
}
