//! What to try. Each finding needs its own evidence, above a share that is worth acting on.

use super::data::{COMMUNICATION, Finding, Summary, TopRow};
use super::idle::Idle;
use super::top::OUTSIDE_SPANS;
use super::waits;
use crate::profile::activity::Activity;
use crate::profile::intervals::Intervals;
use crate::profile::roles::{CallRole, WorkRole, is_data_loader};
use crate::profile::steps::{StepRepeat, Steps};
use crate::profile::text::format::{count, format_ns, percent, share};
use crate::profile::text::short::quoted;
use crate::profile::verdict::{Bound, DeviceTime, Diagnosis};

/// Shares of a device's time from which something is reported.
const IDLE_SHARE: f64 = 0.15;
const COMMUNICATION_SHARE: f64 = 0.10;
const COPY_SHARE: f64 = 0.25;
const IDLE_AFTER_WAITS_SHARE: f64 = 0.03;
/// Pageable copies are easy to avoid, so they are reported from this share of the busy time.
const PAGEABLE_SHARE: f64 = 0.05;
/// With fewer launches than this in a step, launching less often cannot gain much.
const MANY_LAUNCHES: u64 = 10;

/// What the findings are drawn from: the time that the verdict is about, on the busiest device.
struct Judged<'a> {
    steps: &'a Steps<'a>,
    diagnosis: &'a Diagnosis<'a>,
    device: &'a DeviceTime<'a>,
    idle: &'a Idle,
}

/// Adds the findings and notes that kernel records allow.
pub(super) fn add_all(
    summary: &mut Summary,
    steps: &Steps<'_>,
    diagnosis: &Diagnosis<'_>,
    device: &DeviceTime<'_>,
    idle: &Idle,
) {
    let (judged, split) = (Judged { steps, diagnosis, device, idle }, diagnosis.split);
    if share(split.late_ns, split.all_ns) >= IDLE_SHARE {
        summary.findings.push(judged.late_host(&mut summary.notes));
    }
    let queued_ns = split.all_ns - split.busy_ns() - split.late_ns - split.unknown_ns;
    if share(queued_ns, split.all_ns) >= IDLE_SHARE {
        let cause = match 2 * split.blocked_ns > queued_ns {
            true => {
                "It was waiting for another stream, device or process, or running work that the profile lacks."
            }
            false => "That is the time between very short kernels, which fusing them would save.",
        };
        summary.notes.push(format!(
            "For {} the GPU was idle though work had been launched. {cause}",
            format_ns(queued_ns)
        ));
    }
    let others = [judged.between_steps(), judged.hidden_wait(), judged.copies(), judged.communication()];
    summary.findings.extend(others.into_iter().flatten());
}

/// The finding for steps that events alone show to be host-bound. `largest` is the span with the most self time.
pub(super) fn late_host_by_events(steps: &Steps<'_>, largest: Option<&TopRow>) -> Finding {
    let mut evidence = "The GPU waited for the host in most steps.".to_owned();
    if let Some(TopRow { name, share, .. }) = largest {
        let (name, percent) = (quoted(name), share * 100.0);
        evidence +=
            &format!(" The largest share of their time, gaps included, is in {name} ({percent:.0}%).");
    }
    Finding {
        kind: Bound::Host.label(),
        ns: steps.typical().fold(0, |sum, step| steps.list[step].length_ns().saturating_add(sum)),
        evidence,
        advice: "Do less on the host in each step: fuse small kernels, use a larger batch, or capture the launches in \
                 a CUDA graph if they are not in one. Faster kernels would not help.",
    }
}

