//! The verdict, and what to try. Each finding needs its own evidence, above a share that is worth acting on.

use serde::Serialize;

use super::devices::{Device, Split};
use super::idle::Idle;
use super::top::OUTSIDE_SPANS;
use super::{Summary, share, waits};
use crate::profile::intervals::Intervals;
use crate::profile::names::is_pageable;
use crate::profile::steps::Steps;
use crate::profile::text::escape::Printable;
use crate::profile::text::format::{count, format_ns};
use crate::profile::text::short::cut;
use crate::profile::{Profile, Verdict};

pub(super) const CANNOT_TELL: &str = "cannot tell";
pub(super) const COMMUNICATION: &str = "communication";
const HOST_BOUND: &str = "host-bound";
const GPU_BOUND: &str = "GPU-bound";

/// Shares of a device's time from which something is reported.
const IDLE_SHARE: f64 = 0.15;
const COMMUNICATION_SHARE: f64 = 0.10;
const IDLE_AFTER_WAITS_SHARE: f64 = 0.03;
const MID_STEP_WAITS_SHARE: f64 = 0.10;
/// A share of its busy time.
const PAGEABLE_SHARE: f64 = 0.05;

const FEWER_LAUNCHES: &str = "Launch less often: replay the step as a CUDA graph, fuse small kernels, or use a \
                              larger batch. Faster kernels would not help.";

#[derive(Clone, Debug, Serialize)]
pub(super) struct Finding {
    pub(super) kind: &'static str,
    /// The time at stake, by which findings are ordered.
    pub(super) ns: u64,
    pub(super) evidence: String,
    pub(super) advice: &'static str,
}

impl Finding {
    pub(super) fn straggler(ns: u64, evidence: String) -> Self {
        let advice = "Compare that rank's input sizes, data loading and GPU clocks with the others'.";
        Self { kind: "straggler", ns, evidence, advice }
    }
}

impl Summary {
    pub(super) fn judge_by_kernels(&mut self, steps: &Steps<'_>, device: &Device, split: Split, idle: &Idle) {
        let profile = steps.tree.profile;
        // A server is idle between its steps for want of requests, which says nothing about a step.
        let has_steps = steps.entries.len() > 1;
        let between_ns = if has_steps { idle.outside_ns } else { 0 };
        let (time_ns, late_ns) =
            (device.time_ns - between_ns, idle.in_spans_ns + idle.outside_ns - between_ns);
        let (idle_ns, late_share) = (split.idle_ns - between_ns, share(late_ns, time_ns));
        let queued_ns = idle_ns - late_ns - idle.unknown_ns;

        let whole = if has_steps { "a step" } else { "the time" };
        let is_idle = format!("the GPU is idle for {} of {whole}", percent(idle_ns, time_ns));
        (self.verdict, self.reason) =
            if profile.coverage.lacks_kernels && share(idle_ns, time_ns) >= IDLE_SHARE {
                (CANNOT_TELL, "some work left no kernel record, and shows as idle time".to_owned())
            } else if late_share >= 0.5 {
                (HOST_BOUND, is_idle)
            } else if share(idle.unknown_ns, time_ns) >= IDLE_SHARE {
                (CANNOT_TELL, format!("{is_idle}, and the trace lacks the launches that would show why"))
            } else if share(idle_ns, time_ns) >= 0.5 && queued_ns > split.communication_ns.max(late_ns) {
                (CANNOT_TELL, format!("{is_idle}, mostly after its next work had been launched"))
            } else if split.communication_ns > split.compute_ns.max(late_ns) {
                let part = percent(split.communication_ns, time_ns);
                ("communication-bound", format!("the GPU does nothing but communicate for {part} of {whole}"))
            } else if late_share >= IDLE_SHARE {
                ("partly host-bound", is_idle)
            } else if let Some((ns, place)) = idle.edge.as_ref().filter(|(ns, _)| *ns > device.time_ns / 2) {
                let (time, place) = (format_ns(*ns), quoted(place));
                let edge =
                    format!("the host spent {time}, mostly in {place}, before or after all the GPU's work");
                (CANNOT_TELL, format!("{edge}. Record more steps to see whether that repeats"))
            } else {
                (GPU_BOUND, format!("the GPU is busy for {} of {whole}", percent(split.busy_ns, time_ns)))
            };

        if late_share >= IDLE_SHARE && !profile.coverage.lacks_kernels {
            self.findings.push(late_host(idle, late_ns, between_ns, steps.entries.len()));
            self.notes.push(
                "Recording kernels slows a host-bound step (8.6 ms became 13.2 ms on an H100), and so inflates its \
                 idle time."
                    .to_owned(),
            );
        }
        if share(queued_ns, time_ns) >= IDLE_SHARE {
            self.notes.push(format!(
                "For {} the GPU was idle though work had been launched. That is the time between very short kernels, \
                 a wait for another stream or process, or kernels that the profile lacks.",
                format_ns(queued_ns)
            ));
        }
        if share(between_ns, device.time_ns) >= IDLE_SHARE {
            self.findings.push(Finding {
                kind: "idle between steps",
                ns: between_ns,
                evidence: format!(
                    "The GPU waited {} ({} of the time) while the host was outside any span.",
                    format_ns(between_ns),
                    percent(between_ns, device.time_ns)
                ),
                advice: "Unless it was waiting for requests, prepare the next step's input during the current one.",
            });
        }
        self.findings.extend(hidden_wait(steps, idle, device.time_ns));
        self.findings.extend(pageable_copies(profile, device.index, split));
        self.findings.extend(communication(split, device.time_ns));
    }

