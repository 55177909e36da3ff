//! Events.

use std::ffi::c_void;
use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::barriers::note_barrier;
use super::driver::{self, RawIpcHandle};
use super::raw_event::RawEvent;
use super::stream::Stream;
use crate::model::Device;
use crate::{Error, Result};

/// A mark in a stream, as `torch.cuda.Event` is. CUDA's event is created when it is first needed.
///
/// An event that was first recorded on a cudarc stream keeps that stream's context alive.
///
/// ```no_run
/// use tracing_cuda::Event;
///
/// let timed = Event::options().timing(true);
/// let (start, end) = (timed.build(), timed.build());
/// start.record()?;
/// // Launch work on the current stream.
/// end.record()?;
/// end.synchronize()?;
/// println!("{} ms", start.elapsed_time(&end)?);
/// # Ok::<(), tracing_cuda::Error>(())
/// ```
#[derive(Default)]
pub struct Event {
    options: EventOptions,
    created: OnceLock<(RawEvent, Device)>,
    recorded: OnceLock<()>,
    /// The event has timing, and its last record went into a graph capture, which a query would ruin.
    is_captured: AtomicBool,
}

/// How to make an [`Event`]. Everything is off by default.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct EventOptions {
    timing: bool,
    blocking: bool,
    interprocess: bool,
}

/// Names an event to another process. It converts to and from its 64 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IpcHandle([u8; 64]);

impl From<[u8; 64]> for IpcHandle {
    fn from(bytes: [u8; 64]) -> Self {
        Self(bytes)
    }
}

impl From<IpcHandle> for [u8; 64] {
    fn from(handle: IpcHandle) -> Self {
        handle.0
    }
}

impl EventOptions {
    /// Allows [`Event::elapsed_time`].
    pub fn timing(self, timing: bool) -> Self {
        Self { timing, ..self }
    }

    /// Makes [`Event::synchronize`] sleep instead of spin.
    pub fn blocking(self, blocking: bool) -> Self {
        Self { blocking, ..self }
    }

    /// Allows [`Event::ipc_handle`]. It excludes timing.
    pub fn interprocess(self, interprocess: bool) -> Self {
        Self { interprocess, ..self }
    }

    /// The event. This makes no CUDA call.
    pub fn build(self) -> Event {
        Event { options: self, ..Event::default() }
    }

    /// As `CUevent_flags`.
    fn flags(self) -> Result<u32> {
        if self.interprocess && self.timing {
            return Err(Error::invalid_input("an interprocess event cannot have timing"));
        }
        Ok(u32::from(self.blocking) | u32::from(!self.timing) << 1 | u32::from(self.interprocess) << 2)
    }
}

impl Event {
    /// An event without timing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts an event with timing, blocking or use across processes.
    pub fn options() -> EventOptions {
        EventOptions::default()
    }

    /// Opens another process's event on `device`, where this process must already have a context.
    ///
    /// # Safety
    /// The other process must keep its event for as long as this one is used, or CUDA's behaviour is undefined.
    /// If this thread's current context is not a primary one, that must outlive the event too.
    pub unsafe fn from_ipc_handle(device: Device, handle: IpcHandle) -> Result<Self> {
        let raw = device.with_context(|context| RawEvent::open(context, RawIpcHandle(handle.0)))?;
        let event = Self::options().interprocess(true).build();
        event.created.get_or_init(|| (raw, device));
        Ok(event)
    }

    /// Marks the end of the work now on the [current stream](Stream::current).
    pub fn record(&self) -> Result<()> {
        self.record_on(&Stream::current())
    }

    /// Marks the end of the work now on `stream`. Recording again moves the mark, on the same device only.
    pub fn record_on(&self, stream: &Stream) -> Result<()> {
        // SAFETY: `stream` is a live stream, and the event's context is held.
        let record = |event| stream.call(|| unsafe { driver::event_record(event, stream.raw) });
        self.create_for(stream)?.call(record)?;
        self.is_captured.store(self.options.timing && stream.is_capturing() == Ok(true), Relaxed);
        self.recorded.get_or_init(|| ());
        Ok(())
    }

    /// Holds back later work on the [current stream](Stream::current) until this event completes.
    /// [`Stream::wait_event`] does so for any stream, of any device.
    pub fn wait(&self) -> Result<()> {
        Stream::current().wait_event(self)
    }

