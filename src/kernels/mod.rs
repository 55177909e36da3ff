//! Ties kernels, copies and fills to spans, also inside replayed graphs. This is plain code over plain records: all
//! foreign calls are in `cupti` and `cuda`. A kernel is never put under a span that may be wrong.
//!
//! A callback on each launch leaves the thread's innermost span in the `inbox`, under the launch's correlation id.
//! CUPTI later returns records with the same id, and the `join` pairs them up, for the `metric` and for what each
//! `recording` has `collected`. For graphs, the `marker` notes during a `capture` which nodes each span creates, and
//! `placement` finds that capture again from a replay's records.

mod assemble;
mod capture;
mod collected;
mod inbox;
mod join;
mod live;
mod marker;
mod metric;
mod notes;
mod placement;
mod recording;
mod replay;
mod spans;
mod timed_on;
mod windows;

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use tracing::span;

pub(crate) use self::live::Pass;
pub(crate) use self::marker::{is_due as is_capture_check_due, is_watching as wants_every_boundary};
pub(crate) use self::recording::KernelRecording;
pub(crate) use self::spans::OpenSpan;

use self::inbox::Inbox;
use self::join::{Counts, Join};
use self::live::Live;
use self::spans::Spans;
use crate::clock::{self, MILLISECOND};
use crate::cuda::Stream;
use crate::cupti::{self, Options, Phase, Session};
use crate::model::{Device, Identity, KernelTime, lock};
use crate::shared::{PathId, Shared, SharedThread};

/// A flush takes up to 4 ms of the worker's time.
const FLUSH_EVERY: u64 = 100 * MILLISECOND;
/// Attaching takes about 25 ms, and longer only while the GPU has work queued.
const ATTACH_PATIENCE: Duration = Duration::from_secs(1);
/// What a CUPTI that cannot be finalized cost on an H100.
const LASTING_COST: &str =
    "for the rest of the run, graph replays can take 7 to 10% longer and host-bound steps 4 to 11%";
const LIBTORCH_WARNING: &str =
    "PyTorch is loaded, and its profiler takes CUPTI's records for itself: do not run both at once";

/// One layer's kernel records.
pub(crate) struct Kernels {
    spans: Arc<Spans>,
    inbox: Arc<Inbox>,
    session: Arc<Session>,
    default_stream: Option<Stream>,
    /// One more than the highest path that was entered.
    seen_paths: AtomicU32,
    /// What the builder asked for.
    options: Option<Options>,
    /// Only the worker takes this. No callback takes any of these locks.
    live: Mutex<Option<Live>>,
    /// What the status says of that.
    live_status: Mutex<Option<String>>,
    join: Mutex<Join>,
    flushed_at: AtomicU64,
    /// The use of the one recording that follows a schedule.
    scheduled_use: Mutex<Weak<Mutex<Option<Use>>>>,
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

/// Keeps records on, and launches noted, until it is dropped.
struct Use {
    _records: cupti::Use,
    inbox: Arc<Inbox>,
    has_helpers: bool,
    has_waiting_spans: bool,
    since: Instant,
}

impl Kernels {
    /// This makes no CUDA or CUPTI call.
    pub(crate) fn new(shared: &Arc<Shared>) -> Arc<Self> {
        let (settings, spans) = (&shared.settings, Arc::new(Spans::new(Arc::clone(shared))));
        let inbox = Arc::new(Inbox::new(Arc::clone(&spans)));
        let live = settings.kernels.as_ref().map(|options| Live::new(options, settings.budget.share()));
        Arc::new(Self {
            session: Session::new(Arc::clone(&inbox) as _),
            spans,
            inbox,
            default_stream: settings.default_stream.clone(),
            seen_paths: 0.into(),
            options: settings.kernels.clone(),
            live_status: Mutex::new(live.as_ref().and_then(Live::describe)),
            live: Mutex::new(live),
            join: Mutex::default(),
            flushed_at: 0.into(),
            scheduled_use: Mutex::default(),
        })
    }

    /// Call on a launching thread, before its first entry.
    pub(crate) fn add_thread(&self, thread: &Arc<SharedThread>) {
        self.spans.add_thread(thread);
    }

