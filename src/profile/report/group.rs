//! Which row each entry belongs to. Every entry is in exactly one, and a parent's row comes before its children's.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;

use crate::model::text::MAX_TEXT;
use crate::profile::measure::Tree;
use crate::profile::text::escape::Printable;
use crate::profile::{Entry, Site, Value};

/// The most frames that tell stacks apart.
pub(crate) const MAX_FRAMES: usize = 64;

/// What the entries of one row have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupBy {
    /// The span's name.
    #[default]
    Name,
    /// The names from the outermost entry down. It prints as an indented tree.
    Path,
    /// The path, with same-named siblings numbered from 0 in the order of entering: `block#17/mlp/linear#2`.
    /// Steps are not numbered, so each row sums over all steps.
    Instance,
    /// The name and the value of this field, taken from the nearest entry around if the span has none.
    Field(String),
    /// Like [`Field`](Self::Field), for several fields.
    Fields(Vec<String>),
    /// The name and the field `shapes`, which fills the `Input Shapes` column.
    Shapes,
    /// The name and this many frames (at most 64) of the call path, which fill the `Source Location` column.
    Stack(usize),
}

impl GroupBy {
    /// The fields that this groups by.
    pub(crate) fn fields(&self) -> &[String] {
        match self {
            Self::Field(field) => std::slice::from_ref(field),
            Self::Fields(fields) => fields,
            _ => &[],
        }
    }
}

/// What sets one row apart.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Group {
    pub(crate) name: String,
    /// An earlier group, when grouping by path or instance.
    pub(crate) parent: Option<usize>,
    pub(crate) shapes: Option<String>,
    pub(crate) stack: Vec<Arc<str>>,
}

/// The groups in the order first seen, and each entry's.
pub(crate) struct Groups {
    pub(crate) groups: Vec<Group>,
    pub(crate) of_entry: Vec<u32>,
}

impl Groups {
    /// `name` gives the name under which the entry at a position is listed.
    pub(crate) fn new<'a>(tree: &Tree<'a>, by: &GroupBy, name: impl Fn(usize) -> &'a str) -> Self {
        let entries = tree.profile.entries();
        let named = |index: usize| Group { name: name(index).to_owned(), ..Group::default() };
        let parent_group = |index, earlier: &[u32]| tree.parent(index).map(|parent| earlier[parent] as usize);
        match by {
            GroupBy::Name => Self::by_key(entries, |index, _| name(index), |index, _| named(index)),
            GroupBy::Path => Self::by_key(
                entries,
                |index, earlier| (parent_group(index, earlier), name(index)),
                |index, &(parent, _)| Group { parent, ..named(index) },
            ),
            GroupBy::Instance => Self::by_instance(tree, &name),
            GroupBy::Field(_) | GroupBy::Fields(_) => {
                let inherited = |field: &String| {
                    let mut values: Vec<Option<&Value>> = Vec::with_capacity(entries.len());
                    for (index, entry) in entries.iter().enumerate() {
                        values.push(entry.field(field).or_else(|| values[tree.parent(index)?]));
                    }
                    values
                };
                let columns: Vec<_> = by.fields().iter().map(|field| (field, inherited(field))).collect();
                let key = |index: usize, _: &[u32]| {
                    let pairs = columns
                        .iter()
                        .filter_map(|(field, values)| Some(format!("{field}={}", values[index]?)));
                    (name(index), pairs.collect::<Vec<_>>())
                };
                Self::by_key(entries, key, |index, (name, pairs)| match pairs.is_empty() {
                    true => named(index),
                    false => Group { name: format!("{name}{{{}}}", pairs.join(",")), ..Group::default() },
                })
            }
            GroupBy::Shapes => Self::by_key(
                entries,
                |index, _| (name(index), entries[index].field("shapes").map(Value::to_string)),
                |index, (_, shapes)| Group { shapes: shapes.clone(), ..named(index) },
            ),
            GroupBy::Stack(frames) => {
                let key = |index: usize, _: &[u32]| {
                    let path = std::iter::successors(Some(index), |&index| tree.parent(index));
                    let sites = path.take(MAX_FRAMES.min(*frames)).map(|index| &*entries[index].site);
                    (name(index), sites.collect::<Vec<_>>())
                };
                Self::by_key(entries, key, |index, (_, sites)| Group {
                    stack: sites.iter().map(|site| frame(site)).collect(),
                    ..named(index)
                })
            }
        }
    }

    /// `key` is given an entry's position and the groups of those before it.
    fn by_key<K: Hash + Eq>(
        entries: &[Entry],
        mut key: impl FnMut(usize, &[u32]) -> K,
        mut describe: impl FnMut(usize, &K) -> Group,
    ) -> Self {
        let (mut groups, mut of_entry) = (Vec::new(), Vec::with_capacity(entries.len()));
        let mut known = HashMap::default();
        for index in 0..entries.len() {
            let group = *known.entry(key(index, &of_entry)).or_insert_with_key(|key| {
                groups.push(describe(index, key));
                groups.len() as u32 - 1
            });
            of_entry.push(group);
        }
        Self { groups, of_entry }
    }

    fn by_instance<'a>(tree: &Tree<'a>, name: impl Fn(usize) -> &'a str) -> Self {
        let entries = tree.profile.entries();
        let mut seen: HashMap<(usize, &str), u32> = HashMap::default();
        let key = |index: usize, earlier: &[u32]| {
            let (name, parent) = (name(index), tree.parent(index));
            let ordinal = parent.filter(|_| !entries[index].is_step).map_or(0, |parent| {
                *seen.entry((parent, name)).and_modify(|ordinal| *ordinal += 1).or_default()
            });
            (parent.map(|parent| earlier[parent] as usize), name, ordinal)
        };
        let mut keys = Vec::new();
        let mut grouped = Self::by_key(entries, key, |_, &(parent, name, ordinal)| {
            keys.push((parent, name, ordinal));
            Group { name: name.to_owned(), parent, ..Group::default() }
        });
        let repeated: foldhash::HashSet<_> = keys
            .iter()
            .filter_map(|&(parent, name, ordinal)| (ordinal > 0).then_some((parent, name)))
            .collect();
        for (group, &(parent, name, ordinal)) in grouped.groups.iter_mut().zip(&keys) {
            if repeated.contains(&(parent, name)) {
                group.name = format!("{name}#{ordinal}");
            }
        }
        grouped
    }
}

/// A frame as Python writes it: `src/model.rs(88): attention`.
pub(crate) fn frame(site: &Site) -> Arc<str> {
    let name = Printable(&site.name);
    match (site.file.as_deref().map(Printable), site.line) {
        (Some(file), Some(line)) => format!("{file}({line}): {name}").into(),
        (Some(file), None) => format!("{file}: {name}").into(),
        (None, _) => name.to_string().into(),
    }
}

/// A group's name after those of its ancestors, as many as fit in [`MAX_TEXT`]. `group` looks one up.
pub(crate) fn path<'a>(own: &'a Group, group: impl Fn(usize) -> &'a Group) -> String {
    let mut names = vec![own.name.as_str()];
    let mut bytes = own.name.len();
    for ancestor in std::iter::successors(own.parent.map(&group), |child| child.parent.map(&group)) {
        bytes += ancestor.name.len() + 1;
        if bytes > MAX_TEXT {
            names.push("…");
            break;
        }
        names.push(&ancestor.name);
    }
    names.reverse();
    names.join("/")
}
