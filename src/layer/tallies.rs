//! Counts every entry on a bound thread, whether or not it is timed and however far behind the worker is.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::HashMap;
use tracing::Metadata;

use crate::cuda::Identity;
use crate::link::{Shared, Tally, ThreadLink, lock, value_key};
use crate::profile::Fields;

/// A full table starts again, so that a field with endless values cannot crowd out the series that follow it.
const MAX_TALLIES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    site: usize,
    device: usize,
    values: u64,
}

#[derive(Default)]
pub(super) struct Tallies {
    table: HashMap<Key, Arc<Tally>>,
    catch_all: Option<Arc<Tally>>,
}

impl Tallies {
    #[inline]
    pub(super) fn count(
        &mut self,
        metadata: &'static Metadata<'static>,
        device: Option<&'static Identity>,
        fields: &Fields,
        shared: &Shared,
        link: &ThreadLink,
    ) {
        let key = Key {
            site: std::ptr::from_ref(metadata).addr(),
            device: device.map_or(0, |device| std::ptr::from_ref(device).addr()),
            values: hash_values(&shared.settings.attributes, fields),
        };
        match self.table.get(&key) {
            Some(tally) => tally.calls.add(1),
            None => {
                let tally =
                    Tally { metadata: Some(metadata), device, fields: fields.clone(), ..Tally::default() };
                self.insert(key, tally, shared, link).calls.add(1);
            }
        }
    }

    #[cold]
    fn insert(&mut self, key: Key, tally: Tally, shared: &Shared, link: &ThreadLink) -> &Tally {
        if self.table.len() == MAX_TALLIES {
            self.table.clear();
            shared.wake_worker();
        }
        let unseen = &mut lock(&link.inbox).tallies;
        let is_full = unseen.len() >= 4 * MAX_TALLIES;
        let mut announce = |tally| {
            let tally = Arc::new(tally);
            unseen.push(Arc::clone(&tally));
            tally
        };
        if is_full {
            self.catch_all.get_or_insert_with(|| announce(Tally::default()))
        } else {
            self.table.entry(key).or_insert_with(|| announce(tally))
        }
    }
}

#[inline]
fn hash_values(attributes: &[String], fields: &Fields) -> u64 {
    if attributes.is_empty() {
        return 0;
    }
    let mut hasher = foldhash::quality::FixedState::default().build_hasher();
    for name in attributes {
        fields.get(name).map(value_key).hash(&mut hasher);
    }
    hasher.finish()
}
