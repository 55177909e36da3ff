//! Sums entries and kernels into rows.

use foldhash::HashMap;

use super::group::{self, Group, GroupBy, Groups};
use super::kernels;
use super::row::{AmountSum, Row, Times};
use crate::profile::measure::{Time, Tree, add};
use crate::profile::roles::Role;
use crate::profile::{Measure, Profile, Value};

/// The rows in the order first seen, so parents come before their children.
pub(super) fn rows(profile: &Profile, by: &GroupBy) -> Vec<Row> {
    let tree = Tree::new(profile);
    let groups = Groups::new(&tree, by, |index| profile.entries[index].name());
    let mut rows: Vec<Row> = groups.groups.iter().cloned().map(Row::empty).collect();

    let main = profile.main_measure();
    for (index, entry) in profile.entries.iter().enumerate() {
        let row = &mut rows[groups.of_entry[index] as usize];
        row.in_graph = profile.roles[index] == Role::InGraph && (row.in_graph || row.calls == 0);
        row.calls += 1;
        row.flops.add(entry.field("flops"), tree.time(index, main));
        row.bytes.add(entry.field("bytes"), tree.time(index, main));
    }
    for measure in Measure::ALL.into_iter().filter(|&measure| profile.has(measure)) {
        let mut sums = vec![TimeSum::default(); rows.len()];
        let repeats = tree.repeats(measure, |index| groups.of_entry[index]);
        for (index, repeats) in repeats.into_iter().enumerate() {
            if let Some(time) = tree.time(index, measure) {
                sums[groups.of_entry[index] as usize].add(time, repeats);
            }
        }
        for (row, sum) in rows.iter_mut().zip(sums) {
            row.times[measure as usize] = sum.finish();
        }
    }

    kernels::add_busy_and_idle(&tree, &groups, &mut rows);
    kernels::add_memory(&tree, &groups, &mut rows);

    let nested = matches!(by, GroupBy::Path | GroupBy::Instance);
    rows.extend(kernel_rows(&tree, nested.then_some(&groups)));
    for index in 0..rows.len() {
        if let Some(parent) = rows[index].group.parent {
            rows[index].depth = rows[parent].depth + 1;
            rows[index].path = Some(group::path(&rows[index].group, |row| &rows[row].group));
        }
    }
    rows
}

/// With `under`, each kernel's row hangs from that of the entry that launched it.
fn kernel_rows(tree: &Tree<'_>, under: Option<&Groups>) -> impl Iterator<Item = Row> + use<> {
    let (mut rows, mut known) = (Vec::new(), HashMap::default());
    for (index, activity) in tree.profile.activities.iter().enumerate() {
        if under.is_some() && !activity.kind.is_work() {
            continue;
        }
        let parent = under.zip(tree.launcher(index)).map(|(groups, entry)| groups.of_entry[entry] as usize);
        let row = *known.entry((parent, &*activity.name, activity.kind)).or_insert_with(|| {
            let group = Group { name: activity.name.to_string(), parent, ..Group::default() };
            rows.push((Row { activity: Some(activity.kind), ..Row::empty(group) }, TimeSum::default()));
            rows.len() - 1
        });
        let ((row, sum), time) = (&mut rows[row], Time::all_self(activity.duration_ns));
        row.calls += 1;
        if let Some(bytes) = activity.bytes {
            row.bytes.add_amount(bytes as f64, Some(time));
        }
        sum.add(time, false);
    }
    rows.into_iter().map(|(mut row, sum)| {
        row.times[Measure::Kernel as usize] = sum.finish();
        row
    })
}

impl Row {
    fn empty(group: Group) -> Self {
        let (path, activity, times, flops, bytes, busy_ns, in_graph, idle_share, memory) = Default::default();
        Self {
            group,
            path,
            depth: 0,
            activity,
            calls: 0,
            times,
            flops,
            bytes,
            busy_ns,
            in_graph,
            idle_share,
            memory,
        }
    }
}

impl AmountSum {
    fn add(&mut self, field: Option<&Value>, time: Option<Time>) {
        // Integers past i64, and numbers recorded with `%` or `?`, arrive as text.
        let amount = field.and_then(|value| match value {
            Value::Text(text) => text.parse().ok(),
            number => number.as_f64(),
        });
        if let Some(amount) = amount.filter(|amount| amount.is_finite() && *amount >= 0.0) {
            self.add_amount(amount, time);
        }
    }

    fn add_amount(&mut self, amount: f64, time: Option<Time>) {
        *self.total.get_or_insert(0.0) += amount;
        if let Some(time) = time {
            self.timed += amount;
            add(&mut self.timed_ns, time.total_ns);
        }
    }
}

#[derive(Clone, Default)]
struct TimeSum {
    time: Time,
    each_ns: Vec<u64>,
}

impl TimeSum {
    fn add(&mut self, time: Time, repeats: bool) {
        add(&mut self.time.total_ns, if repeats { 0 } else { time.total_ns });
        add(&mut self.time.self_ns, time.self_ns);
        self.each_ns.push(time.total_ns);
    }

    fn finish(mut self) -> Option<Times> {
        let max_ns = *self.each_ns.iter().max()?;
        let count = self.each_ns.len() as u128;
        let sum: u128 = self.each_ns.iter().map(|&ns| u128::from(ns)).sum();
        Some(Times {
            count: count as u64,
            // After crossed exits a repeat can outlive the entry around it.
            total_ns: self.time.total_ns.max(self.time.self_ns),
            self_ns: self.time.self_ns,
            mean_ns: ((sum + count / 2) / count) as u64,
            p50_ns: percentile(&mut self.each_ns, 50),
            p99_ns: percentile(&mut self.each_ns, 99),
            max_ns,
        })
    }
}

/// By nearest rank. `values` is not empty, and is reordered.
pub(crate) fn percentile(values: &mut [u64], percent: usize) -> u64 {
    *values.select_nth_unstable((values.len() * percent).div_ceil(100) - 1).1
}
