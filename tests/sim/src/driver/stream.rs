//! Streams: each is a timeline on which a command starts when all that it waits for has ended.

use std::collections::VecDeque;

use super::codes::*;
use super::state::context::Owner;
use super::state::driver::DriverState;
use super::state::stream::{NON_BLOCKING_FLAG, Ordering, Stream};
use super::table::Handle;
use super::timeline::Moment;
use super::{cupti, device};

pub const LEGACY: Handle = Handle(1);
pub const PER_THREAD: Handle = Handle(2);

impl DriverState {
    pub fn make_stream(&mut self, context: Owner, ordering: Ordering, priority: i32) -> Handle {
        let id = self.next_id();
        self.streams.insert(Stream {
            id,
            context,
            ordering,
            priority,
            created: false,
            capture: None,
            last_was_event: false,
            tail: Moment::default(),
            queue: VecDeque::new(),
            queued_events: 0,
        })
    }

    pub fn create_stream(&mut self, flags: u32, priority: i32) -> Answer<Handle> {
        let context = self.current()?;
        let ordering = match flags {
            0 => Ordering::Blocking,
            NON_BLOCKING_FLAG => Ordering::NonBlocking,
            _ => return Err(INVALID_VALUE),
        };
        let (least, greatest) = device::PRIORITIES;
        let stream = self.make_stream(context, ordering, priority.clamp(greatest, least));
        self.streams[stream].created = true;
        self.counters.streams_created += 1;
        Ok(stream)
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Answer {
        cupti::note_first_argument(handle.0);
        let stream = self.stream(handle)?;
        if !self.streams[stream].created {
            return Err(INVALID_HANDLE);
        }
        self.captures.retain(|capture| capture.origin != stream);
        self.streams.remove(stream);
        Ok(())
    }

    /// The stream that a caller's handle stands for, fit for use.
    pub fn stream(&mut self, handle: Handle) -> Answer<Handle> {
        match handle {
            Handle::NULL | LEGACY => self.current().map(|owner| self.contexts[owner.handle].legacy_stream),
            PER_THREAD => self.current().map(|owner| self.per_thread_stream(owner)),
            _ => match self.streams.get(handle) {
                Some(stream) if stream.created => self.usable(stream.context).map(|_| handle),
                _ => Err(self.unknown(handle)),
            },
        }
    }

    fn per_thread_stream(&mut self, context: Owner) -> Handle {
        if let Some((_, stream)) =
            self.thread().per_thread_streams.iter().find(|(owner, _)| *owner == context)
        {
            return *stream;
        }
        let stream = self.make_stream(context, Ordering::Blocking, 0);
        self.thread().per_thread_streams.push((context, stream));
        stream
    }

    pub fn inspect_stream(&mut self, handle: Handle) -> Answer<&Stream> {
        let stream = self.stream(handle)?;
        Ok(&self.streams[stream])
    }

    /// NVIDIA's CCCL notes that asking a capturing stream for its id fails and ruins the capture.
    pub fn stream_id(&mut self, handle: Handle) -> Answer<u64> {
        let stream = self.stream(handle)?;
        self.forbid_if_capturing(stream)?;
        Ok(self.streams[stream].id)
    }

    /// When everything that a new command must wait for has ended.
    fn ready(&mut self, stream: Handle) -> Moment {
        let stream = &self.streams[stream];
        let context = &self.contexts[stream.context.handle];
        match stream.ordering {
            Ordering::Legacy => self.timeline.later(&stream.tail, &context.blocking_work),
            Ordering::Blocking => {
                self.timeline.later(&stream.tail, &self.streams[context.legacy_stream].tail)
            }
            Ordering::NonBlocking => stream.tail.clone(),
        }
    }

    /// Puts a command on the timeline and gives its end.
    pub fn schedule(&mut self, stream: Handle, not_before: &Moment, duration: u64) -> Moment {
        let ready = self.ready(stream);
        let start = self.timeline.later(&ready, not_before);
        let end = self.timeline.after(&start, duration);
        let stream = &mut self.streams[stream];
        let context = &mut self.contexts[stream.context.handle];
        context.all_work = self.timeline.later(&context.all_work, &end);
        if stream.ordering == Ordering::Blocking {
            context.blocking_work = self.timeline.later(&context.blocking_work, &end);
        }
        stream.tail = end.clone();
        end
    }

    /// Blocks the host while the stream's queue is full, and gives the time at which it had room.
    pub fn wait_for_room(&mut self, stream: Handle) -> Answer<u64> {
        let now = self.timeline.now();
        let stream = &mut self.streams[stream];
        while let Some((end, timed_event)) = stream.queue.front()
            && end.time() <= now
        {
            stream.queued_events -= u64::from(*timed_event);
            stream.queue.pop_front();
        }
        if stream.queue.len() < self.queue_depth {
            return Ok(now);
        }
        self.counters.full_queue_blocks += u64::from(!self.epilogue.retrying);
        Err(Stop::Retry)
    }

    /// Takes a place in the queue until all that is now on the stream has ended.
    pub fn occupy(&mut self, stream: Handle, timed_event: bool) {
        let stream = &mut self.streams[stream];
        stream.queue.push_back((stream.tail.clone(), timed_event));
        stream.queued_events += u64::from(timed_event);
        self.counters.peak_unfinished_events = self.counters.peak_unfinished_events.max(stream.queued_events);
    }

    /// When the stream will be idle. Asking is an error during a capture.
    fn idle_at(&mut self, handle: Handle) -> Answer<(Owner, Moment)> {
        let stream = self.stream(handle)?;
        self.forbid_if_capturing(stream)?;
        self.forbid_during_captures()?;
        let Stream { context, ordering, tail, .. } = &self.streams[stream];
        let (context, legacy, tail) = (*context, *ordering == Ordering::Legacy, tail.clone());
        Ok((context, if legacy { self.ready(stream) } else { tail }))
    }

    pub fn query_stream(&mut self, handle: Handle) -> Answer {
        let (_, idle) = self.idle_at(handle)?;
        if idle.time() <= self.timeline.now() { Ok(()) } else { Err(NOT_READY) }
    }

    pub fn synchronize_stream(&mut self, handle: Handle) -> Answer {
        let (context, idle) = self.idle_at(handle)?;
        self.return_at(context, idle);
        Ok(())
    }

    /// Makes this call return when the stream's last command has ended.
    pub fn return_when_idle(&mut self, stream: Handle) {
        self.return_at(self.streams[stream].context, self.streams[stream].tail.clone());
    }

    pub fn close_gate(&mut self, handle: Handle) -> Answer<Handle> {
        let stream = self.stream(handle)?;
        let opening = Moment::unknown();
        self.schedule(stream, &opening, 0);
        self.streams[stream].last_was_event = false;
        Ok(self.gates.insert(opening))
    }

    pub fn open_gate(&mut self, gate: Handle) {
        if let Some(opening) = self.gates.remove(gate) {
            // Late enough for even the last command behind it to have reached the GPU.
            let time = self.timeline.now() + self.stream_costs.work_latency;
            self.timeline.settle(&opening, time);
            self.publish_shared_events();
        }
    }
}
