//! One thread's place among its spans on one device. It reads the pool at the boundaries that were chosen.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::account::DeviceAccount;
use super::ledger::{Claim, Ledger};
use super::pacing::{Pace, ReadAt, ReadStep, ReadingAllowance};
use super::recorded::PoolLogs;
use crate::clock;
use crate::cuda::process::Origin;
use crate::cuda::{DriverError, PoolUse};
use crate::model::{EntryId, PoolSample, lock};
use crate::shared::{Attention, ObservedBoundary, ObservedStream, PathId, SharedThread};

/// A step with more segments that change the pool leaves no split for later steps.
const MAX_PARTS: usize = 16 * 1024;

/// What the cursors of one layer share.
pub(super) struct CursorContext {
    pub(super) allowance: ReadingAllowance,
    pub(super) logs: PoolLogs,
    /// The failed call that has turned memory off.
    pub(super) failure: OnceLock<DriverError>,
}

impl CursorContext {
    /// The end of a context says nothing about whether the driver can read memory.
    pub(super) fn note_error(&self, error: DriverError) {
        if !error.kills_context() && !error.is_no_context() {
            self.failure.get_or_init(|| error);
        }
    }
}

/// An open step, or an open entry of a step that is read in full.
struct Followed {
    entered_at: u32,
    path: PathId,
    id: Option<EntryId>,
    is_step: bool,
    is_recorded: bool,
    /// The bytes in use at the enter, and the most since.
    start: u64,
    peak: u64,
    /// Nothing else has run on the device since the enter.
    is_alone: bool,
}

struct OpenStep {
    entered_at: u32,
    began_at: u64,
    path: PathId,
    /// What was chosen, and what holds now. A full reading may have to be given up.
    chosen: ReadAt,
    read_at: ReadAt,
    /// What has been booked to the step as a whole, and where its own begin among the cursor's parts.
    unsplit_growth: i64,
    first_part: usize,
}

pub(super) struct PoolCursor {
    pub(super) account: Arc<DeviceAccount>,
    thread: Arc<SharedThread>,
    origin: Origin,
    entries: Vec<Followed>,
    steps: Vec<OpenStep>,
    /// What each segment of the open steps has kept.
    parts: Vec<(PathId, i64)>,
    paces: HashMap<PathId, Pace>,
    /// The ledger's count of readings after this thread's last one.
    readings: u64,
    /// What a reading costs, as this thread has timed it.
    cost_ns: f64,
    /// The stream whose context the account was last offered.
    offered_stream: Option<u64>,
}

impl PoolCursor {
    pub(super) fn new(account: Arc<DeviceAccount>, thread: Arc<SharedThread>, origin: Origin) -> Self {
        let (entries, steps, parts, paces) = Default::default();
        Self {
            account,
            thread,
            origin,
            entries,
            steps,
            parts,
            paces,
            readings: 0,
            cost_ns: 1000.0,
            offered_stream: None,
        }
    }

    #[inline]
    fn wants_every_boundary(&self) -> bool {
        self.steps.last().is_some_and(|step| step.read_at == ReadAt::EveryBoundary)
    }

    pub(super) fn attention(&self) -> Attention {
        if self.wants_every_boundary() {
            return Attention::after(0);
        }
        Attention { wants_inner: self.entries.iter().any(|entry| !entry.is_step), ..Attention::NONE }
    }

    #[inline]
    pub(super) fn enter(
        &mut self,
        boundary: &ObservedBoundary<'_>,
        stream: ObservedStream<'_>,
        context: &CursorContext,
    ) {
        let entry = &boundary.entry;
        // A recording that starts inside a step has the entries that follow as its steps.
        let is_step = entry.is_outermost || (entry.is_recorded && !self.wants_every_boundary());
        let chosen = match (is_step, entry.is_recorded) {
            (false, _) if !self.wants_every_boundary() => return,
            (true, false) => {
                self.paces.entry(entry.path).or_default().choose(&context.allowance, boundary.now)
            }
            _ => ReadAt::EveryBoundary,
        };
        let (entered_at, path, is_recorded) = (entry.entered_at, entry.path, entry.is_recorded);
        let reading =
            if chosen == ReadAt::Nowhere { None } else { self.read(boundary, stream, is_step, context) };
        let mut step = OpenStep {
            entered_at,
            began_at: boundary.now,
            path,
            chosen,
            read_at: chosen,
            unsplit_growth: 0,
            first_part: 0,
        };
        let Some((reading, started_at)) = reading else {
            if is_step {
                self.account.unread.enter(path);
                self.steps.push(OpenStep { read_at: ReadAt::Nowhere, ..step });
            } else {
                self.give_up_full_reading();
            }
            return;
        };
        let account = Arc::clone(&self.account);
        let mut ledger = lock(&account.ledger);
        let sample = self.book(&mut ledger, reading, boundary.now);
        if is_step {
            ledger.holdings.begin_step(path);
            step.first_part = self.parts.len();
            self.steps.push(step);
        }
        let (id, start) = (entry.id, reading.used);
        self.entries.push(Followed {
            entered_at,
            path,
            id,
            is_step,
            is_recorded,
            start,
            peak: start,
            is_alone: true,
        });
        ledger.set_claim(self.thread.thread.id, self.claim(false));
        drop(ledger);
        self.finish_reading(boundary, sample, is_step, is_recorded, started_at, context);
    }