    fn marker(&self, may_capture: bool) -> marker::Layer<'_> {
        let (id, default_stream) = (std::ptr::from_ref(self).addr(), self.default_stream.as_ref());
        marker::Layer { id, spans: &self.spans, default_stream, may_capture }
    }

    /// For an enter that took the layer's slow path.
    #[inline]
    pub(crate) fn on_enter(&self, span: &span::Id, entered: Entered) {
        let Entered { open, is_outermost, may_capture, boundaries } = entered;
        let is_new = open.path >= self.seen_paths.load(Relaxed);
        if is_new {
            self.seen_paths.fetch_max(open.path + 1, Relaxed);
        }
        if is_outermost || is_new || marker::is_watching() || marker::is_due(boundaries) {
            let entry = marker::Entry { span, is_outermost, is_new, boundaries };
            marker::on_enter(self.marker(may_capture), entry, || self.spans.named(open.path));
        }
        if !self.inbox.is_in_use() {
            return;
        }
        self.spans.note_innermost(open);
        self.inbox.note_latest_entry(open.entry);
        if let Some(entry) = open.entry.filter(|_| open.is_timed) {
            timed_on::note(entry, self.inbox.attachments.load(Relaxed), || {
                let stream = Stream::bound().or_else(|| self.default_stream.clone())?;
                self.session.attachment()?.stream_id(&stream)
            });
        }
    }

    /// For an exit that took the layer's slow path. `outer` is the innermost span after it.
    #[inline]
    pub(crate) fn on_exit(&self, span: &span::Id, path: PathId, outer: Option<OpenSpan>) {
        marker::on_exit(self.marker(true), span, || self.spans.named(path));
        if let Some(outer) = outer.filter(|_| self.inbox.is_in_use()) {
            self.spans.note_innermost(outer);
        }
    }

