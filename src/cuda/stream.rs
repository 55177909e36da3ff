//! Streams.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;

use super::binding::{self, BindGuard};
use super::driver::{self, DriverResult, Raw, if_ready};
use super::{Alive, Context, Device, Event, Identity, Life, Priority, RawEvent, Relaxed, stream_pool};
use crate::error::Result;

const LEGACY: Raw = Raw(1);
const PER_THREAD: Raw = Raw(2);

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
    pub(super) raw: Raw,
    /// `None` for a default stream of whichever context is current.
    home: Option<(Context, Device)>,
    owner: Option<Arc<CudaStream>>,
    /// The life of a pooled stream's context. A device reset ends it, and destroys the stream.
    pool: Option<Life>,
}

/// Which stream a handle means on this thread, now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub(crate) life: Life,
    pub(crate) stream_id: u64,
    pub(crate) device: &'static Identity,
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
        let (life, raw) = stream_pool::next(device, priority)?;
        Ok(Self { raw, home: Some((life.context, device)), owner: None, pool: Some(life) })
    }

    /// The calling thread's own default stream in its current context. candle 0.11 launches on it.
    pub const fn per_thread() -> Self {
        Self { raw: PER_THREAD, home: None, owner: None, pool: None }
    }

    /// The legacy default stream of the calling thread's current context.
    pub const fn legacy() -> Self {
        Self { raw: LEGACY, home: None, owner: None, pool: None }
    }

    /// Borrows a `CUstream` or `cudaStream_t` from any library, as `torch.cuda.ExternalStream` does. It is never
    /// destroyed. A null handle is the legacy stream.
    ///
    /// # Safety
    /// `handle` must be a stream, and stay one while this value or a clone is in use or bound, and until every
    /// span that was entered while it was bound has exited.
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        let raw = if handle.is_null() { LEGACY } else { Raw(handle as usize) };
        let mut stream = Self { raw, home: None, owner: None, pool: None };
        if !stream.is_default() {
            stream.home = stream.context().and_then(|context| Ok((context, context.device()?))).ok();
        }
        stream
    }

    /// The stream that this thread has bound, or else the legacy one.
    pub fn current() -> Self {
        Self::bound().unwrap_or(Self::legacy())
    }

    /// Says that this thread launches on this stream until the guard is dropped. Binds nest, and make no CUDA
    /// call.
    pub fn bind(&self) -> BindGuard {
        BindGuard::new(self.clone())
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

    /// Records a new default event. [`Event::record_on`] records one that you already have.
    pub fn record_event(&self) -> Result<Event> {
        let event = Event::new();
        event.record_on(self)?;
        Ok(event)
    }

    /// Holds back later work on this stream until `event` completes, without blocking the host.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        let Some(event) = event.created() else { return Ok(()) };
        binding::note_barrier();
        // SAFETY: `self` is a live stream and `event` owns its handle.
        Ok(self.call(|| unsafe { driver::stream_wait_event(self.raw, event.live()?, 0) })?)
    }

    /// Holds back later work on this stream until the work now on `other` completes.
    pub fn wait_stream(&self, other: &Self) -> Result<()> {
        self.wait_event(&other.record_event()?)
    }

    pub(crate) fn bound() -> Option<Self> {
        binding::bound_stream()
    }

    fn is_default(&self) -> bool {
        self.raw == LEGACY || self.raw == PER_THREAD
    }

    /// Whether the handle means another stream once the thread switches context.
    pub(crate) fn follows_context(&self) -> bool {
        self.home.is_none() && self.is_default()
    }

    /// This stream, held to `location` whichever context becomes current. The caller checks that life itself.
    pub(crate) fn pinned_to(self, location: &Location) -> Self {
        Self { home: Some((location.life.context, location.device.device)), pool: None, ..self }
    }

    pub(crate) fn context(&self) -> DriverResult<Context> {
        self.pool.map(Life::check).transpose()?;
        match self.home {
            Some((context, _)) => Ok(context),
            None if self.is_default() => Context::current(),
            None => {
                let mut raw = Raw::default();
                // SAFETY: `self` is a live stream.
                unsafe { driver::stream_context(self.raw, &mut raw) }.map(|()| Context(raw))
            }
        }
    }

    /// Default streams are looked up in the current context; others carry their own.
    #[inline]
    pub(super) fn call(&self, call: impl FnOnce() -> DriverResult) -> DriverResult {
        self.pool.map(Life::check).transpose()?;
        match self.home {
            Some((context, _)) if self.is_default() => context.enter(call),
            _ => call(),
        }
    }

    pub(crate) fn wait_until_idle(&self) -> DriverResult {
        binding::note_barrier();
        // SAFETY: `self` is a live stream.
        self.call(|| unsafe { driver::stream_synchronize(self.raw) })
    }

    /// Whether a record on this stream would join or ruin a graph capture.
    #[inline]
    pub(crate) fn is_capturing(&self) -> DriverResult<bool> {
        let mut status = 0;
        // SAFETY: `self` is a live stream.
        match self.call(|| unsafe { driver::stream_is_capturing(self.raw, &mut status) }) {
            Ok(()) => Ok(status != 0),
            Err(error) if error.code() == Some(driver::STREAM_CAPTURE_IMPLICIT) => Ok(true),
            Err(error) => Err(error),
        }
    }

    pub(super) fn record(&self, event: &RawEvent) -> DriverResult {
        // SAFETY: `self` is a live stream and `event` owns its handle.
        self.call(|| unsafe { driver::event_record(event.live()?, self.raw) })
    }

    /// Unique in the process, and different for each thread's per-thread stream.
    pub(crate) fn id(&self) -> DriverResult<u64> {
        let mut id = 0;
        // SAFETY: `self` is a live stream.
        self.call(|| unsafe { driver::stream_id(self.raw, &mut id) }).map(|()| id)
    }

    /// Where the stream is, given the life of its context.
    pub(crate) fn locate(&self, life: Life) -> DriverResult<Location> {
        Ok(Location { life, stream_id: self.id()?, device: Identity::of(life.device)? })
    }

    /// Makes sure that `life`, which is that of this stream's context, is not over.
    #[inline]
    pub(crate) fn check(&self, life: Life) -> DriverResult<Alive> {
        // A cudarc stream keeps its context alive.
        if self.owner.is_some() { Ok(Alive(())) } else { life.check() }
    }

    /// `None` unless another thread can tell whether the stream still exists, and can name it.
    pub(crate) fn downgrade(&self) -> Option<WeakStream> {
        self.owner.as_ref().filter(|_| !self.is_default()).map(|owner| WeakStream(Arc::downgrade(owner)))
    }

    fn key(&self) -> (Option<Device>, Raw) {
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
        let home = (Context(Raw(context.cu_ctx() as usize)), Device::new(context.ordinal() as u32));
        let raw = if stream.cu_stream().is_null() { LEGACY } else { Raw(stream.cu_stream() as usize) };
        Self { raw, home: Some(home), owner: Some(stream), pool: None }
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

pub(super) fn create(context: Context, priority: Priority) -> DriverResult<Raw> {
    const CU_STREAM_NON_BLOCKING: u32 = 1;
    let _relaxed = Relaxed::enter();
    let mut raw = Raw::default();
    // SAFETY: the call takes no handle.
    context.enter(|| unsafe { driver::stream_create(&mut raw, CU_STREAM_NON_BLOCKING, priority.into()) })?;
    Ok(raw)
}

/// One of the program's streams, which this does not keep alive.
#[derive(Clone, Debug)]
pub(crate) struct WeakStream(Weak<CudaStream>);

impl WeakStream {
    /// Whether it has unfinished work. Call it under [`Relaxed`], and only while nobody is using the stream: a query
    /// ruins a capture that begins just after the check for one.
    pub(crate) fn is_busy(&self) -> bool {
        let stream = self.0.upgrade().map(Stream::from);
        stream.is_some_and(|stream| stream.is_capturing() == Ok(false) && matches!(stream.query(), Ok(false)))
    }
}

/// A stream of the worker's own, which holds back none of the program's. Dropping it calls nothing.
#[derive(Debug)]
pub(crate) struct PrivateStream(Stream);

impl PrivateStream {
    pub(crate) fn new(life: Life, _: Alive) -> DriverResult<Self> {
        let raw = create(life.context, Priority::High)?;
        Ok(Self(Stream { raw, home: Some((life.context, life.device)), owner: None, pool: None }))
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.0
    }

    pub(crate) fn destroy(self, _: Alive) {
        // SAFETY: `self` owns the stream, and its context is alive.
        let _ = unsafe { driver::stream_destroy(self.0.raw) };
    }
}
