//! An entry that a thread has sent, until its GPU time is known.

use std::sync::Arc;

use super::labels::Labels;
use crate::model::{Entry, EntryId, GpuTime, Site, Thread, Untimed};
use crate::shared::{Enter, Exit};

#[derive(Clone)]
pub(super) struct EnteredEntry {
    pub(super) enter: Enter,
    /// The nearest step, which may be this entry.
    pub(super) step: Option<EntryId>,
    /// The entry's labels, which include its own fields.
    pub(super) labels: Labels,
}

impl EnteredEntry {
    pub(super) fn is_timed(&self) -> bool {
        self.enter.untimed.is_none()
    }
}

#[derive(Clone)]
pub(super) struct ExitedEntry {
    pub(super) entered: EnteredEntry,
    pub(super) exit: Exit,
}

impl ExitedEntry {
    /// The entry as users see it.
    #[inline]
    pub(super) fn to_entry(
        &self,
        site: &Arc<Site>,
        thread: &Arc<Thread>,
        gpu: Result<GpuTime, Untimed>,
    ) -> Entry {
        let enter = &self.entered.enter;
        Entry {
            id: enter.id,
            parent: enter.parent,
            is_step: enter.is_step,
            site: Arc::clone(site),
            thread: Arc::clone(thread),
            fields: self.exit.fields.clone(),
            host_start_ns: enter.host_ns,
            host_ns: self.exit.host_ns.saturating_sub(enter.host_ns),
            gpu,
        }
    }
}