    #[inline]
    pub(super) fn exit(
        &mut self,
        boundary: &ObservedBoundary<'_>,
        stream: ObservedStream<'_>,
        context: &CursorContext,
    ) {
        let entered_at = boundary.entry.entered_at;
        let step_depth = self.steps.iter().rposition(|step| step.entered_at == entered_at);
        let Some(depth) = self.entries.iter().rposition(|entry| entry.entered_at == entered_at) else {
            if let Some(step_depth) = step_depth {
                self.steps.remove(step_depth);
                self.account.unread.exit();
            }
            return;
        };
        let Followed { is_step, is_recorded, .. } = self.entries[depth];
        let is_wanted = is_step || self.wants_every_boundary();
        let reading = if is_wanted { self.read(boundary, stream, is_step, context) } else { None };
        let Some((reading, started_at)) = reading else {
            let entry = self.entries.remove(depth);
            if let Some(step_depth) = step_depth {
                self.parts.truncate(self.steps.remove(step_depth).first_part);
                self.account.unread.enter(entry.path);
                self.account.unread.exit();
            }
            return self.give_up_full_reading();
        };
        let account = Arc::clone(&self.account);
        let mut ledger = lock(&account.ledger);
        let sample = self.book(&mut ledger, reading, boundary.now);
        let entry = self.entries.remove(depth);
        if entry.is_alone {
            // An entry that exits before those inside it has not been told of their peaks.
            ledger.note_temporary(entry.path, entry.peak.saturating_sub(entry.start.max(reading.used)));
        }
        if let Some(outer) = self.entries[..depth].last_mut() {
            (outer.peak, outer.is_alone) = (outer.peak.max(entry.peak), outer.is_alone && entry.is_alone);
        }
        if let Some(step) = step_depth.map(|depth| self.steps.remove(depth)) {
            let boundaries = boundary.boundaries.wrapping_sub(entered_at);
            let is_explained = self.end_step(&step, entry.is_alone, boundaries > 2, &mut ledger);
            ledger.holdings.end_step(step.path, boundary.now);
            let pace = self.paces.entry(step.path).or_default();
            let host_ns = boundary.now.saturating_sub(step.began_at);
            let read = ReadStep { read_at: step.chosen, boundaries, host_ns, is_explained };
            pace.note_step(read, &context.allowance, boundary.now);
        }
        let is_in_loop = is_step && boundary.open.innermost().is_some_and(|outer| outer.is_loop);
        ledger.set_claim(self.thread.thread.id, self.claim(is_in_loop));
        drop(ledger);
        self.finish_reading(boundary, sample, is_step, is_recorded, started_at, context);
    }

    /// Says whether the step's growth is accounted for, so that a full reading would show nothing new.
    fn end_step(&mut self, step: &OpenStep, is_alone: bool, has_children: bool, ledger: &mut Ledger) -> bool {
        let parts = self.parts.get(step.first_part..).unwrap_or_default();
        let mut is_explained = true;
        if step.chosen == ReadAt::Ends && !has_children {
            ledger.keep_in_step(step.path, step.unsplit_growth);
        } else if is_alone && step.chosen == ReadAt::Ends {
            is_explained = ledger.reuse_split(step.path, step.unsplit_growth);
        } else if is_alone && step.read_at == ReadAt::EveryBoundary && parts.len() < MAX_PARTS {
            ledger.learn_split(step.path, parts);
        }
        self.parts.truncate(step.first_part);
        is_explained
    }

