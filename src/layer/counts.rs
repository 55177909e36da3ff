//! One thread's counts and samplers, in a dense table with a row for each call path that it has entered.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use crate::model::Fields;
use crate::sampling::Sampler;
use crate::shared::{Path, PathCounts, PathId, PathKey, Place, Shared, SharedThread, SiteId, lock};

/// Past the limit on paths, many keys lead to one row. The keys are then forgotten now and again.
const MAX_KEYS: usize = 128 * 1024;

/// The size of the cache in front of the table of keys, as a power of two.
const RECENT_BITS: u32 = 9;

pub(super) type RowId = u32;

pub(super) struct Row {
    pub(super) shared: Arc<PathCounts>,
    pub(super) path: PathId,
    pub(super) children: Parent,
    pub(super) has_fields: bool,
    /// Untimed segments that the worker has yet to be told of.
    segments: u32,
    /// Its entries need only be counted: they are short, no steps, and have no listed field.
    pub(super) is_plain: bool,
    /// Its last entry stayed open for long, as a server's loop does.
    pub(super) stays_open: bool,
    pub(super) sampler: Sampler,
}

impl Row {
    pub(super) fn path(&self) -> &Path {
        &self.shared.path
    }

    /// Takes note of what the worker has learnt of the path.
    #[inline]
    pub(super) fn refresh(&mut self) {
        let path = self.path();
        let is_short = !path.key.place.is_bound() || !path.is_long.load(Relaxed);
        self.is_plain =
            is_short && !(path.is_named_step || path.has_attributes || path.has_work || self.stays_open);
    }
}

#[derive(Default)]
pub(super) struct Counts {
    rows: Vec<Row>,
    /// By a path's key, packed.
    by_key: HashMap<u64, RowId>,
    recent: Recent,
    /// By a row and a hash of attribute values.
    by_values: HashMap<(RowId, u64), RowId>,
    by_path: HashMap<PathId, RowId>,
    /// The rows that have segments.
    counted: Vec<RowId>,
}

/// Keys and their rows, each in one of two neighbouring slots. No key is zero.
struct Recent(Box<[(u64, RowId); 1 << RECENT_BITS]>);

impl Default for Recent {
    fn default() -> Self {
        Self(Box::new([(0, 0); 1 << RECENT_BITS]))
    }
}

impl Recent {
    #[inline(always)]
    fn slot(key: u64) -> usize {
        (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - RECENT_BITS)) as usize
    }

    #[inline(always)]
    fn get(&self, key: u64) -> Option<RowId> {
        let (found, row) = self.0[Self::slot(key)];
        if found == key {
            return Some(row);
        }
        let (found, row) = self.0[Self::slot(key) ^ 1];
        (found == key).then_some(row)
    }

    fn insert(&mut self, key: u64, row: RowId) {
        let before = std::mem::replace(&mut self.0[Self::slot(key)], (key, row));
        if before.0 != 0 {
            self.0[Self::slot(key) ^ 1] = before;
        }
    }
}

/// The part of a key that all children of an entry share, if they are in its place and have no work field.
#[derive(Clone, Copy)]
pub(super) struct Parent(u64);

impl Parent {
    #[inline]
    pub(super) fn new(path: Option<PathId>, place: Place) -> Self {
        Self(path.map_or(0, |id| u64::from(id) + 1) << 40 | u64::from(place.number()) << 24)
    }

    #[inline]
    fn key(self, site: SiteId, size: u8) -> u64 {
        self.0 | u64::from(size) << 16 | u64::from(site.0)
    }

    pub(super) fn path(self) -> Option<PathId> {
        ((self.0 >> 40) as PathId).checked_sub(1)
    }
}

impl Counts {
    /// `None` if the row is not in the cache, where [`Self::find`] puts it.
    #[inline(always)]
    pub(super) fn recent_child(&self, parent: Parent, site: SiteId) -> Option<RowId> {
        self.recent.get(parent.key(site, 0))
    }

    #[inline(always)]
    pub(super) fn get(&self, id: RowId) -> Option<&Row> {
        self.rows.get(id as usize)
    }

    #[inline]
    pub(super) fn find(&mut self, key: PathKey, shared: &Shared, thread: &SharedThread) -> RowId {
        let packed = Parent::new(key.parent, key.place).key(key.site, key.size);
        self.recent.get(packed).unwrap_or_else(|| {
            let row = self.by_key.get(&packed).copied().unwrap_or_else(|| {
                let row = self.insert(shared.paths.find(&shared.sites, key, &Fields::default()), thread);
                self.by_key.insert(packed, row);
                row
            });
            self.recent.insert(packed, row);
            row
        })
    }

    /// The row for the entries of `row` that have these attribute values.
    pub(super) fn with_values(
        &mut self,
        row: RowId,
        fields: &Fields,
        shared: &Shared,
        thread: &SharedThread,
    ) -> RowId {
        let hash = shared.paths.hash_values(fields);
        if let Some(&found) = self.by_values.get(&(row, hash)) {
            return found;
        }
        let found = self.insert(shared.paths.find(&shared.sites, self[row].path().key, fields), thread);
        self.by_values.insert((row, hash), found);
        found
    }

    #[cold]
    fn insert(&mut self, path: Arc<Path>, thread: &SharedThread) -> RowId {
        if self.by_key.len() + self.by_values.len() >= MAX_KEYS {
            self.by_key.clear();
            self.by_values.clear();
        }
        *self.by_path.entry(path.id).or_insert_with(|| {
            let (id, sampler) = (path.id, *lock(&path.sampler));
            let (children, has_fields) = (Parent::new(Some(id), path.key.place), path.has_fields);
            let shared = Arc::new(PathCounts::new(path));
            lock(&thread.inbox).paths.push(Arc::clone(&shared));
            self.rows.push(Row {
                shared,
                path: id,
                children,
                has_fields,
                segments: 0,
                is_plain: false,
                stays_open: false,
                sampler,
            });
            self.counted.reserve(self.rows.len());
            self.rows.len() as RowId - 1
        })
    }

    #[inline(always)]
    pub(super) fn add_segments(&mut self, id: RowId, segments: u32) {
        let row = &mut self.rows[id as usize];
        let before = row.segments;
        row.segments = before.saturating_add(segments);
        if before == 0 {
            self.counted.push(id);
        }
    }

    /// How many rows have segments.
    pub(super) fn counted(&self) -> usize {
        self.counted.len()
    }

    /// Gives each row's segments to `take`, and starts counting anew.
    #[inline]
    pub(super) fn take_segments(&mut self, mut take: impl FnMut(&Row, u32)) {
        for id in self.counted.drain(..) {
            let row = &mut self.rows[id as usize];
            let segments = std::mem::take(&mut row.segments);
            take(row, segments);
        }
    }

    /// Leaves the samplers' states to the threads that start later.
    pub(super) fn hand_on_samplers(&self) {
        for row in &self.rows {
            *lock(&row.path().sampler) = row.sampler;
        }
    }
}

impl Index<RowId> for Counts {
    type Output = Row;

    #[inline]
    fn index(&self, id: RowId) -> &Row {
        &self.rows[id as usize]
    }
}

impl IndexMut<RowId> for Counts {
    #[inline]
    fn index_mut(&mut self, id: RowId) -> &mut Row {
        &mut self.rows[id as usize]
    }
}
