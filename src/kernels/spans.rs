//! The spans that are open, on this thread and on others, as CUPTI's callbacks need them.
//!
//! There is no second stack: the innermost path is the one that each thread shows the worker at every boundary.

use std::cell::RefCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex, Weak};

use super::launch::{LaunchOwner, OwnerEntry};
use super::steps::{HostTime, PieceCounter, WindowPiece, WindowSignal};
use super::timed_on::{StreamChanges, StreamIds};
use crate::cuda::{self, Binding, Context, Stream};
use crate::model::{EntryId, Site, lock};
use crate::shared::{ObservedBoundary, OpenEntry, PathId, PathKey, Placement, Shared, SharedThread};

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
    noted: Option<(u32, LaunchOwner)>,
    streams: StreamChanges,
    pieces: PieceCounter,
    host_times: Arc<Mutex<Vec<HostTime>>>,
}

/// The host times that one thread has yet to hand to the worker, with its id.
type ThreadHostTimes = (u64, Arc<Mutex<Vec<HostTime>>>);

thread_local!(static OWN: RefCell<Vec<ThreadView>> = const { RefCell::new(Vec::new()) });

pub(super) struct OpenSpans {
    shared: Arc<Shared>,
    /// Each with the handle of the stream that it has bound, or zero.
    threads: Mutex<Vec<(Weak<SharedThread>, Arc<AtomicUsize>)>>,
    /// Set if kernel time is sampled.
    host_times: Option<Mutex<Vec<ThreadHostTimes>>>,
    pub(super) window: WindowSignal,
}

impl OpenSpans {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let is_sampled = shared.settings.kernels.as_ref().is_some_and(|options| options.sampled);
        Self {
            shared,
            threads: Mutex::default(),
            host_times: is_sampled.then(Mutex::default),
            window: WindowSignal::default(),
        }
    }

    fn with_own<T>(&self, work: impl FnOnce(&mut ThreadView) -> Option<T>) -> Option<T> {
        let is_ours = |own: &&mut ThreadView| own.layer.as_ptr() == Arc::as_ptr(&self.shared);
        OWN.try_with(|all| work(all.try_borrow_mut().ok()?.iter_mut().find(is_ours)?)).ok()?
    }

    /// Call on the thread itself, before its first entry.
    pub(super) fn add_thread(&self, thread: &Arc<SharedThread>) {
        let host_times = Arc::default();
        if let Some(all) = &self.host_times {
            lock(all).push((thread.thread.id, Arc::clone(&host_times)));
        }
        let _ = OWN.try_with(|all| {
            let mut all = all.borrow_mut();
            all.retain(|own| own.layer.strong_count() > 0);
            all.push(ThreadView {
                layer: Arc::downgrade(&self.shared),
                thread: Arc::clone(thread),
                noted: None,
                streams: StreamChanges::default(),
                pieces: PieceCounter::default(),
                host_times,
            });
        });
        let mut threads = lock(&self.threads);
        if threads.len() == threads.capacity() {
            threads.retain(|(thread, _)| thread.strong_count() > 0);
        }
        threads.push((Arc::downgrade(thread), cuda::shown_handle()));
    }

    /// Notes the streams of a timed entry. `ask` gives their ids in the attachment with this number.
    pub(super) fn note_streams(
        &self,
        entry: EntryId,
        attachment: u64,
        ask: impl FnOnce() -> Option<StreamIds>,
    ) {
        let question = (attachment, Binding::current(), Context::current().ok());
        // Asking can lead to a callback, which needs this thread's cell.
        if self.with_own(|own| Some(own.streams.has_answered(&question))) == Some(false) {
            let ids = ask();
            self.with_own(|own| {
                own.streams.note(entry, question, ids);
                Some(())
            });
        }
    }

    /// Says which entry the innermost span is, after a boundary that took the layer's general path.
    pub(super) fn note_innermost(&self, open: &OpenEntry) {
        self.with_own(|own| {
            let owner = LaunchOwner {
                path: open.path,
                thread: own.thread.thread.id,
                entry: open.id.map_or(OwnerEntry::Counted, OwnerEntry::Known),
                timed_on: if open.is_timed { open.id.and_then(|id| own.streams.of(id)) } else { None },
            };
            own.noted.replace((own.thread.position().boundaries, owner))
        });
    }

    pub(super) fn innermost(&self) -> Option<LaunchOwner> {
        self.with_own(|own| {
            let (position, thread) = (own.thread.position(), own.thread.thread.id);
            match own.noted {
                Some((boundaries, owner)) if boundaries == position.boundaries => Some(owner),
                _ => Some(LaunchOwner {
                    path: position.path?,
                    thread,
                    entry: OwnerEntry::Counted,
                    timed_on: None,
                }),
            }
        })
    }

    /// Follows steps for sampled kernel time. Gives the piece that has ended, and whether every boundary is wanted.
    #[inline]
    pub(super) fn count_piece(&self, boundary: &ObservedBoundary<'_>) -> Option<(Option<WindowPiece>, bool)> {
        self.host_times.as_ref()?;
        self.with_own(|own| {
            let (passed, thread) = ((&boundary.entry, boundary.is_enter), own.thread.thread.id);
            let piece = own.pieces.on_boundary(passed, self.window.get(), thread, &own.host_times);
            Some((piece, own.pieces.is_counting()))
        })
    }

    /// The host times of steps with no stream since the last call, each with its thread's id.
    pub(super) fn take_host_times(&self) -> Vec<(u64, HostTime)> {
        let (Some(all), mut taken) = (&self.host_times, Vec::new()) else { return Vec::new() };
        lock(all).retain(|(thread, times)| {
            let is_alive = Arc::strong_count(times) > 1;
            taken.extend(lock(times).drain(..).map(|time| (*thread, time)));
            is_alive
        });
        taken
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

    /// The path of a span that a graph captured, inside `parent`. It is `parent` if this layer never saw the span.
    pub(super) fn path_inside(&self, parent: Option<PathId>, site: &Site) -> Option<PathId> {
        let Shared { sites, paths, .. } = &*self.shared;
        let Some(site) = sites.ids().find(|&id| *sites.get(id).site == *site) else { return parent };
        let place = parent.map_or(Placement::Unbound, |parent| paths.get(parent).key.place);
        Some(paths.find(sites, PathKey { parent, site, place }).id)
    }

    /// The path of the outermost span around `path`, which is `path` itself if it has no parent.
    pub(super) fn outermost(&self, mut path: PathId) -> PathId {
        while let Some(parent) = self.shared.paths.get(path).key.parent {
            path = parent;
        }
        path
    }
}
