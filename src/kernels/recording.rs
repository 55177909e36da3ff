//! One recording's use of CUPTI, from its start to the kernels in its profile.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::assemble;
use super::collected::CollectedKernels;
use super::notes::{LASTING_COST, LIBTORCH_WARNING, WRONG_REPLAY_WARNING};
use super::observer::Kernels;
use super::tracer::{ATTACH_PATIENCE, KernelTracingGuard};
use crate::clock;
use crate::cupti::{Attachment, CuptiPhase, Options};
use crate::model::lock;
use crate::profile::Profile;

/// Once CUPTI has returned all its buffers, a launch that stays without a record for this long will get none.
const GRACE: Duration = Duration::from_millis(50);

/// The kernel records of one recording. Dropping this lets go of CUPTI.
#[derive(Debug)]
pub(crate) struct KernelRecording {
    kernels: Arc<Kernels>,
    /// The error is the reason why CUPTI could not be used.
    started: Result<StartedRecording, String>,
    stopped_at: Option<u64>,
}

#[derive(Debug)]
struct StartedRecording {
    /// The worker drops the guard when a schedule is over.
    guard: Arc<Mutex<Option<KernelTracingGuard>>>,
    id: u64,
    /// CUPTI was still attaching when the recording began.
    is_late: bool,
}

impl KernelRecording {
    /// Waits a moment for CUPTI to attach, so that the first steps have their kernels.
    ///
    /// `bytes_left` is what remains of the recording's memory limit, which its entries and its kernels both draw on.
    pub(crate) fn start(
        kernels: &Arc<Kernels>,
        options: &Options,
        bytes_left: Arc<AtomicUsize>,
        is_scheduled: bool,
    ) -> Self {
        let started = kernels.tracer.begin(options).and_then(|guard| {
            let phase = kernels.tracer.session.wait_until_attached(ATTACH_PATIENCE);
            if let CuptiPhase::Unavailable(reason) = phase {
                return Err(reason);
            }
            // Under the lock, so that it is told of every launch after its start, and of a late attachment.
            let mut join = kernels.tracer.join();
            let offset =
                kernels.tracer.session.attachment().map_or(0, |attachment| attachment.clock_offset());
            let collected = CollectedKernels::new(options, bytes_left, is_scheduled, offset);
            let id = collected.id;
            join.recordings.push(collected);
            let guard = Arc::new(Mutex::new(Some(guard)));
            if is_scheduled {
                *lock(&kernels.scheduled_guard) = Arc::downgrade(&guard);
            }
            Ok(StartedRecording { guard, id, is_late: phase != CuptiPhase::Recording })
        });
        Self { kernels: Arc::clone(kernels), started, stopped_at: None }
    }

    fn with_collected<T>(&self, work: impl FnOnce(&mut Vec<CollectedKernels>, usize) -> T) -> Option<T> {
        if self.kernels.tracer.session.is_forked() {
            return None;
        }
        let started = self.started.as_ref().ok()?;
        let mut join = self.kernels.tracer.join();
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
            Ok(_) if self.kernels.tracer.session.is_forked() => return,
            Ok(started) => started,
            Err(reason) => return profile.add_note(unavailable(reason)),
        };
        let attachment = self.kernels.tracer.session.attachment();
        if let (Some(stopped_at), Some(attachment)) = (self.stopped_at, &attachment)
            && !self.wait(attachment, stopped_at, timeout)
            && self.kernels.tracer.session.uses() == u32::from(lock(&started.guard).is_some())
        {
            // One unfinished kernel holds back all the records in its buffer.
            attachment.abandon_work();
        }
        let is_all_returned = self.kernels.tracer.join_until(self.stopped_at.unwrap_or_else(clock::now));
        self.kernels.tracer.check();
        let take = |all: &mut Vec<CollectedKernels>, own| match self.stopped_at {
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
        if !self.kernels.is_always_on
            && attachment.as_ref().is_some_and(|attachment| !attachment.can_finalize())
        {
            profile.add_note(format!("CUPTI cannot safely leave this process: {LASTING_COST}."));
        }
        if has_graphs && attachment.is_some_and(|attachment| attachment.may_misnumber_graphs()) {
            profile.add_note(format!("{WRONG_REPLAY_WARNING}."));
        }
        self.kernels.tracer.look_for_libtorch();
        if self.kernels.tracer.has_libtorch() {
            profile.add_note(format!("{LIBTORCH_WARNING}."));
        }
    }

    /// Says whether all records came in time. Nothing is synchronized: that could ruin a graph capture.
    fn wait(&self, attachment: &Attachment, stopped_at: u64, timeout: Duration) -> bool {
        let (start, mut all_returned_at) = (Instant::now(), None);
        loop {
            attachment.flush();
            let all_returned = self.kernels.tracer.join_until(stopped_at);
            let state = self.with_collected(|all, own| (all[own].losses.awaited, all[own].is_open_ended));
            let (awaited, is_open_ended) = state.unwrap_or_default();
            if (awaited == 0 && (all_returned || !is_open_ended))
                || self.kernels.tracer.session.attachment().is_none()
            {
                return true;
            }
            let is_over = all_returned && all_returned_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
            if is_over || start.elapsed() >= timeout {
                return all_returned;
            }
            std::thread::sleep(attachment.flush_interval().min(timeout.saturating_sub(start.elapsed())));
        }
    }
}

impl Drop for KernelRecording {
    fn drop(&mut self) {
        // The records are freed after the lock is released.
        let _discarded = self.with_collected(Vec::swap_remove);
    }
}
