//! What the layer, the worker and the status call: span boundaries go in, and kernel times come out.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tracing::span;

use super::join::RecordCounts;
use super::live::{LiveKernelTime, Pass};
use super::marker::{self, EnteredSpan, MarkingLayer};
use super::notes::{LASTING_COST, LIBTORCH_WARNING, WRONG_REPLAY_WARNING};
use super::spans::{OpenSpan, OpenSpans};
use super::timed_on::{self, StreamIds};
use super::tracer::{KernelTracer, KernelTracingGuard};
use crate::clock;
use crate::cuda::Stream;
use crate::cupti::CuptiPhase;
use crate::model::{Device, Identity, KernelTime, lock};
use crate::shared::{PathId, Shared, SharedThread};

/// A flush takes up to 4 ms of the worker's time.
const FLUSH_EVERY: Duration = Duration::from_millis(100);

/// One layer's kernel records.
pub(crate) struct Kernels {
    pub(super) tracer: KernelTracer,
    /// The builder keeps CUPTI on for as long as the layer is.
    pub(super) is_always_on: bool,
    /// The guard of the one recording that follows a schedule.
    pub(super) scheduled_guard: Mutex<Weak<Mutex<Option<KernelTracingGuard>>>>,
    default_stream: Option<Stream>,
    /// One more than the highest path that was entered.
    seen_paths: AtomicU32,
    /// The source of the live metric. Only the worker takes this lock.
    live: Mutex<Option<LiveKernelTime>>,
    /// What the status says of the live metric.
    live_status: Mutex<Option<String>>,
    flushed_at: AtomicU64,
}

/// What the layer knows of an entry that has just begun.
pub(crate) struct Entered {
    pub(crate) open: OpenSpan,
    pub(crate) is_outermost: bool,
    /// Its stream is alive, and has not just been found to be outside a capture.
    pub(crate) may_capture: bool,
    /// How many span boundaries its thread has passed.
    pub(crate) boundaries: u32,
}

impl Kernels {
    /// This makes no CUDA or CUPTI call.
    pub(crate) fn new(shared: &Arc<Shared>) -> Arc<Self> {
        let (settings, options) = (&shared.settings, shared.settings.kernels.as_ref());
        let live = options.map(|options| LiveKernelTime::new(options, settings.budget.share()));
        let library = options.and_then(|options| options.library.clone());
        Arc::new(Self {
            tracer: KernelTracer::new(OpenSpans::new(Arc::clone(shared)), library),
            is_always_on: options.is_some_and(|options| !options.sampled),
            scheduled_guard: Mutex::default(),
            default_stream: settings.default_stream.clone(),
            seen_paths: 0.into(),
            live_status: Mutex::new(live.as_ref().and_then(LiveKernelTime::describe)),
            live: Mutex::new(live),
            flushed_at: 0.into(),
        })
    }

    /// Call on a launching thread, before its first entry.
    pub(crate) fn add_thread(&self, thread: &Arc<SharedThread>) {
        self.tracer.spans.add_thread(thread);
    }

    fn marker(&self, may_capture: bool) -> MarkingLayer<'_> {
        let (id, default_stream) = (std::ptr::from_ref(self).addr(), self.default_stream.as_ref());
        MarkingLayer { id, spans: &self.tracer.spans, default_stream, may_capture }
    }

    /// For an enter that took the layer's slow path.
    #[inline]
    pub(crate) fn on_enter(&self, span: &span::Id, entered: Entered) {
        let Entered { open, is_outermost, may_capture, boundaries } = entered;
        let is_new = open.path >= self.seen_paths.load(Relaxed) && self.note_path(open.path);
        if is_outermost || is_new || marker::is_watching() || marker::is_due(boundaries) {
            let entry = EnteredSpan { span, is_outermost, is_new, boundaries };
            marker::on_enter(self.marker(may_capture), entry, || self.tracer.spans.named(open.path));
        }
        if !self.tracer.inbox.is_in_use() {
            return;
        }
        self.tracer.spans.note_innermost(open);
        self.tracer.inbox.note_latest_entry(open.entry);
        if open.is_timed
            && let Some(entry) = open.entry
        {
            timed_on::note(entry, self.tracer.inbox.attachments.load(Relaxed), || self.stream_ids());
        }
    }

    /// Notes a path that no thread has entered before. Says whether it is new code, and not only a new attribute value.
    #[cold]
    fn note_path(&self, path: PathId) -> bool {
        let seen_before = self.seen_paths.fetch_max(path + 1, Relaxed);
        self.tracer.spans.without_values(path) >= seen_before
    }

    fn stream_ids(&self) -> Option<StreamIds> {
        let bound = Stream::bound().or_else(|| self.default_stream.clone())?;
        let attachment = self.tracer.session.attachment()?;
        Some(StreamIds {
            bound: attachment.stream_id(&bound)?,
            per_thread: attachment.stream_id(&Stream::per_thread()),
            legacy: attachment.stream_id(&Stream::legacy()),
        })
    }

    /// For an exit that took the layer's slow path. `outer` is the innermost span after it.
    #[inline]
    pub(crate) fn on_exit(&self, span: &span::Id, path: PathId, outer: Option<OpenSpan>) {
        marker::on_exit(self.marker(true), span, || self.tracer.spans.named(path));
        if self.tracer.inbox.is_in_use()
            && let Some(outer) = outer
        {
            self.tracer.spans.note_innermost(outer);
        }
    }

    /// Called on each pass of the worker, with no lock held. Says whether the next pass should come soon.
    pub(crate) fn poll(&self, pass: Pass<'_>, times: &mut Vec<KernelTime>) -> bool {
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
        for ((path, part), ns) in live.take_times(&self.tracer, pass, is_due) {
            let Some(span) = part.captured.or_else(|| Some(self.tracer.spans.named(path?).name)) else {
                continue;
            };
            let device_id =
                Identity::of(Device::new(part.device)).ok().map(|identity| identity.uuid.as_str());
            times.push(KernelTime { span, device_id, kernel: part.kernel, ns });
        }
        *lock(&self.live_status) = live.describe();
        live.is_busy()
    }

    /// Lets go of CUPTI for a scheduled recording that has all its steps, since it may be finished only at exit.
    pub(crate) fn end_schedule(&self) {
        if let Some(guard) = std::mem::take(&mut *lock(&self.scheduled_guard)).upgrade() {
            *lock(&guard) = None;
        }
    }

    /// Called once when the worker ends. With the last handle gone there is no recording, so this ends in seconds.
    pub(crate) fn stop(&self) {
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
