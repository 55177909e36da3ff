//! One thread's counters, in a dense table with a row for each call path that it has entered.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;

use crate::sampling::{CursorId, OUTSIDE};
use crate::shared::{Path, PathCounts, PathId, PathKey, Placement, Shared, SharedThread, SiteId, lock};

/// Past the limit on paths, many keys lead to one row. The keys are then forgotten now and again.
const MAX_KEYS: usize = 128 * 1024;
/// The size of the cache in front of the table of keys, as a power of two.
const CACHE_BITS: u32 = 9;

/// A row has the same number as its path's cursor in the thread's planner.
pub(super) type RowId = CursorId;

/// The row of the time outside any span.
pub(super) const OUTSIDE_ROW: RowId = 0;

pub(super) struct PathRow {
    pub(super) counts: Arc<PathCounts>,
    pub(super) children: ChildKey,
    /// The path's entries may take the counted path: they are no named steps, have no listed field, and are no loops.
    pub(super) may_be_counted: bool,
    /// The path's last entry stayed open for long, as a server's loop does.
    pub(super) was_loop: bool,
}

impl PathRow {
    pub(super) fn path(&self) -> &Path {
        &self.counts.path
    }

    pub(super) fn has_listed_field(&self) -> bool {
        self.path().attributes > 0 || self.path().has_work
    }

    pub(super) fn set_loop(&mut self, was_loop: bool) {
        self.was_loop = was_loop;
        self.may_be_counted = !(was_loop || self.has_listed_field() || self.path().is_named_step);
    }
}

/// A path's id and placement, packed. With a child's callsite added, it is the key of that child's row.
#[derive(Clone, Copy)]
pub(super) struct ChildKey(u64);

impl ChildKey {
    #[inline]
    pub(super) fn new(path: PathId, place: Placement) -> Self {
        Self(u64::from(path) << 32 | u64::from(place.number()) << 16)
    }

    #[inline(always)]
    fn with(self, site: SiteId) -> u64 {
        self.0 | u64::from(site.0)
    }

    #[inline(always)]
    pub(super) fn path(self) -> PathId {
        (self.0 >> 32) as PathId
    }
}

pub(super) struct Rows {
    rows: Vec<PathRow>,
    /// Keys and their rows, each in one of two neighbouring places. No key is zero.
    cache: Box<[(u64, RowId); 1 << CACHE_BITS]>,
    by_key: HashMap<u64, RowId>,
    by_path: HashMap<PathId, RowId>,
}

#[inline(always)]
fn cache_index(key: u64) -> usize {
    (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - CACHE_BITS)) as usize
}

impl Rows {
    pub(super) fn new(shared: &Shared, thread: &SharedThread) -> Self {
        let cache = Box::new([(0, 0); 1 << CACHE_BITS]);
        let mut rows =
            Self { rows: Vec::new(), cache, by_key: HashMap::default(), by_path: HashMap::default() };
        rows.insert(shared.paths.get(OUTSIDE), thread);
        rows
    }

    #[inline(always)]
    fn cached(&self, key: u64) -> Option<RowId> {
        let (found, row) = self.cache[cache_index(key)];
        if found == key {
            return Some(row);
        }
        let (found, row) = self.cache[cache_index(key) ^ 1];
        (found == key).then_some(row)
    }

    /// `None` if the row is not in the cache, where [`Self::find`] puts it.
    #[inline(always)]
    pub(super) fn cached_child(&self, parent: ChildKey, site: SiteId) -> Option<(RowId, &PathRow)> {
        let id = self.cached(parent.with(site))?;
        Some((id, self.rows.get(id as usize)?))
    }

    /// The row of a path. It is made if it is new.
    #[inline]
    pub(super) fn find(&mut self, key: PathKey, shared: &Shared, thread: &SharedThread) -> RowId {
        let packed = ChildKey::new(key.parent.unwrap_or(OUTSIDE), key.place).with(key.site);
        self.cached(packed).unwrap_or_else(|| self.find_uncached(key, packed, shared, thread))
    }

    #[cold]
    fn find_uncached(&mut self, key: PathKey, packed: u64, shared: &Shared, thread: &SharedThread) -> RowId {
        let row = self.by_key.get(&packed).copied().unwrap_or_else(|| {
            if self.by_key.len() >= MAX_KEYS {
                self.by_key.clear();
            }
            let row = self.insert(shared.paths.find(&shared.sites, key), thread);
            self.by_key.insert(packed, row);
            row
        });
        let before = std::mem::replace(&mut self.cache[cache_index(packed)], (packed, row));
        if before.0 != 0 {
            self.cache[cache_index(packed) ^ 1] = before;
        }
        row
    }

    fn insert(&mut self, path: Arc<Path>, thread: &SharedThread) -> RowId {
        *self.by_path.entry(path.id).or_insert_with(|| {
            let children = ChildKey::new(path.id, path.key.place);
            let counts = Arc::new(PathCounts::new(path));
            lock(&thread.handover).paths.push(Arc::clone(&counts));
            let mut row = PathRow { counts, children, may_be_counted: false, was_loop: false };
            row.set_loop(false);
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
    fn index_mut(&mut self, id: RowId) -> &mut PathRow {
        &mut self.rows[id as usize]
    }
}
