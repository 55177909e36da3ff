//! Puts a profile's summary together.

use std::collections::BTreeMap;
use std::ops::Range;

use super::data::{DeviceSplit, DeviceSummary, MAX_FINDINGS, StepTimes, Summary, VERSION};
use super::idle::{HostPlaces, Idle};
use super::memory::PoolSummary;
use super::{findings, top};
use crate::model::Entry;
use crate::profile::data::Profile;
use crate::profile::intervals::Intervals;
use crate::profile::measure::{Measure, Tree};
use crate::profile::steps::{StepKind, Steps};
use crate::profile::text::format::format_ns;
use crate::profile::text::short::quoted;
use crate::profile::verdict::{Bound, DeviceTime, Diagnosis};

impl Profile {
    /// What held the run up, the spans and kernels that took longest, and up to three things to try.
    pub fn summary(&self) -> Summary {
        let tree = Tree::new(self);
        let kind = StepKind::of(&[&tree]);
        let steps = Steps::new(&tree, &kind);
        let diagnosis = Diagnosis::of(&steps);
        let (measure, span_time) = match diagnosis.main {
            Some(_) => (Measure::Kernel, "kernel"),
            None if self.has(Measure::Gpu) => (Measure::Gpu, "gpu"),
            None => (Measure::Host, "host"),
        };
        let mut summary = Summary {
            version: VERSION,
            process: self.process.to_string(),
            steps: step_times(&steps),
            verdict: diagnosis.bound.label(),
            reason: diagnosis.reason.clone(),
            span_time,
            spans: top::spans(&steps, measure),
            kernels: top::kernels(self),
            busy_ns: None,
            devices: Vec::new(),
            main_device: None,
            idle: Vec::new(),
            gaps: Vec::new(),
            memory: PoolSummary::of(self),
            findings: Vec::new(),
            notes: Vec::new(),
        };
        if let Some(main) = diagnosis.main {
            add_kernel_records(&mut summary, &steps, &diagnosis, &diagnosis.devices[main]);
        } else if measure == Measure::Gpu {
            summary.devices = timed_by_events(self);
            if diagnosis.bound == Bound::Host {
                summary.findings.push(findings::late_host_by_events(&steps, summary.spans.first()));
            }
            summary.notes.push(
                "With events alone, a span's time includes the gaps between its kernels: compute, copies, idle time \
                 and waits cannot be told apart. Record kernels to see them: with the feature `cupti`, \
                 call `record_kernels` or add `kernels=true` to the URL."
                    .to_owned(),
            );
        }
        summary.findings.sort_by_key(|finding| std::cmp::Reverse(finding.ns));
        summary.findings.truncate(MAX_FINDINGS);
        if let Some(odd) = steps.odd {
            summary.notes.push(format!(
                "Step {} of {} took {}, far longer than any other. The length of a step leaves it out{}.",
                odd + 1,
                steps.list.len(),
                format_ns(steps.list[odd].length_ns()),
                if diagnosis.main.is_some() {
                    ", and so do the verdict, the gaps and the findings"
                } else {
                    ""
                },
            ));
        }
        summary.notes.extend(self.caveats());
        summary
    }
}

fn step_times(steps: &Steps<'_>) -> Option<StepTimes> {
    let total_ns: u128 = steps.typical().map(|step| u128::from(steps.list[step].length_ns())).sum();
    Some(StepTimes {
        name: steps.kind.label.clone()?,
        count: steps.list.len(),
        mean_ns: total_ns.checked_div(steps.typical().count() as u128)? as u64,
        is_phase: steps.kind.is_phase,
    })
}

fn add_kernel_records(
    summary: &mut Summary,
    steps: &Steps<'_>,
    diagnosis: &Diagnosis<'_>,
    main: &DeviceTime<'_>,
) {
    let host = HostPlaces::new(steps);
    if let Some(edge) = diagnosis.edge.clone() {
        summary.reason = format!(
            "the host spent {}, mostly in {}, before or after all the GPU's work. Record more steps to see whether \
             that repeats",
            format_ns(edge.end - edge.start),
            quoted(&host.main_place(None, edge)),
        );
    }
    let idle = Idle::of(&host, main, diagnosis);
    findings::add_all(summary, steps, diagnosis, main, &idle);
    (summary.main_device, summary.idle, summary.gaps) = (Some(main.index), idle.places, idle.largest);

    let busy: Intervals = diagnosis.devices.iter().flat_map(|device| device.busy.iter()).collect();
    summary.busy_ns = Some(busy.total_ns());
    for device in &diagnosis.devices {
        let time = device.split(device.window.clone());
        let split = DeviceSplit {
            busy_ns: time.busy_ns(),
            compute_ns: time.compute_ns,
            copies_ns: time.copies_ns,
            communication_ns: time.communication_ns,
            hidden_communication_ns: device.communication.overlap_ns(&device.compute),
            idle_ns: time.all_ns - time.busy_ns(),
        };
        let name = device.name.to_owned();
        summary.devices.push(DeviceSummary {
            index: device.index,
            name,
            time_ns: time.all_ns,
            split: Some(split),
        });
    }
}

fn timed_by_events(profile: &Profile) -> Vec<DeviceSummary> {
    let mut devices: BTreeMap<u32, (&str, Vec<Range<u64>>)> = BTreeMap::new();
    for gpu in profile.entries.iter().filter_map(Entry::timed) {
        let (_, ranges) =
            devices.entry(gpu.track.device_index).or_insert((&gpu.track.device_name, Vec::new()));
        // Most entries lie inside the one kept before them.
        if ranges.last().is_none_or(|last| gpu.start_ns < last.start || last.end < gpu.end_ns()) {
            ranges.push(gpu.start_ns..gpu.end_ns());
        }
    }
    let device = |(index, (name, ranges)): (u32, (&str, Vec<_>))| DeviceSummary {
        index,
        name: name.to_owned(),
        time_ns: Intervals::from_iter(ranges).total_ns(),
        split: None,
    };
    devices.into_iter().map(device).collect()
}
