//! Why a run is slow, on one screen. It states nothing that the profile holds no evidence for.

mod devices;
mod findings;
mod idle;
mod text;
mod top;
mod waits;

use std::io::{self, Write};
use std::ops::Range;
use std::time::Duration;

use serde::Serialize;

use self::devices::Device;
use self::findings::Finding;
use self::idle::{Gap, Idle};
use self::top::Top;
use super::measure::Tree;
use super::steps::{self, Steps};
use super::{Measure, Profile};

/// Rises when a member of the JSON changes its meaning or goes away.
const VERSION: u32 = 1;
const MAX_FINDINGS: usize = 3;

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
    version: u32,
    process: String,
    steps: Option<StepTimes>,
    /// One of `host-bound`, `partly host-bound`, `GPU-bound`, `communication-bound` and `cannot tell`.
    verdict: &'static str,
    /// The figures behind the verdict.
    reason: String,
    busy_ns: Option<u64>,
    devices: Vec<Device>,
    /// The kind of self time that `spans` has: `kernel`, `gpu` or `host`.
    span_time: &'static str,
    spans: Vec<Top>,
    kernels: Vec<Top>,
    /// The busiest device, which the verdict, `idle` and `gaps` are about.
    main_device: Option<u32>,
    idle: Vec<Top>,
    gaps: Vec<Gap>,
    findings: Vec<Finding>,
    notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
struct StepTimes {
    name: String,
    count: usize,
    mean_ns: u64,
}

impl Profile {
    /// What held the run up, the spans and kernels that took longest, and up to three things to try.
    pub fn summary(&self) -> Summary {
        let tree = Tree::new(self);
        let steps = Steps::named(&tree, steps::shared_name(&[self]));
        let (devices, busy_ns) = devices::of(self);
        let (measure, span_time) = match busy_ns {
            Some(_) => (Measure::Kernel, "kernel"),
            None if self.has(Measure::Gpu) => (Measure::Gpu, "gpu"),
            None => (Measure::Host, "host"),
        };
        let length_ns = |(step, on_gpu): (_, Option<Range<u64>>)| {
            u128::from(steps::length_ns(step).max(on_gpu.map_or(0, |time| time.end - time.start)))
        };
        let total_ns: u128 = steps.iter().zip(steps.kernel_times()).map(length_ns).sum();
        let count = steps.entries.len();
        let mut summary = Summary {
            version: VERSION,
            process: self.process.to_string(),
            steps: steps.iter().next().map(|first| StepTimes {
                name: first.name().to_owned(),
                count,
                mean_ns: (total_ns / count as u128) as u64,
            }),
            verdict: findings::CANNOT_TELL,
            reason: "nothing was timed on a GPU".to_owned(),
            busy_ns,
            devices: Vec::new(),
            span_time,
            spans: top::spans(&tree, measure),
            kernels: top::kernels(self),
            main_device: None,
            idle: Vec::new(),
            gaps: Vec::new(),
            findings: Vec::new(),
            notes: Vec::new(),
        };
        let with_kernels = devices.iter().filter_map(|device| Some((device, device.split?)));
        if let Some((device, split)) = with_kernels.rev().max_by_key(|(_, split)| split.busy_ns) {
            let idle = Idle::of(&tree, &steps, device.index);
            summary.judge_by_kernels(&steps, device, split, &idle);
            (summary.main_device, summary.idle, summary.gaps) =
                (Some(device.index), idle.places, idle.largest);
        } else if measure == Measure::Gpu {
            summary.judge_by_events(&steps);
        }
        summary.devices = devices;
        summary.findings.sort_by_key(|finding| std::cmp::Reverse(finding.ns));
        summary.findings.truncate(MAX_FINDINGS);
        summary.notes.extend(self.caveats());
        summary
    }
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
    pub(super) fn add_straggler(&mut self, waited_ns: u64, text: String) {
        self.findings.retain(|finding| finding.kind != findings::COMMUNICATION);
        self.findings.insert(0, Finding::straggler(waited_ns, text));
        self.findings.truncate(MAX_FINDINGS);
    }

    pub(super) fn add_note(&mut self, note: String) {
        self.notes.push(note);
    }
}

/// `part` of `whole`, from 0 to 1.
fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}
