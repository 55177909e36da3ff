//! One thread's counters, in a dense table with a row for each call path that it has entered.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;

use crate::sampling::{CursorId, OUTSIDE};
use crate::shared::{Path, PathCounts, PathId, PathKey, Placement, Shared, SharedThread, SiteId, lock};

/// Past the limit on paths, many keys lead to one row. The keys are then forgotten now and again.
const MAX_KEYS: usize = 128 * 1024;
const CACHED_CHILDREN: usize = 8;

/// A row has the same number as its path's cursor in the thread's planner.
pub(super) type RowId = CursorId;

/// The row of the time outside any span.
pub(super) const OUTSIDE_ROW: RowId = 0;

/// A callsite and the number of a placement, which together tell the children of one path apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ChildKey(u32);

impl ChildKey {
    #[inline(always)]
    fn new(site: SiteId, place: u16) -> Self {
        Self(u32::from(place) << 16 | u32::from(site.0))
    }

    #[inline(always)]
    fn with_site(self, site: SiteId) -> Self {
        Self::new(site, (self.0 >> 16) as u16)
    }

    /// Callsites are numbered in the order of their first spans, so siblings seldom have the same place.
    #[inline(always)]
    fn cache_index(self) -> usize {
        self.0 as usize % CACHED_CHILDREN
    }
}

/// Between two entries of a path, a model's own work evicts its row. So all that an entry needs is in one cache line.
#[repr(align(64))]
pub(super) struct PathRow {
    pub(super) counts: Arc<PathCounts>,
    pub(super) id: PathId,
    key: ChildKey,
    children: [RowId; CACHED_CHILDREN],
    /// The path's entries may take the counted path: they are no named steps, have no listed field, and are no loops.
    pub(super) is_plain: bool,
    /// The path's last entry stayed open for long, as a server's loop does.
    pub(super) was_loop: bool,
    /// These are copies of what the [`Path`] says.
    pub(super) is_named_step: bool,
    pub(super) has_fields: bool,
    pub(super) has_labels: bool,
    pub(super) has_work: bool,
}

impl PathRow {
    fn new(path: Arc<Path>) -> Self {
        Self {
            id: path.id,
            key: ChildKey::new(path.key.site, path.key.place.number()),
            children: [OUTSIDE_ROW; CACHED_CHILDREN],
            is_plain: false,
            was_loop: false,
            is_named_step: path.is_named_step,
            has_fields: path.has_fields,
            has_labels: path.attributes > 0,
            has_work: path.has_work,
            counts: Arc::new(PathCounts::new(path)),
        }
    }

    pub(super) fn path_key(&self) -> PathKey {
        self.counts.path.key
    }

    #[inline]
    pub(super) fn has_listed_field(&self) -> bool {
        self.has_labels || self.has_work
    }

    pub(super) fn set_loop(&mut self, was_loop: bool) {
        self.was_loop = was_loop;
        self.is_plain = !(was_loop || self.has_listed_field() || self.is_named_step || self.id == OUTSIDE);
    }
}

pub(super) struct Rows {
    rows: Vec<PathRow>,
    by_key: HashMap<(RowId, ChildKey), RowId>,
    by_path: HashMap<PathId, RowId>,
}

impl Rows {
    pub(super) fn new(shared: &Shared, thread: &SharedThread) -> Self {
        let mut rows = Self { rows: Vec::new(), by_key: HashMap::default(), by_path: HashMap::default() };
        rows.insert(shared.paths.get(OUTSIDE), thread);
        rows
    }

    /// The row of a span inside `parent` that has the parent's placement, if the parent has it in its cache.
    #[inline(always)]
    pub(super) fn cached_child(&self, parent: RowId, site: SiteId) -> Option<(RowId, &PathRow)> {
        let parent = self.rows.get(parent as usize)?;
        let key = parent.key.with_site(site);
        let id = parent.children[key.cache_index()];
        self.rows.get(id as usize).filter(|child| child.key == key).map(|child| (id, child))
    }

    /// Puts a known child of `parent` in that row's cache, and says whether it was known and missing there.
    pub(super) fn cache_child(&mut self, parent: RowId, site: SiteId) -> bool {
        let key = self[parent].key.with_site(site);
        if self.cached_child(parent, site).is_some() {
            return false;
        }
        let Some(&id) = self.by_key.get(&(parent, key)) else { return false };
        self[parent].children[key.cache_index()] = id;
        true
    }

    /// The row of a span inside `parent`, if the parent has it in its cache. `place` is the number of a placement.
    #[inline(always)]
    pub(super) fn cached(&self, parent: RowId, site: SiteId, place: u16) -> Option<RowId> {
        let key = ChildKey::new(site, place);
        Some(self[parent].children[key.cache_index()]).filter(|&id| self[id].key == key)
    }

    /// The row of a span inside `parent`. It is made if it is new.
    pub(super) fn find(
        &mut self,
        (parent, site, place): (RowId, SiteId, Placement),
        shared: &Shared,
        thread: &SharedThread,
    ) -> RowId {
        let key = ChildKey::new(site, place.number());
        let row = self.by_key.get(&(parent, key)).copied().unwrap_or_else(|| {
            if self.by_key.len() >= MAX_KEYS {
                self.by_key.clear();
            }
            let outer = (parent != OUTSIDE_ROW).then(|| self[parent].id);
            let row =
                self.insert(shared.paths.find(&shared.sites, PathKey { parent: outer, site, place }), thread);
            self.by_key.insert((parent, key), row);
            row
        });
        self[parent].children[key.cache_index()] = row;
        row
    }

    fn insert(&mut self, path: Arc<Path>, thread: &SharedThread) -> RowId {
        *self.by_path.entry(path.id).or_insert_with(|| {
            let mut row = PathRow::new(path);
            row.set_loop(false);
            lock(&thread.handover).paths.push(Arc::clone(&row.counts));
            self.rows.push(row);
            self.rows.len() as RowId - 1
        })
    }
}

impl Index<RowId> for Rows {
    type Output = PathRow;

    #[inline(always)]
    fn index(&self, id: RowId) -> &PathRow {
        &self.rows[id as usize]
    }
}

impl IndexMut<RowId> for Rows {
    #[inline(always)]
    fn index_mut(&mut self, id: RowId) -> &mut PathRow {
        &mut self.rows[id as usize]
    }
}
