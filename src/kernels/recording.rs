//! One recording's use of CUPTI, from its start to the kernels in its profile.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::collected::Collected;
use super::{ATTACH_PATIENCE, Kernels, Use, assemble};
use crate::clock;
use crate::cupti::{self, Attachment, Options, Phase};
use crate::model::lock;
use crate::profile::Profile;

const POLL: Duration = Duration::from_millis(1);
/// Once CUPTI has returned all its buffers, a launch that stays without a record for this long will get none.
const GRACE: Duration = Duration::from_millis(50);

/// Dropping it ends the use.
#[derive(Debug)]
pub(crate) struct KernelRecording {
    kernels: Arc<Kernels>,
    /// Or why it could not start.
    started: Result<Started, String>,
    stopped_at: Option<u64>,
}

#[derive(Debug)]
struct Started {
    /// The worker takes it when a schedule is over.
    used: Arc<Mutex<Option<Use>>>,
    id: u64,
    /// CUPTI was still attaching when the recording began.
    is_late: bool,
}

impl KernelRecording {
    /// Waits a moment for CUPTI to attach, so that the first steps have their kernels. `limit` is in bytes.
    pub(crate) fn start(kernels: &Arc<Kernels>, options: &Options, limit: usize, is_scheduled: bool) -> Self {
        let started = kernels.begin(options).and_then(|used| {
            let phase = kernels.session.wait_until_attached(ATTACH_PATIENCE);
            if let Phase::Unavailable(reason) = phase {
                return Err(reason);
            }
            // Under the lock, so that it is told of every launch after its start, and of a late attachment.
            let mut join = kernels.join();
            let offset = kernels.session.attachment().map_or(0, |attachment| attachment.clock_offset());
            let collected = Collected::new(options, limit, is_scheduled, offset);
            let id = collected.id;
            join.recordings.push(collected);
            let used = Arc::new(Mutex::new(Some(used)));
            if is_scheduled {
                *lock(&kernels.scheduled_use) = Arc::downgrade(&used);
            }
            Ok(Started { used, id, is_late: phase != Phase::Recording })
        });
        Self { kernels: Arc::clone(kernels), started, stopped_at: None }
    }

    fn with_collected<T>(&self, work: impl FnOnce(&mut Vec<Collected>, usize) -> T) -> Option<T> {
        let started = self.started.as_ref().ok().filter(|_| !self.kernels.session.is_forked())?;
        let mut join = self.kernels.join();
        let position = join.recordings.iter().position(|collected| collected.id == started.id)?;
        Some(work(&mut join.recordings, position))
    }

    /// Leaves out what is launched from now on.
    pub(crate) fn stop(&mut self) {
        self.stopped_at = self.with_collected(|all, own| {
            let now = clock::now();
            all[own].during_ns = *all[own].during_ns.start()..=now;
            now
        });
    }

    /// Gives `profile`'s entries their kernels. Once stopped, it waits up to `timeout` for them.
    pub(crate) fn add_to(&self, profile: &mut Profile, timeout: Duration) {
        let unavailable =
            |reason: &str| format!("No kernels were recorded, as CUPTI is not available: {reason}.");
        let started = match &self.started {
            Ok(_) if self.kernels.session.is_forked() => return,
            Ok(started) => started,
            Err(reason) => return profile.add_note(unavailable(reason)),
        };
        let attachment = self.kernels.session.attachment();
        if let (Some(stopped_at), Some(attachment)) = (self.stopped_at, &attachment)
            && !self.wait(attachment, stopped_at, timeout)
            && self.kernels.session.uses() == u32::from(lock(&started.used).is_some())
        {
            // One unfinished kernel holds back all the records in its buffer.
            attachment.abandon_work();
        }
        let is_all_returned = self.kernels.join_until(self.stopped_at.unwrap_or_else(clock::now));
        self.kernels.check();
        let take = |all: &mut Vec<Collected>, own| match self.stopped_at {
            Some(_) => all.swap_remove(own),
            None => all[own].clone(),
        };
        let Some(collected) = self.with_collected(take) else { return };
        if let Some(reason) = &collected.failure {
            return profile.add_note(unavailable(reason));
        }
        let has_graphs = !collected.replays.is_empty();
        // Work whose records CUPTI still holds would look like an idle GPU.
        let lacks_kernels = started.is_late || (collected.losses.awaited > 0 && !is_all_returned);
        assemble::add_to(profile, collected);
        if lacks_kernels {
            profile.edit(|_, coverage| coverage.lacks_kernels = true);
        }
        if started.is_late {
            profile.add_note(
                "The first kernels are missing: CUPTI had to wait for queued GPU work or a capture to attach.".into(),
            );
        }
        let is_always_on = self.kernels.options.as_ref().is_some_and(|options| !options.sampled);
        if !is_always_on && attachment.as_ref().is_some_and(|attachment| !attachment.can_finalize()) {
            profile.add_note(format!("CUPTI cannot safely leave this process: {}.", super::LASTING_COST));
        }
        if has_graphs && attachment.is_some_and(|attachment| attachment.may_misnumber_graphs()) {
            profile.add_note(
                "This CUPTI had been started before in the process. Before CUDA 13.1 Update 1, that can put a graph's \
                 kernels under the wrong replay."
                    .into(),
            );
        }
        if cupti::is_libtorch_loaded() {
            profile.add_note(format!("{}.", super::LIBTORCH_WARNING));
        }
    }

    /// Says whether all records came in time. Nothing is synchronized: that could ruin a graph capture.
    fn wait(&self, attachment: &Attachment, stopped_at: u64, timeout: Duration) -> bool {
        let (start, mut all_returned_at) = (Instant::now(), None);
        loop {
            attachment.flush();
            let all_returned = self.kernels.join_until(stopped_at);
            let state = self.with_collected(|all, own| (all[own].losses.awaited, all[own].is_open_ended));
            let (awaited, is_open_ended) = state.unwrap_or_default();
            if (awaited == 0 && (all_returned || !is_open_ended))
                || self.kernels.session.attachment().is_none()
            {
                return true;
            }
            let is_over = all_returned && all_returned_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
            if is_over || start.elapsed() >= timeout {
                return all_returned;
            }
            std::thread::sleep(POLL);
        }
    }
}

impl Drop for KernelRecording {
    fn drop(&mut self) {
        // The records are freed after the lock is released.
        let _discarded = self.with_collected(Vec::swap_remove);
    }
}