    /// The join, up to date with the inbox.
    fn join(&self) -> MutexGuard<'_, Join> {
        let mut join = lock(&self.join);
        let now = clock::now();
        let oldest_buffer = self.session.attachment().and_then(|attachment| attachment.oldest_buffer());
        join.read(&self.inbox, oldest_buffer.unwrap_or(now).min(now));
        join
    }

    fn begin(&self, options: &Options) -> Result<Use, String> {
        if self.session.is_forked() {
            return Err("this process was forked after the layer was built".into());
        }
        let library = options.library.clone().or_else(|| self.options.as_ref()?.library.clone());
        self.inbox.uses.fetch_add(1, Relaxed);
        self.inbox.uses_of_helpers.fetch_add(options.helper_threads.into(), Relaxed);
        self.inbox.uses_of_waiting_spans.fetch_add(options.spans_wait.into(), Relaxed);
        Ok(Use {
            _records: self.session.begin(&Options { library, ..options.clone() }),
            inbox: Arc::clone(&self.inbox),
            has_helpers: options.helper_threads,
            has_waiting_spans: options.spans_wait,
            since: Instant::now(),
        })
    }

    /// Leaves what is launched after `until_ns` out of the metric.
    fn end_sums(&self, until_ns: u64) {
        if let Some(sums) = &mut lock(&self.join).sums {
            sums.during_ns = *sums.during_ns.start()..=until_ns;
        }
    }

    /// Joins all that was launched by this time if it has all ended, and says whether it has.
    fn join_until(&self, until_ns: u64) -> bool {
        let has_ended =
            !self.session.attachment().is_some_and(|attachment| attachment.holds_buffers_from(until_ns));
        if has_ended {
            self.join().place_replays_until(until_ns);
        }
        has_ended
    }

    /// Discards all that is not yet reported if CUPTI has failed, or another tool has taken it.
    fn check(&self) {
        self.session.poll(true);
        if let Phase::Unavailable(reason) = self.session.phase() {
            let mut join = self.join();
            for recording in &mut join.recordings {
                recording.failure.get_or_insert_with(|| reason.clone());
            }
            if let Some(sums) = &mut join.sums {
                sums.times.clear();
                sums.lacks_records = true;
            }
        }
    }

    /// Called on each pass of the worker, with no lock held. Says whether the next pass should come soon.
    pub(crate) fn poll(&self, pass: Pass<'_>, times: &mut Vec<KernelTime>) -> bool {
        let mut live = lock(&self.live);
        if let Some(live) = live.as_mut() {
            live.switch(self, pass);
            if pass.is_hurried {
                live.wait_for_start(self);
            }
        }
        let now = clock::now();
        let is_draining =
            self.session.phase() != Phase::Recording && live.as_ref().is_some_and(Live::is_busy);
        let is_due = pass.is_hurried
            || is_draining
            || now.saturating_sub(self.flushed_at.load(Relaxed)) >= FLUSH_EVERY;
        if is_due {
            self.flushed_at.store(now, Relaxed);
            if let Some(attachment) =
                self.session.attachment().filter(|it| self.inbox.is_in_use() || it.oldest_buffer().is_some())
            {
                attachment.flush();
            }
            self.check();
        }
        let is_over = !self.inbox.is_in_use()
            && self.session.attachment().is_none_or(|it| it.oldest_buffer().is_none());
        let mut join = self.join();
        // A use that has begun meanwhile may have launches in the join already.
        if is_over && !self.inbox.is_in_use() {
            join.forget_launches();
        }
        drop(join);

        let Some(live) = live.as_mut() else { return false };
        for ((path, part), ns) in live.take_times(self, pass, is_due) {
            let Some(span) = part.captured.or_else(|| Some(self.spans.named(path?).name)) else { continue };
            let device_id =
                Identity::of(Device::new(part.device)).ok().map(|identity| identity.uuid.as_str());
            times.push(KernelTime { span, device_id, kernel: part.kernel, ns });
        }
        *lock(&self.live_status) = live.describe();
        live.is_busy()
    }

    /// Lets go of CUPTI for a scheduled recording that has all its steps, since it may be finished only at exit.
    pub(crate) fn end_schedule(&self) {
        if let Some(used) = std::mem::take(&mut *lock(&self.scheduled_use)).upgrade() {
            *lock(&used) = None;
        }
    }

    /// Called once when the worker ends. With the last handle gone there is no recording, so this ends in seconds.
    pub(crate) fn stop(&self) {
        *lock(&self.live) = None;
        self.session.expect_more(false);
        while matches!(self.session.phase(), Phase::Attaching | Phase::Detaching) {
            if let Some(attachment) = self.session.attachment() {
                attachment.flush();
            }
            self.session.poll(false);
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// For the status.
    pub(crate) fn describe(&self) -> String {
        if self.session.is_forked() {
            return "off".into();
        }
        let attachment = self.session.attachment();
        let mut parts = vec![match (self.session.phase(), &attachment) {
            (Phase::Recording, Some(attachment)) => format!("on ({attachment})"),
            (Phase::Off, _) => "off".into(),
            (Phase::Attaching | Phase::Recording, _) => "attaching, which waits for queued GPU work".into(),
            (Phase::Detaching, _) => "detaching".into(),
            (Phase::Unavailable(reason), _) => format!("not available: {reason}"),
            (Phase::Idle, _) => format!("off, but not finalized, which was not safe: {LASTING_COST}"),
        }];
        parts.extend(lock(&self.live_status).clone());
        let is_always_on = self.options.as_ref().is_some_and(|options| !options.sampled);
        if let Some(attachment) = attachment {
            if is_always_on && attachment.slows_down_over_time() {
                parts.push("before CUDA 13.4 Update 1, its CPU use grows while it stays on".into());
            }
            if cupti::is_libtorch_loaded() {
                parts.push(LIBTORCH_WARNING.into());
            }
        }
        let counts = self.join().counts;
        if counts != Counts::default() {
            parts.push(counts.to_string());
        }
        parts.join("; ")
    }
}

impl Use {
    fn age(&self) -> Duration {
        self.since.elapsed()
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.inbox.uses.fetch_sub(1, Relaxed);
        self.inbox.uses_of_helpers.fetch_sub(self.has_helpers.into(), Relaxed);
        self.inbox.uses_of_waiting_spans.fetch_sub(self.has_waiting_spans.into(), Relaxed);
    }
}

impl fmt::Debug for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Use").finish_non_exhaustive()
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernels").field("options", &self.options).finish_non_exhaustive()
    }
}
