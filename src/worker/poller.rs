//! Turns finished events into times. With the GPU's clock, this is all of the worker that calls the driver.
//!
//! Each event is measured from the one before it, so CUDA's `f32` milliseconds never span more than one gap. A context
//! is held for the length of one poll. One that cannot be held is touched only while it has unread events, since only
//! then has the program promised to keep it alive.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;

use super::gpu_clock::{GpuClock, Placed};
use super::shutdown::Shutdown;
use crate::clock::{self, MICROSECOND, MILLISECOND, SECOND};
use crate::cuda::process::DriverAccess;
use crate::cuda::{self, ContextGuard, ContextId, ContextOwners, DriverError, EventSlot};
use crate::model::Untimed;
use crate::shared::SharedStream;

/// After a gap this long, rounding could misplace an event, so it is placed anew.
const LONG_GAP_NS: f64 = (100 * MILLISECOND) as f64;
const KEEP_UNUSED_CLOCK: u64 = 60 * SECOND;
/// Beyond this, contexts with no stream in use are forgotten, and keep their events until they are destroyed.
const MAX_CONTEXTS: usize = 256;

/// What the GPU says of one event.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    /// Since the event before. An error for a stream's first event, and on either side of one that could not be read.
    pub(super) elapsed_ns: Result<f64, Untimed>,
    /// `None` if the event follows from the one before, and `Some(None)` if the clocks could not be tied together.
    pub(super) placed: Option<Option<Placed>>,
}

pub(super) struct PolledStream {
    shared: Arc<SharedStream>,
    previous: Option<EventSlot>,
    pub(super) waiting: VecDeque<EventSlot>,
    pub(super) readings: Vec<Reading>,
    /// The last poll found an event unfinished.
    pub(super) is_behind: bool,
    read: u64,
}

#[derive(Default)]
struct PolledContext {
    streams: HashMap<u64, PolledStream>,
    /// Streams whose events are still to be destroyed, which cannot be done under the tracker's lock.
    retired: Vec<Arc<SharedStream>>,
    owners: ContextOwners,
    clock: Option<GpuClock>,
    used_at: u64,
    failure: Option<DriverError>,
}

pub(super) struct Poller {
    shutdown: Arc<Shutdown>,
    contexts: HashMap<ContextId, PolledContext>,
    pub(super) error: Option<DriverError>,
}

impl Poller {
    pub(super) fn new(shutdown: Arc<Shutdown>) -> Self {
        Self { shutdown, contexts: HashMap::default(), error: None }
    }

    pub(super) fn stream(&mut self, shared: &Arc<SharedStream>) -> &mut PolledStream {
        let context = self.contexts.entry(shared.location.context).or_default();
        context.streams.entry(shared.key).or_insert_with(|| {
            if let Some(weak) = &shared.weak {
                context.owners.add(weak);
            }
            PolledStream {
                shared: Arc::clone(shared),
                previous: None,
                waiting: VecDeque::new(),
                readings: Vec::new(),
                is_behind: false,
                read: 0,
            }
        })
    }

