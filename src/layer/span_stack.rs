//! All that one layer keeps for one thread, and the two paths that a span boundary takes through it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use tracing::span;

use super::costs::Costs;
use super::counted_path::CountedPath;
use super::frames::{Details, Frame, FrameKind, Frames, Scope};
use super::roles;
use super::rows::{ChildKey, OUTSIDE_ROW, RowId, Rows};
use super::span_fields::Registry;
use super::streams::StreamId;
use super::timer::{Outcome, Request, Timer};
use crate::clock;
use crate::cuda::Binding;
use crate::model::{EntryId, Fields, Untimed};
use crate::sampling::{Boundary, OUTSIDE};
use crate::shared::{
    Enter, Exit, Interest, Message, ObservedBoundary, ObservedStream, Observer, PathKey, Placement,
    RecordingMask, Shared, SharedThread, SiteId, ThreadPosition, Turn,
};

pub(super) struct SpanStack {
    counted: CountedPath,
    /// How many span boundaries the thread has passed. It wraps.
    boundaries: u32,
    frames: Frames,
    rows: Rows,
    timer: Timer,
    thread: Arc<SharedThread>,
    shared: Arc<Shared>,
    /// The last tick that the thread has seen, and when. The time serves as a clock for entries that may not read one.
    tick: u64,
    about_now: u64,
    costs: Costs,
    /// Some open entry has a listed field, and the worker has not been told of it.
    has_unsent_labels: bool,
}

impl SpanStack {
    /// `None` if the worker has no room for another thread.
    pub(super) fn new(shared: &Arc<Shared>, observers: &[Arc<dyn Observer>]) -> Option<Self> {
        let (thread, now) = (shared.register_thread()?, clock::now());
        observers.iter().for_each(|observer| observer.add_thread(&thread));
        let mut timer = Timer::new(shared, &thread, now ^ thread.thread.id.rotate_right(20));
        timer.planner.add_path(OUTSIDE);
        Some(Self {
            counted: CountedPath::new(shared.epoch()),
            boundaries: 0,
            frames: Frames::default(),
            rows: Rows::new(shared, &thread),
            timer,
            thread,
            shared: Arc::clone(shared),
            tick: shared.ticks(),
            about_now: now,
            costs: Costs::new(),
            has_unsent_labels: false,
        })
    }

