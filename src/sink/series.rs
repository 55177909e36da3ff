//! Maps entries to a bounded set of metric series.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::{HashMap, HashSet};

use super::OTHER;
use crate::link::value_key;
use crate::profile::{Fields, Value};

/// Later values of a field become [`OTHER`].
const MAX_VALUES: usize = 64;
/// Later series lose their fields, and beyond the second limit their name.
/// The OpenTelemetry SDK would otherwise merge them, at 2,000, into one with no attributes at all.
const MAX_SERIES_WITH_FIELDS: usize = 1200;
const MAX_NAMED_SERIES: usize = 1700;

pub(crate) type Labels = Vec<(String, Value)>;

/// `T` is whatever a backend keeps for one series.
pub(super) struct SeriesTable<T> {
    /// Each listed field, with the hashes of the values that it may have.
    attributes: Vec<(String, HashSet<u64>)>,
    /// By a 64-bit hash of the labels, so that finding a series allocates nothing.
    index: HashMap<u64, usize>,
    pub(super) series: Vec<T>,
    hasher: foldhash::quality::RandomState,
}

impl<T> SeriesTable<T> {
    pub(super) fn new(attributes: &[String]) -> Self {
        let attributes = attributes.iter().map(|name| (name.clone(), HashSet::default())).collect();
        Self { attributes, index: HashMap::default(), series: Vec::new(), hasher: Default::default() }
    }

    pub(super) fn find(
        &mut self,
        name: &str,
        device_id: Option<&str>,
        fields: &Fields,
        create: impl FnOnce(Labels) -> T,
    ) -> &mut T {
        for (field, allowed) in self.attributes.iter_mut().filter(|(_, allowed)| allowed.len() < MAX_VALUES) {
            allowed.extend(fields.get(field).map(|value| self.hasher.hash_one(value_key(value))));
        }
        let choices = [
            (name, Some(fields), MAX_SERIES_WITH_FIELDS),
            (name, None, MAX_NAMED_SERIES),
            (OTHER, None, usize::MAX),
        ];
        let keyed = choices
            .into_iter()
            .map(|(name, fields, limit)| (self.key(name, device_id, fields), name, fields, limit));
        let mut usable =
            keyed.filter(|(key, .., limit)| self.series.len() < *limit || self.index.contains_key(key));
        let (key, name, fields, _) = usable.next().unwrap_or((0, OTHER, None, 0));

        if let Some(&found) = self.index.get(&key) {
            return &mut self.series[found];
        }
        let text = |text: &str| Value::Text(text.into());
        let mut labels = vec![("span.name".to_owned(), text(name))];
        labels.extend(device_id.map(|id| ("hw.id".to_owned(), text(id))));
        let values = self
            .values(fields)
            .map(|(field, value)| (field.to_owned(), value.cloned().unwrap_or(text(OTHER))));
        labels.extend(values);
        let new = self.series.len();
        self.index.insert(key, new);
        self.series.push(create(labels));
        &mut self.series[new]
    }

    /// The listed fields that are present, each with its value or `None` for [`OTHER`].
    fn values<'a>(
        &'a self,
        fields: Option<&'a Fields>,
    ) -> impl Iterator<Item = (&'a str, Option<&'a Value>)> {
        self.attributes.iter().filter_map(move |(field, allowed)| {
            let Some(fields) = fields else { return Some((field.as_str(), None)) };
            let value = fields.get(field)?;
            Some((field.as_str(), allowed.contains(&self.hasher.hash_one(value_key(value))).then_some(value)))
        })
    }

    fn key(&self, name: &str, device_id: Option<&str>, fields: Option<&Fields>) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        (name, device_id).hash(&mut hasher);
        self.values(fields).for_each(|(field, value)| (field, value.map(value_key)).hash(&mut hasher));
        hasher.finish()
    }
}
