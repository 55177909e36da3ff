//! Call paths, such as `decode/block/linear`, each stored once for all threads.
//!
//! Whatever needs its own counts or means has its own path: so one chain of names has a path for each device, for each
//! size of the work field along it, and for each set of attribute values at its end.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::{SiteId, Sites, lock};
use crate::model::{Fields, Identity, OTHER, Series, Value, value_key};
use crate::sampling::{Key, Sampler};
use crate::settings::Settings;

/// Further paths lose their ancestors and their attribute values.
const MAX_PATHS: usize = 64 * 1024;
/// Further values of an attribute become [`OTHER`].
const MAX_VALUES: usize = 256;

pub(crate) type PathId = Key;

/// Where an entry runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Unbound,
    /// The device is not known until the thread has a context.
    Bound(Option<&'static Identity>),
}

impl Place {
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

/// What tells a path from all others, but for attribute values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PathKey {
    pub(crate) parent: Option<PathId>,
    pub(crate) site: SiteId,
    pub(crate) place: Place,
    /// The size of the span's work field, in factors of four.
    pub(crate) size: u8,
}

pub(crate) struct Path {
    pub(crate) id: PathId,
    pub(crate) key: PathKey,
    #[cfg(feature = "cupti")]
    pub(crate) name: &'static str,
    /// The same path with no attribute values, which can change while an entry is open.
    #[cfg(feature = "cupti")]
    pub(crate) without_values: PathId,
    pub(crate) series: Series,
    /// The same for all paths that metrics add up in one series.
    pub(crate) series_id: Key,
    pub(crate) is_named_step: bool,
    pub(crate) has_fields: bool,
    pub(crate) has_attributes: bool,
    pub(crate) has_work: bool,
    /// Its entries take so long that events at their ends cost next to nothing. It starts set, so that every path is
    /// timed early on, and the worker keeps it up to date.
    pub(crate) is_long: AtomicBool,
    /// Where the last thread to end left off, so that short-lived threads together sample like one.
    pub(crate) sampler: Mutex<Sampler>,
}

#[derive(Default)]
struct Table {
    paths: Vec<Arc<Path>>,
    ids: HashMap<(Option<PathId>, SiteId, u16, u8, u64), PathId>,
    series: HashMap<(&'static str, u16, u64), Key>,
}

pub(crate) struct Paths {
    table: Mutex<Table>,
    steps: Vec<String>,
    work_field: Option<String>,
    /// Each with the hashes of the values that it may have.
    attributes: Vec<(String, Box<[AtomicU64]>)>,
}

impl Paths {
    pub(super) fn new(settings: &Settings) -> Self {
        let no_values = || (0..MAX_VALUES).map(|_| AtomicU64::new(0)).collect();
        Self {
            table: Mutex::default(),
            steps: settings.steps.clone(),
            work_field: settings.work_field.clone(),
            attributes: settings.attributes.iter().map(|name| (name.clone(), no_values())).collect(),
        }
    }

    #[cfg(feature = "cupti")]
    pub(crate) fn get(&self, id: PathId) -> Arc<Path> {
        Arc::clone(&lock(&self.table).paths[id as usize])
    }

    /// Brings a copy of the table up to date.
    pub(crate) fn copy_new(&self, copy: &mut Vec<Arc<Path>>) {
        copy.extend_from_slice(&lock(&self.table).paths[copy.len()..]);
    }

    /// The attributes among `fields`, each with its value, or `None` for one beyond the limit.
    fn values<'a>(&'a self, fields: &'a Fields) -> impl Iterator<Item = (&'a str, Option<&'a Value>)> {
        self.attributes.iter().filter_map(|(name, allowed)| {
            let value = fields.get(name)?;
            let hash = FixedState::default().hash_one(value_key(value)) | 1;
            let admits = |slot: &AtomicU64| match slot.load(Relaxed) {
                0 => slot.compare_exchange(0, hash, Relaxed, Relaxed).err().is_none_or(|won| won == hash),
                held => held == hash,
            };
            Some((name.as_str(), allowed.iter().any(admits).then_some(value)))
        })
    }

    /// Tells sets of attribute values apart. Zero for none.
    pub(crate) fn hash_values(&self, fields: &Fields) -> u64 {
        let add = |hash, (name, value): (&str, Option<&Value>)| {
            FixedState::default().hash_one((hash, name, value.map(value_key)))
        };
        self.values(fields).fold(0, add)
    }

    /// The path with this key and the attribute values in `fields`. It is made if it is new.
    #[cold]
    pub(crate) fn find(&self, sites: &Sites, mut key: PathKey, fields: &Fields) -> Arc<Path> {
        let callsite = sites.get(key.site);
        let mut values = Fields::default();
        let lookup = |key: PathKey, hash| (key.parent, key.site, key.place.number(), key.size, hash);
        let mut hash = self.hash_values(fields);
        let mut table = lock(&self.table);
        let is_over_limit = table.paths.len() >= MAX_PATHS && !table.ids.contains_key(&lookup(key, hash));
        if is_over_limit {
            (key.parent, key.size, hash) = (None, 0, hash.min(1));
        }
        if let Some(&id) = table.ids.get(&lookup(key, hash)) {
            return Arc::clone(&table.paths[id as usize]);
        }
        for (name, value) in self.values(fields) {
            let value = value.filter(|_| !is_over_limit).cloned().unwrap_or(Value::Text(OTHER.into()));
            values.set(name.to_owned().into(), value);
        }

        let name = callsite.metadata.map_or(OTHER, |metadata| metadata.name());
        let has = |field: &String| callsite.metadata.is_some_and(|it| it.fields().field(field).is_some());
        let device = if let Place::Bound(device) = key.place { device } else { None };
        let new_series = table.series.len() as Key;
        let id = table.paths.len() as PathId;
        let path = Arc::new(Path {
            id,
            key,
            #[cfg(feature = "cupti")]
            name,
            #[cfg(feature = "cupti")]
            without_values: table.ids.get(&lookup(key, 0)).copied().unwrap_or(id),
            series: Series { site: callsite.site, device, fields: values },
            series_id: *table.series.entry((name, key.place.number(), hash)).or_insert(new_series),
            is_named_step: self.steps.iter().any(|step| step == name),
            has_fields: callsite.metadata.is_some_and(|metadata| !metadata.fields().is_empty()),
            has_attributes: self.attributes.iter().any(|(attribute, _)| has(attribute)),
            has_work: self.work_field.iter().any(has),
            is_long: true.into(),
            sampler: Mutex::default(),
        });
        table.ids.insert(lookup(key, hash), path.id);
        table.paths.push(Arc::clone(&path));
        path
    }
}