    /// Gives the pool's use and the time before the call, unless the pool cannot be read here.
    fn read(
        &mut self,
        boundary: &ObservedBoundary<'_>,
        stream: ObservedStream<'_>,
        is_step: bool,
        context: &CursorContext,
    ) -> Option<(PoolUse, u64)> {
        let is_paid_for =
            is_step || boundary.entry.is_recorded || context.allowance.allows_insides(boundary.now);
        if !is_paid_for || context.failure.get().is_some() || stream.shared.failure.get().is_some() {
            return None;
        }
        let started_at = clock::now();
        // A boundary with an event has just found its stream alive and outside a capture.
        if !boundary.has_event {
            let stream_handle = stream.handle?;
            stream_handle.check(&stream.shared.location.context).ok()?;
            if stream_handle.is_capturing() != Ok(false) {
                return None;
            }
        }
        if self.offered_stream != Some(stream.shared.key) && self.account.offer_context(stream.shared) {
            self.offered_stream = Some(stream.shared.key);
        }
        let reading = self.account.read_pool().map_err(|error| context.note_error(error)).ok()?;
        Some((reading, started_at))
    }

    /// Books the segment that ends here.
    fn book(&mut self, ledger: &mut Ledger, reading: PoolUse, now: u64) -> PoolSample {
        let is_undisturbed = ledger.readings == self.readings;
        let booking = ledger.book(reading, self.account.unread.take());
        self.readings = ledger.readings;
        let is_own = booking.owner == Some(self.thread.thread.id);
        let mut owner = None;
        if let Some(entry) = self.entries.last_mut() {
            entry.peak = entry.peak.max(booking.peak);
            entry.is_alone &= is_own && is_undisturbed;
            if is_own && let Some(step) = self.steps.last_mut() {
                if step.read_at == ReadAt::EveryBoundary {
                    owner = entry.id;
                    // The limit is for each step, since a loop's own parts stay for as long as it runs.
                    if booking.growth != 0 && self.parts.len() < step.first_part + MAX_PARTS {
                        self.parts.push((entry.path, booking.growth));
                    }
                } else {
                    step.unsplit_growth += booking.growth;
                }
            }
        }
        let (device, growth, peak) = (self.account.identity.device, booking.growth, booking.peak);
        let is_shared = booking.is_shared;
        PoolSample { at_ns: now, device, used: reading.used, peak, growth, entry: owner, is_shared }
    }

    /// Gives the reading to the recordings if they asked for it, and otherwise charges the budget.
    fn finish_reading(
        &mut self,
        boundary: &ObservedBoundary<'_>,
        sample: PoolSample,
        is_step: bool,
        is_recorded: bool,
        started_at: u64,
        context: &CursorContext,
    ) {
        if is_recorded && (sample.growth != 0 || sample.peak > sample.used || (is_step && sample.used > 0)) {
            context.logs.push(sample);
        }
        let now = clock::now();
        boundary.observers_ns.update(|ns| ns + (now - started_at));
        if is_recorded {
            return;
        }
        // A thread that loses its core in the middle must not look slow for long.
        self.cost_ns += (((now - started_at) as f64).min(4.0 * self.cost_ns) - self.cost_ns) / 8.0;
        if !context.allowance.pay(is_step, self.cost_ns, now) {
            self.thread.other_cost_ns.add(self.cost_ns as u64);
        }
    }

    fn claim(&self, is_idle: bool) -> Option<Claim> {
        let step = self.steps.iter().rfind(|step| step.read_at != ReadAt::Nowhere)?;
        let span = if step.read_at == ReadAt::EveryBoundary { self.entries.last() } else { None };
        Some(Claim { step: step.path, span: span.map(|entry| entry.path), is_idle })
    }

    /// A boundary has gone unread, so the rest of the innermost step is read only at its end.
    #[cold]
    fn give_up_full_reading(&mut self) {
        if let Some(step) = self.steps.last_mut().filter(|step| step.read_at == ReadAt::EveryBoundary) {
            step.read_at = ReadAt::Ends;
        }
        lock(&self.account.ledger).set_claim(self.thread.thread.id, self.claim(false));
    }
}

impl Drop for PoolCursor {
    fn drop(&mut self) {
        // In a forked child, the lock may be held for ever.
        if !self.origin.is_forked() {
            let unread = self.steps.iter().filter(|step| step.read_at == ReadAt::Nowhere);
            unread.for_each(|_| self.account.unread.exit());
            lock(&self.account.ledger).set_claim(self.thread.thread.id, None);
        }
    }
}
