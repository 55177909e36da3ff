//! Finds the stream that a thread is launching on, and gives span boundaries their events.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::thread_stream::{EventFailure, QueueLimit, ThreadStream};
use crate::clock::{self, SECOND};
use crate::cuda::{self, Binding, Context, ContextId, DriverError, EventSlot, Stream, WeakStream};
use crate::model::Untimed;
use crate::shared::{FIRST_GUESS_AT_COST_NS, Shared, SharedStream, SharedThread, lock};

/// The cheapest launch takes over 800 ns to queue, so none was made between two boundaries this close.
const SHARING_GAP_NS: u64 = 600;
/// How much of the program's time a chain of such boundaries may add up to.
const LONGEST_SHARING_NS: u64 = 1500;
/// Even with many threads contending for the driver, a record that takes longer has waited for something else.
const LONGEST_RECORD_NS: f64 = 50_000.0;
/// Beyond this, the idle stream that was bound longest ago is closed.
const MAX_STREAMS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StreamId(u16);

/// A boundary's event.
#[derive(Clone, Copy)]
pub(super) struct RecordedEvent {
    /// `None` if the last event is shared.
    pub(super) slot: Option<EventSlot>,
    /// The host's time at the event, and how long the record took from then.
    pub(super) host_ns: u64,
    pub(super) took_ns: u32,
    /// The layer's own work since the record before.
    pub(super) own_work_ns: u32,
}

/// The last answer of [`Streams::current`], and what it depends on.
#[derive(Clone, Copy)]
struct CachedStream {
    binding: Option<Binding>,
    /// Set if the answer holds only while this context is current.
    context: Option<Context>,
    expires_at: u64,
    stream: Result<StreamId, Untimed>,
}

impl CachedStream {
    #[inline(always)]
    fn holds_for(&self, binding: Option<Binding>) -> bool {
        self.binding == binding && self.context.is_none_or(|context| Context::current() == Ok(context))
    }
}

/// The thread's last record.
#[derive(Clone, Copy)]
struct LastEvent {
    stream: StreamId,
    barriers: u64,
    host_ns: u64,
    /// When the layer finished with the last boundary that had the event.
    left_at: u64,
    /// The boundary that is being handled has recorded the event.
    is_new: bool,
    /// The program's own time between the boundaries that have had the event.
    shared_for_ns: u64,
}

pub(super) struct Streams {
    shared: Arc<Shared>,
    thread: Arc<SharedThread>,
    all: Vec<ThreadStream>,
    binds: u64,
    cached: Option<CachedStream>,
    last: Option<LastEvent>,
    /// What a boundary with a new event costs the host, the layer's own work included.
    host_cost_ns: f64,
    /// How much more the first event of a step costs. After a wait for the GPU, cold caches can make it twenty times as
    /// dear, and that must not set the price of samples.
    waking_ns: f64,
}

impl Streams {
    pub(super) fn new(shared: Arc<Shared>, thread: Arc<SharedThread>) -> Self {
        let host_cost_ns = FIRST_GUESS_AT_COST_NS.into();
        Self {
            shared,
            thread,
            all: Vec::new(),
            binds: 0,
            cached: None,
            last: None,
            host_cost_ns,
            waking_ns: 0.0,
        }
    }

    #[inline]
    pub(super) fn event_cost_ns(&self, id: StreamId) -> f64 {
        self[id].event_cost_ns(self.host_cost_ns)
    }

    #[inline]
    pub(super) fn waking_ns(&self) -> f64 {
        self.waking_ns
    }

    /// The stream that is bound, or the default one. It is held until [`Self::release`]. `about_now` may be old.
    #[inline]
    pub(super) fn current(&mut self, binding: Option<Binding>, about_now: u64) -> Result<StreamId, Untimed> {
        if binding.is_none() && self.shared.settings.default_stream.is_none() {
            return Err(Untimed::Unbound);
        }
        let id = match self.cached {
            Some(found) if about_now < found.expires_at && found.holds_for(binding) => found.stream?,
            _ => self.find(binding, about_now)?,
        };
        if self[id].stream.is_none() {
            self[id].stream = Some(self.bound()?.pinned_to(&self[id].shared().location));
        }
        Ok(id)
    }

