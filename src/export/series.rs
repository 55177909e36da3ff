//! Maps nodes of the call tree to metric series, whose labels every backend accepts.
//!
//! A series has a span's name and not its path, so several nodes can share one. The call tree has already limited the
//! values of each field. The only limit here is on the number of series.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::{HashMap, HashSet};

use crate::model::{Node, Value};

/// What stands for names and values beyond a limit.
pub(super) const OTHER: &str = "(other)";

/// The labels that tell processes apart, in Prometheus's spelling.
const IDENTITY: [&str; 6] =
    ["job", "instance", "service_name", "service_namespace", "service_instance_id", "host_name"];

pub(crate) type SeriesLabels = Vec<(String, Value)>;

pub(super) fn text_label(name: &str, value: &str) -> (String, Value) {
    (name.to_owned(), Value::Text(value.into()))
}

/// A label's name in the characters that every version of Prometheus takes.
pub(crate) fn prometheus_label(name: &str) -> String {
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

/// What sets a series apart.
pub(super) struct SeriesKey<'a> {
    pub(super) name: &'a str,
    pub(super) device_id: Option<&'a str>,
    pub(super) fields: Vec<(&'a str, &'a Value)>,
}

impl<'a> SeriesKey<'a> {
    pub(super) fn of(node: &'a Node) -> Self {
        Self { name: node.path().name(), device_id: node.path().device_id(), fields: node.labels().collect() }
    }

    /// Leaves out a field whose label the instrument needs for itself.
    pub(super) fn without(mut self, label: &str) -> Self {
        self.fields.retain(|(field, _)| field.len() != label.len() || prometheus_label(field) != label);
        self
    }

    fn labels(&self) -> SeriesLabels {
        let mut labels = vec![text_label("span.name", self.name)];
        labels.extend(self.device_id.map(|id| text_label("hw.id", id)));
        labels.extend(self.fields.iter().map(|&(field, value)| (label_of(field), value.clone())));
        labels
    }
}

/// A bounded set of rows, one for each set of labels. `T` is whatever a backend keeps for one.
pub(super) struct SeriesTable<T> {
    rows: Vec<T>,
    /// By a 64-bit hash of the key.
    index: HashMap<u64, usize>,
    /// By the node's id, so that a node's labels are read only once.
    row_of_node: Vec<Option<usize>>,
    /// With this many rows, a new key has [`OTHER`] for the value of each field.
    max_with_fields: usize,
    /// With this many rows, a new key loses its name and its fields.
    max_named: usize,
    has_reached_limit: bool,
    hasher: foldhash::quality::RandomState,
}

impl<T> SeriesTable<T> {
    /// The table stays under `max_rows`, and keeps the last quarter of them for keys that have lost their fields.
    pub(super) fn new(max_rows: usize) -> Self {
        Self {
            rows: Vec::new(),
            index: HashMap::default(),
            row_of_node: Vec::new(),
            max_with_fields: max_rows - max_rows / 4,
            // What remains is for one nameless row on each device.
            max_named: max_rows - max_rows / 20,
            has_reached_limit: false,
            hasher: Default::default(),
        }
    }

    /// Makes keys lose their fields sooner.
    pub(super) fn with_fields_up_to(self, rows: usize) -> Self {
        Self { max_with_fields: self.max_with_fields.min(rows), ..self }
    }

    pub(super) fn has_reached_limit(&self) -> bool {
        self.has_reached_limit
    }

    pub(super) fn of_node(&mut self, node: &Node, create: impl FnOnce(SeriesLabels) -> T) -> &mut T {
        if self.row_of_node.len() <= node.id() {
            self.row_of_node.resize(node.id() + 1, None);
        }
        let row = self.row_of_node[node.id()].unwrap_or_else(|| self.place(SeriesKey::of(node), create));
        self.row_of_node[node.id()] = Some(row);
        &mut self.rows[row]
    }

    pub(super) fn of_key(&mut self, key: SeriesKey<'_>, create: impl FnOnce(SeriesLabels) -> T) -> &mut T {
        let row = self.place(key, create);
        &mut self.rows[row]
    }

    fn place(&mut self, key: SeriesKey<'_>, create: impl FnOnce(SeriesLabels) -> T) -> usize {
        if let Some(&row) = self.index.get(&self.hash(&key)) {
            return row;
        }
        let other = Value::Text(OTHER.into());
        let mut key = key;
        if self.rows.len() >= self.max_with_fields && !key.fields.is_empty() {
            key.fields = key.fields.iter().map(|&(field, _)| (field, &other)).collect();
            self.has_reached_limit = true;
        }
        if self.rows.len() >= self.max_named && !self.index.contains_key(&self.hash(&key)) {
            (key.name, key.fields, self.has_reached_limit) = (OTHER, Vec::new(), true);
        }
        *self.index.entry(self.hash(&key)).or_insert_with(|| {
            self.rows.push(create(key.labels()));
            self.rows.len() - 1
        })
    }

    fn hash(&self, key: &SeriesKey<'_>) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        (key.name, key.device_id).hash(&mut hasher);
        for &(field, value) in &key.fields {
            (field, Hashed(value)).hash(&mut hasher);
        }
        hasher.finish()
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
