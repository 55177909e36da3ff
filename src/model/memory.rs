//! What holds each device's memory, as users see it.

use serde::Serialize;

use super::device::Device;
use super::entry::EntryId;

/// What holds the GPU's memory, what is growing, and where the peak was. It prints as one screen.
///
/// The figures by span are those of the device's memory pool, from which cudarc and candle allocate.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct MemoryReport {
    /// Each device that a span has run on.
    pub devices: Vec<DeviceMemory>,
    /// Each call path that has been read, parents before their children. A device whose pool was never used has none.
    pub spans: Vec<SpanMemory>,
    /// How many allocations the driver has said that it refused. Drivers before CUDA 12.9 do not say.
    pub failed_allocations: u64,
    /// Why memory is no longer followed, if it is not.
    pub off_reason: Option<String>,
}

/// One device's memory. Reserved, graph, outside and free bytes add up to the total.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// The device.
    #[serde(serialize_with = "as_text")]
    pub device: Device,
    /// Its [id](crate::DeviceProperties::uuid).
    pub device_id: &'static str,
    /// The bytes of the pool's allocations that have not been freed.
    pub pool_used_bytes: u64,
    /// The most that was ever in use in the pool.
    pub pool_peak_bytes: u64,
    /// The call path that was running at that peak, if it is known.
    pub peak_path: Option<String>,
    /// The rest of the device's memory. `None` if the driver has not been able to say.
    #[serde(flatten)]
    pub totals: Option<MemoryTotals>,
    /// What holds the pool's bytes in use, largest first.
    pub holders: Vec<MemoryHolder>,
}

/// A device's memory beyond the pool's bytes in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryTotals {
    /// What the pool has taken from the device, the bytes in use included.
    pub pool_reserved_bytes: u64,
    /// What is reserved for allocations inside CUDA graphs.
    pub graph_bytes: u64,
    /// Contexts, other processes, and whatever allocates without the pool, as burn and cuBLAS do.
    pub outside_pool_bytes: u64,
    /// What nothing has taken.
    pub free_bytes: u64,
    /// All of the device's memory.
    pub total_bytes: u64,
}

/// A share of the pool's bytes in use.
///
/// The pool does not say whose memory a free returns, so the memory that was allocated last is taken to be freed first.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryHolder {
    /// Whether the memory is tied to a span and, if not, why.
    pub kind: HolderKind,
    /// The name of the steps' span, or a few words in brackets for the other kinds.
    pub name: &'static str,
    /// The call path of the steps that allocated it.
    pub path: Option<String>,
    /// A span inside those steps, if that one alone accounts for what they kept.
    pub inner_path: Option<String>,
    /// The bytes held now.
    pub bytes: u64,
    /// How fast they have grown, over about the last minute.
    pub growth_bytes_per_second: f64,
}

/// What a [`MemoryHolder`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HolderKind {
    /// The steps of one call path.
    Span,
    /// What a step that is still open has allocated, if it is not its path's first.
    RunningStep,
    /// Allocations outside any span on a bound stream.
    OutsideSpans,
    /// Allocations while several threads had steps open on the device.
    SeveralThreads,
    /// Allocations in or between steps that were not read, because of the budget or a graph capture.
    UnreadSteps,
}

/// What the entries of one call path did to the pool.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SpanMemory {
    /// Such as `decode/attn`.
    pub path: String,
    /// The innermost span's name.
    pub name: &'static str,
    /// The device whose pool this is about.
    #[serde(serialize_with = "as_text")]
    pub device: Device,
    /// Bytes allocated less bytes freed since the program started, children included.
    pub kept_bytes: i64,
    /// The same without children.
    pub self_kept_bytes: i64,
    /// The part of `kept_bytes` that is known to be in this span or inside it, but not where.
    pub unsplit_bytes: i64,
    /// The most that was seen in use in the pool while the span ran.
    pub peak_bytes: u64,
    /// The most that one entry was seen to have in use beyond what was in use at its start and at its end.
    pub temporary_bytes: u64,
}

impl DeviceMemory {
    /// How fast the pool's bytes in use have grown, over about the last minute.
    pub fn growth_bytes_per_second(&self) -> f64 {
        self.holders.iter().map(|holder| holder.growth_bytes_per_second).sum()
    }

    /// What the pool can still hand out: the free bytes, and those that it has reserved and not used.
    pub fn available_bytes(&self) -> Option<u64> {
        let totals = self.totals?;
        Some(totals.free_bytes + totals.pool_reserved_bytes.saturating_sub(self.pool_used_bytes))
    }
}

fn as_text<S: serde::Serializer>(device: &Device, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(device)
}

/// A reading of a pool at a span boundary in a recording.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolSample {
    pub(crate) at_ns: u64,
    pub(crate) device: Device,
    pub(crate) used: u64,
    /// The most that is known to have been in use since the reading before.
    pub(crate) peak: u64,
    /// The change since the reading before, and the entry that made it, if that is known.
    pub(crate) growth: i64,
    pub(crate) entry: Option<EntryId>,
    /// Another thread had a step open on the device too.
    pub(crate) is_shared: bool,
}
