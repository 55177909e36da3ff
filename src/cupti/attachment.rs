//! The process's one subscription to CUPTI, from its start to its end.

use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use super::api::{Api, CallError, Subscriber, Version};
use super::call::{Call, CallKind};
use super::callbacks::{self, Listener, MAX_CALL_IDS, Subscription};
use super::{abi, buffers, hazards, locate};
use crate::clock;
use crate::cuda::process::{self, DriverAccess};
use crate::cuda::{self, Context, Stream};

const WORK_RECORDS: [u32; 4] = [abi::KERNEL, abi::COPY, abi::PEER_COPY, abi::FILL];
/// These stay on while records are off, since they tell which graphs and captures there are.
const HAZARDS: [CallKind; 6] = {
    use CallKind::*;
    [Graph, BeginCapture, EndCapture, DestroyStream, DestroyContext, ReleaseContext]
};
/// How long a new attachment waits for an idle one of another layer to end.
const PATIENCE: Duration = Duration::from_secs(2);

static IS_CLAIMED: AtomicBool = AtomicBool::new(false);
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static HAS_FINALIZED: AtomicBool = AtomicBool::new(false);

/// Held from before subscribing until after detaching.
#[derive(Debug)]
struct Claim(());

impl Claim {
    fn take() -> Result<Self, String> {
        let start = Instant::now();
        while IS_CLAIMED.swap(true, Acquire) {
            if IS_RECORDING.load(Relaxed) || start.elapsed() > PATIENCE {
                return Err("another tracing-cuda layer in this process is using it".into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Self(()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        callbacks::set_subscription(None);
        IS_RECORDING.store(false, Relaxed);
        IS_CLAIMED.store(false, Release);
    }
}

enum Failure {
    NotLoaded(libloading::Error),
    /// Another copy of the library may do better.
    Unusable(String),
    Taken,
}

/// Only [`Self::detach`] ends it, and that takes it by value: so no call through a reference races with the end.
#[derive(Debug)]
pub(crate) struct Attachment {
    api: Api,
    version: Version,
    path: PathBuf,
    subscriber: Subscriber,
    calls: Vec<(u32, CallKind)>,
    since_ns: u64,
    /// CUPTI has been finalized before in this process.
    is_restarted: bool,
    claim: Option<Claim>,
}

impl Attachment {
    /// Attaches with records off, or says why it cannot. This waits for the work that is queued on the GPU.
    pub(super) fn new(library: Option<&Path>, listener: &Arc<dyn Listener>) -> Result<Self, String> {
        if let Some((tool, variable)) = locate::rival() {
            return Err(format!("it is left to {tool}, which runs this process ({variable} is set)"));
        } else if callbacks::is_inherited() {
            return Err("this process was forked from one that had used it".into());
        } else if let Some(error) = callbacks::fatal_error() {
            return Err(error.into());
        }
        let claim = Claim::take()?;
        let chosen = locate::chosen(library);
        let mut reason = None;
        for path in chosen.clone().map_or_else(locate::candidates, |path| vec![path]) {
            let why = match Self::subscribe(&path, listener) {
                Ok(attachment) => {
                    locate::note_usable(&path);
                    return Ok(Self { claim: Some(claim), ..attachment });
                }
                Err(Failure::Taken) => {
                    return Err("another profiler in this process, such as PyTorch's, is using it".into());
                }
                Err(Failure::Unusable(why)) => why,
                Err(Failure::NotLoaded(_)) if chosen.is_none() && path.is_relative() => continue,
                Err(Failure::NotLoaded(error)) => {
                    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
                }
            };
            reason.get_or_insert(format!("cannot use {}: {why}", path.display()));
        }
        let reason = reason.unwrap_or_else(locate::not_found);
        Err(cuda::check_driver().map_or_else(|error| format!("{error}; {reason}"), |()| reason.clone()))
    }

    fn subscribe(path: &Path, listener: &Arc<dyn Listener>) -> Result<Self, Failure> {
        static WATCH: Once = Once::new();
        WATCH.call_once(process::watch_exit);
        let access =
            || DriverAccess::acquire_watched().ok_or(Failure::Unusable("the process is exiting".into()));
        let loading = access()?;
        let api = Api::load(path).map_err(Failure::NotLoaded)?.map_err(Failure::Unusable)?;
        process::watch_exit();
        drop(loading);
        // Subscribing waits for queued work, which could ruin a capture.
        hazards::wait_for_captures();
        let _access = access()?;
        let version = api.known_version().map_err(Failure::Unusable)?;
        let failure = |error: CallError| match error.code {
            abi::TAKEN => Failure::Taken,
            _ => Failure::Unusable(format!("{} ({version})", api.explain(error))),
        };
        // Checked first, since registering our buffers would take the other profiler's records away.
        if !api.counts_nanoseconds() {
            return Err(Failure::Taken);
        }
        let _relaxed = cuda::Relaxed::enter();
        let mut subscriber = Subscriber::default();
        // SAFETY: the callback lives for ever, and the claim keeps other attachments away.
        unsafe { api.subscribe(&mut subscriber, callbacks::on_call, null_mut()) }.map_err(failure)?;
        process::watch_exit();
        let by_id: Vec<_> = (0..MAX_CALL_IDS).map(|id| api.driver_call(id).and_then(Call::named)).collect();
        let this = Self {
            api,
            version,
            path: path.to_owned(),
            subscriber,
            calls: (0..).zip(&by_id).filter_map(|(id, call)| Some((id, call.as_ref()?.kind))).collect(),
            since_ns: clock::now(),
            is_restarted: HAS_FINALIZED.load(Relaxed),
            claim: None,
        };
        callbacks::set_subscription(Some(Subscription { api, listener: Arc::clone(listener), calls: by_id }));
        listener.on_attach(api.clock_offset());
        // SAFETY: the subscriber is live. A CUPTI that is too old to report fatal errors refuses the domain.
        let _ = unsafe { api.enable_domain(1, subscriber, abi::STATE) };
        let started = this.switch(true, &HAZARDS, &[]).and_then(|()| {
            // SAFETY: the callbacks live for ever.
            unsafe { api.register_buffers(buffers::on_request, buffers::on_complete) }?;
            // The first switch is made here, in case it is the part of attaching that waits.
            this.switch(true, &[], &WORK_RECORDS).and(this.switch(false, &[], &WORK_RECORDS))
        });
        match started {
            Ok(()) => Ok(this),
            Err(error) => {
                hazards::forbid_finalizing();
                this.detach();
                Err(failure(error))
            }
        }
    }

    /// Tries all, and gives the first error.
    fn switch(&self, on: bool, calls: &[CallKind], records: &[u32]) -> Result<(), CallError> {
        let Some(_access) = DriverAccess::acquire_watched() else { return Ok(()) };
        let Self { api, subscriber, .. } = self;
        let mut result = Ok(());
        // SAFETY: the subscriber is live, and CUPTI checks ids and kinds.
        unsafe {
            for &(id, _) in self.calls.iter().filter(|(_, kind)| calls.contains(kind)) {
                result = result.and(api.enable_call(on.into(), *subscriber, abi::DRIVER_API, id));
            }
            for &kind in records {
                result = result.and(if on { api.enable_records(kind) } else { api.disable_records(kind) });
            }
        }
        result.map_err(|error| api.explain(error))
    }

    /// Switches the records of kernels, copies and fills. It does not wait. One thread at a time may call it.
    pub(super) fn follow_work(&self, on: bool) -> Result<(), CallError> {
        IS_RECORDING.store(on, Relaxed);
        let calls = [CallKind::Launch, CallKind::Copy, CallKind::Free, CallKind::Synchronize];
        self.switch(on, &calls, &WORK_RECORDS)
    }

    /// The same for allocations and frees.
    pub(super) fn follow_memory(&self, on: bool) -> Result<(), CallError> {
        self.switch(on, &[CallKind::Memory], &[abi::MEMORY])
    }

    /// Fails once CUPTI's records can no longer be trusted. This takes about 0.1 ms.
    pub(super) fn check(&self) -> Result<(), String> {
        if let Some(error) = callbacks::fatal_error() {
            return Err(error.into());
        }
        let Some(_access) = DriverAccess::acquire_watched() else { return Ok(()) };
        if !self.api.counts_nanoseconds() {
            return Err("another profiler in this process, such as PyTorch's, has changed its clock".into());
        }
        Ok(())
    }

    /// When CUPTI got the oldest buffer that it has yet to return.
    pub(crate) fn oldest_buffer(&self) -> Option<u64> {
        buffers::oldest_lent(self.since_ns)
    }

    /// Whether CUPTI has yet to return a buffer that it got by this time.
    pub(crate) fn holds_buffers_from(&self, until_ns: u64) -> bool {
        self.oldest_buffer().is_some_and(|at_ns| at_ns <= until_ns)
    }

    /// Asks for the buffers in which all work has ended. It does not wait for the GPU.
    pub(crate) fn flush(&self) {
        self.flush_with(0);
    }

    /// Asks for all buffers. Work that has not ended loses its times, and since finalizing would wait for that work,
    /// CUPTI then stays in the driver.
    pub(crate) fn abandon_work(&self) {
        hazards::forbid_finalizing();
        self.flush_with(abi::FLUSH_FORCED);
    }

    fn flush_with(&self, flags: u32) {
        let Some(_access) = DriverAccess::acquire_watched().filter(|_| callbacks::fatal_error().is_none())
        else {
            return;
        };
        if self.oldest_buffer().is_some() {
            // The driver is up by now, which it may not have been at the start.
            static WATCH: Once = Once::new();
            WATCH.call_once(process::watch_exit);
        }
        let _relaxed = cuda::Relaxed::enter();
        // SAFETY: the call takes no handle.
        let _ = unsafe { self.api.flush(flags) };
    }

    /// What to add to CUPTI's times to put them on the host's clock.
    pub(crate) fn clock_offset(&self) -> i64 {
        DriverAccess::acquire_watched().map_or(0, |_access| self.api.clock_offset())
    }

    /// The id that records give this stream. It need not be the driver's.
    pub(crate) fn stream_id(&self, stream: &Stream) -> Option<u32> {
        let is_per_thread = stream.as_raw() == Stream::per_thread().as_raw();
        let is_default = is_per_thread || stream.as_raw() == Stream::legacy().as_raw();
        let handle = if is_default { null_mut() } else { stream.as_raw() };
        let (context, mut id) = (stream.context().ok()?.as_raw(), 0);
        // SAFETY: the stream is alive, and that is its context.
        unsafe { self.api.stream_id(context, handle, is_per_thread.into(), &mut id) }.ok().map(|()| id)
    }

    pub(crate) fn can_finalize(&self) -> bool {
        self.version.can_finalize() && !hazards::is_finalizing_forbidden()
    }

    /// Whether this CUPTI is known to give graph launches wrong correlation ids, in the state that it is in.
    pub(crate) fn may_misnumber_graphs(&self) -> bool {
        self.is_restarted && self.version.misnumbers_graphs_after_restart()
    }

    /// Whether this CUPTI is known to use more and more CPU time while it stays on.
    pub(crate) fn slows_down_over_time(&self) -> bool {
        self.version.slows_down_over_time()
    }

    /// Says whether CUPTI has left the driver altogether, which waits for queued work. If it has not, it is idle, and
    /// launches stay slower.
    pub(super) fn detach(self) -> bool {
        let Some(_access) = DriverAccess::acquire_watched() else { return false };
        self.flush_with(abi::FLUSH_FORCED);
        let _relaxed = cuda::Relaxed::enter();
        let is_finalized = self.can_finalize()
            && callbacks::fatal_error().is_none()
            // SAFETY: the subscriber is live.
            && unsafe { self.api.enable_domain(1, self.subscriber, abi::DRIVER_API) }.is_ok()
            && callbacks::finalize_during(|| {
                let _ = Context::current();
            });
        if is_finalized {
            HAS_FINALIZED.store(true, Relaxed);
        } else {
            self.unsubscribe();
        }
        drop(self.claim);
        is_finalized
    }

    /// Stops all callbacks, and leaves the records as they are for whoever else may be using them.
    pub(super) fn unsubscribe(&self) {
        // Without a subscriber, graphs can be launched unseen while CUPTI is still in the driver.
        hazards::forbid_finalizing();
        // Another thread may hold this attachment a moment longer. The next one must wait for that, and not give up.
        IS_RECORDING.store(false, Relaxed);
        let access = DriverAccess::acquire_watched();
        if access.is_some() && callbacks::fatal_error().is_none() {
            // SAFETY: the subscriber is live, since only finalizing ends it.
            let _ = unsafe { self.api.unsubscribe(self.subscriber) };
        }
    }
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.path.display(), self.version)
    }
}
