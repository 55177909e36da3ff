//! A call tree with sums for each path and set of labels. As JSON it is the answer of `GET /tree`.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

/// Anything deeper counts for the span around it at this depth, so that the size of all stacks stays linear.
pub(crate) const MAX_TREE_DEPTH: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SummedTree {
    pub(crate) version: u32,
    /// A parent comes before its children.
    pub(crate) paths: Vec<SummedPath>,
    pub(crate) nodes: Vec<SummedNode>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SummedPath {
    /// A place in the list of paths.
    pub(crate) parent: Option<usize>,
    pub(crate) name: String,
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SummedNode {
    /// The same in every reading of one process.
    pub(crate) id: usize,
    /// A place in the list of paths.
    pub(crate) path: usize,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) calls: u64,
    pub(crate) work: f64,
    pub(crate) self_ns: u64,
    pub(crate) kernel_ns: u64,
}

impl SummedTree {
    pub(crate) const VERSION: u32 = 1;

    pub(crate) fn new() -> Self {
        Self { version: Self::VERSION, paths: Vec::new(), nodes: Vec::new() }
    }

    /// Reads JSON, and checks all that the other methods rely on.
    #[cfg(feature = "cli")]
    pub(crate) fn parse(json: &str) -> Result<Self, String> {
        let tree: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        if tree.version != Self::VERSION {
            return Err(format!("it has version {}, and this command reads {}", tree.version, Self::VERSION));
        }
        let are_paths_in_order = tree
            .paths
            .iter()
            .enumerate()
            .all(|(index, path)| path.parent.is_none_or(|parent| parent < index));
        if !are_paths_in_order || tree.nodes.iter().any(|node| node.path >= tree.paths.len()) {
            return Err("it refers to a path that it does not have".into());
        }
        Ok(tree)
    }

    /// Keeps what was added after `earlier`, and drops the nodes to which nothing was.
    pub(crate) fn since(mut self, earlier: &Self) -> Self {
        let before: HashMap<_, _> = earlier.nodes.iter().map(|node| (node.id, node)).collect();
        self.nodes.retain_mut(|node| {
            if let Some(before) = before.get(&node.id) {
                node.calls = node.calls.saturating_sub(before.calls);
                node.work -= before.work;
                node.self_ns = node.self_ns.saturating_sub(before.self_ns);
                node.kernel_ns = node.kernel_ns.saturating_sub(before.kernel_ns);
            }
            node.calls > 0 || node.self_ns > 0 || node.kernel_ns > 0
        });
        self
    }

    /// Gives a function from a path to the paths of its stack, outermost first.
    pub(crate) fn stacks(&self) -> impl Fn(usize) -> Vec<usize> {
        // For each path, its depth and the innermost path that its stack shows.
        let mut shown: Vec<(usize, usize)> = Vec::with_capacity(self.paths.len());
        for (index, path) in self.paths.iter().enumerate() {
            shown.push(match path.parent.map(|parent| shown[parent]) {
                None => (1, index),
                Some((depth, _)) if depth < MAX_TREE_DEPTH => (depth + 1, index),
                Some(deepest) => deepest,
            });
        }
        move |path| {
            let innermost_first = std::iter::successors(Some(shown[path].1), |&path| self.paths[path].parent);
            let mut stack: Vec<_> = innermost_first.collect();
            stack.reverse();
            stack
        }
    }
}