    pub(super) fn retire(&mut self, shared: &SharedStream) {
        if let Some(context) = self.contexts.get_mut(&shared.location.context) {
            context.retired.extend(context.streams.remove(&shared.key).map(|polled| polled.shared));
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.contexts.values().any(PolledContext::is_waiting)
    }

    /// Reads every event that has finished. Only with `may_call_idle` is a context called that has no unread event.
    pub(super) fn poll(&mut self, may_call_idle: bool, look_for_faults: bool) {
        let now = clock::now();
        for (&id, context) in &mut self.contexts {
            let is_unused = context.clock.is_some() && now > context.used_at + KEEP_UNUSED_CLOCK;
            let is_called_idle =
                may_call_idle && (look_for_faults || is_unused) && context.owners.can_hold(id);
            if context.is_waiting() || is_called_idle {
                context.visit(id, &self.shutdown, &mut self.error, |context, guard, error| {
                    context.poll(now, guard, error)
                });
            }
        }
        let is_crowded = self.contexts.len() > MAX_CONTEXTS;
        self.contexts.retain(|_, context| {
            let has_leftovers =
                context.failure.is_none() && (context.clock.is_some() || !context.retired.is_empty());
            !context.streams.is_empty() || (has_leftovers && !is_crowded)
        });
    }

    /// Destroys the events of closed streams. In a context that cannot be held, that waits for its next poll.
    pub(super) fn destroy_retired(&mut self) {
        for (&id, context) in &mut self.contexts {
            if context.owners.can_hold(id) && !context.retired.is_empty() {
                context.visit(id, &self.shutdown, &mut self.error, |context, guard, _| {
                    context.clean_up(false, guard);
                    Ok(())
                });
            }
        }
    }

    /// Whether the program's stream is known to have unfinished work.
    pub(super) fn is_busy(stream: &SharedStream) -> bool {
        let Some((_access, weak)) = DriverAccess::acquire().zip(stream.weak.as_ref()) else { return false };
        let _relaxed = cuda::Relaxed::enter();
        weak.is_busy()
    }

    /// Whether a default stream has work at each of several moments. The legacy stream answers for it, so the work may
    /// be that of any blocking stream in the context.
    pub(super) fn is_default_stream_busy(&mut self, stream: &SharedStream) -> bool {
        let id = stream.location.context;
        let can_hold = self.contexts.get(&id).is_some_and(|context| context.owners.can_hold(id));
        can_hold
            && !stream.has_captured.load(Relaxed)
            && (0..10).all(|_| self.has_program_work(stream) == Some(true))
    }

    /// Whether the program has work on the stream at this moment, or `None` if our own events hide that. A stream that
    /// cannot be asked safely counts as busy.
    pub(super) fn has_program_work(&mut self, stream: &SharedStream) -> Option<bool> {
        let id = stream.location.context;
        let context = self.contexts.get_mut(&id)?;
        if stream.has_captured.load(Relaxed) || !context.owners.can_hold(id) {
            return Some(true);
        }
        let (queued, mut is_busy) = (stream.queued(), None);
        context.visit(id, &self.shutdown, &mut self.error, |_, guard, _| {
            let ask =
                || cuda::query_bound_stream(stream.weak.as_ref(), &stream.location, guard).unwrap_or(true);
            is_busy = if queued == 0 { Some(ask()) } else { outlasts_events(queued, ask).then_some(true) };
            Ok(())
        });
        // A thread counts its event only once the record has returned. The pause also spaces the questions out.
        std::thread::sleep(Duration::from_micros(100));
        if is_busy? && stream.queued() != queued { None } else { is_busy }
    }

    /// Destroys what can be. Call once the layer is gone, so that no thread records any more.
    pub(super) fn close(self) {
        for (id, mut context) in
            self.contexts.into_iter().filter(|(id, context)| context.owners.can_hold(*id))
        {
            context.visit(id, &self.shutdown, &mut None, |context, guard, _| {
                context.retired.extend(context.streams.drain().map(|(_, polled)| polled.shared));
                context.clean_up(true, guard);
                Ok(())
            });
        }
        self.shutdown.finish();
    }
}

/// Whether a stream stays busy for longer than this many events could keep it so. The worker spins meanwhile, since a
/// sleep would outlast a short kernel.
fn outlasts_events(events: u32, is_busy: impl Fn() -> bool) -> bool {
    let until = clock::now() + (20 + 2 * u64::from(events)) * MICROSECOND;
    if !is_busy() {
        return false;
    }
    while clock::now() < until {
        std::hint::spin_loop();
    }
    is_busy()
}

impl PolledContext {
    fn is_waiting(&self) -> bool {
        self.streams.values().any(|stream| !stream.waiting.is_empty())
    }