impl Judged<'_> {
    /// The device's work in the time that was judged.
    fn work(&self) -> impl Iterator<Item = (&Activity, WorkRole)> + Clone {
        let profile = self.steps.tree.profile;
        let own = profile.work().filter(|(_, work)| {
            work.track.device_index == self.device.index && self.diagnosis.covers(work.start_ns)
        });
        own.map(|(index, work)| (work, profile.work_roles[index]))
    }

    /// How long work with this role ran while no compute kernel did.
    fn alone_ns(&self, role: WorkRole) -> u64 {
        let time: Intervals =
            self.work().filter(|&(_, own)| own == role).map(|(work, _)| work.interval()).collect();
        let with_compute: Intervals = time.iter().chain(self.device.compute.iter()).collect();
        self.diagnosis.covered_ns(&with_compute) - self.diagnosis.covered_ns(&self.device.compute)
    }

    fn of_the_time(&self, ns: u64) -> String {
        format!("{} ({} of the time)", format_ns(ns), percent(ns, self.diagnosis.split.all_ns))
    }

    fn late_host(&self, notes: &mut Vec<String>) -> Finding {
        let (idle, late_ns) = (self.idle, self.diagnosis.split.late_ns);
        let is_covered = |step: &&StepRepeat| self.diagnosis.covers(step.time.start + step.length_ns() / 2);
        let steps = self.steps.list.iter().filter(is_covered).count().max(1) as u64;
        let a_step = if steps > 1 { " a step" } else { "" };
        let mut evidence = format!("The GPU waited {}{a_step} for the host", format_ns(late_ns / steps));
        let is_judged = |place: &&TopRow| place.name != OUTSIDE_SPANS || self.diagnosis.between_steps_ns == 0;
        let place = idle.host_places.iter().find(is_judged);
        if let Some(TopRow { name, ns, .. }) = place {
            let place = if name == OUTSIDE_SPANS {
                "outside any span".to_owned()
            } else {
                format!("in {}", quoted(name))
            };
            evidence += &format!(", {} of it {place}", percent(*ns, idle.late_ns));
        }

        let launches = self.work().filter(|(work, _)| !work.in_graph).count() as u64 / steps;
        let time_ns = |in_graph: bool| -> f64 {
            self.work()
                .filter(|(work, _)| work.in_graph == in_graph)
                .map(|(work, _)| work.duration_ns as f64)
                .sum()
        };
        let is_most = |ns: u64| ns > idle.late_ns / 2;
        let host_work = match place.is_some_and(|place| is_data_loader(&place.name)) {
            true => "Load batches in the background: raise the DataLoader's num_workers.",
            false => "Make that host work faster, or do it on another thread while the GPU runs.",
        };
        let advice = if is_most(idle.in_long_calls_ns) {
            evidence += ". Most of the wait is in driver calls of over 1 ms.";
            "That is usual at start-up: profile after a few warm-up steps. If it stays, reuse allocations."
        } else if is_most(idle.long_ns) {
            evidence += ". Most of the wait is in gaps of over 1 ms.";
            host_work
        } else if launches < MANY_LAUNCHES {
            evidence += ". There are few launches, so the time goes to other work on the host.";
            host_work
        } else {
            evidence += &format!(". Most of the wait is in short gaps between {launches} launches{a_step}.");
            notes.push(
                "Recording kernels slows a program's launches, and so inflates its idle time.".to_owned(),
            );
            match time_ns(true) > time_ns(false) {
                true => {
                    "Most of the work is in graphs already. Capture the launches between them too, or fuse those."
                }
                false => {
                    "Launch less often: replay the step as a CUDA graph, fuse small kernels, or use a larger batch."
                }
            }
        };
        let kind = match self.diagnosis.bound {
            Bound::Host | Bound::PartlyHost => Bound::Host.label(),
            _ => "waits for the host",
        };
        Finding { kind, ns: late_ns, evidence, advice }
    }

    fn between_steps(&self) -> Option<Finding> {
        let ns = self.diagnosis.between_steps_ns;
        let whole_ns = self.diagnosis.split.all_ns + ns;
        (share(ns, whole_ns) >= IDLE_SHARE).then(|| Finding {
            kind: "idle between steps",
            ns,
            evidence: format!(
                "The GPU waited {} ({} of the time) while the host was outside any span.",
                format_ns(ns),
                percent(ns, whole_ns)
            ),
            advice: "Unless it was waiting for requests, prepare the next step's input during the current one.",
        })
    }

    fn hidden_wait(&self) -> Option<Finding> {
        let whole_ns = self.diagnosis.split.all_ns + self.diagnosis.between_steps_ns;
        let waits = waits::by_place(self.steps, &self.idle.late, self.diagnosis).into_iter().max()?;
        if share(waits.idle_ns, whole_ns) < IDLE_AFTER_WAITS_SHARE {
            return None;
        }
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
                percent(waits.idle_ns, whole_ns),
            ),
            advice: match CallRole::of(waits.call) {
                CallRole::Free => {
                    "Freeing device memory waits for the GPU: reuse the buffers, or free them in stream order."
                }
                _ => "Keep the value on the GPU, or launch the next work before you wait for it.",
            },
        })
    }

    /// The kind of copy that ran longest with no kernel beside it.
    fn copies(&self) -> Option<Finding> {
        let kinds = [
            (
                WorkRole::PageableCopy,
                "Copying from or to pageable memory",
                "Use pinned host memory, with which a copy is faster and does not block the host.",
            ),
            (
                WorkRole::HostCopy,
                "Copying between the host and the GPU",
                "Keep the data on the GPU, send less of it, or copy the next input on another stream while kernels run.",
            ),
            (
                WorkRole::DeviceCopy,
                "Copying and filling device memory",
                "Have kernels write their results where they are needed, or copy on another stream while kernels run.",
            ),
        ];
        let split = self.diagnosis.split;
        let matters = |&(ns, (role, ..)): &(u64, (WorkRole, &str, &str))| {
            self.diagnosis.bound == Bound::Copies
                || share(ns, split.all_ns) >= COPY_SHARE
                || role == WorkRole::PageableCopy && share(ns, split.busy_ns()) >= PAGEABLE_SHARE
        };
        let timed = kinds.into_iter().map(|kind| (self.alone_ns(kind.0), kind));
        let (ns, (role, what, advice)) = timed.filter(matters).max_by_key(|&(ns, _)| ns)?;
        let copies = self.work().filter(|&(_, own)| own == role).map(|(copy, _)| copy);
        let bytes: Option<f64> = copies.clone().map(|copy| Some(copy.bytes? as f64)).sum();
        let copying_ns: f64 = copies.clone().map(|copy| copy.duration_ns as f64).sum();
        let rate =
            bytes.map(|bytes| format!(", for {:.1} MB at {:.1} GB/s", bytes / 1e6, bytes / copying_ns));
        Some(Finding {
            kind: if role == WorkRole::PageableCopy { "pageable copies" } else { "copies" },
            ns,
            evidence: format!(
                "{what} took {} ({} of the busy time) in {}{}.",
                format_ns(ns),
                percent(ns, split.busy_ns()),
                count(copies.count() as u64, "call"),
                rate.unwrap_or_default(),
            ),
            advice,
        })
    }

    fn communication(&self) -> Option<Finding> {
        let ns = self.diagnosis.split.communication_ns;
        if share(ns, self.diagnosis.split.all_ns) < COMMUNICATION_SHARE {
            return None;
        }
        let all_ns = self.diagnosis.covered_ns(&self.device.communication);
        let (what, advice) = match self.alone_ns(WorkRole::ExpertExchange) > ns / 2 {
            true => (
                "Collectives, mostly the experts' all-to-all,",
                "That includes waiting for the rank with the busiest experts: give `tracing-cuda merge` every rank's \
                 trace to find it. If the load is even, overlap one micro-batch's all-to-all with another's compute.",
            ),
            false => (
                "Collectives",
                "That includes waiting for other ranks: give `tracing-cuda merge` every rank's trace to find a \
                 straggler. If there is none, overlap the collectives with compute.",
            ),
        };
        let (alone, hidden) = (self.of_the_time(ns), percent(all_ns - ns, all_ns));
        let evidence =
            format!("{what} ran alone for {alone}; {hidden} of their time is hidden behind compute.");
        Some(Finding { kind: COMMUNICATION, ns, evidence, advice })
    }
}
