//! What a summary holds. Its JSON is made from these types.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;

use super::memory::PoolSummary;

/// Rises when a member of the JSON changes its meaning or goes away.
pub(super) const VERSION: u32 = 1;
pub(super) const MAX_FINDINGS: usize = 3;
/// The kind of the finding about collectives.
pub(super) const COMMUNICATION: &str = "communication";

/// Where the GPU's time went, and what to try. It prints on one screen of 100 columns.
///
/// ```
/// let trace = br#"[{"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 30},
///                  {"ph": "X", "cat": "kernel", "name": "relu", "ts": 20, "dur": 20}]"#;
/// let summary = tracing_cuda::Profile::read_all(&trace[..], "trace")?[0].summary();
/// assert_eq!(summary.busy_time(), Some(std::time::Duration::from_micros(40)));
/// println!("{summary}");
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub(super) version: u32,
    pub(super) process: String,
    pub(super) steps: Option<StepTimes>,
    /// One of `host-bound`, `partly host-bound`, `GPU-bound`, `communication-bound`, `copy-bound` and
    /// `cannot tell`.
    pub(super) verdict: &'static str,
    /// The figures behind the verdict.
    pub(super) reason: String,
    pub(super) busy_ns: Option<u64>,
    pub(super) devices: Vec<DeviceSummary>,
    /// The kind of self time that `spans` has: `kernel`, `gpu` or `host`.
    pub(super) span_time: &'static str,
    pub(super) spans: Vec<TopRow>,
    pub(super) kernels: Vec<TopRow>,
    /// The busiest device, which the verdict, `idle` and `gaps` are about.
    pub(super) main_device: Option<u32>,
    pub(super) idle: Vec<TopRow>,
    pub(super) gaps: Vec<GapRow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) memory: Option<PoolSummary>,
    pub(super) findings: Vec<Finding>,
    pub(super) notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct StepTimes {
    pub(super) name: String,
    pub(super) count: usize,
    pub(super) mean_ns: u64,
    /// Whether the span is only a phase, so that a step runs from one start of it to the next.
    pub(super) is_phase: bool,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct DeviceSummary {
    pub(super) index: u32,
    pub(super) name: String,
    /// From the start of its first work to the end of its last. With events alone, the time inside timed spans.
    pub(super) time_ns: u64,
    /// `None` with events alone.
    #[serde(flatten)]
    pub(super) split: Option<DeviceSplit>,
}

/// Where a device's time went. Every instant counts once: as compute, communication, copies or idle, in that order.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct DeviceSplit {
    pub(super) busy_ns: u64,
    pub(super) compute_ns: u64,
    pub(super) copies_ns: u64,
    pub(super) communication_ns: u64,
    /// Collectives during compute, which cost no time of their own.
    pub(super) hidden_communication_ns: u64,
    pub(super) idle_ns: u64,
}

/// One of the names that have the most time.
#[derive(Clone, Debug, Serialize)]
pub(super) struct TopRow {
    pub(super) name: String,
    pub(super) ns: u64,
    /// Its share of all names' time, from 0 to 1.
    pub(super) share: f64,
    /// Calls or, for idle time, gaps.
    pub(super) count: u64,
}

/// One of the longest gaps in the device's work.
#[derive(Clone, Debug, Serialize)]
pub(super) struct GapRow {
    pub(super) ns: u64,
    /// When it began, counted from the start of the device's first work.
    pub(super) at_ns: u64,
    /// Where the host spent most of it.
    pub(super) host_in: String,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Finding {
    pub(super) kind: &'static str,
    /// The time at stake, by which findings are ordered.
    pub(super) ns: u64,
    pub(super) evidence: String,
    pub(super) advice: &'static str,
}

impl Summary {
    /// How long at least one kernel, copy or fill ran, on any device. `None` without kernel records.
    pub fn busy_time(&self) -> Option<Duration> {
        self.busy_ns.map(Duration::from_nanos)
    }

    /// Writes all that is printed as one JSON object, with names in full and times in nanoseconds.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        out.write_all(&serde_json::to_vec_pretty(self)?)?;
        writeln!(out)
    }

    /// Puts what the other ranks show in the place of the guess that one rank allows.
    pub(crate) fn add_straggler(&mut self, waited_ns: u64, text: String) {
        self.findings.retain(|finding| finding.kind != COMMUNICATION);
        let advice = "Compare that rank's input sizes, data loading and GPU clocks with the others'.";
        self.findings.insert(0, Finding { kind: "straggler", ns: waited_ns, evidence: text, advice });
        self.findings.truncate(MAX_FINDINGS);
    }

    pub(crate) fn add_note(&mut self, note: String) {
        self.notes.push(note);
    }
}
