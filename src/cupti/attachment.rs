//! The process's one subscription to CUPTI, from its start to its end.

use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use super::api::{CallError, CuptiApi, SubscriberHandle};
use super::call::{CallKind, DriverCall};
use super::callbacks::{self, CuptiListener, FinalizeRequest, MAX_CALL_IDS, Subscription};
use super::claim::{self, CuptiClaim};
use super::version::CuptiVersion;
use super::{abi, buffers, hazards, locate};
use crate::clock;
use crate::cuda::process::{self, DriverAccess};
use crate::cuda::{self, Context, Stream, probe};

const WORK_RECORDS: [u32; 4] = [abi::KERNEL, abi::COPY, abi::PEER_COPY, abi::FILL];
/// The calls that launch work or wait for it.
const WORK_CALLS: [CallKind; 4] = [CallKind::Launch, CallKind::Copy, CallKind::Free, CallKind::Synchronize];
/// These callbacks stay on while records are off, since they tell which graphs and captures there are.
const HAZARDS: [CallKind; 7] = {
    use CallKind::*;
    [Graph, PrepareGraph, BeginCapture, EndCapture, DestroyStream, DestroyContext, ReleaseContext]
};
/// How long finalizing looks for a moment at which no thread is submitting work, and the pause between its attempts.
const LONGEST_WAIT_TO_FINALIZE: Duration = Duration::from_secs(5);
const PAUSE_BETWEEN_ATTEMPTS: Duration = Duration::from_millis(5);

static HAS_SUBSCRIBED: AtomicBool = AtomicBool::new(false);

/// What CUPTI is asked to report.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Switches {
    /// The callbacks of calls that launch work or wait for it.
    pub(super) calls: bool,
    /// The records of kernels, copies and fills.
    pub(super) work: bool,
    /// The callbacks and records of allocations and frees.
    pub(super) memory: bool,
}

impl Switches {
    /// The switches of a new attachment.
    pub(super) const AT_START: Self = Self { calls: true, work: true, memory: false };
}

enum AttachFailure {
    NotLoaded(libloading::Error),
    /// Another copy of the library may do better.
    Unusable(String),
    Taken,
}

/// A live subscription to CUPTI. [`Self::detach`] takes it by value, so no other call on it can race with finalizing.
#[derive(Debug)]
pub(crate) struct Attachment {
    api: CuptiApi,
    version: CuptiVersion,
    path: PathBuf,
    subscriber: SubscriberHandle,
    calls: Vec<(u32, CallKind)>,
    since_ns: u64,
    /// This is not the process's first subscription.
    is_restarted: bool,
    claim: Option<CuptiClaim>,
}

impl Attachment {
    /// Attaches with [`Switches::AT_START`], or says why it cannot. This waits for the work that is queued on the GPU.
    pub(super) fn new(library: Option<&Path>, listener: &Arc<dyn CuptiListener>) -> Result<Self, String> {
        if let Some((tool, variable)) = locate::rival() {
            return Err(format!("it is left to {tool}, which runs this process ({variable} is set)"));
        } else if callbacks::is_inherited() {
            return Err("this process was forked from one that had used it".into());
        } else if let Some(error) = callbacks::fatal_error() {
            return Err(error.into());
        }
        let claim = CuptiClaim::take()?;
        let chosen = locate::chosen(library);
        let mut reason = None;
        for path in chosen.clone().map_or_else(locate::candidates, |path| vec![path]) {
            let why = match Self::subscribe(&path, listener) {
                Ok(attachment) => {
                    locate::note_usable(&path);
                    return Ok(Self { claim: Some(claim), ..attachment });
                }
                Err(AttachFailure::Taken) => {
                    return Err("another profiler in this process, such as PyTorch's, is using it".into());
                }
                Err(AttachFailure::Unusable(why)) => why,
                Err(AttachFailure::NotLoaded(_)) if chosen.is_none() && path.is_relative() => continue,
                Err(AttachFailure::NotLoaded(error)) => {
                    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
                }
            };
            reason.get_or_insert(format!("cannot use {}: {why}", path.display()));
        }
        let reason = reason.unwrap_or_else(locate::not_found);
        Err(cuda::check_driver().map_or_else(|error| format!("{error}; {reason}"), |()| reason.clone()))
    }

