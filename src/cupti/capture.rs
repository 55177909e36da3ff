//! One recording's use of CUPTI.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Options;
use super::attachment::Attachment;
use super::harvest::Harvest;
use super::tracer::{Tracer, Use};
use crate::link::Shared;
use crate::{Profile, clock};

const POLL: Duration = Duration::from_millis(1);
/// Once CUPTI has returned all its buffers, a launch that stays without a record for this long will get none.
const GRACE: Duration = Duration::from_millis(50);

/// Dropping it ends the use.
#[derive(Debug)]
pub(crate) struct Capture {
    tracer: Arc<Tracer>,
    /// With its harvest's id, or why there is none.
    started: Result<(Use, u64), String>,
    stopped_at: Option<u64>,
}

impl Capture {
    pub(crate) fn start(shared: &Shared, options: &Options, is_scheduled: bool) -> Self {
        let (tracer, limit) = (&shared.cupti, shared.settings.recording_limit);
        let started = tracer.begin_use(options).map(|used| {
            let offset = tracer.attachment().map_or(0, |attachment| attachment.clock_offset());
            // Under the lock, so that it is told of every launch after its start.
            let mut join = tracer.join();
            let harvest = Harvest::new(limit, is_scheduled, options.memory, offset);
            let id = harvest.id;
            join.harvests.push(harvest);
            (used, id)
        });
        Self { tracer: Arc::clone(tracer), started, stopped_at: None }
    }

    fn with_harvest<T>(&self, work: impl FnOnce(&mut Harvest) -> T) -> Option<T> {
        let (_, id) = self.started.as_ref().ok().filter(|_| !self.tracer.is_forked())?;
        self.tracer.join().harvests.iter_mut().find(|harvest| harvest.id == *id).map(work)
    }

    /// Leaves out what is launched from now on.
    pub(crate) fn stop(&mut self) {
        self.stopped_at = self.with_harvest(|harvest| {
            harvest.until_ns = clock::now();
            harvest.until_ns
        });
    }

    /// Gives `profile`'s entries their kernels. Once stopped, it waits up to `timeout` for them.
    pub(crate) fn add_to(&self, profile: &mut Profile, timeout: Duration) {
        if let Err(reason) = &self.started {
            return profile
                .add_note(format!("No kernels were recorded, as CUPTI is not available: {reason}."));
        }
        if let Some((stopped_at, attachment)) =
            self.stopped_at.and_then(|at| Some((at, self.tracer.attachment()?)))
            && !self.wait(&attachment, stopped_at, timeout)
            && self.tracer.has_one_use()
        {
            // One unfinished kernel holds back all the records in its buffer.
            attachment.force_flush();
            attachment.abandon_work();
        }
        let take = |harvest: &mut Harvest| match self.stopped_at {
            Some(_) => std::mem::replace(harvest, Harvest::spent(harvest.id)),
            None => harvest.clone(),
        };
        self.with_harvest(take).into_iter().for_each(|harvest| harvest.add_to(profile));
    }

    /// Says whether all records came in time. Nothing is synchronized: that could ruin a graph capture.
    fn wait(&self, attachment: &Attachment, stopped_at: u64, timeout: Duration) -> bool {
        let (start, mut all_returned_at) = (Instant::now(), None);
        loop {
            attachment.flush();
            let all_returned = !attachment.owes_buffers(stopped_at);
            let state = self.with_harvest(|harvest| (harvest.awaited, harvest.is_open_ended));
            let (awaited, is_open_ended) = state.unwrap_or_default();
            if awaited == 0 && (all_returned || !is_open_ended) {
                return true;
            }
            let is_late = start.elapsed() >= timeout;
            if is_late || (all_returned && all_returned_at.get_or_insert_with(Instant::now).elapsed() > GRACE)
            {
                return all_returned;
            }
            std::thread::sleep(POLL);
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if let Ok((used, id)) = std::mem::replace(&mut self.started, Err(String::new()))
            && !self.tracer.is_forked()
        {
            self.tracer.join().harvests.retain(|harvest| harvest.id != id);
            self.tracer.end_use(used);
        }
    }
}
