//! Events.

use super::codes::*;
use super::costs;
use super::state::command::Command;
use super::state::driver::DriverState;
use super::state::event::{EventState, Record};
use super::state::ipc::Shared;
use super::table::Handle;
use super::timeline::Moment;

const BLOCKING_SYNC: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;
const RECORD_EXTERNAL: u32 = 1;

impl DriverState {
    pub fn create_event(&mut self, flags: u32) -> Answer<Handle> {
        let context = self.current()?;
        let (timed, interprocess) = (flags & DISABLE_TIMING == 0, flags & INTERPROCESS != 0);
        if flags & !(BLOCKING_SYNC | DISABLE_TIMING | INTERPROCESS) != 0 || (timed && interprocess) {
            return Err(INVALID_VALUE);
        }
        let shared = interprocess.then(Shared::create).transpose()?;
        self.counters.events_created += 1;
        self.counters.blocking_events += u64::from(flags & BLOCKING_SYNC != 0);
        Ok(self.events.insert(EventState { context, timed, record: Record::None, shared }))
    }

    /// The event, fit for use.
    pub fn event(&mut self, handle: Handle) -> Answer<&EventState> {
        let Some(event) = self.events.get(handle) else { return Err(self.unknown(handle)) };
        self.usable(event.context)?;
        Ok(&self.events[handle])
    }

    pub fn destroy_event(&mut self, handle: Handle) -> Answer {
        self.event(handle)?;
        self.events.remove(handle);
        Ok(())
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle, flags: u32) -> Answer {
        let &EventState { context, timed, .. } = self.event(event)?;
        let stream = self.stream(stream)?;
        if context != self.streams[stream].context {
            return Err(INVALID_HANDLE);
        }
        if !timed {
            self.epilogue.cost = Some(costs::UNTIMED_RECORD);
        }
        match (self.capture_to_add_to(stream)?.map(|capture| capture.id), flags) {
            (None, 0) => self.submit(stream, Command::Record(event)),
            (None, RECORD_EXTERNAL) => Err(ILLEGAL_STATE),
            (Some(capture), 0) => {
                self.events[event].record = Record::Captured(capture);
                Ok(())
            }
            (Some(_), RECORD_EXTERNAL) => self.submit(stream, Command::Record(event)),
            _ => Err(INVALID_VALUE),
        }
    }

    /// Puts a record on the timeline, and says whether the event is a timed one.
    pub fn stamp(&mut self, handle: Handle, stream: Handle, now: u64) -> bool {
        // A graph can outlive an event that it records.
        let Some(&EventState { timed, .. }) = self.events.get(handle) else { return false };
        let costs = self.stream_costs;
        let duration = match (timed, self.streams[stream].last_was_event) {
            (false, _) => 0,
            (true, false) => costs.event_after_work,
            (true, true) => costs.event_after_event,
        };
        // An empty pair reads what an event costs the stream, whatever the host's speed. With costs off, 1 ns.
        let is_free = timed && duration == 0 && self.streams[stream].last_was_event;
        let idle_since = self.streams[stream].end();
        let is_back_to_back = now.checked_sub(idle_since).is_some_and(|ns| ns < costs::BACK_TO_BACK);
        let arrival = if is_free && is_back_to_back { idle_since + 1 } else { now + costs.event_latency };
        self.streams[stream].last_was_event |= timed;
        let end = self.schedule(stream, &Moment::at(arrival), duration);
        let event = &mut self.events[handle];
        if let Some(shared) = &event.shared {
            shared.publish(&end, now);
        }
        event.record = Record::At(end);
        timed
    }

    /// When the event completes; `None` if it was never recorded. Asking is an error for a captured event.
    fn completion(&mut self, handle: Handle) -> Answer<Option<Moment>> {
        let event = &self.events[handle];
        match (&event.record, &event.shared) {
            (&Record::Captured(id), _) => {
                self.ruin(|capture| capture.id == id, CAPTURED_EVENT)?;
                Err(INVALID_VALUE)
            }
            (_, Some(shared)) if shared.was_last_recorded_elsewhere() => {
                Ok(Some(shared.read(self.timeline.now())))
            }
            (Record::At(moment), _) => Ok(Some(moment.clone())),
            (Record::None, _) => Ok(None),
        }
    }

    /// As [`Self::completion`], for a wait. Behind another process's gate, it blocks until that opens.
    fn awaited(&mut self, handle: Handle) -> Answer<Option<Moment>> {
        if self.events[handle].shared.as_ref().is_some_and(Shared::is_held_elsewhere) {
            return Err(Stop::Retry);
        }
        self.completion(handle)
    }

    pub fn query_event(&mut self, handle: Handle) -> Answer {
        self.event(handle)?;
        let completion = self.completion(handle)?;
        self.forbid_during_captures()?;
        match completion {
            Some(moment) if moment.time() > self.timeline.now() => Err(NOT_READY),
            _ => Ok(()),
        }
    }

    pub fn synchronize_event(&mut self, handle: Handle) -> Answer {
        let context = self.event(handle)?.context;
        let completion = self.awaited(handle)?;
        self.forbid_during_captures()?;
        self.return_at(context, completion.unwrap_or_default());
        Ok(())
    }

    pub fn elapsed_millis(&mut self, start: Handle, end: Handle) -> Answer<f32> {
        let &EventState { context, timed, .. } = self.event(start)?;
        let other = self.event(end)?;
        if !timed || !other.timed || context != other.context {
            return Err(INVALID_HANDLE);
        }
        let (start, end) = self.completion(start)?.zip(self.completion(end)?).ok_or(INVALID_HANDLE)?;
        let (start, end) = (start.time(), end.time());
        if start.max(end) > self.timeline.now() {
            return Err(NOT_READY);
        }
        let [start, end] = [start, end].map(|time| time - time % self.timer_tick);
        let (start, end) = if self.has_reversed_times { (end, start) } else { (start, end) };
        Ok((end.wrapping_sub(start) as i64 as f64 * self.elapsed_scale / 1e6) as f32)
    }

    pub fn wait_event(&mut self, stream: Handle, event: Handle) -> Answer {
        let record = self.event(event)?.record.clone();
        let stream = self.stream(stream)?;
        if let Record::Captured(id) = record {
            return self.join_capture(stream, id);
        }
        let Some(completion) = self.awaited(event)? else { return Ok(()) };
        if let Some(id) = self.capture_to_add_to(stream)?.map(|capture| capture.id) {
            return self.ruin(|capture| capture.id == id, STREAM_CAPTURE_ISOLATION);
        }
        self.submit(stream, Command::Wait(completion))
    }
}