    /// Call when the stream has no open entry left, so that the layer does not keep it alive.
    #[inline]
    pub(super) fn release(&mut self, id: StreamId) {
        self[id].stream = None;
        if self[id].is_oversized() && self.shared.recordings.running().is_empty() {
            let old = self[id].shared();
            let new = SharedStream::new(old.location, old.weak.clone());
            (self[id], self.last) = (ThreadStream::new(new, self[id].key, self.thread.thread.id), None);
        }
    }

    /// Whether the stream's context is dead. The next [`Self::current`] then looks for one that has taken its handle.
    #[inline]
    pub(super) fn is_lost(&mut self, id: StreamId, asks_driver: bool) -> bool {
        let own = &self[id];
        if own.shared().failure.get().is_none() {
            if !asks_driver {
                return false;
            }
            match own.stream.as_ref().map(|stream| stream.check(&own.shared().location.context)) {
                Some(Err(error)) => {
                    self.fail_in(id, error.into());
                }
                _ => return false,
            }
        }
        self.cached = None;
        true
    }

    fn bound(&self) -> Result<Stream, Untimed> {
        Stream::bound().or_else(|| self.shared.settings.default_stream.clone()).ok_or(Untimed::Unbound)
    }

    #[cold]
    fn find(&mut self, binding: Option<Binding>, about_now: u64) -> Result<StreamId, Untimed> {
        let bound = self.bound()?;
        let context = match binding {
            // The default stream is only for threads that have a context.
            None => Some(Context::current().map_err(|_| Untimed::Unbound)?),
            Some(_) if bound.follows_context() => Context::current().ok(),
            Some(_) => None,
        };
        let stream = self.locate(&bound);
        let expires_at = match stream {
            Ok(_) => u64::MAX,
            // A context can be made at any moment, under the handle of a dead one too.
            Err(Untimed::Capturing | Untimed::NoContext | Untimed::ContextLost) => 0,
            Err(_) => about_now + SECOND,
        };
        self.cached = Some(CachedStream { binding, context, expires_at, stream });
        stream
    }

    fn locate(&mut self, bound: &Stream) -> Result<StreamId, Untimed> {
        let context = self.context_of(bound).map_err(|error| self.fail(error, None))?;
        let in_context = |own: &ThreadStream| own.shared().location.context == context;
        if self.all.iter().any(|own| in_context(own) && own.shared().failure.get().is_some()) {
            return Err(Untimed::ContextLost);
        }
        if bound.is_capturing().map_err(|error| self.fail(error, Some(context)))? {
            return Err(Untimed::Capturing);
        }
        // Asking for the stream's id ruins a capture that another thread has just begun, so a known stream is not asked.
        let key = bound.lasting_key();
        let index = match self.all.iter().position(|own| in_context(own) && key.is_some() && own.key == key) {
            Some(index) => index,
            None => {
                if self.is_between_captures(bound) {
                    return Err(Untimed::Capturing);
                }
                let location = bound.locate(context).map_err(|error| self.fail(error, Some(context)))?;
                let has_id = |own: &ThreadStream| own.shared().location.stream_id == location.stream_id;
                self.all.iter().position(|own| in_context(own) && has_id(own)).unwrap_or_else(|| {
                    self.open(ThreadStream::new(
                        SharedStream::new(location, WeakStream::of(bound)),
                        key,
                        self.thread.thread.id,
                    ))
                })
            }
        };
        self.binds += 1;
        self.all[index].bound_at = self.binds;
        Ok(StreamId(index as u16))
    }

