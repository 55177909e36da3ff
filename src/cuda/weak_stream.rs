//! How the worker reaches the program's cudarc streams and contexts without keeping them alive.

use std::sync::{Arc, Weak};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};

use super::context_id::{ContextGuard, ContextId};
use super::driver::{DriverError, DriverResult};
use super::raw_event::RawEvent;
use super::stream::{Stream, StreamLocation};

/// Far longer than cudarc takes from dropping its last `Arc` to telling the driver.
const RELEASE_TIME: Duration = Duration::from_millis(5);
/// Far longer than an idle stream takes to reach an event.
const IDLE_STREAM_TIME: Duration = Duration::from_millis(2);

/// A cudarc stream and its context.
#[derive(Clone, Debug)]
pub(crate) struct WeakStream {
    stream: Weak<CudaStream>,
    context: Weak<CudaContext>,
}

impl WeakStream {
    /// `None` unless the stream came from cudarc.
    pub(crate) fn of(stream: &Stream) -> Option<Self> {
        let stream = stream.cudarc()?;
        Some(Self { stream: Arc::downgrade(stream), context: Arc::downgrade(stream.context()) })
    }

    /// Whether the stream is known to have unfinished work. Call it in relaxed capture mode.
    pub(crate) fn is_busy(&self) -> bool {
        // A default stream's handle means another stream on this thread, or would make other streams wait.
        let stream = self.stream.upgrade().map(Stream::from);
        stream.is_some_and(|stream| !stream.is_default() && has_unfinished_work(&stream) == Ok(true))
    }
}

/// Whether the program has work on a bound stream, given the stream if it came from cudarc. `None` if it cannot be asked.
///
/// Another thread's per-thread stream has no handle, so the legacy stream is asked in its place: that is busy while any
/// blocking stream is. Call this in relaxed capture mode, and seldom, since a query ruins a capture that begins just after
/// the check for one.
pub(crate) fn query_bound_stream(
    weak: Option<&WeakStream>,
    location: &StreamLocation,
    _: &ContextGuard,
) -> Option<bool> {
    let stream = match location.is_default {
        true => Stream::legacy().pinned_to(location),
        false => Stream::from(weak?.stream.upgrade()?),
    };
    Some(stream.is_capturing().ok()? || !stream.query().ok()?)
}

/// Asks through an event, because a query of the stream would ruin a capture that had only just begun.
fn has_unfinished_work(stream: &Stream) -> DriverResult<bool> {
    const CU_EVENT_DISABLE_TIMING: u32 = 2;
    if stream.is_capturing()? {
        return Ok(false);
    }
    let event = RawEvent::new(stream.context_id()?, stream.cudarc_context(), CU_EVENT_DISABLE_TIMING)?;
    if !event.call(|event| stream.record_outside_capture(event))? || event.is_finished()? {
        return Ok(false);
    }
    std::thread::sleep(IDLE_STREAM_TIME);
    Ok(!event.is_finished()?)
}

/// The cudarc values that own one context. A primary context can have several.
#[derive(Default)]
pub(crate) struct ContextOwners(Vec<Weak<CudaContext>>);

impl ContextOwners {
    pub(crate) fn add(&mut self, stream: &WeakStream) {
        self.0.retain(|owner| owner.strong_count() > 0 && !owner.ptr_eq(&stream.context));
        self.0.push(stream.context.clone());
    }

    /// Whether [`Self::hold`] is safe at any time, and not only while the program has promised to keep the context.
    pub(crate) fn can_hold(&self, context: ContextId) -> bool {
        context.is_primary || !self.0.is_empty()
    }

    /// Keeps the context alive, or fails if it has ended. This may sleep, so only the worker calls it.
    pub(crate) fn hold(&mut self, context: ContextId) -> DriverResult<ContextGuard<'static>> {
        if let Some(owner) = self.0.iter().find_map(Weak::upgrade) {
            return context.hold_through(owner);
        }
        if !self.0.is_empty() {
            if !context.is_primary {
                return Err(DriverError::DESTROYED);
            }
            // Another library may keep the primary context alive. But the last owner may also be releasing it at this
            // moment, and a reference taken just after that would create a new context.
            self.0.clear();
            std::thread::sleep(RELEASE_TIME);
        }
        context.hold()
    }
}
