//! Profiles and their reports. This is plain data: it knows neither CUDA nor `tracing`.

mod entry;
mod fields;
mod untimed;

pub use entry::Entry;
pub(crate) use entry::{EntryId, GpuTime, Lag, Site, Thread, Track};
pub(crate) use fields::Fields;
pub use fields::Value;
pub use untimed::Untimed;
pub(crate) use untimed::UntimedCounts;

/// The entries of a recording.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    entries: Vec<Entry>,
    coverage: Coverage,
}

/// What a profile lacks, and why. Entries that it holds without a GPU time carry their own reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Coverage {
    /// Entries left out because the recording had reached its memory limit.
    pub(crate) over_limit: u64,
    /// Entries that never reached the recording, so that not even their host times are known.
    pub(crate) lost: UntimedCounts,
    /// Entries left out because they had not exited yet.
    pub(crate) open: u64,
    /// Whole sentences for the footer: what is wrong, and what to do.
    pub(crate) notes: Vec<String>,
}

impl Profile {
    /// A profile of this process. `entries` may be in any order.
    pub(crate) fn recorded(mut entries: Vec<Entry>, coverage: Coverage) -> Self {
        // A thread's ids rise in the order of entering, so parents come before their children.
        entries.sort_unstable_by_key(|entry| (entry.host_start_ns, entry.id));
        Self { entries, coverage }
    }

    /// Every entry, in the order of entering.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// How many entries were left out because a limit was reached.
    pub fn dropped(&self) -> u64 {
        self.coverage.over_limit + self.coverage.lost.total()
    }
}
