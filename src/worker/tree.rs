//! The worker's table of call paths, sets of labels and nodes. Its limits are the only ones on labels inside the layer.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::RandomState;
use foldhash::{HashMap, HashSet};

use super::labels::Labels;
use crate::model::{Fields, Node, NodeData, OTHER, Value, value_key};
use crate::shared::{Path, PathId, Shared};

/// Further values of an attribute become [`OTHER`].
const MAX_VALUES: usize = 1000;
/// Beyond either of these, a new combination has [`OTHER`] for all its labels.
const MAX_LABEL_SETS: usize = 16 * 1024;
const MAX_NODES: usize = 64 * 1024;

/// The place of a set of labels in the table.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct LabelSetId(u32);

const NO_LABELS: LabelSetId = LabelSetId(0);
const ALL_OTHER: LabelSetId = LabelSetId(1);

pub(super) struct CallTree {
    shared: Arc<Shared>,
    /// A copy of the shared table, by id.
    paths: Vec<Arc<Path>>,
    paths_of_name: Vec<u32>,
    /// For each attribute, the hashes of the values that it may have.
    values: Vec<HashSet<u64>>,
    label_sets: Vec<Fields>,
    label_set_ids: HashMap<u64, LabelSetId>,
    nodes: HashMap<(PathId, LabelSetId), Node>,
    /// The labels of each node, by its id.
    labels_of_nodes: Vec<LabelSetId>,
    hasher: RandomState,
    has_reached_limit: bool,
}

impl CallTree {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (attributes, mut all_other) = (&shared.settings.attributes, Fields::default());
        attributes.iter().for_each(|name| all_other.set(name.clone().into(), Value::Text(OTHER.into())));
        Self {
            paths: Vec::new(),
            paths_of_name: Vec::new(),
            values: vec![HashSet::default(); attributes.len()],
            label_sets: vec![Fields::default(), all_other],
            label_set_ids: HashMap::default(),
            nodes: HashMap::default(),
            labels_of_nodes: Vec::new(),
            hasher: RandomState::default(),
            has_reached_limit: false,
            shared,
        }
    }

    /// Takes in the paths that threads have made since the last call.
    pub(super) fn add_new_paths(&mut self) {
        for path in self.shared.paths.since(self.paths.len()) {
            self.paths_of_name.resize(self.paths_of_name.len().max(path.name_id as usize + 1), 0);
            self.paths_of_name[path.name_id as usize] += 1;
            self.paths.push(path);
        }
    }

    pub(super) fn paths(&self) -> &[Arc<Path>] {
        &self.paths
    }

    #[inline]
    pub(super) fn path(&mut self, id: PathId) -> &Arc<Path> {
        if id as usize >= self.paths.len() {
            self.add_new_paths();
        }
        &self.paths[id as usize]
    }

    /// Whether no other path shares this one's histogram.
    pub(super) fn is_only_path_of_name(&self, id: PathId) -> bool {
        self.paths_of_name[self.paths[id as usize].name_id as usize] == 1
    }

    pub(super) fn has_reached_limit(&self) -> bool {
        self.has_reached_limit
    }

    pub(super) fn label_set(&mut self, labels: &Labels) -> LabelSetId {
        let Some(scope) = labels else { return NO_LABELS };
        let (mut found, mut set_hash) = (Vec::new(), 0);
        for (name, allowed) in self.shared.settings.attributes.iter().zip(&mut self.values) {
            let Some(mut value) = scope.value(name) else { continue };
            let mut hash = self.hasher.hash_one(value_key(&value));
            if allowed.len() < MAX_VALUES {
                allowed.insert(hash);
            } else if !allowed.contains(&hash) {
                (value, hash, self.has_reached_limit) = (Value::Text(OTHER.into()), 0, true);
            }
            set_hash = self.hasher.hash_one((set_hash, name, hash));
            found.push((name, value));
        }
        if found.is_empty() {
            return NO_LABELS;
        }
        if self.label_sets.len() >= MAX_LABEL_SETS && !self.label_set_ids.contains_key(&set_hash) {
            self.has_reached_limit = true;
            return ALL_OTHER;
        }
        *self.label_set_ids.entry(set_hash).or_insert_with(|| {
            let mut fields = Fields::default();
            found.into_iter().for_each(|(name, value)| fields.set(name.clone().into(), value));
            self.label_sets.push(fields);
            LabelSetId(self.label_sets.len() as u32 - 1)
        })
    }

    #[inline]
    pub(super) fn node(&mut self, path: PathId, mut labels: LabelSetId) -> Node {
        if let Some(node) = self.nodes.get(&(path, labels)) {
            return node.clone();
        }
        if self.nodes.len() >= MAX_NODES && labels != NO_LABELS {
            (labels, self.has_reached_limit) = (ALL_OTHER, true);
        }
        let (id, public) = (self.nodes.len() as u32, self.path(path).public.clone());
        let new = || {
            Node(Arc::new(NodeData { id, path: public, labels: self.label_sets[labels.0 as usize].clone() }))
        };
        let node = self.nodes.entry((path, labels)).or_insert_with(new).clone();
        self.labels_of_nodes.resize(self.nodes.len(), labels);
        node
    }

    /// The node with this path and the labels of `other`.
    pub(super) fn with_path(&mut self, other: &Node, path: PathId) -> Node {
        self.node(path, self.labels_of_nodes[other.id()])
    }
}