    /// Whether the marked work has finished. True if nothing is marked.
    pub fn query(&self) -> Result<bool> {
        Ok(self.created().map_or(Ok(true), RawEvent::is_finished)?)
    }

    /// Blocks until the marked work has finished.
    pub fn synchronize(&self) -> Result<()> {
        let Some(event) = self.created() else { return Ok(()) };
        note_barrier();
        // SAFETY: `event` owns its handle.
        Ok(event.call(|event| unsafe { driver::event_synchronize(event) })?)
    }

    /// Milliseconds from this event to `end`. It never waits.
    ///
    /// # Errors
    /// Unless both events have timing, were recorded on one device outside a graph capture, and have completed.
    pub fn elapsed_time(&self, end: &Self) -> Result<f32> {
        let refuse = |why| Error::invalid_input(format!("no elapsed time: both events must {why}"));
        if !(self.options.timing && end.options.timing) {
            return Err(refuse("have timing"));
        }
        if self.device().zip(end.device()).is_some_and(|(start, end)| start != end) {
            return Err(refuse("be on one device"));
        }
        if self.is_captured.load(Relaxed) || end.is_captured.load(Relaxed) {
            return Err(refuse("be recorded outside a graph capture"));
        }
        let [Some(start), Some(end)] = [self, end].map(|event| event.recorded.get().and(event.created()))
        else {
            return Err(refuse("be recorded"));
        };
        end.ms_since(start)?.ok_or_else(|| refuse("have completed"))
    }

    /// What [`from_ipc_handle`](Self::from_ipc_handle) opens. It creates the event on the current device if need be.
    pub fn ipc_handle(&self) -> Result<IpcHandle> {
        if !self.options.interprocess {
            return Err(Error::invalid_input("only an interprocess event has an IPC handle"));
        }
        let (event, _) = self.create(|flags| {
            let device = Device::current()?;
            Ok((
                device.with_context(|context| RawEvent::new(context.require_primary()?, None, flags))?,
                device,
            ))
        })?;
        let mut handle = RawIpcHandle([0; 64]);
        // SAFETY: `event` owns its handle.
        event.call(|event| unsafe { driver::ipc_get(&mut handle, event) })?;
        Ok(IpcHandle(handle.0))
    }

    /// The event's device, once it has been created.
    pub fn device(&self) -> Option<Device> {
        self.created.get().map(|(_, device)| *device)
    }

    /// The `CUevent`, once it has been created.
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.created().map(|event| event.address().as_ptr())
    }

    fn created(&self) -> Option<&RawEvent> {
        self.created.get().map(|(event, _)| event)
    }

    pub(crate) fn create_for(&self, stream: &Stream) -> Result<&RawEvent> {
        let device = stream.device()?;
        let create = |flags| {
            let context = stream.context_id()?;
            let _guard = stream.hold(&context)?;
            Ok((RawEvent::new(context, stream.cudarc_context(), flags)?, device))
        };
        match self.create(create)? {
            (raw, home) if *home == device => Ok(raw),
            (_, home) => {
                Err(Error::invalid_input(format!("an event of {home} cannot be recorded on {device}")))
            }
        }
    }

    fn create(&self, create: impl FnOnce(u32) -> Result<(RawEvent, Device)>) -> Result<&(RawEvent, Device)> {
        if let Some(created) = self.created.get() {
            return Ok(created);
        }
        let created = create(self.options.flags()?)?;
        Ok(self.created.get_or_init(|| created))
    }
}

impl Stream {
    /// Records a new default event. [`Event::record_on`] records one that you already have.
    pub fn record_event(&self) -> Result<Event> {
        let event = Event::new();
        event.record_on(self)?;
        Ok(event)
    }

    /// Holds back later work on this stream until `event` completes, without blocking the host.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        let Some(event) = event.created() else { return Ok(()) };
        note_barrier();
        // SAFETY: `self` is a live stream, and the event's context is held.
        Ok(event.call(|event| self.call(|| unsafe { driver::stream_wait_event(self.raw, event, 0) }))?)
    }

    /// Holds back later work on this stream until the work now on `other` completes.
    pub fn wait_stream(&self, other: &Self) -> Result<()> {
        self.wait_event(&other.record_event()?)
    }
}

/// PyTorch's text.
impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.created() {
            Some(event) => write!(f, "<torch.cuda.Event {:#x}>", event.address().0),
            None => f.write_str("<torch.cuda.Event uninitialized>"),
        }
    }
}
