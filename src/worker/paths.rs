//! Span names and call paths, each stored once.

use std::sync::Arc;

use foldhash::HashMap;
use tracing::Metadata;

use crate::profile::Site;
use crate::sink::OTHER;
use crate::text;

/// Further callsites are all named [`OTHER`].
const MAX_SITES: usize = 16 * 1024;
/// Further paths lose their ancestors.
const MAX_PATHS: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PathId(u32);

#[derive(Default)]
pub(super) struct Paths {
    sites: HashMap<usize, Arc<Site>>,
    ids: HashMap<(Option<PathId>, usize), PathId>,
    nodes: Vec<(Option<PathId>, Arc<Site>)>,
}

impl Paths {
    /// Key 0 is the site that stands for all beyond the limit.
    fn site_key(&mut self, metadata: Option<&'static Metadata<'static>>) -> usize {
        let address = |metadata: &Metadata<'_>| std::ptr::from_ref(metadata).addr();
        let metadata =
            metadata.filter(|&m| self.sites.len() < MAX_SITES || self.sites.contains_key(&address(m)));
        let key = metadata.map_or(0, address);
        self.sites.entry(key).or_insert_with(|| {
            Arc::new(metadata.map_or_else(
                || Site { name: OTHER.into(), ..Site::default() },
                |metadata| Site {
                    name: text::bounded(metadata.name()),
                    target: text::bounded(metadata.target()),
                    file: metadata.file().map(text::bounded),
                    line: metadata.line(),
                },
            ))
        });
        key
    }

    pub(super) fn site_of(&mut self, metadata: Option<&'static Metadata<'static>>) -> Arc<Site> {
        let key = self.site_key(metadata);
        Arc::clone(&self.sites[&key])
    }

    pub(super) fn child(&mut self, parent: Option<PathId>, metadata: &'static Metadata<'static>) -> PathId {
        if let Some(&id) = self.ids.get(&(parent, std::ptr::from_ref(metadata).addr())) {
            return id;
        }
        let key = self.site_key(Some(metadata));
        let parent = parent.filter(|_| self.nodes.len() < MAX_PATHS);
        *self.ids.entry((parent, key)).or_insert_with(|| {
            self.nodes.push((parent, Arc::clone(&self.sites[&key])));
            PathId(self.nodes.len() as u32 - 1)
        })
    }

    pub(super) fn site(&self, path: PathId) -> &Arc<Site> {
        &self.nodes[path.0 as usize].1
    }

    /// Such as `decode/block/attn`. Only the innermost names of a very deep path are given.
    pub(super) fn text(&self, path: PathId) -> String {
        const MAX_NAMES: usize = 32;
        let mut ancestors = std::iter::successors(Some(path), |path| self.nodes[path.0 as usize].0);
        let mut names: Vec<_> =
            ancestors.by_ref().take(MAX_NAMES).map(|path| &*self.site(path).name).collect();
        names.extend(ancestors.next().map(|_| "…"));
        names.reverse();
        names.join("/")
    }
}