    /// Whether a capture that this thread has just seen is followed by another. Programs capture their graphs one after
    /// another, and a question in the short gap between two would ruin the second.
    fn is_between_captures(&self, bound: &Stream) -> bool {
        let has_seen_capture = self.cached.is_some_and(|last| last.stream == Err(Untimed::Capturing));
        has_seen_capture
            && (0..4).any(|_| {
                std::thread::sleep(Duration::from_micros(50));
                bound.is_capturing() == Ok(true)
            })
    }

    /// A primary context that is already known is quicker to check than to identify.
    fn context_of(&self, bound: &Stream) -> Result<ContextId, DriverError> {
        let handle = bound.context()?;
        let with_handle = self.all.iter().filter(|own| own.shared().location.context.handle == handle);
        match with_handle.max_by_key(|own| own.bound_at).map(|own| own.shared().location.context) {
            Some(known) if known.is_primary && known.check().is_ok() => Ok(known),
            _ => bound.context_id(),
        }
    }

    fn open(&mut self, new: ThreadStream) -> usize {
        self.shared.is_bound.store(true, Relaxed);
        self.last = None;
        let idle = self.all.iter().enumerate().filter(|(_, own)| own.stream.is_none());
        match idle.min_by_key(|(_, own)| own.bound_at) {
            Some((index, _)) if self.all.len() >= MAX_STREAMS => {
                self.all[index] = new;
                index
            }
            // Streams with open entries are bounded by the depth of the stack.
            _ => {
                self.all.push(new);
                self.all.len() - 1
            }
        }
    }

    /// Notes a driver error, and says what it means for the entry that met it.
    #[cold]
    fn fail(&mut self, error: DriverError, context: Option<ContextId>) -> Untimed {
        self.cached = None;
        if error.is_no_context() {
            return Untimed::NoContext;
        }
        lock(&self.thread.handover).error = Some(error);
        if !error.kills_context() {
            return if error.is_no_driver() { Untimed::NoDriver } else { Untimed::DriverError };
        }
        for own in self.all.iter().filter(|own| Some(own.shared().location.context) == context) {
            if own.shared().failure.set(error).is_ok() {
                self.shared.wake_worker();
            }
        }
        Untimed::ContextLost
    }

    #[cold]
    fn fail_in(&mut self, id: StreamId, failure: EventFailure) -> Untimed {
        self.last = None;
        match failure {
            EventFailure::Untimed(reason) => reason,
            EventFailure::Driver(error) => self.fail(error, Some(self[id].shared().location.context)),
        }
    }

    /// Whether more events are unfinished on the stream than the layer allows itself outside a recording.
    pub(super) fn is_crowded(&mut self, id: StreamId) -> bool {
        self.make_room(id, QueueLimit::USUAL).is_err()
    }

    #[inline]
    fn make_room(&mut self, id: StreamId, limit: QueueLimit) -> Result<(), EventFailure> {
        let own = &mut self[id];
        if !own.fits(limit) {
            own.check_progress()?;
        }
        if own.fits(limit) { Ok(()) } else { Err(EventFailure::Untimed(Untimed::QueueFull)) }
    }

    /// Gives the boundary at `now` an event, shared or new. `first_event` is that of the entry that exits here, if any.
    #[inline]
    pub(super) fn event(
        &mut self,
        id: StreamId,
        limit: QueueLimit,
        now: u64,
        first_event: Option<u32>,
    ) -> Result<RecordedEvent, Untimed> {
        // A span's exit must not reuse the event of its own enter, since its time would be zero. An enter that shares
        // an event still needs room in the queue, since its exit will record one.
        if first_event != Some(self[id].recorded() as u32)
            && self[id].fits(limit)
            && let Some(shared) = self.share_event(id, now)
        {
            return Ok(shared);
        }
        self.record(id, limit, now).map_err(|failure| self.fail_in(id, failure))
    }

