//! Graph capture, and the calls that ruin it.

use super::codes::*;
use super::cupti;
use super::state::capture::{Capture, Mode};
use super::state::driver::DriverState;
use super::state::stream::{Ordering, Stream};
use super::table::Handle;

impl DriverState {
    /// Ruins the captures that `spoiled` picks, and fails with `error` if there were any.
    pub fn ruin(&mut self, spoiled: impl Fn(&Capture) -> bool, error: Stop) -> Answer {
        let mut answer = Ok(());
        for capture in self.captures.iter_mut().filter(|capture| spoiled(capture)) {
            self.counters.ruined_captures += u64::from(!capture.ruined);
            capture.ruined = true;
            answer = Err(error);
        }
        answer
    }

    /// For what CUDA calls "potentially unsafe": queries, waits and allocations outside the capture.
    pub fn forbid_during_captures(&mut self) -> Answer {
        let (caller, mode) = (self.caller, self.thread().capture_mode);
        let forbids = |capture: &Capture| match (mode, capture.mode) {
            (Mode::Relaxed, _) | (_, Mode::Relaxed) => false,
            (Mode::Global, Mode::Global) => true,
            _ => capture.thread == caller,
        };
        self.ruin(forbids, STREAM_CAPTURE_UNSUPPORTED)
    }

    /// For calls that make no sense on a capturing stream.
    pub fn forbid_if_capturing(&mut self, stream: Handle) -> Answer {
        let id = self.capture_to_add_to(stream)?.map(|capture| capture.id);
        self.ruin(|capture| Some(capture.id) == id, STREAM_CAPTURE_UNSUPPORTED)
    }

    fn capture_of(&mut self, stream: Handle) -> Option<&mut Capture> {
        let id = self.streams[stream].capture?;
        self.captures.iter_mut().find(|capture| capture.id == id)
    }

    /// Picks the captures that `stream` would wait for because it is the legacy stream.
    fn implicitly_joined(&self, stream: Handle) -> impl Fn(&Capture) -> bool + use<> {
        let &Stream { context, ordering, .. } = &self.streams[stream];
        move |capture| ordering == Ordering::Legacy && capture.blocking && capture.context == context
    }

    /// The capture that a command for `stream` goes into, if any.
    pub fn capture_to_add_to(&mut self, stream: Handle) -> Answer<Option<&mut Capture>> {
        if self.captures.is_empty() {
            return Ok(None);
        }
        self.ruin(self.implicitly_joined(stream), STREAM_CAPTURE_IMPLICIT)?;
        match self.capture_of(stream) {
            Some(capture) if capture.ruined => Err(STREAM_CAPTURE_INVALIDATED),
            capture => Ok(capture),
        }
    }

    /// A `CUstreamCaptureStatus`.
    pub fn capture_status(&mut self, stream: Handle) -> Answer<u32> {
        let stream = self.stream(stream)?;
        if self.captures.iter().any(self.implicitly_joined(stream)) {
            return Err(STREAM_CAPTURE_IMPLICIT);
        }
        Ok(self.capture_of(stream).map_or(0, |capture| if capture.ruined { 2 } else { 1 }))
    }

    pub fn exchange_capture_mode(&mut self, mode: u32) -> Answer<u32> {
        Ok(std::mem::replace(&mut self.thread().capture_mode, Mode::from_raw(mode)?) as u32)
    }

    pub fn begin_capture(&mut self, stream: Handle, mode: u32) -> Answer {
        let (origin, mode) = (self.stream(stream)?, Mode::from_raw(mode)?);
        let &Stream { context, ordering, .. } = &self.streams[origin];
        if ordering == Ordering::Legacy {
            return Err(STREAM_CAPTURE_UNSUPPORTED);
        }
        if self.capture_of(origin).is_some() {
            return Err(ILLEGAL_STATE);
        }
        let (id, thread, blocking) = (self.next_id(), self.caller, ordering == Ordering::Blocking);
        self.streams[origin].capture = Some(id);
        let graph = self.add_graph(Default::default());
        cupti::note_first_argument(stream.0);
        self.captures.push(Capture { id, context, origin, graph, mode, thread, blocking, ruined: false });
        Ok(())
    }

    /// A stream that waits for a captured event becomes part of that capture.
    pub fn join_capture(&mut self, stream: Handle, id: u64) -> Answer {
        let ordering = self.streams[stream].ordering;
        if ordering == Ordering::Legacy {
            self.ruin(|capture| capture.id == id, STREAM_CAPTURE_IMPLICIT)?;
        }
        if let Some(own) = self.capture_of(stream).map(|capture| capture.id).filter(|&own| own != id) {
            return self.ruin(|capture| capture.id == own || capture.id == id, STREAM_CAPTURE_MERGE);
        }
        let capture = self.captures.iter_mut().find(|capture| capture.id == id).ok_or(INVALID_VALUE)?;
        capture.blocking |= ordering == Ordering::Blocking;
        self.streams[stream].capture = Some(id);
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Answer<Handle> {
        cupti::note_first_argument(stream.0);
        let (stream, caller) = (self.stream(stream)?, self.caller);
        let capture = self.capture_of(stream).ok_or(ILLEGAL_STATE)?;
        if capture.origin != stream {
            return Err(STREAM_CAPTURE_UNMATCHED);
        }
        if capture.mode != Mode::Relaxed && capture.thread != caller {
            return Err(STREAM_CAPTURE_WRONG_THREAD);
        }
        let (id, ruined, graph) = (capture.id, capture.ruined, capture.graph);
        self.captures.retain(|capture| capture.id != id);
        if ruined { self.destroy_graph(graph).and(Err(STREAM_CAPTURE_INVALIDATED)) } else { Ok(graph) }
    }

    /// The status, and the capture's id and graph.
    pub fn capture_info(&mut self, stream: Handle) -> Answer<(u32, u64, Handle)> {
        let (status, stream) = (self.capture_status(stream)?, self.stream(stream)?);
        Ok(self.capture_of(stream).map_or((status, 0, Handle::NULL), |it| (status, it.id, it.graph)))
    }
}
