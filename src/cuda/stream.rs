//! Streams.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use super::barriers::note_barrier;
use super::context::Context;
use super::context_id::{ContextGuard, ContextId};
use super::driver::{self, DriverResult, RawHandle, if_ready};
use super::stream_ids;
use super::stream_pool::{self, PooledStream, Priority};
use crate::error::Result;
use crate::model::{Device, Identity};

const LEGACY: RawHandle = RawHandle(1);
const PER_THREAD: RawHandle = RawHandle(2);

/// An ordered queue of work on one device, as `torch.cuda.Stream` is.
///
/// The layer times a span on the stream that its thread has [bound](Self::bind).
///
/// ```
/// use tracing_cuda::Stream;
///
/// let _bound = Stream::per_thread().bind();
/// assert_eq!(Stream::current(), Stream::per_thread());
/// ```
///
/// Streams are equal when their devices and handles are.
#[derive(Clone)]
pub struct Stream {
    pub(super) raw: RawHandle,
    /// `None` for a default stream of whichever context is current.
    home: Option<(Context, Device)>,
    owner: StreamOwner,
}

/// Who keeps a stream and its context alive.
#[derive(Clone)]
enum StreamOwner {
    /// The stream is a default one, and its context has to be held for each call.
    Nobody,
    Cudarc(Arc<CudaStream>),
    /// The pool, until a device reset ends the context.
    Pool(PooledStream),
    /// The caller of [`Stream::from_raw`].
    Caller,
}

/// Which stream a handle means on this thread, now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamLocation {
    pub(crate) context: ContextId,
    pub(crate) stream_id: u64,
    pub(crate) device: &'static Identity,
    /// The stream is the legacy one or a per-thread one.
    pub(crate) is_default: bool,
}

/// Tells a stream from all others that one thread uses in one context, with no driver call. The key of a cudarc stream
/// holds only while a `Weak` keeps its address from being used again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamKey {
    raw: RawHandle,
    cudarc_address: usize,
}

impl Stream {
    /// A non-blocking stream on `device`, or on the current device.
    ///
    /// As in PyTorch, streams are handed out in turn from a pool of 32 for each device and priority, and the
    /// pool keeps the device's primary context alive. After a device reset, the streams from before it fail.
    ///
    /// # Errors
    /// If the program has not yet started the device's primary context: this crate never creates one.
    pub fn new(device: Option<Device>, priority: Priority) -> Result<Self> {
        let device = device.map_or_else(Device::current, Ok)?;
        let pooled = stream_pool::next(device, priority)?;
        Ok(Self {
            raw: pooled.raw,
            home: Some((pooled.context.handle, device)),
            owner: StreamOwner::Pool(pooled),
        })
    }

    /// The calling thread's own default stream in its current context. candle 0.11 launches on it.
    ///
    /// Events and GPU times need that context to be a primary one, as it is with the CUDA runtime and most libraries.
    /// In any other, convert a cudarc stream, or use [`from_raw`](Self::from_raw).
    pub const fn per_thread() -> Self {
        Self { raw: PER_THREAD, home: None, owner: StreamOwner::Nobody }
    }

    /// The legacy default stream of the calling thread's current context, which must be a primary one as for
    /// [`per_thread`](Self::per_thread).
    pub const fn legacy() -> Self {
        Self { raw: LEGACY, home: None, owner: StreamOwner::Nobody }
    }

