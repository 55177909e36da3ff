//! The fast paths, for plain entries: short ones that are no steps, have no attribute or work field, and exit in order.
//!
//! Such an entry needs no decision of its own. The slow path, in `enter` and `exit`, decides for the rest of a block
//! whether its boundaries are counted or timed. A fast path that finds anything unusual changes nothing and returns
//! `false`, and the slow path then handles the boundary.

use std::sync::atomic::Ordering::Relaxed;

use tracing::span;

use super::Spans;
use super::counts::{Row, RowId};
use super::segments::{Purpose, Timing};
use super::stack::{Frame, Kind, Stack};
use super::streams::{Recorded, StreamId};
use super::thread_stream::Room;
use crate::clock;
use crate::cuda::Binding;
use crate::model::{Fields, Untimed};
use crate::sampling::BLOCK;
use crate::shared::{Enter, Event, Exit, Kept, Phase, Record, SiteId};

/// What the timed boundaries of one block have in common.
#[derive(Clone, Copy)]
pub(super) struct TimedBlock {
    /// The thread's count of boundaries at its end.
    until: u32,
    stream: StreamId,
    block: u16,
    timing: Timing,
    kept: Kept,
}

impl TimedBlock {
    #[inline(always)]
    fn event(self, Recorded { slot, took_ns, .. }: Recorded) -> Event {
        Event { slot, block: Some(self.block), took_ns, is_checkpoint: false, lacks_counts: false }
    }
}

impl Stack {
    /// Call after a slow boundary. Opens a fast path as far as the next block, if nothing needs more.
    #[inline]
    pub(super) fn open_fast_path(&mut self) {
        self.close_fast_path();
        let Some(top) = self.frames.last().filter(|top| top.is_live() && !top.stays_open) else { return };
        let (settings, schedule) = (&self.shared.settings, &self.shared.schedule);
        let (timing, is_active) = (self.timing(top.scope.phase), top.scope.phase == Some(Phase::Active));
        // Only the slow path counts the entries that a full schedule drops.
        if is_active && schedule.is_full.load(Relaxed) {
            return;
        }
        let stream = match top.scope.stream {
            Ok(stream) => stream,
            // With a default stream, the thread is bound as soon as it has a context.
            Err(Untimed::Unbound) if timing != Timing::Recorded && settings.default_stream.is_none() => {
                return self.counted_until = self.boundaries.wrapping_add(BLOCK - 1);
            }
            Err(_) => return,
        };
        let measured = self.measured.iter().rfind(|measured| measured.stream == stream);
        let passed = measured.map_or(0, |it| self.boundaries.wrapping_sub(it.began_at).wrapping_sub(1));
        let until = self.boundaries.wrapping_add(BLOCK - 1 - passed % BLOCK);
        if timing == Timing::Sampled && !measured.is_some_and(|measured| measured.is_in_window) {
            self.counted_until = until;
        } else if let Some(block) = measured.and_then(|measured| measured.block)
            && top.id.is_some()
            && self.streams[stream].is_after_event
            && !self.streams[stream].lacks_counts
            && !settings.synchronize
        {
            let kept = Kept {
                by_unscheduled: self.shared.is_recording(),
                by_schedule: is_active && schedule.is_running(),
            };
            self.timed_block = Some(TimedBlock { until, stream, block: block as u16, timing, kept });
        }
    }

    #[inline]
    pub(super) fn close_fast_path(&mut self) {
        (self.counted_until, self.timed_block) = (self.boundaries, None);
    }

    /// The innermost entry, and the row of a plain one that begins in it.
    #[inline(always)]
    fn plain_child(&self, site: SiteId) -> Option<(&Frame, RowId, &Row)> {
        // Only the slow path makes room for more frames, up to the limit on depth.
        let parent = self.frames.last().filter(|_| self.frames.len() != self.frames.capacity())?;
        let id = self.counts.recent_child(parent.children, site)?;
        let row = self.counts.get(id)?;
        (row.is_plain && parent.scope.binding == Binding::current()).then_some((parent, id, row))
    }

    /// This reads no clock and calls nothing. The caller has checked the epoch.
    #[inline(always)]
    pub(super) fn enter_counted(&mut self, span: &span::Id, site: SiteId) -> bool {
        if self.boundaries == self.counted_until {
            return false;
        }
        let Some((parent, id, row)) = self.plain_child(site) else { return false };
        let (path, depth) = (row.path, self.frames.len());
        self.frames.push(Frame::new(span, Kind::Counted, row.children, parent.scope, id, path));
        let parent = &mut self.frames[depth - 1];
        parent.segments += 1;
        self.thread.untimed[parent.scope.untimed as usize].add(1);
        self.counts[id].shared.entered_at.set(self.about_now);
        self.pass_boundary(Some(path));
        true
    }

