//! Parents and children by position, with nothing that recurses.

use std::iter;
use std::num::NonZeroU32;

/// A position plus one, so that `None` takes no room.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Link(Option<NonZeroU32>);

impl Link {
    fn to(position: usize) -> Self {
        Self(NonZeroU32::new(position as u32 + 1))
    }

    fn get(self) -> Option<usize> {
        self.0.map(|link| link.get() as usize - 1)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct ForestNode {
    parent: Link,
    first_child: Link,
    last_child: Link,
    next_sibling: Link,
}

/// Has no cycles. A position past its nodes is a root without children.
#[derive(Clone, Debug, Default)]
pub(super) struct Forest(Vec<ForestNode>);

impl Forest {
    pub(super) const MAX_NODES: usize = u32::MAX as usize;

    fn node(&self, position: usize) -> ForestNode {
        self.0.get(position).copied().unwrap_or_default()
    }

    pub(super) fn parent(&self, position: usize) -> Option<usize> {
        self.node(position).parent.get()
    }

    pub(super) fn children(&self, position: usize) -> impl Iterator<Item = usize> + Clone {
        iter::successors(self.node(position).first_child.get(), |&child| self.node(child).next_sibling.get())
    }

    pub(super) fn only_child(&self, position: usize) -> Option<usize> {
        let node = self.node(position);
        node.first_child.get().filter(|_| node.first_child == node.last_child)
    }

    /// Makes room for `count` nodes in all.
    pub(super) fn grow(&mut self, count: usize) {
        self.0.resize(count, ForestNode::default());
    }

    /// `child` is a root, and not an ancestor of `parent`.
    pub(super) fn append(&mut self, parent: usize, child: usize) {
        let link = Link::to(child);
        match std::mem::replace(&mut self.0[parent].last_child, link).get() {
            Some(sibling) => self.0[sibling].next_sibling = link,
            None => self.0[parent].first_child = link,
        }
        self.0[child].parent = Link::to(parent);
    }

    /// Replaces the children of `to` with those of `from`.
    pub(super) fn move_children(&mut self, from: usize, to: usize) {
        let ForestNode { first_child, last_child, .. } = self.0[from];
        self.0[to] = ForestNode { first_child, last_child, ..self.0[to] };
        let mut next = first_child;
        while let Some(child) = next.get() {
            self.0[child].parent = Link::to(to);
            next = self.0[child].next_sibling;
        }
    }

    /// Closes the gaps left by nodes that no other refers to any more.
    pub(super) fn remove(&mut self, removed: &[bool]) {
        let mut kept = 0;
        let mut moved = Vec::with_capacity(removed.len());
        for &removed in removed {
            moved.push(Link::to(kept));
            kept += usize::from(!removed);
        }
        let mut removed = removed.iter();
        self.0.retain_mut(|node| {
            for link in
                [&mut node.parent, &mut node.first_child, &mut node.last_child, &mut node.next_sibling]
            {
                *link = link.get().map_or(*link, |position| moved[position]);
            }
            removed.next() == Some(&false)
        });
    }

    /// The first `count` nodes, each after its children.
    pub(super) fn bottom_up(&self, count: usize) -> impl Iterator<Item = usize> {
        let first_leaf = move |mut position| {
            while let Some(child) = self.node(position).first_child.get() {
                position = child;
            }
            position
        };
        let next = move |&position: &usize| {
            let node = self.node(position);
            node.next_sibling.get().map(first_leaf).or(node.parent.get())
        };
        let roots = (0..count).filter(|&position| self.parent(position).is_none());
        roots.flat_map(move |root| iter::successors(Some(first_leaf(root)), next))
    }
}
