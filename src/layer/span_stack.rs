//! All that one layer keeps for one thread, and the two paths that a span boundary takes through it.
//!
//! A model's own work evicts this code and its data between two boundaries, so a boundary's cost is mostly that of the
//! cache lines which it touches. That is why all that is unusual is in functions that are not inlined.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use tracing::span;

use super::counted_path::{CountedPath, Version};
use super::frames::{Details, Frame, FrameKind, Frames, Scope, owner};
use super::rows::{OUTSIDE_ROW, RowId, Rows};
use super::span_fields::Registry;
use super::streams::{StreamId, Streams};
use super::timer::{Outcome, Request, Timer};
use super::{late_labels, roles};
use crate::clock;
use crate::cuda::Binding;
use crate::model::{Fields, Untimed};
use crate::sampling::{Boundary, OUTSIDE};
use crate::shared::{
    Attention, Enter, Exit, Message, ObservedBoundary, ObservedStream, Observer, OpenEntry, PathId,
    Placement, Shared, SharedThread, SiteId, ThreadPosition, Turn,
};

/// The fields of the counted path come first, so that they share a few cache lines.
#[repr(C, align(64))]
pub(super) struct SpanStack {
    counted: CountedPath,
    frames: Frames,
    thread: Arc<SharedThread>,
    /// When the thread saw its last tick. It serves as a clock for entries that may not read one.
    about_now: u64,
    /// How many span boundaries the thread has passed. It wraps.
    boundaries: u32,
    /// Some open entry has a listed field, and the worker has not been told of it.
    has_unsent_labels: bool,
    do_observers_want_inner: bool,
    shared: Arc<Shared>,
    rows: Rows,
    /// A copy of the setting, which saves each timed boundary a cache line.
    synchronizes: bool,
    timer: Timer,
    /// The last tick that the thread has seen.
    tick: u64,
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
            synchronizes: shared.settings.synchronize,
            shared: Arc::clone(shared),
            tick: shared.ticks(),
            about_now: now,
            has_unsent_labels: false,
            do_observers_want_inner: true,
        })
    }

    pub(super) fn layer(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    #[inline(always)]
    fn pass_boundary(&mut self, innermost: Option<PathId>) {
        self.boundaries = self.boundaries.wrapping_add(1);
        self.thread.set_position(ThreadPosition { boundaries: self.boundaries, path: innermost });
    }

    /// The counted path of an enter. If it finds anything unusual, it changes nothing and returns `false`.
    ///
    /// This is never inlined, so that the enter that is timed now and then runs the same code as all others.
    #[inline(never)]
    pub(super) fn count_enter(&mut self, span: span::Id, site: SiteId, version: Version) -> bool {
        let mut path = OUTSIDE;
        let is_counted = self.counted.is_open(version)
            && self.frames.push_inner(|parent| {
                let Scope { binding, interest, stream, untimed } = parent.scope;
                let (row, own) = self.rows.cached_child(parent.inner_row, site)?;
                if !own.is_plain || (stream.is_some() && !self.timer.planner.count_enter(row)) {
                    return None;
                }
                path = own.id;
                own.counts.entered_at.set(self.about_now);
                self.thread.untimed[untimed as usize].add(1);
                let (scope, details) = (Scope { binding, interest, stream, untimed }, Details::default());
                Some(Frame { span, scope, details, row, inner_row: row, path, entered_at: self.boundaries })
            });
        if is_counted {
            self.counted.pass();
            self.pass_boundary(Some(path));
        }
        is_counted
    }

    /// The counted path of an exit.
    #[inline(always)]
    pub(super) fn count_exit(&mut self, span: &span::Id, version: Version) -> bool {
        let mut path = OUTSIDE;
        let is_counted = self.counted.is_open(version)
            && self.frames.pop_inner(|parent, frame| {
                let is_counted = frame.span == *span
                    && frame.details.kind == FrameKind::Counted
                    && (frame.scope.stream.is_none() || self.timer.planner.count_exit(parent.row));
                if is_counted {
                    path = parent.path;
                    self.rows[frame.row].counts.calls.add(1);
                }
                is_counted
            });
        if is_counted {
            self.counted.pass();
            self.pass_boundary(Some(path));
        }
        is_counted
    }

    /// Tries the counted path again, if it failed only for a probe or because a row was not in its parent's cache.
    #[inline(never)]
    fn count_enter_again(&mut self, span: &span::Id, site: SiteId) -> bool {
        let (version, parent) = (Version::now(self.shared.epoch()), self.frames.last());
        if !self.counted.start_probe() {
            return parent.is_some_and(|parent| self.rows.cache_child(parent.inner_row, site))
                && self.count_enter(span.clone(), site, version);
        }
        // The first two readings tell what a reading costs.
        let (start, before) = (clock::now(), clock::now());
        let is_counted = self.count_enter(span.clone(), site, version);
        if is_counted {
            self.timer.costs.note_counting((clock::now() - before).saturating_sub(before - start));
        }
        is_counted
    }

    /// Holds the entry's place, so that its exit is not taken for that of an outer entry of the same span.
    #[inline(never)]
    pub(super) fn enter_ignored(&mut self, span: &span::Id) {
        self.close_counted_path();
        if self.frames.make_room() {
            self.frames.push(Frame::ignored(span.clone(), self.boundaries));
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
        if self.counted.has_boundaries_left() && self.count_enter_again(span, site) {
            return Ok(());
        }
        let binding = Binding::current();
        let now = self.begin_boundary(binding.is_some() || self.shared.settings.default_stream.is_some());
        if !self.frames.make_room() {
            return Err(Untimed::TooDeep);
        }
        let stream =
            self.timer.streams.current(binding, self.about_now, |id| owner(&self.frames, id).is_some());
        let row = self.find_row(site, stream);
        let (parent, own) = (self.frames.innermost_live(), &self.rows[row]);
        own.counts.entered_at.set(now);
        let (path, changes_labels, has_listed_field) = (own.id, own.has_labels, own.has_listed_field());
        let outer = parent.map(|parent| parent.scope.interest).unwrap_or_default();

        let is_inner =
            |parent: &Frame| !parent.details.is_loop && parent.scope.stream.map(Ok) == Some(stream);
        let (mut details, fields) =
            match own.is_plain && !self.has_unsent_labels && parent.is_some_and(is_inner) {
                true => (Details::default(), Fields::default()),
                false => self.find_role(span, row, stream, registry),
            };
        let wanted = self.shared.recordings.enter(outer, details.is_scheduled_step);
        (details.kind, details.is_recorded) = (FrameKind::General, wanted.is_timed);

        let (outcome, counting_reason) = match stream {
            Ok(stream) => {
                let request = Request {
                    stream,
                    number: self.boundaries,
                    now,
                    last_path: owner(&self.frames, stream).map_or(OUTSIDE, |owner| owner.path),
                    next_row: row,
                    is_recorded: details.is_recorded,
                    changes_labels,
                    ends: None,
                };
                let boundary =
                    if details.is_split { self.begin_step(stream, &fields, now) } else { Boundary::Enter };
                (self.timer.pass(&request, &boundary, &self.rows), self.timer.reason_for_counting())
            }
            Err(reason) => (Outcome { untimed: Some(reason), decision: None }, reason),
        };
        // A boundary can get an event for a segment's sake, with no wish to time the entry that begins there.
        let is_chosen = outcome.decision.is_none_or(|decision| decision.times_entry);
        let untimed = if is_chosen { outcome.untimed } else { Some(counting_reason) };
        (details.is_timed, details.purpose) = (untimed.is_none(), outcome.decision.and_then(|it| it.event));
        untimed.map_or(&self.thread.started, |reason| &self.thread.untimed[reason as usize]).add(1);
        if details.is_step && stream.is_ok() {
            self.thread.untimed_step.set(if details.is_timed { 0 } else { u64::from(path) + 1 });
        }

        let is_needed = !wanted.kept_by.is_empty() || (has_listed_field && stream != Err(Untimed::Unbound));
        if is_needed && has_listed_field && stream.is_err() {
            self.timer.count_on(None, &self.rows);
        }
        if details.is_timed || (is_needed && self.timer.outbox.has_room(self.timer.planner.unsent_paths())) {
            let enter = Enter {
                id: *details.id.insert(self.timer.outbox.next_id()),
                parent: self.frames.innermost_live().and_then(|parent| parent.details.id),
                path,
                host_ns: self.timer.host_ns(outcome, now),
                untimed,
                kept_by: wanted.kept_by,
                is_step: details.is_step,
                is_split: details.is_split,
                decision: outcome.decision,
                fields,
            };
            self.timer.outbox.send(Message::Enter(enter));
        } else {
            self.has_unsent_labels |= has_listed_field;
            if !wanted.kept_by.is_empty() {
                self.shared.lost.add(Untimed::Backlog);
            }
        }

        let (stream, untimed) = (stream.ok(), untimed.unwrap_or(counting_reason));
        let scope = Scope { binding, interest: wanted.interest, stream, untimed };
        let (span, entered_at) = (span.clone(), self.boundaries);
        let frame = Frame { span, scope, details, row, inner_row: row, path, entered_at };
        let entry = frame.observed();
        self.frames.push(frame);
        self.pass_boundary(Some(path));
        self.end_boundary(entry, true, stream, outcome, now, observers);
        Ok(())
    }

    /// For an entry that may be a step or have a listed field. Gives its fields, if anything needs them.
    #[inline(never)]
    fn find_role(
        &mut self,
        span: &span::Id,
        row: RowId,
        stream: Result<StreamId, Untimed>,
        registry: &impl Registry,
    ) -> (Details, Fields) {
        let own = &self.rows[row];
        let details = roles::role(&self.frames, &self.rows, own, stream, &self.shared);
        if stream == Err(Untimed::Unbound) {
            return (details, Fields::default());
        }
        if self.has_unsent_labels {
            self.has_unsent_labels =
                !late_labels::send_ancestors(&mut self.frames, &self.rows, &mut self.timer, registry);
        }
        let needs_fields = own.has_listed_field() || (details.is_split && own.has_fields);
        (details, if needs_fields { registry.fields(span) } else { Fields::default() })
    }

    #[inline(never)]
    fn begin_step(&mut self, stream: StreamId, fields: &Fields, now: u64) -> Boundary {
        let mut sizes = [0.0; 4];
        for (size, number) in sizes.iter_mut().zip(fields.iter().filter_map(|(_, value)| value.as_f64())) {
            *size = if number.is_finite() { number as f32 } else { 0.0 };
        }
        let idle_ns = self.timer.streams[stream].gaps.begin_step(now);
        Boundary::StepEnter { sizes, idle_ns, waking_ns: self.timer.costs.waking_ns() as f64 }
    }

    /// Makes the entry that is exiting the innermost frame, and says whether it is one that the layer follows. If so,
    /// [`Self::exit`] must come next.
    #[inline(always)]
    pub(super) fn begin_exit(&mut self, span: &span::Id) -> bool {
        // A span that the filter hides has no frame. Its exit must not send the next boundary down the general path.
        let Some(depth) = self.frames.exiting(span) else { return false };
        self.close_counted_path();
        let is_live = self.frames[depth].is_live();
        if depth + 1 < self.frames.len() {
            self.move_to_top(depth);
        }
        if !is_live {
            self.frames.pop();
        }
        is_live
    }

    /// For an exit out of order. It takes the entry out of the paths of what will be entered inside the others, since
    /// spans that keep overlapping would otherwise make ever longer paths.
    #[cold]
    fn move_to_top(&mut self, depth: usize) {
        let (top, is_live) = (self.frames.len() - 1, self.frames[depth].is_live());
        self.frames[depth..].rotate_left(1);
        let outer = self.frames[..depth].iter().rfind(|frame| frame.is_live());
        let mut parent = outer.map_or(OUTSIDE_ROW, |outer| outer.inner_row);
        for depth in depth..top {
            if is_live && self.frames[depth].is_live() {
                let key = self.rows[self.frames[depth].row].path_key();
                parent = self.make_row(parent, key.site, key.place);
                let frame = &mut self.frames[depth];
                (frame.inner_row, frame.path) = (parent, self.rows[parent].id);
                frame.details.kind = FrameKind::General;
            }
        }
    }

    /// The general path of an exit.
    #[inline(never)]
    pub(super) fn exit(&mut self, registry: &impl Registry, observers: &[Arc<dyn Observer>]) {
        let Some(frame) = self.frames.last() else { return };
        let now = self.begin_boundary(frame.scope.stream.is_some() || frame.details.id.is_some());
        let [outer @ .., frame] = &self.frames[..] else { return };
        let (&Frame { scope, details, row, .. }, entry) = (frame, frame.observed());
        let next_row = scope.stream.and_then(|id| owner(outer, id)).map_or(OUTSIDE_ROW, |owner| owner.row);
        self.frames.pop();

        let own = &self.rows[row];
        own.counts.calls.add(1);
        let changes_labels = details.id.is_some() && own.has_labels;
        let fields = match details.is_loop || own.has_work || (own.has_fields && details.id.is_some()) {
            true => self.end_unusual_entry(&entry, row, now, registry),
            false => Fields::default(),
        };
        let mut outcome = Outcome { untimed: Some(scope.untimed), decision: None };
        if let Some(stream) = scope.stream {
            self.timer.count_on(Some(stream), &self.rows);
            self.timer.planner.mark_unsent(row);
            let request = Request {
                stream,
                number: self.boundaries,
                now,
                // After an exit out of order, the segment that ends is that of an entry inside this one.
                last_path: self.thread.position().path.unwrap_or(entry.path),
                next_row,
                // An entry ends as it began, even if a recording has started or ended meanwhile.
                is_recorded: details.is_recorded || self.shared.recordings.wanted(scope.interest).is_timed,
                changes_labels,
                ends: details.is_timed.then_some((entry.entered_at, details.purpose)),
            };
            outcome = self.timer.pass(&request, &Boundary::Exit, &self.rows);
            if details.is_split {
                self.timer.planner.end_step();
                self.timer.streams[stream].gaps.end_step(self.rows[next_row].id, now);
            }
        } else if !self.shared.settings.attributes.is_empty() {
            self.timer.send_without_stream(row, details.id.is_some(), &self.rows);
        }
        if let Some(id) = details.id {
            let exit =
                Exit { id, host_ns: self.timer.host_ns(outcome, now), untimed: outcome.untimed, fields };
            self.timer.outbox.send(Message::Exit(exit));
        }
        if details.is_scheduled_step {
            self.shared.recordings.exit_step(scope.interest);
        }
        let parent =
            self.frames.innermost_live().map(|parent| (parent.path, parent.row, parent.scope.stream));
        if let Some((_, row, stream @ Some(_))) = parent
            && stream != scope.stream
        {
            self.timer.count_on(stream, &self.rows);
            // The parent may exit by the counted path, and its call has to be sent with the counts that follow.
            self.timer.planner.mark_unsent(row);
        }
        self.pass_boundary(parent.map(|(path, ..)| path));
        self.end_boundary(entry, false, scope.stream, outcome, now, observers);
    }

    /// For a loop, and for an entry whose fields are needed. They are read now, so that values recorded meanwhile count.
    #[inline(never)]
    fn end_unusual_entry(
        &mut self,
        entry: &OpenEntry,
        row: RowId,
        now: u64,
        registry: &impl Registry,
    ) -> Fields {
        let own = &mut self.rows[row];
        if entry.is_loop {
            own.set_loop(now.saturating_sub(own.counts.entered_at.get()) >= roles::LOOP_NS);
        }
        if own.has_work && own.path_key().place.is_bound() {
            let (fields, work) = registry.fields_and_new_work(&entry.span, &self.shared);
            own.counts.work.add(work.unwrap_or(0.0));
            return fields;
        }
        if own.has_fields && entry.id.is_some() { registry.fields(&entry.span) } else { Fields::default() }
    }

    pub(super) fn note_fields(&mut self, span: &span::Id, registry: &impl Registry) {
        late_labels::send_recorded_field(span, &self.frames, &self.rows, &mut self.timer, registry);
    }

    /// Inside a span this does nothing, since its exit or a sample will end the interval with an event.
    pub(super) fn send_counts(&mut self) {
        if self.frames.iter().all(|frame| frame.scope.stream.is_none() || frame.details.is_loop) {
            self.timer.count_on(None, &self.rows);
        }
    }

    #[inline(always)]
    fn close_counted_path(&mut self) {
        self.counted.close(self.boundaries, self.frames.len(), &self.shared.recordings);
    }

    /// Takes in what has happened since the last general boundary. Gives the time, which is exact only if it is needed.
    #[inline(always)]
    fn begin_boundary(&mut self, needs_time: bool) -> u64 {
        // The epoch is read first, so that a change in what follows is seen at the next boundary at the latest.
        let has_changed = self.counted.see_epoch(self.shared.epoch());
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
        self.timer.on_tick(if ticks >= 2 { now.saturating_sub(before) } else { 0 });
        let passed = self.timer.costs.charge(self.boundaries, &self.thread);
        // A thread often sees a tick as it wakes from a wait, when its caches are cold and an enter is ten times as dear.
        // So the enter that is timed is one from anywhere in the coming tick.
        self.counted.ask_for_probe(self.boundaries.wrapping_add(fastrand::u32(..=passed.min(1 << 20))));
        roles::mark_loops(&mut self.frames, &self.rows, now);
    }

    #[inline(always)]
    fn find_row(&mut self, site: SiteId, stream: Result<StreamId, Untimed>) -> RowId {
        let parent = self.frames.innermost_live().map_or(OUTSIDE_ROW, |parent| parent.inner_row);
        let place = |streams: &Streams| match stream {
            Ok(stream) => Placement::Bound(Some(streams[stream].shared().location.device)),
            Err(Untimed::Unbound) => Placement::Unbound,
            Err(_) => Placement::Bound(None),
        };
        let streams = &self.timer.streams;
        let number = stream.map_or_else(|_| place(streams).number(), |stream| streams[stream].place);
        match self.rows.cached(parent, site, number) {
            Some(row) => row,
            None => self.make_row(parent, site, place(streams)),
        }
    }

    #[cold]
    fn make_row(&mut self, parent: RowId, site: SiteId, place: Placement) -> RowId {
        let row = self.rows.find((parent, site, place), &self.shared, &self.thread);
        if row == self.timer.planner.paths() {
            self.timer.planner.add_path(self.rows[row].id);
        }
        row
    }

    /// Ends a general boundary: tells the observers, opens the counted path if it may be, and measures the boundary.
    #[inline(always)]
    fn end_boundary(
        &mut self,
        entry: OpenEntry,
        is_enter: bool,
        stream: Option<StreamId>,
        outcome: Outcome,
        now: u64,
        observers: &[Arc<dyn Observer>],
    ) {
        let (has_event, is_outermost) = (outcome.untimed.is_none(), entry.is_outermost);
        if let Some(stream) = stream
            && has_event
            && self.synchronizes
        {
            self.timer.streams.synchronize(stream);
        }
        let (unseen, observers_ns) = match self.do_observers_want_inner || is_outermost || entry.is_recorded {
            true => self.tell_observers(entry, is_enter, stream, has_event, now, observers),
            false => (u32::MAX, 0),
        };
        // While everything is timed, the next boundary needs the general path too.
        if !has_event || (outcome.decision.is_some() && !self.timer.planner.is_timing_segment()) {
            self.open_counted_path(unseen);
        }
        let Some(stream) = stream else { return self.timer.costs.note_boundary_without_stream() };
        if !is_enter && owner(&self.frames, stream).is_none() {
            self.timer.streams.release(stream);
        }
        self.timer.end_boundary(stream, outcome, is_enter && is_outermost, now, observers_ns);
    }

    /// Gives how many boundaries may pass unseen, and the time that observers have accounted for themselves.
    #[inline(never)]
    fn tell_observers(
        &mut self,
        entry: OpenEntry,
        is_enter: bool,
        stream: Option<StreamId>,
        has_event: bool,
        now: u64,
        observers: &[Arc<dyn Observer>],
    ) -> (u32, u64) {
        let own = stream.map(|stream| &self.timer.streams[stream]);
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
        let attention = observers.iter().fold(Attention::NONE, |all, it| all.and(it.on_boundary(&boundary)));
        self.do_observers_want_inner = attention.wants_inner;
        (attention.unseen, boundary.observers_ns.get())
    }

    /// Lets up to `unseen` boundaries take the counted path, unless the next one needs more than counting.
    #[inline(never)]
    fn open_counted_path(&mut self, unseen: u32) {
        let Some(top) = self.frames.last() else { return };
        let wanted = self.shared.recordings.wanted(top.scope.interest);
        if wanted.is_timed || !top.is_live() || top.details.is_loop || top.scope.binding != Binding::current()
        {
            return;
        }
        let turn = match top.scope.stream {
            Some(_)
                if self.timer.planner.is_timing_segment() || self.timer.times_everything(self.about_now) =>
            {
                return;
            }
            Some(stream) => self.timer.streams[stream].turn(),
            // With a default stream, the thread is bound as soon as it has a context.
            None if top.scope.is_unbound() && self.shared.settings.default_stream.is_none() => {
                Turn::uncontested()
            }
            None => return,
        };
        self.counted.open(unseen, turn, wanted.dropped_by, (self.boundaries, self.frames.len()));
    }
}

impl Drop for SpanStack {
    fn drop(&mut self) {
        // In a forked child, the locks may be held for ever.
        if !self.shared.origin.is_forked() {
            self.close_counted_path();
            self.timer.count_on(None, &self.rows);
            for frame in self.frames.iter().filter(|frame| frame.details.is_scheduled_step) {
                self.shared.recordings.exit_step(frame.scope.interest);
            }
        }
        self.thread.closed.store(true, Release);
    }
}
