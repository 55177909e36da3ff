//! What a profile holds: entries, the GPU's work, and what is missing from them.

use std::collections::BTreeMap;

use super::activity::{Activity, Wait};
use super::pool::PoolHistory;
use super::process::Process;
use super::roles::{Role, WorkRole};
use crate::model::{Entry, EntryId, UntimedCounts};

/// The entries of a recording. [`Profile::summary`] says why it was slow.
///
/// It prints as PyTorch's profiler table, and [`Profile::report`] has the other views.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// let (layer, gpu) = tracing_cuda::builder().build();
/// let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
/// let recording = gpu.record();
/// tracing::info_span!("decode").in_scope(|| { /* launch kernels */ });
/// let profile = recording.finish();
/// assert_eq!(profile.entries()[0].name(), "decode");
/// println!("{}", profile.summary());
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub(super) entries: Vec<Entry>,
    /// What each entry stands for.
    pub(super) roles: Vec<Role>,
    pub(super) activities: Vec<Activity>,
    /// What each activity does.
    pub(super) work_roles: Vec<WorkRole>,
    /// In the order of their entries' ids, and then of time.
    pub(super) waits: Vec<Wait>,
    /// Device memory that each entry itself allocated less what it freed, if that was followed.
    pub(super) memory: Option<BTreeMap<EntryId, i64>>,
    pub(super) pool: PoolHistory,
    pub(super) coverage: Coverage,
    pub(super) process: Process,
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
    /// Some work ran on the GPU without leaving a kernel record, so the GPU was busier than the records show.
    pub(crate) lacks_kernels: bool,
    /// Whole sentences for the footer: what is wrong, and what to do.
    pub(crate) notes: Vec<String>,
}

impl Profile {
    /// A profile of this process. `entries` may be in any order.
    pub(crate) fn recorded(entries: Vec<Entry>, coverage: Coverage) -> Self {
        Self::new(entries, coverage, Process::current())
    }

    pub(super) fn new(mut entries: Vec<Entry>, coverage: Coverage, process: Process) -> Self {
        // A thread's ids rise in the order of entering, so parents come before their children.
        entries.sort_unstable_by_key(|entry| (entry.host_start_ns, entry.id));
        let (roles, (activities, work_roles, waits)) = (Role::of_entries(&entries), Default::default());
        Self {
            entries,
            roles,
            activities,
            work_roles,
            waits,
            memory: None,
            pool: PoolHistory::default(),
            coverage,
            process,
        }
    }

    /// The kernels, copies and fills, in any order.
    pub(crate) fn set_activities(&mut self, mut activities: Vec<Activity>) {
        fn key(activity: &Activity) -> impl Ord {
            (activity.start_ns, activity.duration_ns, activity.track.key(), activity.entry, &activity.name)
        }
        activities.sort_unstable_by(|a, b| key(a).cmp(&key(b)));
        self.work_roles = WorkRole::of_activities(&activities);
        self.activities = activities;
    }

    /// The kernels, copies and fills in the order of starting, each with its position among the activities.
    pub(super) fn work(&self) -> impl DoubleEndedIterator<Item = (usize, &Activity)> + Clone {
        self.activities.iter().enumerate().filter(|(_, activity)| activity.kind.is_work())
    }

    pub(crate) fn set_waits(&mut self, mut waits: Vec<Wait>) {
        waits.sort_by_key(|wait| (wait.entry, wait.start_ns));
        self.waits = waits;
    }

    pub(super) fn waits_of(&self, entry: &Entry) -> &[Wait] {
        let rest = &self.waits[self.waits.partition_point(|wait| wait.entry < entry.id)..];
        &rest[..rest.partition_point(|wait| wait.entry == entry.id)]
    }

    /// Lets `edit` change the entries and the coverage, and puts the entries back in order.
    #[cfg(feature = "cupti")]
    pub(crate) fn edit(&mut self, edit: impl FnOnce(&mut Vec<Entry>, &mut Coverage)) {
        edit(&mut self.entries, &mut self.coverage);
        self.entries.sort_by_key(|entry| (entry.host_start_ns, entry.id));
        self.roles = Role::of_entries(&self.entries);
    }

    pub(crate) fn set_memory(&mut self, net_bytes: impl IntoIterator<Item = (EntryId, i64)>) {
        self.memory = Some(net_bytes.into_iter().filter(|&(_, bytes)| bytes != 0).collect());
    }

    /// A whole sentence for the footer.
    pub(crate) fn add_note(&mut self, note: String) {
        self.coverage.notes.push(note);
    }

    pub(super) fn memory_of(&self, entry: &Entry) -> Option<i64> {
        self.memory.as_ref()?.get(&entry.id).copied()
    }

    /// The process that was recorded.
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Every entry, in the order of entering.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// How many entries were left out because a limit was reached.
    pub fn dropped(&self) -> u64 {
        self.coverage.over_limit.saturating_add(self.coverage.lost.total())
    }
}
