//! The slow path of an exit: counts the call and its work, and ends whatever was being timed.

use tracing::span;

use super::Spans;
use super::counts::Parent;
use super::fields;
use super::segments::{Boundary, Purpose, STAYS_OPEN_NS, Timing};
use super::stack::{Kind, Stack};
use super::thread_stream::Room;
use crate::clock;
use crate::model::{Fields, Untimed};
use crate::shared::{Event, Exit, PathKey, Record, lock};

impl Stack {
    #[inline(never)]
    pub(super) fn exit(&mut self, depth: usize, spans: &impl Spans) {
        let has_ticked = self.catch_up().is_some();
        let frame = &self.frames[depth];
        let (scope, is_recorded) = (frame.scope, frame.is_recorded);
        let now = if scope.stream.is_ok() || frame.id.is_some() { clock::now() } else { self.about_now };
        let fields = self.count_call(depth, now, spans);

        // An entry ends as it began, even if a recording has started or ended meanwhile.
        let timing = if is_recorded { Timing::Recorded } else { self.timing(scope.phase) };
        let boundary = scope.stream.map(|stream| self.boundary(stream, timing, now, has_ticked));
        let (event, host_ns) = match &boundary {
            Ok(boundary) => self.end(depth, boundary),
            Err(reason) => (Err(*reason), now),
        };
        let frame = &self.frames[depth];
        if let Some(id) = frame.id {
            if event.is_err() {
                self.streams.end_sharing();
            }
            let exit = Record::Exit(Exit { id, path: frame.path, host_ns, event, fields });
            self.outbox.send(
                exit,
                scope.stream.ok().map(|stream| &self.streams[stream].shared),
                &self.shared,
            );
        }
        if frame.segments > 0 && scope.stream.is_ok() {
            self.counts.add_segments(frame.row, frame.segments);
        }
        self.remove(depth);
        if depth < self.frames.len() {
            self.renew_paths_from(depth);
        }
        if let Some(boundary) = boundary.as_ref().ok().filter(|it| it.is_checkpoint && event.is_ok()) {
            self.measure_the_rest(boundary);
        }
        self.finish_boundary(scope.stream.ok().filter(|_| event.is_ok()));
        if let Some(stream) = scope.stream.ok().filter(|&stream| self.innermost_on(stream).is_none()) {
            self.streams.release(stream);
        }
    }

    /// Gives the span's fields, if anything needs them. They are read now, so that values recorded meanwhile count.
    #[inline]
    fn count_call(&mut self, depth: usize, now: u64, spans: &impl Spans) -> Fields {
        let frame = &mut self.frames[depth];
        let row = &mut self.counts[frame.row];
        if frame.stays_open {
            row.stays_open = now.saturating_sub(row.shared.entered_at.get()) >= STAYS_OPEN_NS;
        }
        let path = row.path();
        let is_needed = path.has_attributes || path.has_work || (path.has_fields && frame.id.is_some());
        let fields = if is_needed { spans.fields(&frame.span) } else { Fields::default() };
        if path.has_attributes {
            frame.row = self.counts.with_values(frame.row, &fields, &self.shared, &self.thread);
            frame.path = self.counts[frame.row].path;
        }
        let counts = &self.counts[frame.row].shared;
        if let Some(work) = fields::work(&fields, &self.shared.settings) {
            counts.work.add(work);
        }
        if frame.start > 0 { &counts.timed } else { &counts.untimed }.add(1);
        fields
    }

    /// Gives the boundary an event if anything needs one, and its time on the host.
    #[inline]
    fn end(&mut self, depth: usize, boundary: &Boundary) -> (Result<Event, Untimed>, u64) {
        let (frame, stream) = (&self.frames[depth], boundary.stream);
        let (start, is_sent) = (frame.start, frame.id.is_some());
        let own = self.measured.iter().rposition(|measured| Some(measured.id) == frame.id);
        let mut others = self.measured.iter().enumerate().filter(|&(index, _)| Some(index) != own);
        let next = others.rfind(|(_, measured)| measured.stream == stream).map(|(index, _)| index);
        let is_in_window = next.is_some_and(|index| self.is_in_window(index, boundary));

        let mut recorded = Err(Untimed::SampledOut);
        let is_end = own.is_some() || boundary.is_checkpoint;
        if start > 0 || is_end || is_in_window || boundary.ends_window_segment {
            let room = match boundary.timing {
                Timing::Recorded => Room::RECORDING_EXIT,
                _ if start > 0 || own.is_some() => Room::EXIT,
                _ => Room::ANY_STEP,
            };
            // The exit of an entry that was sent has its place in the ring already.
            let is_innermost = is_sent && depth + 1 == self.frames.len();
            recorded = match is_innermost || self.can_send() {
                true => {
                    self.record(boundary, if is_end { Purpose::End } else { Purpose::Window }, room, start)
                }
                false => Err(Untimed::Backlog),
            };
        }
        if recorded.is_err() && own.is_some() {
            // With no event, the rest of its length is unknown. Its counts are treated like those of a skipped step.
            self.measured.retain(|measured| Some(measured.id) != self.frames[depth].id);
            return (self.end_segment(boundary, recorded, true), boundary.now);
        }
        let event = self.end_segment(boundary, recorded, own.is_some());
        if event.is_ok() {
            self.send_open_entries();
        }
        if let Some(measured) = own.map(|index| self.measured.remove(index)) {
            let segments = self.boundaries.wrapping_sub(measured.began_at);
            self.counts[measured.row].sampler.note_exit(&measured.plan, segments);
        }
        (event, recorded.map_or(boundary.now, |recorded| recorded.host_ns))
    }

    /// After an exit out of order, takes the entry out of the paths of what will be entered inside the others.
    /// Spans that keep overlapping would otherwise make ever longer paths.
    #[cold]
    fn renew_paths_from(&mut self, depth: usize) {
        let mut parent =
            self.frames[..depth].iter().rfind(|frame| frame.is_live()).and_then(|it| it.children.path());
        for frame in self.frames[depth..].iter_mut().filter(|frame| frame.is_live()) {
            let key = PathKey { parent, ..self.counts[frame.row].path().key };
            let row = self.counts.find(key, &self.shared, &self.thread);
            parent = Some(self.counts[row].path);
            (frame.children, frame.kind) = (Parent::new(parent, key.place), Kind::Slow);
        }
    }

    /// Lets a hang report show a listed field that was recorded while its span was open on this thread.
    pub(super) fn note_fields(&mut self, span: &span::Id, spans: &impl Spans) {
        if let Some(frame) = self.frames.iter().rfind(|frame| frame.span == *span && frame.is_live()) {
            let counts = &self.counts[frame.row].shared;
            if counts.path.has_attributes || counts.path.has_work {
                let fields = spans.fields(span);
                *lock(&counts.fields) = fields;
            }
        }
    }
}
