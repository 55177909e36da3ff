//! Finds the stream that a thread is launching on, and keeps it alive while entries are open on it.

use std::num::NonZeroU16;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::thread_stream::{EventFailure, ThreadStream};
use crate::clock::SECOND;
use crate::cuda::{self, Binding, Context, ContextId, DriverError, Stream, WeakStream};
use crate::model::Untimed;
use crate::shared::{Shared, SharedStream, SharedThread, lock};

/// Beyond this, the idle stream that was bound longest ago is closed.
const MAX_STREAMS: usize = 64;

/// One more than a stream's place in its thread's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StreamId(NonZeroU16);

/// The last answer of [`Streams::current`], and what it depends on.
#[derive(Clone, Copy)]
struct CachedStream {
    binding: Option<Binding>,
    /// Set if the answer holds only while this context is current.
    context: Option<Context>,
    expires_at: u64,
    stream: Result<StreamId, Untimed>,
}

impl CachedStream {
    #[inline(always)]
    fn holds_for(&self, binding: Option<Binding>) -> bool {
        self.binding == binding && self.context.is_none_or(|context| Context::current() == Ok(context))
    }
}

pub(super) struct Streams {
    all: Vec<ThreadStream>,
    cached: Option<CachedStream>,
    binds: u64,
    shared: Arc<Shared>,
    thread: Arc<SharedThread>,
}

impl Streams {
    pub(super) fn new(shared: Arc<Shared>, thread: Arc<SharedThread>) -> Self {
        Self { shared, thread, all: Vec::new(), binds: 0, cached: None }
    }

    /// The stream that is bound, or the default one. It is held until [`Self::release`]. `about_now` may be old, and
    /// `is_in_use` says whether a stream has an open entry.
    #[inline(always)]
    pub(super) fn current(
        &mut self,
        binding: Option<Binding>,
        about_now: u64,
        is_in_use: impl Fn(StreamId) -> bool,
    ) -> Result<StreamId, Untimed> {
        // An inner entry finds out at its event, if it gets one, whether the context is still alive.
        if let Some(cached @ CachedStream { stream: Ok(id), .. }) = &self.cached
            && self[*id].stream.is_some()
            && self[*id].shared().failure.get().is_none()
            && cached.holds_for(binding)
        {
            return Ok(*id);
        }
        self.take_up(binding, about_now, &is_in_use)
    }

    #[inline(never)]
    fn take_up(
        &mut self,
        binding: Option<Binding>,
        about_now: u64,
        is_in_use: &dyn Fn(StreamId) -> bool,
    ) -> Result<StreamId, Untimed> {
        if binding.is_none() && self.shared.settings.default_stream.is_none() {
            return Err(Untimed::Unbound);
        }
        let id = self.hold(binding, about_now)?;
        let (own, is_in_use) = (&self[id], is_in_use(id));
        if own.shared().failure.get().is_none() {
            let asked = own.stream.as_ref().filter(|_| !is_in_use);
            let Some(Err(error)) = asked.map(|it| it.check(&own.shared().location.context)) else {
                return Ok(id);
            };
            self.fail_in(id, error.into());
        }
        // The stream's context is dead, and another may have taken its handle.
        self.cached = None;
        if !is_in_use {
            self.release(id);
        }
        self.hold(binding, about_now)
    }

    #[inline]
    fn hold(&mut self, binding: Option<Binding>, about_now: u64) -> Result<StreamId, Untimed> {
        let id = match self.cached {
            Some(found) if about_now < found.expires_at && found.holds_for(binding) => found.stream?,
            _ => self.find(binding, about_now)?,
        };
        if self[id].stream.is_none() {
            self[id].stream = Some(self.bound()?.pinned_to(&self[id].shared().location));
        }
        Ok(id)
    }

    /// Call when the stream has no open entry left, so that the layer does not keep it alive.
    #[inline(never)]
    pub(super) fn release(&mut self, id: StreamId) {
        self[id].stream = None;
        if self[id].is_oversized() && self.shared.recordings.running().is_empty() {
            let old = self[id].shared();
            let new = SharedStream::new(old.location, old.weak.clone());
            self[id] = ThreadStream::new(new, self[id].key, self.thread.thread.id);
        }
    }

    fn bound(&self) -> Result<Stream, Untimed> {
        Stream::bound().or_else(|| self.shared.settings.default_stream.clone()).ok_or(Untimed::Unbound)
    }

    #[cold]
    fn find(&mut self, binding: Option<Binding>, about_now: u64) -> Result<StreamId, Untimed> {
        let bound = self.bound()?;
        let context = match binding {
            // The default stream is only for threads that have a context.
            None => Some(Context::current().map_err(|_| Untimed::Unbound)?),
            Some(_) if bound.follows_context() => Context::current().ok(),
            Some(_) => None,
        };
        let stream = self.locate(&bound);
        let expires_at = match stream {
            Ok(_) => u64::MAX,
            // A context can be made at any moment, under the handle of a dead one too.
            Err(Untimed::Capturing | Untimed::NoContext | Untimed::ContextLost) => 0,
            Err(_) => about_now + SECOND,
        };
        self.cached = Some(CachedStream { binding, context, expires_at, stream });
        stream
    }

