//! The process's one subscription to CUPTI, from its start to its end.

use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::api::{Api, CallError, Subscriber, Version};
use super::inbox::{self, Call};
use super::{abi, callbacks, locate};
use crate::cuda::process::{self, DriverAccess};
use crate::cuda::{self, Context};
use crate::{Stream, clock};

const WORK_RECORDS: [u32; 4] = [abi::KERNEL, abi::COPY, abi::PEER_COPY, abi::FILL];
/// How long a new attachment waits for the last one to end.
const PATIENCE: Duration = Duration::from_secs(2);

static IS_CLAIMED: AtomicBool = AtomicBool::new(false);

/// Held from before subscribing until after detaching.
#[derive(Debug)]
struct Claim(());

impl Claim {
    fn take() -> Result<Self, String> {
        let start = Instant::now();
        while IS_CLAIMED.swap(true, Acquire) {
            if inbox::reader().is_some() {
                return Err("another tracing-cuda layer in this process is using it".into());
            } else if start.elapsed() > PATIENCE {
                return Err("it is still detaching from its last use, which waits for queued GPU work".into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Self(()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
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
pub(super) struct Attachment {
    api: Api,
    version: Version,
    path: PathBuf,
    subscriber: Subscriber,
    calls: Vec<(u32, Call)>,
    since_ns: u64,
    /// Records were flushed before their work ended, so there is no telling when it does.
    has_abandoned_work: AtomicBool,
    claim: Option<Claim>,
}

impl Attachment {
    /// Starts the launch callbacks and the records of kernels, copies and fills, or says why it cannot.
    pub(super) fn new(library: Option<&Path>) -> Result<Self, String> {
        if let Some((tool, variable)) = locate::rival() {
            return Err(format!("it is left to {tool}, which runs this process ({variable} is set)"));
        } else if callbacks::is_inherited() {
            return Err("this process was forked from one that had used it".into());
        }
        let claim = Claim::take()?;
        let chosen = locate::chosen(library);
        let mut reason = None;
        for path in chosen.clone().map_or_else(locate::candidates, |path| vec![path]) {
            let why = match Self::subscribe(&path) {
                Ok(attachment) => return Ok(Self { claim: Some(claim), ..attachment }),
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

    fn subscribe(path: &Path) -> Result<Self, Failure> {
        static WATCH: Once = Once::new();
        WATCH.call_once(process::watch_exit);
        let _access =
            DriverAccess::acquire_watched().ok_or(Failure::Unusable("the process is exiting".into()))?;
        let api = Api::load(path).map_err(Failure::NotLoaded)?.map_err(Failure::Unusable)?;
        process::watch_exit();
        let version = api.known_version().map_err(Failure::Unusable)?;
        let failure = |error: CallError| match error.code {
            abi::TAKEN => Failure::Taken,
            _ => Failure::Unusable(format!("{} ({version})", api.explain(error))),
        };
        let mut subscriber = Subscriber::default();
        // SAFETY: the callback lives for ever, and the claim keeps other attachments away.
        unsafe { api.subscribe(&mut subscriber, callbacks::on_call, null_mut()) }.map_err(failure)?;
        process::watch_exit();
        let this = Self {
            api,
            version,
            path: path.to_owned(),
            subscriber,
            calls: callbacks::prepare(api),
            since_ns: clock::now(),
            has_abandoned_work: false.into(),
            claim: None,
        };
        // SAFETY: as above.
        let started = unsafe { api.register_buffers(callbacks::on_request, callbacks::on_complete) }
            .and_then(|()| this.switch(true, |call| call != Call::Memory, &WORK_RECORDS));
        match started {
            Ok(()) => Ok(this),
            Err(error) => {
                this.abandon_work();
                this.detach();
                Err(failure(error))
            }
        }
    }

    /// Tries all, and gives the first error.
    fn switch(&self, on: bool, calls: impl Fn(Call) -> bool, kinds: &[u32]) -> Result<(), CallError> {
        let Self { api, subscriber, .. } = self;
        // SAFETY: the subscriber is live, and CUPTI checks ids and kinds.
        unsafe {
            let ids = self.calls.iter().filter(|(_, call)| calls(*call));
            let calls = ids.map(|&(id, _)| api.enable_call(on.into(), *subscriber, abi::DRIVER_API, id));
            let records = kinds
                .iter()
                .map(|&kind| if on { api.enable_records(kind) } else { api.disable_records(kind) });
            let results: Vec<_> = calls.chain(records).collect();
            results.into_iter().collect()
        }
    }

    /// One thread at a time may call this.
    pub(super) fn follow_memory(&self, on: bool) -> Result<(), String> {
        let switched = self.switch(on, |call| call == Call::Memory, &[abi::MEMORY]);
        switched.map_err(|error| self.api.explain(error).to_string())
    }

    /// Whether CUPTI has yet to return a buffer that it got by this time.
    pub(super) fn owes_buffers(&self, until_ns: u64) -> bool {
        inbox::has_lent(self.since_ns..=until_ns)
    }

    /// Asks for the buffers in which all work has ended. It does not wait for the GPU.
    pub(super) fn flush(&self) {
        self.flush_with(0);
    }

    /// Asks for all buffers. Work that has not ended loses its times.
    pub(super) fn force_flush(&self) {
        self.flush_with(abi::FLUSH_FORCED);
    }

    fn flush_with(&self, flags: u32) {
        let Some(_access) = DriverAccess::acquire_watched() else { return };
        if self.owes_buffers(u64::MAX) {
            // The driver is up by now, which it may not have been at the start.
            static WATCH: Once = Once::new();
            WATCH.call_once(process::watch_exit);
        }
        let _relaxed = cuda::Relaxed::enter();
        // SAFETY: the call takes no handle.
        let _ = unsafe { self.api.flush(flags) };
    }

    fn has_abandoned_work(&self) -> bool {
        self.has_abandoned_work.load(Relaxed)
    }

    pub(super) fn abandon_work(&self) {
        self.has_abandoned_work.store(true, Relaxed);
    }

    /// What to add to CUPTI's times to put them on the host's clock.
    pub(super) fn clock_offset(&self) -> i64 {
        let sample = |_| {
            let (before, mut theirs) = (clock::now(), 0);
            // SAFETY: the call writes one integer.
            unsafe { self.api.timestamp(&mut theirs) }.ok()?;
            let width = clock::now() - before;
            Some((width, (before + width / 2).wrapping_sub(theirs) as i64))
        };
        (0..5).filter_map(sample).min().map_or(0, |(_, offset)| offset)
    }

    /// The id that records give this stream. It need not be the driver's.
    pub(super) fn stream_id(&self, stream: &Stream) -> Option<u32> {
        let is_per_thread = stream.as_raw() == Stream::per_thread().as_raw();
        let is_default = is_per_thread || stream.as_raw() == Stream::legacy().as_raw();
        let handle = if is_default { null_mut() } else { stream.as_raw() };
        let (context, mut id) = (stream.context().ok()?.as_raw(), 0);
        // SAFETY: the stream is alive, and that is its context.
        unsafe { self.api.stream_id(context, handle, is_per_thread.into(), &mut id) }.ok().map(|()| id)
    }

    /// Says whether CUPTI has left the driver altogether. If not it is idle, but launches may stay slower.
    pub(super) fn detach(self) -> bool {
        let Some(_access) = DriverAccess::acquire_watched() else { return false };
        // The callbacks stay on, to see any capture that begins and any graph that is launched.
        let _ = self.switch(false, |_| false, &WORK_RECORDS);
        let _ = self.switch(false, |_| false, &[abi::MEMORY]);
        self.force_flush();
        let _relaxed = cuda::Relaxed::enter();
        // Finalizing may wait for queued work and hold launches up meanwhile, so that work must be known to end.
        let is_finalized = self.version.can_finalize()
            && !self.has_abandoned_work()
            // SAFETY: the subscriber is live.
            && unsafe { self.api.enable_domain(1, self.subscriber, abi::DRIVER_API) }.is_ok()
            && callbacks::finalize_during(|| _ = Context::current());
        if !is_finalized {
            // Without a subscriber, graphs can be launched unseen while CUPTI is still in the driver.
            callbacks::forbid_finalizing();
            // SAFETY: as above, since only finalizing ends it.
            let _ = unsafe { self.api.unsubscribe(self.subscriber) };
        }
        drop(self.claim);
        is_finalized
    }
}

impl fmt::Display for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.path.display(), self.version)
    }
}
