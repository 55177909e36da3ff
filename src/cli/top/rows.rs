//! Arranges a view as rows: a call tree or a list of names, under a row for each group, sorted and folded.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::page::{SpanSeries, group_name};
use super::view::View;
use crate::export::prometheus_label;
use crate::profile::summed::SummedTree;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum SortKey {
    #[default]
    Total,
    #[value(name = "self")]
    SelfTime,
    Calls,
    P99,
    Name,
}

impl SortKey {
    /// A flat list has no total time, and is sorted by self time in its place.
    pub fn next(self, is_tree: bool) -> Self {
        match self {
            Self::Total if is_tree => Self::SelfTime,
            Self::Total | Self::SelfTime => Self::Calls,
            Self::Calls => Self::P99,
            Self::P99 => Self::Name,
            Self::Name => Self::Total,
        }
    }

    fn of(self, row: &SpanRow<'_>) -> f64 {
        match self {
            Self::Total => row.total_time.unwrap_or(-1.0),
            Self::SelfTime if row.is_group => row.total_time.unwrap_or(-1.0),
            Self::SelfTime => row.self_time.unwrap_or(-1.0),
            Self::Calls => row.calls,
            Self::P99 => row.series.and_then(|series| series.quantile(0.99)).unwrap_or(-1.0),
            Self::Name => 0.0,
        }
    }
}

/// The names from the outermost row down to a row, by which it is known from one reading to the next.
pub type RowKey = Vec<String>;

/// How the user wants the rows.
#[derive(Default)]
pub struct Arrangement {
    pub is_flat: bool,
    pub sort: SortKey,
    pub folded: HashSet<RowKey>,
}

/// Times are in seconds. Where a runtime hides its stream, they are kernel times, since no others are known.
#[derive(Clone, Default)]
pub struct SpanRow<'a> {
    pub key: RowKey,
    pub is_group: bool,
    pub has_children: bool,
    pub is_folded: bool,
    pub calls: f64,
    pub self_time: Option<f64>,
    pub total_time: Option<f64>,
    pub kernel_time: Option<f64>,
    /// The work that the row's time went into: that of the nearest row around it with any, or else its group's.
    pub work: f64,
    /// The page's histogram and verdicts, if they describe this row alone.
    pub series: Option<&'a SpanSeries>,
}

/// The rows that are not folded away, in the order in which they are shown.
pub struct ShownRows<'a> {
    pub rows: Vec<SpanRow<'a>>,
    pub is_tree: bool,
    /// The time of all rows, which shares are of.
    pub time: Option<f64>,
}

#[derive(Default)]
struct Branch<'a> {
    row: SpanRow<'a>,
    /// The work of this row and of all rows inside it.
    total_work: f64,
    children: BTreeMap<&'a str, Branch<'a>>,
}

impl Arrangement {
    pub fn rows<'a>(&self, view: &'a View) -> ShownRows<'a> {
        let tree = view.tree.as_ref().filter(|_| !self.is_flat);
        let mut groups = tree.map_or_else(|| by_name(view), |tree| by_path(view, tree));
        let has_gpu_time = groups.values().any(Branch::has_gpu_time);
        groups.values_mut().for_each(|group| group.add_up(has_gpu_time));
        let time = groups.values().filter_map(|group| group.row.total_time).reduce(|a, b| a + b);

        let mut rows = Vec::new();
        if view.by.is_empty() {
            for all in groups.values() {
                self.list(
                    all.children.iter().map(|(name, child)| (*name, child)),
                    &[],
                    all.total_work,
                    &mut rows,
                );
            }
        } else {
            for group in groups.values_mut() {
                (group.row.is_group, group.row.work) = (true, group.total_work);
            }
            self.list(groups.iter().map(|(name, group)| (name.as_str(), group)), &[], 0.0, &mut rows);
        }
        ShownRows { rows, is_tree: tree.is_some(), time: time.filter(|&time| time > 0.0) }
    }

    fn list<'a: 'b, 'b>(
        &self,
        siblings: impl Iterator<Item = (&'b str, &'b Branch<'a>)>,
        parent_key: &[String],
        outer_work: f64,
        rows: &mut Vec<SpanRow<'a>>,
    ) {
        let mut siblings = Vec::from_iter(siblings);
        siblings.sort_by(|(_, a), (_, b)| self.sort.of(&b.row).total_cmp(&self.sort.of(&a.row)));
        for (name, branch) in siblings {
            let key = [parent_key, &[name.to_owned()]].concat();
            let (has_children, is_folded) = (!branch.children.is_empty(), self.folded.contains(&key));
            let work = if branch.row.work > 0.0 { branch.row.work } else { outer_work };
            rows.push(SpanRow { key: key.clone(), has_children, is_folded, work, ..branch.row.clone() });
            if !is_folded {
                let children = Vec::from_iter(branch.children.iter().map(|(name, child)| (*name, child)));
                self.list(children.into_iter(), &key, work, rows);
            }
        }
    }
}

