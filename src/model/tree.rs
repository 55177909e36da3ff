//! The call tree that live results are reported in.

use std::fmt;
use std::sync::Arc;

use super::device::Identity;
use super::entry::Site;
use super::fields::{Fields, Value};

/// What stands for names and values beyond a limit.
pub(crate) const OTHER: &str = "(other)";

/// A span with the spans around it, on one device. It shows as their names joined by `/`, such as `decode/attn`.
///
/// Clones are cheap. Two paths can show alike: spans of one name may be written in two places, or run on two devices.
#[derive(Clone, Debug)]
pub struct CallPath(pub(crate) Arc<PathData>);

#[derive(Debug)]
pub(crate) struct PathData {
    pub(crate) id: u32,
    pub(crate) parent: Option<CallPath>,
    pub(crate) site: Arc<Site>,
    pub(crate) device: Option<&'static Identity>,
}

impl CallPath {
    /// A small number that no other path of the same layer has, for indexing a table.
    pub fn id(&self) -> usize {
        self.0.id as usize
    }

    /// The path of the span around this one.
    pub fn parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// This path and those around it, innermost first.
    pub fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |path| path.parent())
    }

    /// The innermost span's name.
    pub fn name(&self) -> &str {
        &self.0.site.name
    }

    /// The file in which the innermost span is written.
    pub fn file(&self) -> Option<&str> {
        self.0.site.file.as_deref()
    }

    /// The line on which the innermost span is written.
    pub fn line(&self) -> Option<u32> {
        self.0.site.line
    }

    /// The [id](crate::DeviceProperties::uuid) of the bound stream's device, if that is known.
    pub fn device_id(&self) -> Option<&str> {
        self.0.device.map(|device| device.uuid.as_str())
    }
}

impl fmt::Display for CallPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: Vec<_> = self.ancestors().map(Self::name).collect();
        names.reverse();
        f.pad(&names.join("/"))
    }
}

/// A call path with one set of labels. Calls, work and time are summed for each node.
///
/// The labels are the fields listed in [`Builder::attributes`](crate::Builder::attributes), of the span itself and
/// of the spans around it. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Node(pub(crate) Arc<NodeData>);

#[derive(Debug)]
pub(crate) struct NodeData {
    pub(crate) id: u32,
    pub(crate) path: CallPath,
    pub(crate) labels: Fields,
}

impl Node {
    /// A small number that no other node of the same layer has, for indexing a table.
    pub fn id(&self) -> usize {
        self.0.id as usize
    }

    /// The node's call path.
    pub fn path(&self) -> &CallPath {
        &self.0.path
    }

    /// The labels, in the order in which the builder lists them. A value beyond a limit is `(other)`.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.labels.iter()
    }

    /// One of the labels.
    pub fn label(&self, name: &str) -> Option<&Value> {
        self.0.labels.get(name)
    }
}