    pub(super) fn layer(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    #[inline(always)]
    fn pass_boundary(&mut self, innermost: Option<ChildKey>) {
        self.boundaries = self.boundaries.wrapping_add(1);
        self.thread.set_position(ThreadPosition {
            boundaries: self.boundaries,
            path: innermost.map(ChildKey::path),
        });
    }

    /// The counted path of an enter. If it finds anything unusual, it changes nothing and returns `false`.
    #[inline(always)]
    pub(super) fn count_enter(&mut self, span: &span::Id, site: SiteId, epoch: u64) -> bool {
        if !self.counted.is_open(epoch, self.boundaries) {
            return false;
        }
        let Some(&Frame { children, scope, interest, .. }) = self.frames.parent_with_room() else {
            return false;
        };
        let Some((row, own)) = self.rows.cached_child(children, site) else { return false };
        if !own.may_be_counted || (scope.stream.is_ok() && !self.timer.planner.count_enter(row)) {
            return false;
        }
        own.counts.entered_at.set(self.about_now);
        self.thread.untimed[scope.untimed as usize].add(1);
        let (span, children, entered_at) = (span.clone(), own.children, self.boundaries);
        let (kind, details) = (FrameKind::Counted, Details::default());
        self.frames.push_inner(Frame { span, children, scope, interest, row, entered_at, kind, details });
        self.pass_boundary(Some(children));
        true
    }

    /// The counted path of an exit.
    #[inline(always)]
    pub(super) fn count_exit(&mut self, span: &span::Id, epoch: u64) -> bool {
        let [.., parent, frame] = &self.frames[..] else { return false };
        if frame.span != *span
            || frame.kind != FrameKind::Counted
            || !self.counted.is_open(epoch, self.boundaries)
        {
            return false;
        }
        if frame.scope.stream.is_ok() && !self.timer.planner.count_exit(parent.row) {
            return false;
        }
        let outer = parent.children;
        self.rows[frame.row].counts.calls.add(1);
        self.frames.pop_inner();
        self.pass_boundary(Some(outer));
        true
    }

    /// Opens the counted path if it was closed only so that one enter can be timed, and says whether it was.
    pub(super) fn start_probe(&mut self) -> bool {
        self.counted.start_probe()
    }

    pub(super) fn note_probe(&mut self, ns: u64) {
        self.costs.note_counting(ns);
    }

    /// Holds the entry's place, so that its exit is not taken for that of an outer entry of the same span.
    pub(super) fn enter_ignored(&mut self, span: &span::Id) {
        self.close_counted_path();
        if self.frames.has_room() {
            let scope = Scope { binding: None, stream: Err(Untimed::Unbound), untimed: Untimed::Unbound };
            let (span, children, entered_at) =
                (span.clone(), self.rows[OUTSIDE_ROW].children, self.boundaries);
            let (interest, kind, details) = (Interest::default(), FrameKind::Ignored, Details::default());
            self.frames.push(Frame {
                span,
                children,
                scope,
                interest,
                row: OUTSIDE_ROW,
                entered_at,
                kind,
                details,
            });
        }
    }

    /// The general path of an enter. It fails only if the stack is too deep.
    #[inline(never)]
    pub(super) fn enter(
        &mut self,
        span: &span::Id,
        site: SiteId,
        registry: &impl Registry,
        observers: &[Arc<dyn Observer>],
    ) -> Result<(), Untimed> {
        let binding = Binding::current();
        let now = self.begin_boundary(binding.is_some() || self.shared.settings.default_stream.is_some());
        if !self.frames.has_room() {
            return Err(Untimed::TooDeep);
        }
        let stream = self.current_stream(binding);
        let row = self.find_row(site, stream);
        let (is_step, mut details) = roles::role(&self.frames, &self.rows, row, stream, &self.shared);
        let outer = self.frames.innermost_live().map(|parent| parent.interest).unwrap_or_default();
        let recordings = &self.shared.recordings;
        let interest =
            if details.is_scheduled_step { recordings.enter_step() } else { recordings.interest(outer) };
        let (full, own) = (recordings.full(), &self.rows[row]);
        recordings.add_dropped(interest.kept & full, 1);
        details.is_recorded = !(interest.timed - full).is_empty();
        own.counts.entered_at.set(now);

        let (children, has_listed_field) = (own.children, own.has_listed_field());
        let is_bound = stream != Err(Untimed::Unbound);
        let needs_fields = is_bound && (has_listed_field || (details.is_split && own.path().has_fields));
        let fields = if needs_fields { registry.fields(span) } else { Fields::default() };
        if self.has_unsent_labels && is_bound {
            self.send_labelled_ancestors(registry);
        }
        let outcome = match stream {
            Ok(stream) => self.time_enter(stream, row, &details, &fields, now),
            Err(reason) => Outcome { event: Err(reason), host_ns: now, decision: None },
        };
        let decision = outcome.decision;
        let is_wanted = decision.is_none_or(|decision| decision.times_entry);
        let first_event = if is_wanted { outcome.event } else { Err(self.reason_for_counting(stream)) };
        (details.first_event, details.purpose) =
            (first_event.ok(), decision.and_then(|decision| decision.event));
        match first_event {
            Ok(_) => self.thread.started.add(1),
            Err(reason) => self.thread.untimed[reason as usize].add(1),
        }
        if is_step && stream.is_ok() {
            self.thread.untimed_step.set(if first_event.is_ok() {
                0
            } else {
                u64::from(children.path()) + 1
            });
        }

        let kept_by = interest.kept - full;
        let is_needed = !kept_by.is_empty() || (has_listed_field && is_bound);
        if is_needed && has_listed_field && stream.is_err() {
            self.timer.count_on(None, &self.rows);
        }
        if first_event.is_ok() || (is_needed && self.timer.outbox.has_room(self.timer.planner.unsent_paths()))
        {
            let enter = Enter {
                id: *details.id.insert(self.timer.outbox.next_id()),
                parent: self.frames.innermost_live().and_then(|parent| parent.details.id),
                path: children.path(),
                host_ns: outcome.host_ns,
                untimed: first_event.err(),
                kept_by,
                is_step,
                is_split: details.is_split,
                is_sampled: decision.is_some(),
                is_drawn: decision.is_some_and(|decision| decision.is_drawn),
                is_singled_out: decision.is_some_and(|decision| decision.is_singled_out),
                fields,
            };
            self.timer.outbox.send(Message::Enter(enter));
        } else if !kept_by.is_empty() {
            self.shared.lost.add(Untimed::Backlog);
        }
        self.has_unsent_labels |= has_listed_field && details.id.is_none();

        let untimed = match outcome.event {
            Err(reason) if reason != Untimed::SampledOut && (stream.is_err() || is_wanted) => reason,
            _ => self.reason_for_counting(stream),
        };
        let (scope, entered_at) = (Scope { binding, stream, untimed }, self.boundaries);
        let frame = Frame {
            span: span.clone(),
            children,
            scope,
            interest,
            row,
            entered_at,
            kind: FrameKind::General,
            details,
        };
        self.end_boundary(frame, true, outcome.event.is_ok(), now, observers);
        Ok(())
    }

    /// The depth of the entry that is exiting, if it is one that the layer follows.
    #[inline]
    pub(super) fn exiting(&mut self, span: &span::Id) -> Option<usize> {
        // A span that the filter hides has no frame. Its exit must not send the next boundary down the general path.
        if !self.frames.may_hold(span) {
            return None;
        }
        self.close_counted_path();
        self.frames.exiting(span)
    }

    /// The general path of an exit.
    #[inline(never)]
    pub(super) fn exit(&mut self, depth: usize, registry: &impl Registry, observers: &[Arc<dyn Observer>]) {
        let Frame { scope: Scope { stream, .. }, details, .. } = self.frames[depth];
        let now = self.begin_boundary(stream.is_ok() || details.id.is_some());
        let last_path = stream.map(|stream| self.owner(stream).0.path());
        let frame = self.frames.remove(depth);
        let fields = self.count_call(&frame, now, registry);
        if depth < self.frames.len() {
            self.renew_paths_from(depth);
        }
        let mut outcome =
            Outcome { event: Err(stream.err().unwrap_or(Untimed::SampledOut)), host_ns: now, decision: None };
        if let Some((stream, last_path)) = stream.ok().zip(last_path.ok()) {
            self.timer.count_on(Some(stream), &self.rows);
            self.timer.planner.mark_unsent(frame.row);
            let request = Request {
                stream,
                boundary: Boundary::Exit,
                now,
                last_path,
                next_row: self.owner(stream).1,
                // An entry ends as it began, even if a recording has started or ended meanwhile.
                is_recorded: details.is_recorded || self.is_recorded(frame.interest),
                ends: details.first_event.map(|first_event| (first_event, details.purpose)),
                changes_labels: details.id.is_some() && self.rows[frame.row].path().attributes > 0,
            };
            outcome = self.timer.pass(&request, &self.rows);
            if details.is_split {
                self.timer.planner.end_step();
                let next = self.rows[request.next_row].path().id;
                self.timer.streams[stream].gaps.end_step(next, now);
            }
        } else if !self.shared.settings.attributes.is_empty() {
            self.timer.send_without_stream(frame.row, details.id.is_some(), &self.rows);
        }
        if let Some(id) = details.id {
            let exit = Exit { id, host_ns: outcome.host_ns, untimed: outcome.event.err(), fields };
            self.timer.outbox.send(Message::Exit(exit));
        }
        if details.is_scheduled_step {
            self.shared.recordings.exit_step(frame.interest);
        }
        self.end_boundary(frame, false, outcome.event.is_ok(), now, observers);
    }

    /// Tells the worker of a listed field that was recorded while its span was open on this thread.
    pub(super) fn note_fields(&mut self, span: &span::Id, registry: &impl Registry) {
        let Some(frame) = self.frames.iter().rfind(|frame| frame.span == *span && frame.is_live()) else {
            return;
        };
        if let Some(id) = frame.details.id
            && self.rows[frame.row].has_listed_field()
            && self.timer.outbox.has_room(0)
        {
            self.timer.outbox.send(Message::Fields(id, registry.fields(span)));
        }
    }

    /// Inside a span this does nothing, since its exit or a sample will end the interval with an event.
    pub(super) fn send_counts(&mut self) {
        if self.frames.iter().all(|frame| frame.scope.stream.is_err() || frame.details.is_loop) {
            self.timer.count_on(None, &self.rows);
        }
    }

    #[inline]
    fn close_counted_path(&mut self) {
        self.counted.close(self.boundaries, self.frames.len(), &self.shared.recordings);
    }

    /// Takes in what has happened since the last general boundary. Gives the time, which is exact only if it is needed.
    #[inline(always)]
    fn begin_boundary(&mut self, needs_time: bool) -> u64 {
        // The epoch is read first, so that a change in what follows is seen at the next boundary at the latest.
        let epoch = self.shared.epoch();
        let has_changed = self.counted.see_epoch(epoch);
        let is_needed = needs_time || has_changed || !self.shared.recordings.running().is_empty();
        let now = if is_needed { clock::now() } else { self.about_now };
        self.close_counted_path();
        if has_changed {
            self.on_tick(now);
        }
        now
    }

    #[cold]
    fn on_tick(&mut self, now: u64) {
        let (tick, before) = (self.shared.ticks(), std::mem::replace(&mut self.about_now, now));
        let ticks = tick - std::mem::replace(&mut self.tick, tick);
        self.timer.on_tick((ticks >= 2).then(|| now.saturating_sub(before)));
        let passed = self.costs.charge(self.boundaries, &self.thread);
        // A thread often sees a tick as it wakes from a wait, when its caches are cold and an enter is ten times as dear.
        // So the enter that is timed is one from anywhere in the coming tick.
        self.counted.ask_for_probe(self.boundaries.wrapping_add(fastrand::u32(..=passed.min(1 << 20))));
        roles::mark_loops(&mut self.frames, &self.rows, now);
    }

    #[inline]
    fn current_stream(&mut self, binding: Option<Binding>) -> Result<StreamId, Untimed> {
        let streams = &mut self.timer.streams;
        let stream = streams.current(binding, self.about_now)?;
        // An inner entry finds out at its event, if it gets one.
        let is_in_use = self.frames.innermost_on(stream).is_some();
        if !streams.is_lost(stream, !is_in_use) {
            return Ok(stream);
        }
        if !is_in_use {
            streams.release(stream);
        }
        streams.current(binding, self.about_now)
    }

    #[inline]
    fn find_row(&mut self, site: SiteId, stream: Result<StreamId, Untimed>) -> RowId {
        let place = match stream {
            Ok(stream) => Placement::Bound(Some(self.timer.streams[stream].shared().location.device)),
            Err(Untimed::Unbound) => Placement::Unbound,
            Err(_) => Placement::Bound(None),
        };
        let parent = self.frames.innermost_live().map(|parent| parent.children.path());
        self.row_of(PathKey { parent, site, place })
    }

    #[inline]
    fn row_of(&mut self, key: PathKey) -> RowId {
        let row = self.rows.find(key, &self.shared, &self.thread);
        if row == self.timer.planner.paths() {
            self.timer.planner.add_path(self.rows[row].path().id);
        }
        row
    }

    /// The path and the row of the entry that owns the stream's current segment.
    #[inline]
    fn owner(&self, stream: StreamId) -> (ChildKey, RowId) {
        let outside = (self.rows[OUTSIDE_ROW].children, OUTSIDE_ROW);
        self.frames.innermost_on(stream).map_or(outside, |frame| (frame.children, frame.row))
    }

    #[inline]
    fn time_enter(
        &mut self,
        stream: StreamId,
        row: RowId,
        details: &Details,
        fields: &Fields,
        now: u64,
    ) -> Outcome {
        let mut sizes = [0.0; 4];
        for (size, number) in sizes.iter_mut().zip(fields.iter().filter_map(|(_, value)| value.as_f64())) {
            *size = if number.is_finite() { number as f32 } else { 0.0 };
        }
        let boundary = if details.is_split {
            let idle_ns = self.timer.streams[stream].gaps.begin_step(now);
            Boundary::StepEnter { sizes: &sizes, idle_ns, waking_ns: self.timer.streams.waking_ns() }
        } else {
            Boundary::Enter
        };
        let request = Request {
            stream,
            boundary,
            now,
            last_path: self.owner(stream).0.path(),
            next_row: row,
            is_recorded: details.is_recorded,
            ends: None,
            changes_labels: self.rows[row].path().attributes > 0,
        };
        self.timer.pass(&request, &self.rows)
    }

    /// Why an entry on a stream that nothing has chosen has no time.
    #[inline]
    fn reason_for_counting(&self, stream: Result<StreamId, Untimed>) -> Untimed {
        let usual = if self.shared.settings.samples() { Untimed::SampledOut } else { Untimed::QueueFull };
        stream.err().unwrap_or(usual)
    }

    /// Whether a recording wants the boundaries inside an entry timed.
    #[inline]
    fn is_recorded(&self, interest: Interest) -> bool {
        let recordings = &self.shared.recordings;
        !(recordings.interest(interest).timed - recordings.full()).is_empty()
    }

    /// Sends the open entries with listed fields that had no stream at their enter, since bound ones inherit their labels.
    #[cold]
    fn send_labelled_ancestors(&mut self, registry: &impl Registry) {
        self.has_unsent_labels = false;
        for frame in self.frames.iter_mut().filter(|frame| frame.is_live() && frame.details.id.is_none()) {
            let own = &self.rows[frame.row];
            if !own.has_listed_field() {
                continue;
            }
            // Counts from before the entry must not get its labels.
            self.timer.count_on(None, &self.rows);
            if !self.timer.outbox.has_room(0) {
                self.has_unsent_labels = true;
                return;
            }
            let id: EntryId = *frame.details.id.insert(self.timer.outbox.next_id());
            self.timer.outbox.send(Message::Enter(Enter {
                id,
                parent: None,
                path: own.path().id,
                host_ns: own.counts.entered_at.get(),
                untimed: Some(frame.scope.untimed),
                kept_by: RecordingMask::default(),
                is_step: false,
                is_split: false,
                is_sampled: false,
                is_drawn: false,
                is_singled_out: false,
                fields: registry.fields(&frame.span),
            }));
        }
    }

    /// Gives the span's fields, if anything needs them. They are read now, so that values recorded meanwhile count.
    #[inline]
    fn count_call(&mut self, frame: &Frame, now: u64, registry: &impl Registry) -> Fields {
        let own = &mut self.rows[frame.row];
        if frame.details.is_loop {
            own.set_loop(now.saturating_sub(own.counts.entered_at.get()) >= roles::LOOP_NS);
        }
        own.counts.calls.add(1);
        if own.path().has_work && own.path().key.place.is_bound() {
            let (fields, work) = registry.fields_and_new_work(&frame.span, &self.shared);
            own.counts.work.add(work.unwrap_or(0.0));
            return fields;
        }
        if own.path().has_fields && frame.details.id.is_some() {
            registry.fields(&frame.span)
        } else {
            Fields::default()
        }
    }

    /// After an exit out of order, takes the entry out of the paths of what will be entered inside the others.
    /// Spans that keep overlapping would otherwise make ever longer paths.
    #[cold]
    fn renew_paths_from(&mut self, depth: usize) {
        let mut parent =
            self.frames[..depth].iter().rfind(|frame| frame.is_live()).map(|frame| frame.children.path());
        for depth in depth..self.frames.len() {
            if self.frames[depth].is_live() {
                let row = self.row_of(PathKey { parent, ..self.rows[self.frames[depth].row].path().key });
                (self.frames[depth].children, self.frames[depth].kind) =
                    (self.rows[row].children, FrameKind::General);
                parent = Some(self.rows[row].path().id);
            }
        }
    }

    /// Ends a general boundary: shows the thread's position, tells the observers, and opens the counted path if it may be.
    #[inline(always)]
    fn end_boundary(
        &mut self,
        frame: Frame,
        is_enter: bool,
        has_event: bool,
        now: u64,
        observers: &[Arc<dyn Observer>],
    ) {
        let (stream, entry) = (frame.scope.stream, frame.observed());
        let begins_step = is_enter && frame.details.is_split;
        if is_enter {
            self.frames.push(frame);
        }
        let innermost =
            self.frames.innermost_live().map(|frame| (frame.children, frame.row, frame.scope.stream));
        if let Some((_, row, Ok(stream))) = innermost {
            self.timer.count_on(Some(stream), &self.rows);
            // The entry may exit by the counted path, and its call has to be sent with the counts that follow.
            self.timer.planner.mark_unsent(row);
        }
        self.pass_boundary(innermost.map(|(children, ..)| children));
        if let Ok(stream) = stream
            && has_event
            && self.shared.settings.synchronize
        {
            self.timer.streams.synchronize(stream);
        }
        let own = stream.ok().map(|stream| &self.timer.streams[stream]);
        let boundary = ObservedBoundary {
            is_enter,
            entry,
            open: &self.frames,
            boundaries: self.boundaries,
            stream: own.map(|own| ObservedStream { shared: own.shared(), handle: own.stream.as_ref() }),
            has_event,
            now,
            observers_ns: Default::default(),
        };
        let unseen =
            observers.iter().map(|observer| observer.on_boundary(&boundary)).min().unwrap_or(u32::MAX);
        let observers_ns = boundary.observers_ns.get();
        if let Ok(stream) = stream
            && !is_enter
            && self.frames.innermost_on(stream).is_none()
        {
            self.timer.streams.release(stream);
        }
        self.open_counted_path(unseen);
        if has_event {
            self.timer.streams.end_boundary(observers_ns, begins_step);
        } else {
            self.timer.streams.end_sharing();
            self.costs.note_general_boundary();
        }
    }

    /// Lets up to `unseen` boundaries take the counted path, unless the next one needs more than counting.
    #[inline]
    fn open_counted_path(&mut self, unseen: u32) {
        self.counted.keep_closed(self.boundaries);
        let Some(top) = self.frames.last() else { return };
        if self.is_recorded(top.interest)
            || !top.is_live()
            || top.details.is_loop
            || top.scope.binding != Binding::current()
        {
            return;
        }
        let turn = match top.scope.stream {
            Ok(_)
                if self.timer.planner.is_timing_segment() || self.timer.times_everything(self.about_now) =>
            {
                return;
            }
            Ok(stream) => self.timer.streams[stream].turn(),
            // With a default stream, the thread is bound as soon as it has a context.
            Err(Untimed::Unbound) if self.shared.settings.default_stream.is_none() => Turn::uncontested(),
            Err(_) => return,
        };
        let dropped_by = self.shared.recordings.interest(top.interest).kept & self.shared.recordings.full();
        self.counted.open(self.boundaries, unseen, turn, dropped_by, self.frames.len());
    }
}

impl Drop for SpanStack {
    fn drop(&mut self) {
        // In a forked child, the locks may be held for ever.
        if !self.shared.origin.is_forked() {
            self.close_counted_path();
            self.timer.count_on(None, &self.rows);
            for frame in self.frames.iter().filter(|frame| frame.details.is_scheduled_step) {
                self.shared.recordings.exit_step(frame.interest);
            }
        }
        self.thread.closed.store(true, Release);
    }
}