    #[inline(always)]
    pub(super) fn exit_counted(&mut self, span: &span::Id) -> bool {
        let [.., parent, frame] = &self.frames[..] else { return false };
        if frame.span != *span || frame.kind != Kind::Counted || self.boundaries == self.counted_until {
            return false;
        }
        let outer_path = parent.path;
        let (row, segments) = (frame.row, frame.segments + 1);
        self.frames.pop();
        self.counts[row].shared.untimed.add(1);
        self.pass_boundary(Some(outer_path));
        self.counts.add_segments(row, segments);
        true
    }

    #[inline(always)]
    fn timed_block(&self) -> Option<TimedBlock> {
        self.timed_block.filter(|block| self.boundaries != block.until && self.shared.epoch() == self.epoch)
    }

    /// Shares the last event, or records one and pays for it.
    #[inline(always)]
    fn event_in(&mut self, block: TimedBlock, room: Room, own_start: u64) -> Option<Recorded> {
        let now = clock::now();
        if let Some(shared) = self.streams.share_event(block.stream, room, now, own_start) {
            return Some(shared);
        }
        let recorded = self.streams.event(block.stream, room, now, own_start).ok()?;
        self.pay(block.stream, now, block.timing, Purpose::Window);
        Some(recorded)
    }

    #[inline(always)]
    fn pass_timed_boundary(&mut self) {
        self.pass_boundary(self.frames.last().map(|top| top.path));
        (self.uncounted_boundary, self.counted_until) = (self.boundaries, self.boundaries);
    }

    #[inline]
    pub(super) fn enter_timed(&mut self, span: &span::Id, site: SiteId) -> bool {
        let Some(block) = self.timed_block() else { return false };
        let Some((&Frame { scope, .. }, row, _)) = self.plain_child(site) else { return false };
        let can_send = self.outbox.has_room(4, &self.thread) && !self.shared.is_saturated();
        if !can_send || !self.streams.is_current(block.stream, scope.binding) {
            return false;
        }
        let is_recorded = block.timing == Timing::Recorded;
        let room = if is_recorded { Room::RECORDING } else { Room::WINDOW };
        let Some(recorded) = self.event_in(block, room, 0) else { return false };

        let (id, own, stream) = (self.outbox.next_id(), &self.counts[row], &self.streams[block.stream]);
        let enter = Enter {
            id,
            path: own.path,
            host_ns: recorded.host_ns,
            event: Some(block.event(recorded)),
            untimed: None,
            is_on_stream: true,
            is_step: false,
            is_sample: block.timing == Timing::Sampled,
            kept: block.kept,
        };
        self.outbox.send(Record::Enter(enter), Some(&stream.shared), &self.shared);
        let frame = Frame::new(span, Kind::Timed, own.children, scope, row, own.path);
        self.frames.push(Frame { id: Some(id), start: stream.recorded, is_recorded, ..frame });
        own.shared.entered_at.set(recorded.host_ns);
        self.thread.started.add(1);
        self.pass_timed_boundary();
        true
    }

    #[inline]
    pub(super) fn exit_timed(&mut self, span: &span::Id, spans: &impl Spans) -> bool {
        let (Some(block), Some(frame)) = (self.timed_block(), self.frames.last()) else { return false };
        let &Frame { id: Some(id), kind: Kind::Timed, row, path, start, segments, is_recorded, .. } = frame
        else {
            return false;
        };
        if frame.span != *span || is_recorded != (block.timing == Timing::Recorded) {
            return false;
        }
        let room = if is_recorded { Room::RECORDING_EXIT } else { Room::EXIT };
        let Some(recorded) = self.event_in(block, room, start) else { return false };

        self.frames.pop();
        if segments > 0 {
            self.counts.add_segments(row, segments);
        }
        let own = &self.counts[row];
        own.shared.timed.add(1);
        let fields = if own.has_fields { spans.fields(span) } else { Fields::default() };
        let exit = Exit { id, path, host_ns: recorded.host_ns, event: Ok(block.event(recorded)), fields };
        self.outbox.send(Record::Exit(exit), Some(&self.streams[block.stream].shared), &self.shared);
        self.pass_timed_boundary();
        true
    }
}
