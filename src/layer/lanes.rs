//! Finds the lane that a thread is launching on, and records its marks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::lane::Lane;
use crate::clock::{self, SECOND};
use crate::cuda::{self, Binding, Context, DriverError, Identity, Location, RawEvent, Stream};
use crate::link::{Boundary, FIRST_GUESS_AT_COST_NS, Mark, Shared, ThreadLink, lock};
use crate::profile::Untimed;

/// The cheapest launch takes over 800 ns to queue, so none has been made if the program has run for only this long
/// since the last record. The layer's own time does not count, as it launches nothing.
const SHARING_WINDOW_NS: u64 = 500;
/// With the layer's own time, so that a thread that lost its core does not share a stale event.
const LONGEST_SHARING_NS: u64 = 1500;
/// Beyond this, the idle lane that was bound longest ago is closed.
const MAX_LANES: usize = 64;

/// How much of a stream's queue, and how many of a thread's events, a new entry may find in use.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    queue: u32,
    pool: usize,
}

impl Limits {
    /// The driver blocks the host at about 1,020 queued commands.
    pub(super) const STEP: Self = Self { queue: 512, pool: 4096 };
    /// Leaves room for steps, which matter most.
    pub(super) const DETAIL: Self = Self { queue: 480, ..Self::STEP };
    pub(super) const RECORDING: Self = Self { queue: u32::MAX, pool: 32 * 1024 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LaneIndex(u16);

/// A boundary, and the host's time at its event.
pub(super) struct Marked {
    pub(super) boundary: Boundary,
    pub(super) host_ns: u64,
    /// The number of the mark in its lane.
    pub(super) number: u64,
}

/// The last answer of [`Lanes::current`], and what it depends on.
#[derive(Clone, Copy)]
struct Found {
    binding: Option<Binding>,
    /// Set if the answer holds only while this context is current.
    context: Option<Context>,
    expires_at: u64,
    lane: Result<LaneIndex, Untimed>,
}

/// The thread's last real record.
#[derive(Clone, Copy)]
struct Last {
    lane: LaneIndex,
    barriers: u64,
    host_ns: u64,
    /// When the layer returned from making it. `None` until then.
    returned_at: Option<u64>,
    /// What the layer has spent on the boundaries that shared it.
    own_ns: u64,
}

impl Last {
    #[inline]
    fn is_open_at(&self, now: u64) -> bool {
        let window = (SHARING_WINDOW_NS + self.own_ns).min(LONGEST_SHARING_NS);
        self.returned_at.is_some_and(|at| now <= at + window) && self.barriers == cuda::barriers()
    }
}

pub(super) struct Lanes {
    shared: Arc<Shared>,
    thread: Arc<ThreadLink>,
    lanes: Vec<Lane>,
    found: Option<Found>,
    last: Option<Last>,
    host_cost_ns: f64,
}

impl Lanes {
    pub(super) fn new(shared: Arc<Shared>, thread: Arc<ThreadLink>) -> Self {
        Self {
            shared,
            thread,
            lanes: Vec::new(),
            found: None,
            last: None,
            host_cost_ns: FIRST_GUESS_AT_COST_NS.into(),
        }
    }

    fn lane(&self, index: LaneIndex) -> &Lane {
        &self.lanes[usize::from(index.0)]
    }

    fn lane_mut(&mut self, index: LaneIndex) -> &mut Lane {
        &mut self.lanes[usize::from(index.0)]
    }

    pub(super) fn device(&self, index: LaneIndex) -> &'static Identity {
        self.lane(index).link.location.device
    }

    #[inline]
    pub(super) fn event_cost_ns(&self, index: LaneIndex) -> f64 {
        self.lane(index).event_cost_ns(self.host_cost_ns)
    }

    /// The lane of the stream that is bound, or of the default one.
    #[inline]
    pub(super) fn current(
        &mut self,
        binding: Option<Binding>,
        coarse_now: u64,
    ) -> Result<LaneIndex, Untimed> {
        if binding.is_none() && self.shared.settings.default_stream.is_none() {
            return Err(Untimed::Unbound);
        }
        match self.found {
            Some(found)
                if found.binding == binding
                    && coarse_now < found.expires_at
                    && !found.lane.is_ok_and(|lane| self.lane(lane).is_torn_down())
                    && found.context.is_none_or(|context| Context::current() == Ok(context)) =>
            {
                found.lane
            }
            _ => self.find(binding, coarse_now),
        }
    }

    fn stream(&self) -> Result<Stream, Untimed> {
        Stream::bound().or_else(|| self.shared.settings.default_stream.clone()).ok_or(Untimed::Unbound)
    }

    #[cold]
    fn find(&mut self, binding: Option<Binding>, coarse_now: u64) -> Result<LaneIndex, Untimed> {
        let stream = self.stream()?;
        let context = match binding {
            // The default stream is only for threads that have a context.
            None => Some(Context::current().map_err(|_| Untimed::Unbound)?),
            Some(_) if stream.follows_context() => Context::current().ok(),
            Some(_) => None,
        };
        let lane = self.locate(&stream, coarse_now);
        let expires_at = match lane {
            Ok(_) => u64::MAX,
            Err(Untimed::Capturing | Untimed::NoContext) => 0,
            // A destroyed context can come back under the same handle.
            Err(_) => coarse_now + SECOND,
        };
        self.found = Some(Found { binding, context, expires_at, lane });
        lane
    }

    fn locate(&mut self, stream: &Stream, coarse_now: u64) -> Result<LaneIndex, Untimed> {
        let context = stream.context().map_err(|error| self.fail(error, |_| false))?;
        let in_context = |location: &Location| location.context == context;
        let faulted = |lane: &Lane| lane.link.failure.get().is_some_and(|error| error.is_fault());
        if let Some(index) = self.position(|lane| lane.link.location.context == context && faulted(lane)) {
            return Ok(index);
        }
        // Asking a capturing stream anything else could ruin the capture.
        if stream.is_capturing().map_err(|error| self.fail(error, in_context))? {
            return Err(Untimed::Capturing);
        }
        let id = stream.id().map_err(|error| self.fail(error, in_context))?;
        let is_it = |lane: &Lane| lane.link.location.stream_id == id && lane.link.failure.get().is_none();
        let index = match self.position(is_it) {
            Some(index) => index,
            None => {
                let location = stream.locate().map_err(|error| self.fail(error, in_context))?;
                self.open(Lane::new(location))
            }
        };
        self.lane_mut(index).last_bound_at = coarse_now;
        Ok(index)
    }

    fn position(&self, test: impl Fn(&Lane) -> bool) -> Option<LaneIndex> {
        self.lanes.iter().position(test).map(|index| LaneIndex(index as u16))
    }

    fn open(&mut self, lane: Lane) -> LaneIndex {
        self.shared.is_bound.store(true, Relaxed);
        self.last = None;
        let idle = self.lanes.iter().enumerate().filter(|(_, lane)| lane.open == 0);
        match idle.min_by_key(|(_, lane)| lane.last_bound_at) {
            Some((index, _)) if self.lanes.len() >= MAX_LANES => {
                self.lanes[index] = lane;
                LaneIndex(index as u16)
            }
            // Lanes with open entries are bounded by the depth of the stack.
            _ => {
                self.lanes.push(lane);
                LaneIndex((self.lanes.len() - 1) as u16)
            }
        }
    }

    /// Notes a driver error, and says what it means for the entry that met it.
    #[cold]
    fn fail(&mut self, error: DriverError, is_affected: impl Fn(&Location) -> bool) -> Untimed {
        self.found = None;
        if error.is_no_context() {
            return Untimed::NoContext;
        }
        lock(&self.thread.inbox).error = Some(error);
        if !error.kills_context() {
            return if error.is_no_driver() { Untimed::NoDriver } else { Untimed::DriverError };
        }
        for lane in self.lanes.iter().filter(|lane| is_affected(&lane.link.location)) {
            lane.link.failure.get_or_init(|| error);
        }
        self.shared.wake_worker();
        Untimed::ContextLost
    }

    fn fail_in(&mut self, index: LaneIndex, error: DriverError) -> Untimed {
        // Not by handle: a newer context may have taken that over.
        let context_id = self.lane(index).link.location.context_id;
        self.fail(error, |location| location.context_id == context_id)
    }

    /// Marks the start of an entry, and promises room for its end.
    #[inline(always)]
    pub(super) fn start(&mut self, index: LaneIndex, limits: Limits, now: u64) -> Result<Marked, Untimed> {
        self.check_alive(index)?;
        if self.lane(index).stream.is_none() {
            let stream = self.stream()?.pinned_to(&self.lane(index).link.location);
            self.lane_mut(index).stream = Some(stream);
        }
        let marked = self.check_not_capturing(index).and_then(|()| {
            if !self.lane(index).reserve(limits.queue).map_err(|error| self.fail_in(index, error))? {
                return Err(Untimed::QueueFull);
            }
            self.mark(index, now, None, limits.pool).inspect_err(|_| self.lane(index).link.release(2))
        });
        self.lane_mut(index).open += u32::from(marked.is_ok());
        marked
    }

    /// Marks the end of the entry that started at mark number `start`.
    #[inline(always)]
    pub(super) fn end(&mut self, index: LaneIndex, start: u64, now: u64) -> Result<Marked, Untimed> {
        self.lane_mut(index).open -= 1;
        self.check_alive(index)
            .and_then(|()| self.check_not_capturing(index))
            .and_then(|()| self.mark(index, now, Some(start), usize::MAX))
            .inspect_err(|_| self.lane(index).link.release(1))
    }

    /// Call last of all for a boundary. In the debug mode, this is the one place that waits for the GPU.
    #[inline]
    pub(super) fn after_boundary(&mut self, index: LaneIndex, was_marked: bool, began_at: u64) {
        if was_marked {
            self.note_return(index, began_at);
            if self.shared.settings.synchronize {
                self.synchronize(index);
            }
        }
        let lane = self.lane_mut(index);
        if lane.open == 0 {
            lane.stream = None;
        }
    }

    #[inline]
    fn note_return(&mut self, index: LaneIndex, began_at: u64) {
        let Some(last) = &mut self.last else { return };
        let now = clock::now();
        if last.returned_at.is_some() {
            last.own_ns += now - began_at;
            return;
        }
        last.returned_at = Some(now);
        // The cap keeps one preempted or blocked call from spoiling the average.
        let cost_ns = ((now - began_at) as f64).min(4.0 * self.host_cost_ns + 100.0);
        self.host_cost_ns += (cost_ns - self.host_cost_ns) / 16.0;
        self.lane(index).note_returned(now, self.host_cost_ns);
    }

    #[cold]
    fn synchronize(&mut self, index: LaneIndex) {
        let lane = self.lane(index);
        let _relaxed = cuda::Relaxed::enter();
        match lane.stream.as_ref().map_or(Ok(()), Stream::wait_until_idle) {
            Ok(()) => lane.link.note_finished(lane.recorded),
            Err(error) => _ = self.fail_in(index, error),
        }
    }

    /// A shared boundary takes its event's host time, which must not precede that of a record sent in between.
    #[inline]
    pub(super) fn end_sharing(&mut self) {
        self.last = None;
    }

    #[inline]
    fn check_alive(&self, index: LaneIndex) -> Result<(), Untimed> {
        self.lane(index).link.failure.get().map_or(Ok(()), |_| Err(Untimed::ContextLost))
    }

    #[inline]
    fn check_not_capturing(&mut self, index: LaneIndex) -> Result<(), Untimed> {
        match self.lane(index).stream.as_ref().map_or(Ok(false), Stream::is_capturing) {
            Ok(false) => Ok(()),
            Ok(true) => {
                self.end_sharing();
                Err(Untimed::Capturing)
            }
            Err(error) => Err(self.fail_in(index, error)),
        }
    }

    /// Uses one promised place in the queue. An entry's end never reuses its own start, or it would read zero.
    #[inline(always)]
    fn mark(
        &mut self,
        index: LaneIndex,
        now: u64,
        own_start: Option<u64>,
        pool: usize,
    ) -> Result<Marked, Untimed> {
        let lane = self.lane(index);
        if let Some(last) = self.last
            && last.lane == index
            && last.is_open_at(now)
            && self.shared.settings.share_events
            && own_start != Some(lane.recorded)
        {
            lane.link.release(1);
            let boundary = Boundary::Shared(lane.link.key);
            return Ok(Marked { boundary, host_ns: last.host_ns, number: lane.recorded });
        }

        if lane.pooled() > pool {
            // A recording left more than is needed now.
            drop(self.lane_mut(index).take_free_mark());
        }
        let mark = match self.lane_mut(index).take_free_mark() {
            Some(mark) => mark,
            None => self.spare_mark(index, pool)?,
        };
        let recorded = self.lane(index).stream.as_ref().map_or(Ok(()), |stream| stream.record(&mark.event));
        recorded.map_err(|error| self.fail_in(index, error))?;

        self.last = Some(Last {
            lane: index,
            barriers: cuda::barriers(),
            host_ns: now,
            returned_at: None,
            own_ns: 0,
        });
        mark.recorded_at.store(now, Relaxed);
        let lane = self.lane_mut(index);
        lane.note_recorded(&mark);
        Ok(Marked { boundary: Boundary::Fresh(mark), host_ns: now, number: lane.recorded })
    }

    /// Takes a free mark from another lane, or makes one if the thread has fewer than `pool`.
    #[cold]
    fn spare_mark(&mut self, index: LaneIndex, pool: usize) -> Result<Arc<Mark>, Untimed> {
        let link = Arc::clone(&self.lane(index).link);
        let neighbours = self.lanes.iter_mut().filter(|lane| {
            lane.link.location.context_id == link.location.context_id && lane.link.failure.get().is_none()
        });
        if let Some(mut mark) = neighbours.into_iter().find_map(Lane::take_free_mark)
            && let Some(unshared) = Arc::get_mut(&mut mark)
        {
            unshared.lane = link;
            return Ok(mark);
        }
        let live = self.lanes.iter().filter(|lane| lane.link.location.context_id == link.location.context_id);
        if live.map(Lane::pooled).sum::<usize>() >= pool {
            return Err(Untimed::Backlog);
        }
        let event = RawEvent::timed(link.location.context).map_err(|error| self.fail_in(index, error))?;
        Ok(Arc::new(Mark { event, lane: link, recorded_at: 0.into() }))
    }
}
