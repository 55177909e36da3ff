//! What the layer, the worker and the status call: span boundaries go in, and kernel times come out.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::calls::UnboundCalls;
use super::inbox::InboxMessage;
use super::join::RecordCounts;
use super::live::LiveKernelTime;
use super::marker::{self, EnteredSpan, MarkingLayer};
use super::notes::{LASTING_COST, LIBTORCH_WARNING, WRONG_REPLAY_WARNING};
use super::spans::OpenSpans;
use super::timed_on::StreamIds;
use super::tracer::{KernelTracer, KernelTracingGuard};
use crate::clock;
use crate::cuda::Stream;
use crate::cupti::CuptiPhase;
use crate::model::{Batch, lock};
use crate::shared::{
    Attention, ObservedBoundary, Observer, OpenEntries, OpenEntry, Shared, SharedThread, WorkerPass,
};

/// A flush takes up to 4 ms of the worker's time.
const FLUSH_EVERY: Duration = Duration::from_millis(100);

/// One layer's kernel records.
pub(crate) struct Kernels {
    pub(super) tracer: KernelTracer,
    /// The builder keeps CUPTI on for as long as the layer is.
    pub(super) is_always_on: bool,
    /// The guard of the one recording that follows a schedule.
    pub(super) scheduled_guard: Mutex<Weak<Mutex<Option<KernelTracingGuard>>>>,
    shared: Arc<Shared>,
    /// One more than the highest path that was entered.
    seen_paths: AtomicU32,
    /// The source of the live metric. Only the worker takes this lock.
    live: Mutex<Option<LiveKernelTime>>,
    unbound_calls: Mutex<UnboundCalls>,
    /// What the status says of the live metric.
    live_status: Mutex<Option<String>>,
    flushed_at: AtomicU64,
}

impl Observer for Kernels {
    fn add_thread(&self, thread: &Arc<SharedThread>) {
        self.tracer.spans.add_thread(thread);
    }

    fn on_boundary(&self, boundary: &ObservedBoundary<'_>) -> Attention {
        if boundary.is_enter {
            self.on_enter(&boundary.entry, boundary.boundaries);
        } else {
            self.on_exit(&boundary.entry, boundary.open);
        }
        let (piece, wants_every_boundary) = self.tracer.spans.count_piece(boundary).unwrap_or_default();
        if let Some(piece) = piece {
            self.tracer.inbox.post(InboxMessage::Piece(piece));
        }
        Attention::after(if wants_every_boundary {
            0
        } else {
            marker::boundaries_until_due(boundary.boundaries)
        })
    }

    fn on_pass(&self, pass: &WorkerPass<'_>, batch: &mut Batch) -> bool {
        // The lock keeps a new schedule from starting between the check and the call.
        if let Ok(_starting) = self.shared.starting_schedule.try_lock()
            && self.shared.recordings.running_schedules().is_empty()
        {
            self.end_schedule();
        }
        self.poll(*pass, batch)
    }

    fn has_kernel_time(&self) -> bool {
        self.shared.settings.kernels.is_some()
            && !matches!(self.tracer.session.phase(), CuptiPhase::Unavailable(_))
    }

    fn stop(&self) {
        self.close();
    }
}

impl Kernels {
    /// This makes no CUDA or CUPTI call.
    pub(crate) fn new(shared: &Arc<Shared>) -> Arc<Self> {
        let options = shared.settings.kernels.as_ref();
        let live = options.map(|options| LiveKernelTime::new(options, shared));
        let library = options.and_then(|options| options.library.clone());
        Arc::new(Self {
            tracer: KernelTracer::new(OpenSpans::new(Arc::clone(shared)), library),
            is_always_on: options.is_some_and(|options| !options.sampled),
            scheduled_guard: Mutex::default(),
            shared: Arc::clone(shared),
            seen_paths: 0.into(),
            live_status: Mutex::new(live.as_ref().and_then(LiveKernelTime::describe)),
            live: Mutex::new(live),
            unbound_calls: Mutex::default(),
            flushed_at: 0.into(),
        })
    }