    /// Runs `work` while the context is sure to be alive. After an error that kills it, it is never called again.
    fn visit(
        &mut self,
        id: ContextId,
        shutdown: &Shutdown,
        last_error: &mut Option<DriverError>,
        work: impl FnOnce(&mut Self, &ContextGuard, &mut Option<DriverError>) -> Result<(), DriverError>,
    ) {
        let streams = self.streams.values().map(|polled| &polled.shared).chain(&self.retired);
        self.failure = self.failure.or(streams.filter_map(|stream| stream.failure.get().copied()).next());
        if self.failure.is_none()
            && !shutdown.is_over()
            && let Some(_access) = DriverAccess::acquire()
        {
            let _relaxed = cuda::Relaxed::enter();
            self.failure = self.owners.hold(id).and_then(|guard| work(self, &guard, last_error)).err();
            *last_error = self.failure.or(*last_error);
        }
        if let Some(error) = self.failure {
            self.retired.clear();
            for stream in self.streams.values_mut() {
                stream.shared.failure.get_or_init(|| error);
                stream.waiting.clear();
            }
        }
    }

    fn poll(
        &mut self,
        now: u64,
        guard: &ContextGuard,
        last_error: &mut Option<DriverError>,
    ) -> Result<(), DriverError> {
        if self.is_waiting() {
            self.used_at = now;
        } else if let Some(clock) = &self.clock {
            survive(clock.check_context(guard), last_error)?;
        }
        for stream in self.streams.values_mut() {
            stream.read(&mut self.clock, guard, last_error)?;
        }
        self.clean_up(now > self.used_at + KEEP_UNUSED_CLOCK, guard);
        Ok(())
    }

    fn clean_up(&mut self, with_clock: bool, guard: &ContextGuard) {
        for stream in self.retired.drain(..) {
            stream.pool.destroy(guard);
        }
        if with_clock && let Some(clock) = self.clock.take() {
            clock.destroy(guard);
        }
    }
}

/// Passes on an error that kills the context. Any other is left in `last_error`, and gives `None`.
fn survive<T>(
    result: Result<T, DriverError>,
    last_error: &mut Option<DriverError>,
) -> Result<Option<T>, DriverError> {
    match result {
        Err(error) if !error.kills_context() => {
            *last_error = Some(error);
            Ok(None)
        }
        result => result.map(Some),
    }
}

impl PolledStream {
    fn read(
        &mut self,
        clock: &mut Option<GpuClock>,
        guard: &ContextGuard,
        last_error: &mut Option<DriverError>,
    ) -> Result<(), DriverError> {
        let pool = &self.shared.pool;
        let finished =
            survive(pool.count_finished(self.waiting.len(), |index| self.waiting[index], guard), last_error)?;
        // Events that cannot even be queried are given up, or they would be pending for ever.
        let count = finished.unwrap_or(self.waiting.len());
        for slot in self.waiting.drain(..count) {
            let previous = std::mem::replace(&mut self.previous, finished.map(|_| slot));
            let elapsed = finished.and(previous).map(|start| pool.elapsed_ns(slot, pool, start, guard));
            let elapsed_ns = match survive(elapsed.transpose(), last_error)?.flatten() {
                Some(ns) if ns < 0.0 => Err(Untimed::NegativeTime),
                ns => ns.ok_or(Untimed::DriverError),
            };
            let is_placed_anew = self.readings.is_empty() || !elapsed_ns.is_ok_and(|ns| ns <= LONG_GAP_NS);
            let mut placed = None;
            if is_placed_anew && finished.is_some() {
                let clock = match clock {
                    Some(clock) => Ok(clock),
                    None => GpuClock::new(guard).map(|new| clock.insert(new)),
                };
                let place = |clock: &mut GpuClock| {
                    let placed = clock.place(pool, slot, guard);
                    self.shared.stream_cost_ns.store(clock.event_cost_ns(), Relaxed);
                    placed
                };
                placed = Some(survive(clock.and_then(place), last_error)?.flatten());
            }
            self.readings.push(Reading { elapsed_ns, placed });
            self.read += 1;
        }
        self.is_behind = !self.waiting.is_empty();
        self.shared.note_finished(self.read);
        // The last one is the start of the next measurement.
        self.shared.release(self.read.saturating_sub(1));
        Ok(())
    }
}
