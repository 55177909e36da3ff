//! What held a step up, judged by kernel records: whether the GPU had work, running or queued, for most of it.

use std::ops::Range;

use foldhash::HashMap;

use super::intervals::Intervals;
use super::measure::Tree;
use super::{Profile, Verdict};

/// An idle GPU takes up to this long to start a kernel, so a shorter delay is no sign of a queue.
const LATENCY_NS: u64 = 10_000;

/// The end of the last work under an entry, and the device that ran it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LastWork {
    end_ns: u64,
    device: u32,
}

/// When a device had work, with the total before each range so that a step costs two searches.
struct Occupied(Vec<(Range<u64>, u64)>);

impl Occupied {
    fn new(intervals: &Intervals) -> Self {
        let (mut ranges, mut total_ns) = (Vec::new(), 0);
        for range in intervals.iter() {
            let length_ns = range.end - range.start;
            ranges.push((range, total_ns));
            total_ns += length_ns;
        }
        Self(ranges)
    }

    fn total_until(&self, at_ns: u64) -> u64 {
        let begun = &self.0[..self.0.partition_point(|(range, _)| range.start < at_ns)];
        begun.last().map_or(0, |(range, before_ns)| before_ns + (range.end.min(at_ns) - range.start))
    }
}

pub(super) struct KernelVerdicts<'a> {
    profile: &'a Profile,
    /// By entry. Empty in a profile without kernels.
    last_work: Vec<Option<LastWork>>,
    devices: HashMap<u32, Occupied>,
}

impl<'a> KernelVerdicts<'a> {
    pub(super) fn new(profile: &'a Profile) -> Self {
        let mut this = Self { profile, last_work: Vec::new(), devices: HashMap::default() };
        if profile.activities.is_empty() {
            return this;
        }
        let tree = Tree::new(profile);
        this.last_work.resize(profile.entries.len(), None);
        let mut ranges: HashMap<u32, Vec<Range<u64>>> = HashMap::default();
        for (index, activity) in profile.activities.iter().enumerate().filter(|(_, a)| a.kind.is_work()) {
            let (ran, device) = (activity.interval(), activity.track.device_index);
            // Gaps between launched kernels, such as those inside a graph, are not the host's doing.
            let queued_ns = activity.launch_ns.map_or(u64::MAX, |at_ns| at_ns.saturating_add(LATENCY_NS));
            ranges.entry(device).or_default().push(ran.start.min(queued_ns)..ran.end);
            if let Some(entry) = tree.launcher(index) {
                this.last_work[entry] = this.last_work[entry].max(Some(LastWork { end_ns: ran.end, device }));
            }
        }
        for entry in (0..profile.entries.len()).rev() {
            if let Some(parent) = tree.parent(entry) {
                this.last_work[parent] = this.last_work[parent].max(this.last_work[entry]);
            }
        }
        for (device, ranges) in ranges {
            this.devices.insert(device, Occupied::new(&ranges.into_iter().collect()));
        }
        this
    }

    /// The verdict on the entry at `index`. `by_events` stands where the kernels show nothing.
    pub(super) fn judge(&self, index: usize, by_events: Verdict) -> Verdict {
        let Some(&Some(last)) = self.last_work.get(index) else { return by_events };
        let (step, device) = (&self.profile.entries[index], &self.devices[&last.device]);
        let (start_ns, end_ns) = (step.host_start_ns, step.host_end_ns().max(last.end_ns));
        let occupied_ns = device.total_until(end_ns) - device.total_until(start_ns);
        if occupied_ns >= (end_ns - start_ns) / 2 {
            Verdict::GpuBound
        } else if self.profile.coverage.lacks_kernels || by_events == Verdict::GpuBound {
            // Work without a record would look like an idle GPU.
            by_events
        } else {
            Verdict::HostBound
        }
    }
}