    fn marker(&self, may_capture: bool) -> MarkingLayer<'_> {
        let (id, default_stream) =
            (std::ptr::from_ref(self).addr(), self.shared.settings.default_stream.as_ref());
        MarkingLayer { id, spans: &self.tracer.spans, default_stream, may_capture }
    }

    #[inline]
    fn on_enter(&self, entry: &OpenEntry, boundaries: u32) {
        let (span, path, is_outermost) = (&entry.span, entry.path, entry.is_outermost);
        // An entry that is timed has just found its stream outside a capture.
        let may_capture = entry.has_stream && !entry.is_timed;
        let is_new =
            path >= self.seen_paths.load(Relaxed) && path >= self.seen_paths.fetch_max(path + 1, Relaxed);
        if is_outermost || is_new || marker::is_watching() || marker::is_due(boundaries) {
            let entry = EnteredSpan { span, is_outermost, is_new, boundaries };
            marker::on_enter(self.marker(may_capture), entry, || self.tracer.spans.named(path));
        }
        if !self.tracer.inbox.is_in_use() {
            return;
        }
        self.tracer.inbox.note_latest_entry(entry.id);
        if entry.is_timed
            && let Some(id) = entry.id
        {
            self.tracer
                .spans
                .note_streams(id, self.tracer.inbox.attachments.load(Relaxed), || self.stream_ids());
        }
        self.tracer.spans.note_innermost(entry);
    }

    fn stream_ids(&self) -> Option<StreamIds> {
        let bound = Stream::bound().or_else(|| self.shared.settings.default_stream.clone())?;
        let attachment = self.tracer.session.attachment()?;
        Some(StreamIds {
            bound: attachment.stream_id(&bound)?,
            per_thread: attachment.stream_id(&Stream::per_thread()),
            legacy: attachment.stream_id(&Stream::legacy()),
        })
    }

    #[inline]
    fn on_exit(&self, entry: &OpenEntry, open: &dyn OpenEntries) {
        marker::on_exit(self.marker(true), &entry.span, || self.tracer.spans.named(entry.path));
        if self.tracer.inbox.is_in_use()
            && let Some(outer) = open.innermost()
        {
            self.tracer.spans.note_innermost(&outer);
        }
    }

    /// Called on each pass of the worker, with no lock held. Says whether the next pass should come soon.
    fn poll(&self, pass: WorkerPass<'_>, batch: &mut Batch) -> bool {
        let mut live = lock(&self.live);
        if let Some(live) = live.as_mut() {
            live.switch(&self.tracer, pass);
            if pass.is_hurried {
                live.wait_for_start(&self.tracer);
            }
        }
        let now = clock::now();
        let is_draining = self.tracer.session.phase() != CuptiPhase::Recording
            && live.as_ref().is_some_and(LiveKernelTime::is_busy);
        let soonest =
            self.tracer.session.attachment().map_or(Duration::ZERO, |attachment| attachment.flush_interval());
        let interval = if is_draining { soonest } else { FLUSH_EVERY };
        let is_due = pass.is_hurried
            || Duration::from_nanos(now.saturating_sub(self.flushed_at.load(Relaxed))) >= interval;
        if is_due {
            self.flushed_at.store(now, Relaxed);
            if let Some(attachment) = self
                .tracer
                .session
                .attachment()
                .filter(|it| self.tracer.inbox.is_in_use() || it.oldest_buffer().is_some())
            {
                attachment.flush();
            }
            self.tracer.check();
        }
        let is_over = !self.tracer.inbox.is_in_use()
            && self.tracer.session.attachment().is_none_or(|it| it.oldest_buffer().is_none());
        let mut join = self.tracer.join();
        // A use that has begun meanwhile may have launches in the join already.
        if is_over && !self.tracer.inbox.is_in_use() {
            join.forget_launches();
        }
        drop(join);

        let Some(live) = live.as_mut() else { return false };
        live.add_times(&self.tracer, pass, is_due, batch);
        lock(&self.unbound_calls).release(batch);
        *lock(&self.live_status) = live.describe();
        live.is_busy()
    }

    /// Lets go of CUPTI for a scheduled recording that has all its steps, since it may be finished only at exit.
    fn end_schedule(&self) {
        if let Some(guard) = std::mem::take(&mut *lock(&self.scheduled_guard)).upgrade() {
            *lock(&guard) = None;
        }
    }

    /// Called once when the worker ends. With the last handle gone there is no recording, so this ends in seconds.
    fn close(&self) {
        *lock(&self.live) = None;
        self.tracer.session.close();
        while matches!(self.tracer.session.phase(), CuptiPhase::Attaching | CuptiPhase::Detaching) {
            let mut pause = Duration::from_millis(10);
            if let Some(attachment) =
                self.tracer.session.attachment().filter(|it| it.oldest_buffer().is_some())
            {
                attachment.flush();
                pause = pause.max(attachment.flush_interval());
            }
            self.tracer.session.poll(false);
            std::thread::sleep(pause);
        }
    }

    /// For the status. This only copies what others have worked out, so the caller may hold a lock.
    pub(crate) fn describe(&self) -> String {
        if self.tracer.session.is_forked() {
            return "off".into();
        }
        let attachment = self.tracer.session.attachment();
        let mut parts = vec![match (self.tracer.session.phase(), &attachment) {
            (CuptiPhase::Recording, Some(attachment)) => format!("on ({attachment})"),
            (CuptiPhase::Off, _) => "off".into(),
            (CuptiPhase::Attaching | CuptiPhase::Recording, _) => {
                "attaching, which waits for queued GPU work".into()
            }
            (CuptiPhase::Detaching, _) => "detaching".into(),
            (CuptiPhase::Unavailable(reason), _) => format!("not available: {reason}"),
            (CuptiPhase::Idle, _) => format!("off, but not finalized, which was not safe: {LASTING_COST}"),
        }];
        parts.extend(lock(&self.live_status).clone());
        if let Some(attachment) = attachment {
            if self.is_always_on && attachment.slows_down_over_time() {
                parts.push("before CUDA 13.4 Update 1, its CPU use grows while it stays on".into());
            }
            if attachment.may_misnumber_graphs() {
                parts.push(WRONG_REPLAY_WARNING.into());
            }
            if self.tracer.has_libtorch() {
                parts.push(LIBTORCH_WARNING.into());
            }
        }
        let counts = self.tracer.counts();
        if counts != RecordCounts::default() {
            parts.push(counts.to_string());
        }
        parts.join("; ")
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernels").field("is_always_on", &self.is_always_on).finish_non_exhaustive()
    }
}
