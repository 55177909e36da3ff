//! The spans that are open, on this thread and on others, as CUPTI's callbacks need them.
//!
//! There is no second stack: the innermost path is the one that each thread shows the worker at every boundary.

use std::cell::RefCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex, Weak};

use crate::cuda::{self, Stream};
use crate::model::{EntryId, Site, lock};
use crate::shared::{PathId, Shared, SharedThread};

#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenSpan {
    pub(crate) path: PathId,
    /// Set if the worker knows of the entry.
    pub(crate) entry: Option<EntryId>,
    pub(crate) is_timed: bool,
}

/// A span's name, and where it is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SpanName {
    pub(crate) name: &'static str,
    pub(crate) site: Arc<Site>,
}

/// This thread, as one layer sees it.
struct ThreadView {
    /// Holding this keeps a later layer from getting the same address.
    layer: Weak<Shared>,
    thread: Arc<SharedThread>,
    /// The innermost span, which holds only until the thread's count of boundaries moves on from this.
    noted: Option<(u32, OpenSpan)>,
}

thread_local!(static OWN: RefCell<Vec<ThreadView>> = const { RefCell::new(Vec::new()) });

pub(super) struct OpenSpans {
    shared: Arc<Shared>,
    /// Each with the handle of the stream that it has bound, or zero.
    threads: Mutex<Vec<(Weak<SharedThread>, Arc<AtomicUsize>)>>,
}

impl OpenSpans {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, threads: Mutex::default() }
    }

    fn with_own<T>(&self, work: impl FnOnce(&mut ThreadView) -> Option<T>) -> Option<T> {
        let is_ours = |own: &&mut ThreadView| own.layer.as_ptr() == Arc::as_ptr(&self.shared);
        OWN.try_with(|all| work(all.try_borrow_mut().ok()?.iter_mut().find(is_ours)?)).ok()?
    }

    /// Call on the thread itself, before its first entry.
    pub(super) fn add_thread(&self, thread: &Arc<SharedThread>) {
        let _ = OWN.try_with(|all| {
            let mut all = all.borrow_mut();
            all.retain(|own| own.layer.strong_count() > 0);
            all.push(ThreadView {
                layer: Arc::downgrade(&self.shared),
                thread: Arc::clone(thread),
                noted: None,
            });
        });
        let mut threads = lock(&self.threads);
        if threads.len() == threads.capacity() {
            threads.retain(|(thread, _)| thread.strong_count() > 0);
        }
        threads.push((Arc::downgrade(thread), cuda::shown_handle()));
    }

    /// Says which entry the innermost span is, after a boundary that took the layer's slow path.
    pub(super) fn note_innermost(&self, open: OpenSpan) {
        self.with_own(|own| own.noted.replace((own.thread.position().boundaries, open)));
    }

    pub(super) fn innermost(&self) -> Option<OpenSpan> {
        self.with_own(|own| {
            let position = own.thread.position();
            match own.noted {
                Some((boundaries, open)) if boundaries == position.boundaries => Some(open),
                _ => Some(OpenSpan { path: position.path?, entry: None, is_timed: false }),
            }
        })
    }

    /// The id of the one thread that has a span open, and its innermost path. `None` if several have.
    pub(super) fn only_open(&self) -> Option<(u64, PathId)> {
        let threads = lock(&self.threads);
        let mut open = threads
            .iter()
            .filter_map(|(thread, _)| thread.upgrade())
            .filter_map(|it| Some((it.thread.id, it.position().path?)));
        let first = open.next();
        if open.next().is_none() { first } else { None }
    }

    /// Whether another thread has a span open, and launches on `stream`: the one it has bound, or the default one.
    pub(super) fn is_open_elsewhere_on(&self, stream: &Stream) -> bool {
        let (own, handle) = (cuda::process::thread_id(), stream.as_raw() as usize);
        let is_default = self.shared.settings.default_stream.as_ref() == Some(stream);
        let open = |(thread, bound): &(Weak<SharedThread>, Arc<AtomicUsize>)| {
            Some((thread.upgrade().filter(|it| it.thread.id != own)?.position().path?, bound.load(Acquire)))
        };
        // Collected, so that CUPTI's callbacks do not wait for the lock on the paths as well.
        let others: Vec<_> = lock(&self.threads).iter().filter_map(open).collect();
        others.into_iter().any(|(path, bound)| {
            bound == handle || (bound == 0 && is_default && self.shared.paths.get(path).key.place.is_bound())
        })
    }

    pub(super) fn named(&self, path: PathId) -> SpanName {
        let path = self.shared.paths.get(path);
        SpanName { name: path.name, site: Arc::clone(&path.public.0.site) }
    }

    /// The path of the outermost span around `path`, which is `path` itself if it has no parent.
    pub(super) fn outermost(&self, mut path: PathId) -> PathId {
        while let Some(parent) = self.shared.paths.get(path).key.parent {
            path = parent;
        }
        path
    }
}