    fn subscribe(path: &Path, listener: &Arc<dyn CuptiListener>) -> Result<Self, AttachFailure> {
        static WATCH: Once = Once::new();
        WATCH.call_once(process::watch_exit);
        let access = || {
            DriverAccess::acquire_watched().ok_or(AttachFailure::Unusable("the process is exiting".into()))
        };
        let loading = access()?;
        let api = CuptiApi::load(path).map_err(AttachFailure::NotLoaded)?.map_err(AttachFailure::Unusable)?;
        check_driver_for(&api).map_err(AttachFailure::Unusable)?;
        process::watch_exit();
        drop(loading);
        // Subscribing waits for queued work, which could ruin a capture.
        hazards::wait_for_captures();
        let _access = access()?;
        // From CUDA 13.2 on, even asking for the version starts CUPTI.
        let _relaxed = cuda::Relaxed::enter();
        let version = api.known_version().map_err(AttachFailure::Unusable)?;
        let failure = |error: CallError| match error.code {
            abi::TAKEN => AttachFailure::Taken,
            _ => AttachFailure::Unusable(format!("{} ({version})", api.explain(error))),
        };
        // Checked first, since registering our buffers would take the other profiler's records away.
        if !api.counts_nanoseconds() {
            return Err(AttachFailure::Taken);
        }
        let mut subscriber = SubscriberHandle::default();
        // SAFETY: the callback lives for ever, and the claim keeps other attachments away.
        unsafe { api.subscribe(&mut subscriber, callbacks::on_call, null_mut()) }.map_err(failure)?;
        process::watch_exit();
        let by_id: Vec<_> =
            (0..MAX_CALL_IDS).map(|id| api.driver_call(id).and_then(DriverCall::named)).collect();
        let this = Self {
            api,
            version,
            path: path.to_owned(),
            subscriber,
            calls: (0..).zip(&by_id).filter_map(|(id, call)| Some((id, call.as_ref()?.kind))).collect(),
            since_ns: clock::now(),
            is_restarted: HAS_SUBSCRIBED.swap(true, Relaxed),
            claim: None,
        };
        let subscription =
            Subscription { api, listener: Arc::clone(listener), calls: by_id, gate: Arc::default() };
        callbacks::set_subscription(Some(subscription));
        listener.on_attach(api.clock_offset());
        // SAFETY: the subscriber is live. A CUPTI that is too old to report fatal errors refuses the domain.
        let _ = unsafe { api.enable_domain(1, subscriber, abi::STATE) };
        let started = this.switch(true, &HAZARDS, &[]).and_then(|()| {
            // SAFETY: the callbacks live for ever.
            unsafe { api.register_buffers(buffers::on_request, buffers::on_complete) }?;
            // Records are switched on here, on the attaching thread, in case that is the part that waits for the GPU.
            this.set_switches(Switches::default(), Switches::AT_START)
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

    /// Switches these callbacks and records. It tries them all, and gives the first error.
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

    /// Changes what CUPTI reports, or turns all of it off if that fails. One thread at a time may call this, and must
    /// hold no lock: before CUDA 13.0 Update 1, turning kernel records off can deadlock.
    pub(super) fn set_switches(&self, from: Switches, to: Switches) -> Result<(), CallError> {
        let change = |from: Switches, to: Switches| {
            claim::set_recording(to.work);
            let mut result = Ok(());
            if from.calls != to.calls {
                result = result.and(self.switch(to.calls, &WORK_CALLS, &[]));
            }
            if from.work != to.work {
                result = result.and(self.switch(to.work, &[], &WORK_RECORDS));
            }
            if from.memory != to.memory {
                result = result.and(self.switch(to.memory, &[CallKind::Memory], &[abi::MEMORY]));
            }
            result
        };
        change(from, to).inspect_err(|_| _ = change(to, Switches::default()))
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

    /// How long to leave between two windows of sampled kernel time, at least.
    pub(crate) fn window_interval(&self) -> Duration {
        self.version.window_interval()
    }

    /// How long to leave between flushes while waiting for records.
    pub(crate) fn flush_interval(&self) -> Duration {
        self.version.flush_interval()
    }

    /// Asks for all buffers. Work that has not ended loses its times, and since finalizing would wait for that work,
    /// CUPTI then stays in the driver.
    pub(crate) fn abandon_work(&self) {
        hazards::forbid_finalizing();
        self.flush_with(abi::FLUSH_FORCED);
    }

    fn flush_with(&self, flags: u32) {
        let Some(_access) = DriverAccess::acquire_watched() else { return };
        if callbacks::fatal_error().is_some() {
            return;
        }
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
        self.is_restarted && self.should_stay_subscribed()
    }

    /// Whether a later subscription could give this program's graph launches wrong correlation ids.
    pub(super) fn should_stay_subscribed(&self) -> bool {
        hazards::has_graphs() && self.version.misnumbers_graphs_after_restart()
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
        let is_finalized = self.finalize();
        if !is_finalized {
            self.unsubscribe();
        }
        drop(self.claim);
        is_finalized
    }

    /// Calls `cuptiFinalize` if that is safe, and says whether it did.
    fn finalize(&self) -> bool {
        let is_safe =
            || self.can_finalize() && callbacks::fatal_error().is_none() && !hazards::is_capturing_anywhere();
        // SAFETY: the subscriber is live.
        if !is_safe() || unsafe { self.api.enable_domain(1, self.subscriber, abi::DRIVER_API) }.is_err() {
            return false;
        }
        let start = Instant::now();
        loop {
            let outcome = callbacks::finalize_during(|| _ = Context::current());
            if outcome != FinalizeRequest::Postponed || start.elapsed() > LONGEST_WAIT_TO_FINALIZE {
                return outcome == FinalizeRequest::Done;
            }
            std::thread::sleep(PAUSE_BETWEEN_ATTEMPTS);
            if !is_safe() {
                return false;
            }
        }
    }

    /// Stops all callbacks, and leaves the records as they are for whoever else may be using them.
    pub(super) fn unsubscribe(&self) {
        // Without a subscriber, graphs can be launched unseen while CUPTI is still in the driver.
        hazards::forbid_finalizing();
        // Another thread may hold this attachment a moment longer. The next one must wait for that, and not give up.
        claim::set_recording(false);
        let access = DriverAccess::acquire_watched();
        if access.is_some() && callbacks::fatal_error().is_none() {
            // SAFETY: the subscriber is live, since only finalizing ends it.
            let _ = unsafe { self.api.unsubscribe(self.subscriber) };
        }
    }
}

/// Fails unless CUPTI can start on this machine's driver. CUPTI 13.2 overflows its stack, in whichever function is called
/// first, if it cannot.
fn check_driver_for(api: &CuptiApi) -> Result<(), String> {
    if cuda::check_driver().is_err() {
        return Err("it needs a driver".into());
    }
    let version = probe::driver_version().map_err(|error| error.to_string())?;
    let (needed, major, minor) = (api.cuda_major, version / 1000, version % 1000 / 10);
    if major < needed {
        return Err(format!(
            "it needs a driver for CUDA {needed} or later, and this one is for CUDA {major}.{minor}"
        ));
    }
    Ok(())
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.path.display(), self.version)
    }
}
