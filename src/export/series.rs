//! Maps entries to a bounded set of metric series, whose labels every backend accepts.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::{HashMap, HashSet};

use crate::model::Value;

/// What stands for names and values beyond a limit.
const OTHER: &str = "(other)";
/// Later values of a field become [`OTHER`].
const MAX_VALUES: usize = 64;
/// Later series lose their fields, and beyond the second limit their name.
/// The OpenTelemetry SDK would otherwise merge them, at 2,000, into one with no attributes at all.
const MAX_SERIES_WITH_FIELDS: usize = 1200;
const MAX_NAMED_SERIES: usize = 1700;

/// The labels that tell processes apart, in Prometheus's spelling.
const IDENTITY: [&str; 6] =
    ["job", "instance", "service_name", "service_namespace", "service_instance_id", "host_name"];

pub(crate) type Labels = Vec<(String, Value)>;

/// A label's name in the characters that every version of Prometheus takes.
pub(super) fn prometheus_label(name: &str) -> String {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let is_reserved =
        name.is_empty() || name.starts_with("__") || name.starts_with(|c: char| c.is_ascii_digit());
    if is_reserved { format!("key_{name}") } else { name }
}

/// A field that would replace a process's identity is renamed, as Prometheus renames such a label when it scrapes.
fn label_of(field: &str) -> String {
    if IDENTITY.contains(&&*prometheus_label(field)) { format!("exported_{field}") } else { field.to_owned() }
}

/// Leaves out each field whose label is taken, since a backend refuses a series that has a label twice.
pub(crate) fn usable_attributes(fields: impl Iterator<Item = String>) -> Vec<String> {
    let mut taken = HashSet::from_iter(["span_name", "hw_id", "le"].map(String::from));
    fields.filter(|field| taken.insert(prometheus_label(&label_of(field)))).collect()
}

/// `T` is whatever a backend keeps for one series.
pub(super) struct SeriesTable<T> {
    attributes: Vec<Attribute>,
    /// By a 64-bit hash of the labels, so that finding a series allocates nothing.
    index: HashMap<u64, usize>,
    series: Vec<T>,
    hasher: foldhash::quality::RandomState,
}

struct Attribute {
    field: String,
    /// The hashes of the values that it may have.
    allowed: HashSet<u64>,
}

/// What one series has for an [`Attribute`].
#[derive(Hash)]
enum Shown<'a> {
    Absent,
    Value(Hashed<'a>),
    Other,
}

/// How much of its identity a series keeps.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    NameAndFields,
    Name,
    Neither,
}

impl<T> SeriesTable<T> {
    pub(super) fn new(fields: &[String]) -> Self {
        let attribute = |field: &String| Attribute { field: field.clone(), allowed: HashSet::default() };
        let attributes = fields.iter().map(attribute).collect();
        Self { attributes, index: HashMap::default(), series: Vec::new(), hasher: Default::default() }
    }

    /// `field` gives the value of a listed field.
    pub(super) fn find<'a>(
        &mut self,
        name: &str,
        device_id: Option<&str>,
        field: impl Fn(&str) -> Option<&'a Value>,
        create: impl FnOnce(Labels) -> T,
    ) -> &mut T {
        for attribute in self.attributes.iter_mut().filter(|attribute| attribute.allowed.len() < MAX_VALUES) {
            attribute
                .allowed
                .extend(field(&attribute.field).map(|value| self.hasher.hash_one(Hashed(value))));
        }
        let name_for = |detail| if detail == Detail::Neither { OTHER } else { name };
        let show = |attribute: &Attribute, detail| match field(&attribute.field).map(Hashed) {
            _ if detail != Detail::NameAndFields => Shown::Other,
            None => Shown::Absent,
            Some(value) if attribute.allowed.contains(&self.hasher.hash_one(&value)) => Shown::Value(value),
            Some(_) => Shown::Other,
        };
        let key_for = |detail| {
            let mut hasher = self.hasher.build_hasher();
            (name_for(detail), device_id).hash(&mut hasher);
            for attribute in &self.attributes {
                show(attribute, detail).hash(&mut hasher);
            }
            hasher.finish()
        };
        let (detail, key) =
            [(Detail::NameAndFields, MAX_SERIES_WITH_FIELDS), (Detail::Name, MAX_NAMED_SERIES)]
                .into_iter()
                .find_map(|(detail, limit)| {
                    let key = key_for(detail);
                    (self.series.len() < limit || self.index.contains_key(&key)).then_some((detail, key))
                })
                .unwrap_or_else(|| (Detail::Neither, key_for(Detail::Neither)));
        if let Some(&found) = self.index.get(&key) {
            return &mut self.series[found];
        }

        let text = |text: &str| Value::Text(text.into());
        let mut labels = vec![("span.name".to_owned(), text(name_for(detail)))];
        labels.extend(device_id.map(|id| ("hw.id".to_owned(), text(id))));
        for attribute in &self.attributes {
            match show(attribute, detail) {
                Shown::Absent => {}
                Shown::Value(Hashed(value)) => labels.push((label_of(&attribute.field), value.clone())),
                Shown::Other => labels.push((label_of(&attribute.field), text(OTHER))),
            }
        }
        let new = self.series.len();
        self.index.insert(key, new);
        self.series.push(create(labels));
        &mut self.series[new]
    }
}

/// Hashes a value, which cannot be `Hash` itself since it may be a float.
struct Hashed<'a>(&'a Value);

impl Hash for Hashed<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self.0).hash(state);
        match self.0 {
            Value::Bool(value) => value.hash(state),
            Value::Int(value) => value.hash(state),
            Value::Text(value) => value.hash(state),
            float => float.as_f64().map(f64::to_bits).hash(state),
        }
    }
}