impl Branch<'_> {
    fn has_gpu_time(&self) -> bool {
        self.row.self_time.is_some_and(|time| time > 0.0) || self.children.values().any(Self::has_gpu_time)
    }

    fn add_up(&mut self, has_gpu_time: bool) {
        if !has_gpu_time {
            self.row.self_time = self.row.kernel_time;
        }
        self.children.values_mut().for_each(|child| child.add_up(has_gpu_time));
        let inner = self.children.values().filter_map(|child| child.row.total_time);
        self.row.total_time = inner.chain(self.row.self_time).reduce(|a, b| a + b);
        // Times are not being withheld if the spans inside have some, so this span really has none of its own.
        if self.row.calls > 0.0 && self.row.total_time.is_some() {
            self.row.self_time.get_or_insert(0.0);
        }
        self.total_work += self.row.work + self.children.values().map(|child| child.total_work).sum::<f64>();
    }
}

/// For each group, a row for each span name.
fn by_name(view: &View) -> BTreeMap<String, Branch<'_>> {
    let mut groups = BTreeMap::<String, Branch<'_>>::new();
    for ((group, name), series) in &view.page.spans {
        // A histogram that has lost its labels is in a group with no counters.
        if series.calls == 0.0 && series.time.is_none() && series.kernel_time.is_none() {
            continue;
        }
        let row = SpanRow {
            calls: series.calls,
            self_time: series.time,
            kernel_time: series.kernel_time,
            series: Some(series),
            ..SpanRow::default()
        };
        let branch = Branch { row, total_work: series.work, children: BTreeMap::new() };
        groups.entry(group.clone()).or_default().children.insert(name, branch);
    }
    groups
}

/// For each group, its call tree. Paths with the same names are one row.
fn by_path<'a>(view: &'a View, tree: &'a SummedTree) -> BTreeMap<String, Branch<'a>> {
    let (mut groups, stack_of) = (BTreeMap::<String, Branch<'_>>::new(), tree.stacks());
    let has_kernels = tree.nodes.iter().any(|node| node.kernel_ns > 0);
    for node in &tree.nodes {
        let group = group_name(&view.by, |wanted| {
            node.labels
                .iter()
                .find(|(name, _)| prometheus_label(name) == wanted)
                .map_or("", |(_, value)| value)
        });
        let mut branch = groups.entry(group).or_default();
        for path in stack_of(node.path) {
            branch = branch.children.entry(&tree.paths[path].name).or_default();
        }
        let row = &mut branch.row;
        row.calls += node.calls as f64;
        row.work += node.work;
        // A node whose time is withheld has calls and no time, which must not show as zero.
        if node.self_ns > 0 {
            *row.self_time.get_or_insert(0.0) += node.self_ns as f64 / 1e9;
        }
        if has_kernels {
            *row.kernel_time.get_or_insert(0.0) += node.kernel_ns as f64 / 1e9;
        }
    }
    for (group, root) in &mut groups {
        let mut rows_of_name = HashMap::<&str, usize>::new();
        visit(root, &mut |name, row| *rows_of_name.entry(name).or_default() += usize::from(row.calls > 0.0));
        // The page has one histogram for all paths that end in the same name.
        visit(root, &mut |name, row| {
            if rows_of_name[name] == 1 && row.calls > 0.0 {
                row.series = view.page.spans.get(&(group.clone(), name.to_owned()));
            }
        });
    }
    groups
}

fn visit<'a>(branch: &mut Branch<'a>, each: &mut impl FnMut(&'a str, &mut SpanRow<'a>)) {
    for (name, child) in &mut branch.children {
        each(name, &mut child.row);
        visit(child, each);
    }
}
