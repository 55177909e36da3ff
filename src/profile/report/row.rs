//! A report's rows as data.

use std::time::Duration;

use super::group::Group;
use crate::profile::Measure;
use crate::profile::activity::ActivityKind;

/// A pair of events reads up to 5 us more than the work between them, which is half of this.
pub(crate) const NOISE_FLOOR_NS: u64 = 10_000;

/// The entries of one group, or the runs of one kernel, summed.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub(super) group: Group,
    pub(super) path: Option<String>,
    pub(super) depth: usize,
    pub(super) activity: Option<ActivityKind>,
    pub(super) calls: u64,
    pub(super) times: [Option<Times>; Measure::ALL.len()],
    pub(super) flops: AmountSum,
    pub(super) bytes: AmountSum,
    pub(super) busy_ns: Option<u64>,
    /// All its entries are inside graphs, so no event was recorded for them.
    pub(super) in_graph: bool,
    pub(super) idle_share: Option<f64>,
    pub(super) memory: Option<MemorySum>,
}

/// Bytes allocated less bytes freed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MemorySum {
    pub(super) total: i64,
    pub(super) own: i64,
}

/// The sum of the field `flops` or `bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct AmountSum {
    pub(super) total: Option<f64>,
    /// Only entries that have both the field and a time make the rate.
    pub(super) timed: f64,
    pub(super) timed_ns: u64,
}

impl AmountSum {
    fn per_second(self) -> Option<f64> {
        (self.timed_ns > 0).then(|| self.timed * 1e9 / self.timed_ns as f64)
    }
}

impl Row {
    /// The span's or kernel's name, with its instance number or field if the report is grouped by that.
    pub fn name(&self) -> &str {
        &self.group.name
    }

    /// The names from the outermost entry down, joined by `/`, or the last kilobyte of them.
    /// Unless the report is grouped by path or instance, this is the name.
    pub fn path(&self) -> &str {
        self.path.as_deref().unwrap_or(self.name())
    }

    /// How many names come before this one in its path.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Whether the row is of something that ran on the GPU, such as a kernel or a copy, and not of a span.
    pub fn is_kernel(&self) -> bool {
        self.activity.is_some()
    }

    /// How many entries there were, timed or not.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// `None` if none of the entries has this kind of time.
    pub fn times(&self, measure: Measure) -> Option<&Times> {
        self.times[measure as usize].as_ref()
    }

    /// Whether the mean GPU time is under 10 us, so that much of it is the cost of the events.
    pub fn near_noise_floor(&self) -> bool {
        !self.in_graph && self.times(Measure::Gpu).is_some_and(|times| times.mean_ns < NOISE_FLOOR_NS)
    }

    /// How long at least one of the entries' kernels, copies and fills ran, children included. It is less than
    /// their kernel time if some overlapped. `None` without kernel records.
    pub fn busy_time(&self) -> Option<Duration> {
        self.busy_ns.map(Duration::from_nanos)
    }

    /// The share of the GPU time, from 0 to 1, in which none of the entries' kernels, copies and fills ran.
    ///
    /// `None` unless both times are known and all that work was on the stream that its entry was timed on.
    pub fn idle_share(&self) -> Option<f64> {
        self.idle_share
    }

    /// Bytes of device memory allocated less bytes freed, children included. `None` if memory was not followed.
    pub fn memory(&self) -> Option<i64> {
        self.memory.map(|memory| memory.total)
    }

    /// The same without the children.
    pub fn self_memory(&self) -> Option<i64> {
        self.memory.map(|memory| memory.own)
    }

    /// The field `shapes`, if the report is grouped by it.
    pub fn shapes(&self) -> Option<&str> {
        self.group.shapes.as_deref()
    }

    /// The frames, innermost first, if the report is grouped by them.
    pub fn stack(&self) -> impl Iterator<Item = &str> {
        self.group.stack.iter().map(|frame| &**frame)
    }

    /// The sum of the field `flops`. Amounts are not summed into parents, and one that is negative or no finite
    /// number is ignored.
    pub fn flops(&self) -> Option<f64> {
        self.flops.total
    }

    /// The sum of the field `bytes`, or of the sizes of the copies or fills.
    pub fn bytes(&self) -> Option<f64> {
        self.bytes.total
    }

    /// `flops` over the profile's [main measure](crate::Profile::main_measure), for the entries that have both.
    pub fn flops_per_second(&self) -> Option<f64> {
        self.flops.per_second()
    }

    /// `bytes` over the profile's [main measure](crate::Profile::main_measure), for the entries that have both.
    /// For copies and fills it is their bandwidth.
    pub fn bytes_per_second(&self) -> Option<f64> {
        self.bytes.per_second()
    }
}

/// One kind of time, over those of a row's entries that have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Times {
    pub(super) count: u64,
    pub(super) total_ns: u64,
    pub(super) self_ns: u64,
    pub(super) mean_ns: u64,
    pub(super) p50_ns: u64,
    pub(super) p99_ns: u64,
    pub(super) max_ns: u64,
}

impl Times {
    /// How many entries have this kind of time.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The sum, children included. An entry inside another of the same row is not counted again.
    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.total_ns)
    }

    /// The sum of the self times.
    pub fn self_total(&self) -> Duration {
        Duration::from_nanos(self.self_ns)
    }

    /// The mean time of an entry, children included.
    pub fn mean(&self) -> Duration {
        Duration::from_nanos(self.mean_ns)
    }

    /// The median, by nearest rank.
    pub fn p50(&self) -> Duration {
        Duration::from_nanos(self.p50_ns)
    }

    /// The 99th percentile, by nearest rank.
    pub fn p99(&self) -> Duration {
        Duration::from_nanos(self.p99_ns)
    }

    /// The longest.
    pub fn max(&self) -> Duration {
        Duration::from_nanos(self.max_ns)
    }
}