    /// The last event, if no launch fits between it and `now`. The layer's own work does not count towards that gap.
    #[inline]
    fn share_event(&mut self, id: StreamId, now: u64) -> Option<RecordedEvent> {
        let last =
            self.last.as_mut().filter(|last| last.stream == id && last.barriers == cuda::barriers())?;
        let gap_ns = now.saturating_sub(last.left_at);
        (last.left_at, last.shared_for_ns) = (now, last.shared_for_ns + gap_ns);
        let is_close = gap_ns <= SHARING_GAP_NS && last.shared_for_ns <= LONGEST_SHARING_NS;
        is_close.then_some(RecordedEvent { slot: None, host_ns: last.host_ns, took_ns: 0, own_work_ns: 0 })
    }

    #[inline]
    fn record(&mut self, id: StreamId, limit: QueueLimit, now: u64) -> Result<RecordedEvent, EventFailure> {
        self[id].check(now)?;
        self.make_room(id, limit)?;
        let slot = self[id].record(limit)?;
        let left_at = clock::now();
        self.last = Some(LastEvent {
            stream: id,
            barriers: cuda::barriers(),
            host_ns: now,
            left_at,
            is_new: true,
            shared_for_ns: 0,
        });
        Ok(RecordedEvent {
            slot: Some(slot),
            host_ns: now,
            took_ns: left_at.saturating_sub(now).try_into().unwrap_or(u32::MAX),
            own_work_ns: std::mem::take(&mut self[id].own_work_ns).try_into().unwrap_or(u32::MAX),
        })
    }

    /// Call last of all at a boundary that has an event.
    /// `observers_ns` is time that observers have accounted for themselves, which is no part of what an event costs.
    #[inline]
    pub(super) fn end_boundary(&mut self, observers_ns: u64, begins_step: bool) {
        let Some(last) = &mut self.last else { return };
        let since = std::mem::replace(&mut last.left_at, clock::now());
        self.all[usize::from(last.stream.0)].own_work_ns += last.left_at.saturating_sub(since);
        if std::mem::take(&mut last.is_new) {
            let (id, took_ns) = (last.stream, last.left_at.saturating_sub(last.host_ns + observers_ns));
            self.note_cost(id, took_ns as f64, begins_step);
        }
        if !self.shared.settings.share_events {
            self.last = None;
        }
    }

    /// Follows about the mean. A record that blocks on a full queue, or loses its core, is no sign of what events cost.
    #[inline]
    fn note_cost(&mut self, id: StreamId, took_ns: f64, begins_step: bool) {
        if took_ns < LONGEST_RECORD_NS && begins_step {
            self.waking_ns += ((took_ns - self.event_cost_ns(id)).max(0.0) - self.waking_ns) / 32.0;
        } else if took_ns < LONGEST_RECORD_NS {
            self.host_cost_ns += (took_ns.min(3.0 * self.host_cost_ns) - self.host_cost_ns) / 32.0;
        }
        // The cost is seldom stored, since the worker reads that cache line too.
        let own = &self[id];
        if own.recorded() < 64 || own.recorded().is_multiple_of(64) {
            own.shared().host_cost_ns.store(self.host_cost_ns as u32, Relaxed);
        }
    }

    /// Call at a boundary with no event. One that shares an event takes its host time, which must not precede this one's.
    #[inline]
    pub(super) fn end_sharing(&mut self) {
        self.last = None;
    }

    /// The debug mode's wait: the one place where the layer waits for the GPU.
    #[cold]
    pub(super) fn synchronize(&mut self, id: StreamId) {
        let own = &self[id];
        let _relaxed = cuda::Relaxed::enter();
        match own.stream.as_ref().map_or(Ok(()), Stream::wait_until_idle) {
            Ok(()) => own.shared().note_finished(own.recorded()),
            Err(error) => {
                self.fail_in(id, error.into());
            }
        }
    }
}

impl Index<StreamId> for Streams {
    type Output = ThreadStream;

    #[inline]
    fn index(&self, id: StreamId) -> &ThreadStream {
        &self.all[usize::from(id.0)]
    }
}

impl IndexMut<StreamId> for Streams {
    #[inline]
    fn index_mut(&mut self, id: StreamId) -> &mut ThreadStream {
        &mut self.all[usize::from(id.0)]
    }
}