    /// Borrows a `CUstream` or `cudaStream_t` from any library, as `torch.cuda.ExternalStream` does. It is never
    /// destroyed. A null handle is the legacy stream.
    ///
    /// # Safety
    /// `handle` must be a stream, and stay one while this value or a clone is in use or bound, and until every
    /// span that was entered while it was bound has exited. If its context is not a primary one, that must live until
    /// those spans have been [flushed](crate::Handle::flush), and every [`Event`](crate::Event) that was recorded on
    /// the stream has been dropped.
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        let raw = if handle.is_null() { LEGACY } else { RawHandle(handle as usize) };
        let mut stream = Self { raw, home: None, owner: StreamOwner::Caller };
        if !stream.is_default() {
            stream.home = stream.context().and_then(|context| Ok((context, context.device()?))).ok();
        }
        stream
    }

    /// The `CUstream`.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.as_ptr()
    }

    /// The device that runs this stream's work.
    pub fn device(&self) -> Result<Device> {
        match self.home {
            Some((_, device)) => Ok(device),
            None => Ok(self.context()?.device()?),
        }
    }

    /// The priority that the stream was created with.
    pub fn priority(&self) -> Result<Priority> {
        let mut priority = 0;
        // SAFETY: `self` is a live stream.
        self.call(|| unsafe { driver::stream_priority(self.raw, &mut priority) })?;
        Ok(Priority::from(priority))
    }

    /// Whether all work submitted so far has finished.
    pub fn query(&self) -> Result<bool> {
        // SAFETY: `self` is a live stream.
        Ok(if_ready(self.call(|| unsafe { driver::stream_query(self.raw) }))?.is_some())
    }

    /// Blocks until all work submitted so far has finished.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.wait_until_idle()?)
    }

    #[inline(always)]
    pub(super) fn is_default(&self) -> bool {
        self.raw == LEGACY || self.raw == PER_THREAD
    }

    #[inline]
    pub(crate) fn is_legacy(&self) -> bool {
        self.raw == LEGACY
    }

    pub(super) fn cudarc(&self) -> Option<&Arc<CudaStream>> {
        if let StreamOwner::Cudarc(stream) = &self.owner { Some(stream) } else { None }
    }

    pub(super) fn cudarc_context(&self) -> Option<Arc<CudaContext>> {
        self.cudarc().map(|stream| Arc::clone(stream.context()))
    }

    /// Whether the handle means another stream once the thread switches context.
    pub(crate) fn follows_context(&self) -> bool {
        self.home.is_none() && self.is_default()
    }

    /// This stream, held to `location` whichever context becomes current.
    pub(crate) fn pinned_to(self, location: &StreamLocation) -> Self {
        Self { home: Some((location.context.handle, location.device.device)), ..self }
    }

    #[inline(always)]
    fn check_pool(&self) -> DriverResult {
        if let StreamOwner::Pool(pooled) = &self.owner { pooled.context.check() } else { Ok(()) }
    }

    pub(crate) fn context(&self) -> DriverResult<Context> {
        self.check_pool()?;
        match self.home {
            Some((context, _)) => Ok(context),
            None if self.is_default() => Context::current(),
            None => {
                let mut raw = RawHandle::default();
                // SAFETY: `self` is a live stream.
                unsafe { driver::stream_context(self.raw, &mut raw) }.map(|()| Context(raw))
            }
        }
    }

    /// Identifies the stream's context. Fails for one that could be destroyed during a call.
    pub(crate) fn context_id(&self) -> DriverResult<ContextId> {
        match &self.owner {
            StreamOwner::Nobody => ContextId::of(self.context()?)?.require_primary(),
            StreamOwner::Pool(pooled) => pooled.context.check().map(|()| pooled.context),
            StreamOwner::Cudarc(_) | StreamOwner::Caller => ContextId::of(self.context()?),
        }
    }

    /// Default streams are looked up in the current context; others carry their own.
    #[inline(always)]
    pub(super) fn call<T>(&self, call: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        self.check_pool()?;
        let _entered = match self.home {
            Some((context, _)) if self.is_default() => context.make_current()?,
            _ => None,
        };
        call()
    }

    pub(crate) fn wait_until_idle(&self) -> DriverResult {
        note_barrier();
        // SAFETY: `self` is a live stream.
        self.call(|| unsafe { driver::stream_synchronize(self.raw) })
    }

    /// Whether a record on this stream would join or ruin a graph capture.
    #[inline]
    pub(crate) fn is_capturing(&self) -> DriverResult<bool> {
        self.call(|| self.ask_if_capturing())
    }

    /// Only inside [`Self::call`].
    #[inline(always)]
    fn ask_if_capturing(&self) -> DriverResult<bool> {
        let mut status = 0;
        // SAFETY: `self` is a live stream.
        match unsafe { driver::stream_is_capturing(self.raw, &mut status) } {
            Ok(()) => Ok(status != 0),
            Err(error) if error.code() == Some(driver::STREAM_CAPTURE_IMPLICIT) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Records `event`, whose context the caller holds, unless the stream is being captured. After `false` the event may be
    /// in a capture that another thread has just begun, which a query would ruin.
    #[inline(always)]
    pub(super) fn record_outside_capture(&self, event: RawHandle) -> DriverResult<bool> {
        self.call(
            #[inline(always)]
            || {
                // On the legacy stream the record itself ruins the capture of any blocking stream, so nothing may come
                // between this look and the record.
                if self.ask_if_capturing()? {
                    return Ok(false);
                }
                // SAFETY: `self` is a live stream, and the caller owns the event.
                match unsafe { driver::event_record(event, self.raw) } {
                    Err(error) if error.code() == Some(driver::STREAM_CAPTURE_IMPLICIT) => Ok(false),
                    // Only its own thread can capture a per-thread stream, and none can capture the legacy one.
                    result if result.is_err() || self.is_default() => result.map(|()| true),
                    _ => Ok(!self.ask_if_capturing()?),
                }
            },
        )
    }

    /// Unique in the process, and different for each thread's per-thread stream.
    pub(crate) fn id(&self) -> DriverResult<u64> {
        let ask = || {
            let mut id = 0;
            // SAFETY: `self` is a live stream.
            self.call(|| unsafe { driver::stream_id(self.raw, &mut id) }).map(|()| id)
        };
        match &self.owner {
            StreamOwner::Cudarc(stream) if !self.is_default() => stream_ids::get_or_ask(stream, ask),
            StreamOwner::Pool(PooledStream { id: Some(id), .. }) => self.check_pool().map(|()| *id),
            _ => ask(),
        }
    }

    /// Where the stream is, given its context. Asking for a capturing stream's id ruins the capture.
    pub(crate) fn locate(&self, context: ContextId) -> DriverResult<StreamLocation> {
        let device = Identity::of(context.device)?;
        Ok(StreamLocation { context, stream_id: self.id()?, device, is_default: self.is_default() })
    }

    /// `None` for a borrowed handle, which can name another stream the next time.
    pub(crate) fn lasting_key(&self) -> Option<StreamKey> {
        let cudarc_address = match &self.owner {
            _ if self.is_default() => 0,
            StreamOwner::Cudarc(stream) => Arc::as_ptr(stream) as usize,
            StreamOwner::Pool(_) => 0,
            StreamOwner::Nobody | StreamOwner::Caller => return None,
        };
        Some(StreamKey { raw: self.raw, cudarc_address })
    }

    /// Fails if `context`, which is this stream's, has ended.
    #[inline]
    pub(crate) fn check(&self, context: &ContextId) -> DriverResult {
        if let StreamOwner::Cudarc(_) = self.owner { Ok(()) } else { context.check() }
    }

    /// Keeps `context`, which is this stream's, alive.
    #[inline(always)]
    pub(crate) fn hold(&self, context: &ContextId) -> DriverResult<ContextGuard<'_>> {
        match &self.owner {
            StreamOwner::Nobody => context.hold(),
            StreamOwner::Cudarc(stream) => context.borrow_from(stream.context()),
            StreamOwner::Pool(_) | StreamOwner::Caller => context.hold_on_promise(),
        }
    }

    fn key(&self) -> (Option<Device>, RawHandle) {
        (self.home.map(|(_, device)| device), self.raw)
    }
}

/// Keeps the cudarc stream alive for as long as this one is bound or has an entered span.
///
/// As for cudarc itself, the context must not be reset while it is in use. Before a device reset, unbind its streams,
/// exit their spans and [flush](crate::Handle::flush). Afterwards use none of them, not even a default one, and not as
/// the [default stream](crate::Builder::default_stream): the layer does not check them.
impl From<Arc<CudaStream>> for Stream {
    fn from(stream: Arc<CudaStream>) -> Self {
        let context = stream.context();
        let home = (Context(RawHandle(context.cu_ctx() as usize)), Device::new(context.ordinal() as u32));
        let raw = if stream.cu_stream().is_null() { LEGACY } else { RawHandle(stream.cu_stream() as usize) };
        Self { raw, home: Some(home), owner: StreamOwner::Cudarc(stream) }
    }
}

impl From<&Arc<CudaStream>> for Stream {
    fn from(stream: &Arc<CudaStream>) -> Self {
        Self::from(Arc::clone(stream))
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

/// PyTorch's text. A default stream of the current context shows its device as `cuda`.
impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.home.map_or("cuda".into(), |(_, device)| device.to_string());
        write!(f, "<torch.cuda.Stream device={device} cuda_stream={:#x}>", self.raw.0)
    }
}