    pub(super) fn judge_by_events(&mut self, steps: &Steps<'_>) {
        self.notes.push(
            "With events alone, a span's time includes the gaps between its kernels: compute, copies, idle time and \
             waits cannot be told apart. Record kernels (the feature `cupti`) to see them."
                .to_owned(),
        );
        let name = steps.iter().next().map(|step| step.name());
        let verdicts = steps.tree.profile.verdicts().filter(|(step, _)| Some(step.name()) == name);
        let verdicts: Vec<_> = verdicts.map(|(_, verdict)| verdict).collect();
        let with = |wanted| verdicts.iter().filter(|&&verdict| verdict == wanted).count();
        let (host_bound, gpu_bound, all) =
            (with(Verdict::HostBound), with(Verdict::GpuBound), verdicts.len());
        let of_all = |some| format!("in {some} of {}", count(all as u64, "step"));
        if 2 * gpu_bound > all {
            (self.verdict, self.reason) =
                (GPU_BOUND, format!("the GPU had work queued {}", of_all(gpu_bound)));
        } else if 2 * host_bound > all {
            (self.verdict, self.reason) =
                (HOST_BOUND, format!("the GPU kept running out of work {}", of_all(host_bound)));
            let most = self.spans.first().map(|top| {
                format!(
                    " The largest share of their time, gaps included, is in {} ({:.0}%).",
                    quoted(&top.name),
                    top.share * 100.0
                )
            });
            let evidence =
                format!("The GPU waited for the host {}.{}", of_all(host_bound), most.unwrap_or_default());
            let ns = self.steps.as_ref().map_or(0, |steps| steps.mean_ns.saturating_mul(host_bound as u64));
            self.findings.push(Finding { kind: HOST_BOUND, ns, evidence, advice: FEWER_LAUNCHES });
        } else {
            self.reason =
                format!("events show the host behind {}, and the GPU in {gpu_bound}", of_all(host_bound));
        }
    }
}

fn late_host(idle: &Idle, late_ns: u64, between_ns: u64, steps: usize) -> Finding {
    let in_all = format_ns(late_ns);
    let mut evidence = match steps {
        0 | 1 => format!("The GPU waited {in_all} for the host"),
        _ => format!("The GPU waited {} a step for the host", format_ns(late_ns / steps as u64)),
    };
    let place = idle.places.iter().find(|place| !place.name.starts_with('('));
    let outside = idle.places.first().filter(|place| place.name == OUTSIDE_SPANS && between_ns == 0);
    match (outside, place) {
        (Some(outside), _) => {
            evidence += &format!(", {} of it outside any span", percent(outside.ns, late_ns))
        }
        (_, Some(place)) => {
            evidence += &format!(", {} of it in {}", percent(place.ns, late_ns), quoted(&place.name))
        }
        _ => {}
    }
    let is_most = |ns: u64| ns > late_ns / 2;
    let advice = if is_most(idle.in_long_calls_ns) {
        evidence += ". Most of the wait is in driver calls of over 1 ms.";
        "That is usual at start-up: profile after a few warm-up steps. If it stays, reuse allocations."
    } else if is_most(idle.long_ns.saturating_sub(between_ns)) {
        evidence += ". Most of the wait is in gaps of over 1 ms.";
        match place.is_some_and(|place| place.name.contains("DataLoader")) {
            true => "Load batches in the background: raise the DataLoader's num_workers.",
            false => "Make that host work faster, or do it on another thread while the GPU runs.",
        }
    } else {
        evidence += &format!(
            ". Most of the wait is in short gaps between {} launches",
            idle.launches / steps.max(1) as u64
        );
        evidence += if steps > 1 { " a step." } else { "." };
        FEWER_LAUNCHES
    };
    Finding { kind: HOST_BOUND, ns: late_ns, evidence, advice }
}

