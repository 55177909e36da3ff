//! Call paths, such as `decode/block/linear`, each stored once for all threads. A chain of names has one for each device.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::sites::{SiteId, Sites};
use crate::model::{CallPath, Identity, OTHER, PathData, lock};
use crate::sampling::Key;
use crate::settings::Settings;

/// Further paths lose their ancestors.
const MAX_PATHS: usize = 64 * 1024;

pub(crate) type PathId = Key;

/// Where an entry runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Placement {
    Unbound,
    /// The device is not known until the thread has a context.
    Bound(Option<&'static Identity>),
}

impl Placement {
    pub(crate) fn is_bound(self) -> bool {
        !matches!(self, Self::Unbound)
    }

    #[inline]
    pub(crate) fn number(self) -> u16 {
        match self {
            Self::Unbound => 0,
            Self::Bound(None) => 1,
            Self::Bound(Some(identity)) => 2 + identity.device.index() as u16,
        }
    }
}

/// What tells a path from all others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PathKey {
    pub(crate) parent: Option<PathId>,
    pub(crate) site: SiteId,
    pub(crate) place: Placement,
}

pub(crate) struct Path {
    pub(crate) id: PathId,
    pub(crate) key: PathKey,
    /// The path as sinks see it.
    pub(crate) public: CallPath,
    pub(crate) name: &'static str,
    /// A dense number that is the same for all paths with this name and device, since they share a histogram.
    pub(crate) name_id: u32,
    pub(crate) is_named_step: bool,
    pub(crate) has_fields: bool,
    pub(crate) has_work: bool,
    /// How many of the builder's attributes the span declares as fields.
    pub(crate) attributes: usize,
}

#[derive(Default)]
struct PathTable {
    paths: Vec<Arc<Path>>,
    ids: HashMap<PathKey, PathId>,
    names: HashMap<(&'static str, u16), u32>,
}

pub(crate) struct Paths {
    table: Mutex<PathTable>,
    settings: Arc<Settings>,
    pub(crate) is_full: AtomicBool,
}

impl Paths {
    /// The first path stands for the time outside any span.
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        let paths = Self { table: Mutex::default(), settings, is_full: false.into() };
        let outside = PathKey { parent: None, site: SiteId::HIDDEN, place: Placement::Unbound };
        paths.insert(&mut lock(&paths.table), outside, None, Arc::default());
        paths
    }

    pub(crate) fn get(&self, id: PathId) -> Arc<Path> {
        Arc::clone(&lock(&self.table).paths[id as usize])
    }

    /// The paths from `first` on.
    pub(crate) fn since(&self, first: usize) -> Vec<Arc<Path>> {
        lock(&self.table).paths[first..].to_vec()
    }

    /// The path with this key. It is made if it is new.
    #[cold]
    pub(crate) fn find(&self, sites: &Sites, mut key: PathKey) -> Arc<Path> {
        let callsite = sites.get(key.site);
        let mut table = lock(&self.table);
        if table.paths.len() >= MAX_PATHS && !table.ids.contains_key(&key) {
            self.is_full.store(true, Relaxed);
            key.parent = None;
        }
        match table.ids.get(&key) {
            Some(&id) => Arc::clone(&table.paths[id as usize]),
            None => self.insert(&mut table, key, callsite.metadata, callsite.site),
        }
    }

    fn insert(
        &self,
        table: &mut PathTable,
        key: PathKey,
        metadata: Option<&'static tracing::Metadata<'static>>,
        site: Arc<crate::model::Site>,
    ) -> Arc<Path> {
        let name = metadata.map_or(OTHER, |metadata| metadata.name());
        let has = |field: &&String| {
            metadata.is_some_and(|metadata| metadata.fields().field(field.as_str()).is_some())
        };
        let device = if let Placement::Bound(device) = key.place { device } else { None };
        let parent = key.parent.map(|parent| table.paths[parent as usize].public.clone());
        let (id, new_name_id) = (table.paths.len() as PathId, table.names.len() as u32);
        let path = Arc::new(Path {
            id,
            key,
            public: CallPath(Arc::new(PathData { id, parent, site, device })),
            name,
            name_id: *table.names.entry((name, key.place.number())).or_insert(new_name_id),
            is_named_step: self.settings.steps.iter().any(|step| step == name),
            has_fields: metadata.is_some_and(|metadata| !metadata.fields().is_empty()),
            has_work: self.settings.work_field.iter().any(|field| has(&field)),
            attributes: self.settings.attributes.iter().filter(has).count(),
        });
        table.ids.insert(key, id);
        table.paths.push(Arc::clone(&path));
        path
    }
}
