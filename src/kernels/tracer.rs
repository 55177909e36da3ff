//! CUPTI's session and the join of its records, which the live metric and all recordings share.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::inbox::CallbackInbox;
use super::join::{RecordCounts, RecordJoin};
use super::spans::OpenSpans;
use crate::clock;
use crate::cupti::{self, CuptiPhase, CuptiSession, Options, RecordsGuard};
use crate::model::lock;

/// Attaching takes about 25 ms, and longer only while the GPU has work queued.
pub(super) const ATTACH_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct KernelTracer {
    pub(super) spans: Arc<OpenSpans>,
    pub(super) inbox: Arc<CallbackInbox>,
    pub(super) session: Arc<CuptiSession>,
    /// The libcupti that the builder named.
    library: Option<PathBuf>,
    /// No launching thread and no callback takes this lock, so slow work may be done under it.
    join: Mutex<RecordJoin>,
    /// A copy of the join's counts, so that the status does not wait for the join.
    counts: Mutex<RecordCounts>,
    /// Whether PyTorch was loaded when CUPTI was last asked for. Finding that out is too slow for the status.
    has_libtorch: AtomicBool,
}

/// CUPTI records kernels, and each launch is noted with its span, while one of these exists.
pub(super) struct KernelTracingGuard {
    _records: RecordsGuard,
    inbox: Arc<CallbackInbox>,
    options: Options,
    since: Instant,
}

impl KernelTracer {
    /// This makes no CUDA or CUPTI call.
    pub(super) fn new(spans: OpenSpans, library: Option<PathBuf>) -> Self {
        let spans = Arc::new(spans);
        let inbox = Arc::new(CallbackInbox::new(Arc::clone(&spans)));
        let session = CuptiSession::new(Arc::clone(&inbox) as _);
        let (join, counts, has_libtorch) = Default::default();
        Self { spans, inbox, session, library, join, counts, has_libtorch }
    }

    /// Asks for kernel records, and returns without waiting for CUPTI to attach.
    pub(super) fn begin(&self, options: &Options) -> Result<KernelTracingGuard, String> {
        if self.session.is_forked() {
            return Err("this process was forked after the layer was built".into());
        }
        self.look_for_libtorch();
        let library = options.library.clone().or_else(|| self.library.clone());
        let options = Options { library, ..options.clone() };
        self.inbox.add_use(&options);
        let _records = self.session.begin(&options);
        Ok(KernelTracingGuard { _records, inbox: Arc::clone(&self.inbox), options, since: Instant::now() })
    }

    /// The join, up to date with the inbox.
    pub(super) fn join(&self) -> MutexGuard<'_, RecordJoin> {
        let mut join = lock(&self.join);
        let now = clock::now();
        let oldest_buffer = self.session.attachment().and_then(|attachment| attachment.oldest_buffer());
        join.read(&self.inbox, oldest_buffer.unwrap_or(now).min(now));
        *lock(&self.counts) = join.counts;
        join
    }

    /// Joins all the work that was launched by this time if it has all ended, and says whether it has.
    pub(super) fn join_until(&self, until_ns: u64) -> bool {
        if self.session.attachment().is_some_and(|attachment| attachment.holds_buffers_from(until_ns)) {
            return false;
        }
        let mut join = self.join();
        join.place_replays_until(until_ns);
        *lock(&self.counts) = join.counts;
        true
    }

    /// Discards all that is not yet reported if CUPTI has failed, or another tool has taken it.
    pub(super) fn check(&self) {
        self.session.poll(true);
        if let CuptiPhase::Unavailable(reason) = self.session.phase() {
            let mut join = self.join();
            for recording in &mut join.recordings {
                recording.failure.get_or_insert_with(|| reason.clone());
            }
            if let Some(sums) = &mut join.sums {
                sums.work.clear();
                sums.lacks_records = true;
            }
        }
    }

    /// What had become of the records when the join was last brought up to date.
    pub(super) fn counts(&self) -> RecordCounts {
        *lock(&self.counts)
    }

    /// Reads the process's memory map, for [`Self::has_libtorch`].
    pub(super) fn look_for_libtorch(&self) {
        self.has_libtorch.store(cupti::is_libtorch_loaded(), Relaxed);
    }

    pub(super) fn has_libtorch(&self) -> bool {
        self.has_libtorch.load(Relaxed)
    }
}

impl KernelTracingGuard {
    pub(super) fn age(&self) -> Duration {
        self.since.elapsed()
    }
}

impl Drop for KernelTracingGuard {
    fn drop(&mut self) {
        self.inbox.remove_use(&self.options);
    }
}

impl fmt::Debug for KernelTracingGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelTracingGuard").field("options", &self.options).finish_non_exhaustive()
    }
}
