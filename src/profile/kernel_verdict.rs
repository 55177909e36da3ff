//! What held a step up, judged by kernel records: whether the GPU had work, running or queued, for most of it.

use std::ops::Range;

use foldhash::HashMap;

use super::intervals::Intervals;
use super::measure::Tree;
use super::{Profile, Verdict};

/// The end of the last work under an entry, and the device that ran it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LastWork {
    end_ns: u64,
    device: u32,
}

pub(super) struct KernelVerdicts<'a> {
    profile: &'a Profile,
    /// By entry. Empty in a profile without kernels.
    last_work: Vec<Option<LastWork>>,
    /// When each had work.
    devices: HashMap<u32, Intervals>,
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
        for (index, activity) in profile.work() {
            let (ran, device) = (activity.interval(), activity.track.device_index);
            // Gaps between launched kernels, such as those inside a graph, are not the host's doing.
            let queued_ns = activity.queued_ns().unwrap_or(u64::MAX);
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
            this.devices.insert(device, ranges.into_iter().collect());
        }
        this
    }

    /// The verdict on the entry at `index`. `by_events` stands where the kernels show nothing.
    pub(super) fn judge(&self, index: usize, by_events: Verdict) -> Verdict {
        let Some(&Some(last)) = self.last_work.get(index) else { return by_events };
        let (step, device) = (&self.profile.entries[index], &self.devices[&last.device]);
        let (start_ns, end_ns) = (step.host_start_ns, step.host_end_ns().max(last.end_ns));
        if device.within_ns(start_ns..end_ns) >= (end_ns - start_ns) / 2 {
            Verdict::GpuBound
        } else if self.profile.coverage.lacks_kernels || by_events == Verdict::GpuBound {
            // Work without a record would look like an idle GPU.
            by_events
        } else {
            Verdict::HostBound
        }
    }
}