fn hidden_wait(steps: &Steps<'_>, idle: &Idle, time_ns: u64) -> Option<Finding> {
    let matters = |waits: &waits::Waits<'_>| {
        share(waits.idle_ns, time_ns) >= IDLE_AFTER_WAITS_SHARE
            || share(waits.mid_step_ns, time_ns) >= MID_STEP_WAITS_SHARE && waits.idle_ns > 0
    };
    let waits = waits::by_place(steps, &idle.late).into_iter().filter(matters).max()?;
    let around = waits.around.map(|around| format!(" in {}", quoted(around))).unwrap_or_default();
    let span = if waits.span == waits.call { "The host".to_owned() } else { quoted(waits.span) };
    Some(Finding {
        kind: "hidden wait",
        ns: waits.idle_ns,
        evidence: format!(
            "{span}{around} blocked for {} in {} of {}, which left the GPU idle for {} ({}).",
            format_ns(waits.total_ns),
            count(waits.count, "call"),
            quoted(waits.call),
            format_ns(waits.idle_ns),
            percent(waits.idle_ns, time_ns),
        ),
        advice: match waits.call.contains("Free") {
            true => {
                "Freeing device memory waits for the GPU: reuse the buffers, or free them in stream order."
            }
            false => "Keep the value on the GPU, or launch the next work before you wait for it.",
        },
    })
}

fn pageable_copies(profile: &Profile, device: u32, split: Split) -> Option<Finding> {
    let copies =
        profile.activities.iter().filter(|copy| copy.track.device_index == device && is_pageable(copy));
    let ns = copies.clone().map(|copy| copy.interval()).collect::<Intervals>().total_ns();
    if share(ns, split.busy_ns) < PAGEABLE_SHARE {
        return None;
    }
    let bytes: Option<f64> = copies.clone().map(|copy| Some(copy.bytes? as f64)).sum();
    let rate = bytes.map(|bytes| format!(", for {:.1} MB at {:.1} GB/s", bytes / 1e6, bytes / ns as f64));
    Some(Finding {
        kind: "pageable copies",
        ns,
        evidence: format!(
            "Copying from or to pageable memory took {} ({} of the busy time) in {}{}.",
            format_ns(ns),
            percent(ns, split.busy_ns),
            count(copies.count() as u64, "call"),
            rate.unwrap_or_default(),
        ),
        advice: "Use pinned host memory, with which a copy is faster and does not block the host.",
    })
}

fn communication(split: Split, time_ns: u64) -> Option<Finding> {
    let Split { communication_ns: ns, hidden_communication_ns: hidden_ns, .. } = split;
    (share(ns, time_ns) >= COMMUNICATION_SHARE).then(|| Finding {
        kind: COMMUNICATION,
        ns,
        evidence: format!(
            "Collectives ran alone for {} ({} of the time); only {} of their time is hidden behind compute.",
            format_ns(ns),
            percent(ns, time_ns),
            percent(hidden_ns, ns + hidden_ns),
        ),
        advice: "That includes waiting for other ranks: give `tracing-cuda merge` every rank's trace to find a \
                 straggler. If there is none, overlap the collectives with compute.",
    })
}

fn percent(part: u64, whole: u64) -> String {
    match share(part, whole) * 100.0 {
        ..1.0 if part > 0 => "under 1%".to_owned(),
        99.5.. if part < whole => "over 99%".to_owned(),
        percent => format!("{percent:.0}%"),
    }
}

pub(super) fn quoted(name: &str) -> String {
    format!("`{}`", cut(&Printable(name).to_string(), 60))
}
