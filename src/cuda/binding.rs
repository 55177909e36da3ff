//! Which stream each thread launches on.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Release;

use super::barriers::{barriers, note_barrier};
use super::stream::Stream;

thread_local! {
    static BOUND: RefCell<Vec<(Binding, Stream)>> = const { RefCell::new(Vec::new()) };
    // The top of `BOUND`, where the hot path can read it with one load.
    static CURRENT: Cell<Option<Binding>> = const { Cell::new(None) };
    static SHOWN: Arc<AtomicUsize> = Arc::default();
}

/// Names one call of [`Stream::bind`] on this thread. Handles are reused at once; this is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Binding(NonZeroU64);

impl Binding {
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        CURRENT.get()
    }
}

impl Stream {
    /// The stream that this thread has bound, or else the legacy one.
    pub fn current() -> Self {
        Self::bound().unwrap_or(Self::legacy())
    }

    /// Says that this thread launches on this stream until the guard is dropped. Binds nest, and make no CUDA
    /// call.
    pub fn bind(&self) -> BindGuard {
        BindGuard::new(self.clone())
    }

    pub(crate) fn bound() -> Option<Self> {
        BOUND.try_with(|bound| bound.borrow().last().map(|(_, stream)| stream.clone())).ok().flatten()
    }
}

/// Where other threads can read the handle of the stream that this one has bound, or zero.
#[cfg(feature = "cupti")]
pub(crate) fn shown_handle() -> Arc<AtomicUsize> {
    SHOWN.try_with(Arc::clone).unwrap_or_default()
}

fn note_top(bound: &[(Binding, Stream)]) {
    CURRENT.set(bound.last().map(|(binding, _)| *binding));
    let _ = SHOWN.try_with(|shown| shown.store(bound.last().map_or(0, |(_, stream)| stream.raw.0), Release));
}

/// Keeps a stream bound to this thread. Dropping it brings back the stream that was bound before.
#[derive(Debug)]
#[must_use = "the stream is unbound when this guard is dropped"]
pub struct BindGuard {
    binding: Binding,
    _this_thread: PhantomData<*const ()>,
}

impl BindGuard {
    fn new(stream: Stream) -> Self {
        note_barrier();
        let binding = Binding(NonZeroU64::MIN.saturating_add(barriers()));
        // A thread whose locals are being destroyed stays unbound.
        let _ = BOUND.try_with(|bound| {
            bound.borrow_mut().push((binding, stream));
            note_top(&bound.borrow());
        });
        Self { binding, _this_thread: PhantomData }
    }
}

impl Drop for BindGuard {
    fn drop(&mut self) {
        note_barrier();
        CURRENT.set(None);
        // The stream is dropped after the borrow ends, since destroying it runs other people's code.
        let _unbound = BOUND.try_with(|bound| {
            let mut bound = bound.borrow_mut();
            let position = bound.iter().rposition(|(binding, _)| *binding == self.binding);
            let unbound = position.map(|position| bound.remove(position));
            note_top(&bound);
            unbound
        });
    }
}
