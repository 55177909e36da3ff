//! What this module needs to know of the spans that are open, on this thread and on others.

use std::cell::RefCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, RwLock, Weak};

use foldhash::HashMap;
use tracing::{Metadata, span};

use crate::cuda::process::thread_id;
use crate::model::{EntryId, Site};
use crate::shared::lock;
use crate::text::bounded;

pub(crate) type PathId = u32;

pub(crate) struct Entered {
    pub(crate) metadata: &'static Metadata<'static>,
    pub(crate) id: Option<EntryId>,
    pub(crate) is_timed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenSpan {
    pub(crate) path: PathId,
    pub(crate) entry: Option<EntryId>,
    pub(crate) is_timed: bool,
}

/// A span's name, and where it is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Named {
    pub(crate) name: &'static str,
    pub(crate) site: Arc<Site>,
}

#[derive(Default)]
struct Stack {
    frames: Vec<(usize, span::Id, OpenSpan)>,
    /// One more than the innermost path, or zero.
    shown: Option<Arc<AtomicU32>>,
}

thread_local!(static STACK: RefCell<Stack> = RefCell::default());

#[derive(Default)]
struct Paths {
    ids: HashMap<(Option<PathId>, usize), PathId>,
    all: Vec<(Named, std::sync::atomic::AtomicU64)>,
}

#[derive(Default)]
pub(crate) struct Spans {
    paths: RwLock<Paths>,
    threads: Mutex<Vec<(u64, Weak<AtomicU32>)>>,
}

impl Spans {
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn with_stack<T>(&self, work: impl FnOnce(&mut Stack) -> Option<T>) -> Option<T> {
        STACK.try_with(|stack| work(&mut *stack.try_borrow_mut().ok()?)).ok()?
    }

    fn path(&self, parent: Option<PathId>, metadata: &'static Metadata<'static>) -> (PathId, bool) {
        let key = (parent, std::ptr::from_ref(metadata).addr());
        let paths = self.paths.read().unwrap();
        if let Some(&path) = paths.ids.get(&key) {
            paths.all[path as usize].1.fetch_add(1, Relaxed);
            return (path, false);
        }
        drop(paths);
        let mut paths = self.paths.write().unwrap();
        let site = Site {
            name: bounded(metadata.name()),
            target: bounded(metadata.target()),
            file: metadata.file().map(bounded),
            line: metadata.line(),
        };
        paths.all.push((Named { name: metadata.name(), site: site.into() }, 1.into()));
        let path = paths.all.len() as PathId - 1;
        paths.ids.insert(key, path);
        (path, true)
    }

    /// Gives the span, and whether it is outermost or on a new path.
    pub(super) fn enter(&self, span: &span::Id, entered: &Entered) -> Option<(OpenSpan, bool, bool)> {
        let parent = self.innermost().map(|open| open.path);
        let (path, is_new) = self.path(parent, entered.metadata);
        let open = OpenSpan { path, entry: entered.id, is_timed: entered.is_timed };
        self.with_stack(|stack| {
            stack.frames.push((self.id(), span.clone(), open));
            let shown = stack.shown.get_or_insert_with(|| {
                let shown = Arc::default();
                lock(&self.threads).push((thread_id(), Arc::downgrade(&shown)));
                shown
            });
            shown.store(path + 1, Relaxed);
            Some((open, parent.is_none(), is_new))
        })
    }

    pub(super) fn exit(&self, span: &span::Id) -> Option<PathId> {
        self.with_stack(|stack| {
            let position = stack.frames.iter().rposition(|frame| frame.0 == self.id() && frame.1 == *span)?;
            let (.., open) = stack.frames.remove(position);
            stack.shown.as_ref()?.store(stack.frames.last().map_or(0, |frame| frame.2.path + 1), Relaxed);
            Some(open.path)
        })
    }

    pub(super) fn take_calls(&self) -> Vec<(PathId, u64)> {
        let paths = self.paths.read().unwrap();
        (0..).zip(&paths.all).map(|(id, path)| (id, path.1.swap(0, Relaxed))).filter(|it| it.1 > 0).collect()
    }

    pub(super) fn innermost(&self) -> Option<OpenSpan> {
        self.with_stack(|stack| Some(stack.frames.iter().rfind(|frame| frame.0 == self.id())?.2))
    }

    /// The id of the one thread that has a span open, and its innermost path. `None` if several have.
    pub(super) fn only_open(&self) -> Option<(u64, PathId)> {
        let threads = lock(&self.threads);
        let mut open = threads
            .iter()
            .filter_map(|(id, shown)| Some((*id, shown.upgrade()?.load(Relaxed).checked_sub(1)?)));
        open.next().filter(|_| open.next().is_none())
    }

    pub(super) fn named(&self, path: PathId) -> Named {
        self.paths.read().unwrap().all[path as usize].0.clone()
    }
}