    fn locate(&mut self, bound: &Stream) -> Result<StreamId, Untimed> {
        let context = self.context_of(bound).map_err(|error| self.fail(error, None))?;
        let in_context = |own: &ThreadStream| own.shared().location.context == context;
        if self.all.iter().any(|own| in_context(own) && own.shared().failure.get().is_some()) {
            return Err(Untimed::ContextLost);
        }
        if bound.is_capturing().map_err(|error| self.fail(error, Some(context)))? {
            return Err(Untimed::Capturing);
        }
        // Asking for the stream's id ruins a capture that another thread has just begun, so a known stream is not asked.
        let key = bound.lasting_key();
        let index = match self.all.iter().position(|own| in_context(own) && key.is_some() && own.key == key) {
            Some(index) => index,
            None => {
                if self.is_between_captures(bound) {
                    return Err(Untimed::Capturing);
                }
                let location = bound.locate(context).map_err(|error| self.fail(error, Some(context)))?;
                let has_id = |own: &ThreadStream| own.shared().location.stream_id == location.stream_id;
                self.all.iter().position(|own| in_context(own) && has_id(own)).unwrap_or_else(|| {
                    self.open(ThreadStream::new(
                        SharedStream::new(location, WeakStream::of(bound)),
                        key,
                        self.thread.thread.id,
                    ))
                })
            }
        };
        self.binds += 1;
        self.all[index].bound_at = self.binds;
        Ok(StreamId(NonZeroU16::MIN.saturating_add(index as u16)))
    }

    /// Whether a capture that this thread has just seen is followed by another. Programs capture their graphs one after
    /// another, and a question in the short gap between two would ruin the second.
    fn is_between_captures(&self, bound: &Stream) -> bool {
        let has_seen_capture = self.cached.is_some_and(|last| last.stream == Err(Untimed::Capturing));
        has_seen_capture
            && (0..4).any(|_| {
                std::thread::sleep(Duration::from_micros(50));
                bound.is_capturing() == Ok(true)
            })
    }

    /// A primary context that is already known is quicker to check than to identify.
    fn context_of(&self, bound: &Stream) -> Result<ContextId, DriverError> {
        let handle = bound.context()?;
        let with_handle = self.all.iter().filter(|own| own.shared().location.context.handle == handle);
        match with_handle.max_by_key(|own| own.bound_at).map(|own| own.shared().location.context) {
            Some(known) if known.is_primary && known.check().is_ok() => Ok(known),
            _ => bound.context_id(),
        }
    }

    fn open(&mut self, new: ThreadStream) -> usize {
        self.shared.is_bound.store(true, Relaxed);
        let idle = self.all.iter().enumerate().filter(|(_, own)| own.stream.is_none());
        match idle.min_by_key(|(_, own)| own.bound_at) {
            Some((index, _)) if self.all.len() >= MAX_STREAMS => {
                self.all[index] = new;
                index
            }
            // Streams with open entries are bounded by the depth of the stack.
            _ => {
                self.all.push(new);
                self.all.len() - 1
            }
        }
    }

    /// Notes a driver error, and says what it means for the entry that met it.
    #[cold]
    fn fail(&mut self, error: DriverError, context: Option<ContextId>) -> Untimed {
        self.cached = None;
        if error.is_no_context() {
            return Untimed::NoContext;
        }
        lock(&self.thread.handover).error = Some(error);
        if !error.kills_context() {
            return if error.is_no_driver() { Untimed::NoDriver } else { Untimed::DriverError };
        }
        for own in self.all.iter().filter(|own| Some(own.shared().location.context) == context) {
            if own.shared().failure.set(error).is_ok() {
                self.shared.wake_worker();
            }
        }
        Untimed::ContextLost
    }

    #[cold]
    pub(super) fn fail_in(&mut self, id: StreamId, failure: EventFailure) -> Untimed {
        match failure {
            EventFailure::Untimed(reason) => reason,
            EventFailure::Driver(error) => self.fail(error, Some(self[id].shared().location.context)),
        }
    }

    /// The debug mode's wait: the one place where the layer waits for the GPU.
    #[cold]
    pub(super) fn synchronize(&mut self, id: StreamId) {
        let own = &self[id];
        let _relaxed = cuda::Relaxed::enter();
        match own.stream.as_ref().map_or(Ok(()), Stream::wait_until_idle) {
            Ok(()) => own.shared().note_finished(own.recorded()),
            Err(error) => {
                self.fail_in(id, error.into());
            }
        }
    }
}

impl Index<StreamId> for Streams {
    type Output = ThreadStream;

    #[inline]
    fn index(&self, id: StreamId) -> &ThreadStream {
        &self.all[usize::from(id.0.get()) - 1]
    }
}

impl IndexMut<StreamId> for Streams {
    #[inline]
    fn index_mut(&mut self, id: StreamId) -> &mut ThreadStream {
        &mut self.all[usize::from(id.0.get()) - 1]
    }
}
