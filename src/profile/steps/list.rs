//! A profile's steps: how long each took, and the work that belongs to it, whichever thread launched that.

use std::ops::Range;

use foldhash::HashMap;

use super::find::StepKind;
use crate::model::{Entry, Value};
use crate::profile::launches::Launches;
use crate::profile::measure::{Measure, Tree};
use crate::profile::roles::NUMBER_FIELD;

/// A step is unlike all the others if it takes this many times as long as the longest of them.
const ODD_FACTOR: u64 = 3;
/// A step's times are not believed if more than one of this many launches in it has no kernel record.
const LAUNCHES_FOR_EACH_LOST: usize = 100;

/// One repeat of the step.
#[derive(Clone)]
pub(crate) struct StepRepeat {
    /// Its position among the entries.
    pub(crate) entry: usize,
    /// When the host was in it.
    pub(crate) host: Range<u64>,
    /// From the start of its first kernel to the end of its last.
    pub(crate) work: Option<Range<u64>>,
    /// The time that the step took, as its user felt it. It ends when both the host and the GPU are done with the
    /// step, and begins no earlier than the thread's previous step ended.
    pub(crate) time: Range<u64>,
    /// Whether the records of some of its kernels are missing.
    pub(crate) lacks_records: bool,
}

impl StepRepeat {
    pub(crate) fn length_ns(&self) -> u64 {
        self.time.end - self.time.start
    }
}

/// A profile's steps, numbered from 0 in the order of entering.
pub(crate) struct Steps<'a> {
    pub(crate) tree: &'a Tree<'a>,
    pub(crate) kind: &'a StepKind<'a>,
    pub(crate) launches: Launches,
    pub(crate) list: Vec<StepRepeat>,
    /// The steps whose length was measured. A step with no GPU work or with missing records would pass for a fast one.
    pub(crate) measured: Vec<usize>,
    /// The one measured step that took far longer than all the others, if there is one.
    pub(crate) odd: Option<usize>,
    of_entry: Vec<Option<u32>>,
}

impl<'a> Steps<'a> {
    pub(crate) fn new(tree: &'a Tree<'a>, kind: &'a StepKind<'a>) -> Self {
        Self::build(tree, kind, kind.is_phase, |index| kind.matches(tree.profile, index))
    }

    /// Takes the outermost of the entries that pass `is_step` for the steps, in the place of those of `kind`.
    pub(crate) fn chosen(
        tree: &'a Tree<'a>,
        kind: &'a StepKind<'a>,
        is_step: impl Fn(&Entry) -> bool,
    ) -> Self {
        Self::build(tree, kind, false, |index| is_step(&tree.profile.entries[index]))
    }

    fn build(
        tree: &'a Tree<'a>,
        kind: &'a StepKind<'a>,
        is_phase: bool,
        is_step: impl Fn(usize) -> bool,
    ) -> Self {
        let all = &tree.profile.entries;
        let (list, measured, of_entry) = Default::default();
        let mut steps =
            Self { tree, kind, launches: Launches::of(tree), list, measured, odd: None, of_entry };
        let mut is_inside = Vec::with_capacity(all.len());
        for (index, entry) in all.iter().enumerate() {
            let parent = tree.parent(index);
            let parent_is_inside = parent.is_some_and(|parent| is_inside[parent]);
            let begins = !parent_is_inside && is_step(index);
            is_inside.push(parent_is_inside || begins);
            // An outermost entry on another thread belongs to the step that was open when it began, as the operators
            // of a backward pass do, unless it was timed on a stream of its own.
            let step = match parent {
                _ if begins => {
                    let host = entry.host_start_ns..entry.host_end_ns();
                    steps.list.push(StepRepeat {
                        entry: index,
                        time: host.clone(),
                        host,
                        work: None,
                        lacks_records: false,
                    });
                    Some(steps.list.len() - 1)
                }
                Some(parent) => steps.of_entry(parent),
                None if entry.timed().is_none() => steps.open_at(entry.host_start_ns),
                None => None,
            };
            steps.of_entry.push(step.map(|step| step as u32));
        }
        if is_phase {
            steps.stretch_to_next();
        }
        steps.add_work();
        steps.add_times();
        steps
    }

    /// Makes each step last until the next one begins. The last one has no known end, and is dropped.
    fn stretch_to_next(&mut self) {
        for next in 1..self.list.len() {
            self.list[next - 1].host.end = self.list[next].host.start;
        }
        self.list.pop();
        let entries = self.tree.profile.entries.iter();
        self.of_entry =
            entries.map(|entry| self.open_at(entry.host_start_ns).map(|step| step as u32)).collect();
    }

    fn add_work(&mut self) {
        let (mut recorded, mut lost) = (vec![0; self.list.len()], vec![0; self.list.len()]);
        for (index, activity) in self.tree.profile.work() {
            if let Some(step) = self.of_activity(index) {
                let work = self.list[step].work.get_or_insert(activity.interval());
                work.end = work.end.max(activity.interval().end);
                recorded[step] += 1;
            }
        }
        for step in self.launches.lost_ns.iter().filter_map(|&at_ns| self.open_at(at_ns)) {
            lost[step] += 1;
        }
        for (index, step) in self.list.iter_mut().enumerate() {
            step.lacks_records = lost[index] * LAUNCHES_FOR_EACH_LOST > recorded[index];
        }
    }

    fn add_times(&mut self) {
        let profile = self.tree.profile;
        let mut previous_ends_ns = HashMap::default();
        for step in &mut self.list {
            let entry = &profile.entries[step.entry];
            let work = step.work.clone().unwrap_or(step.host.start..step.host.start);
            let end_ns = step.host.end.max(work.end).max(entry.timed().map_or(0, |gpu| gpu.end_ns()));
            let own_ns = (step.host.end - step.host.start).max(work.end - work.start);
            let length_ns = match (entry.timed(), previous_ends_ns.insert(entry.thread.id, end_ns)) {
                (Some(gpu), _) => own_ns.max(gpu.total_ns),
                (None, Some(previous_ns)) if previous_ns < end_ns => {
                    end_ns - previous_ns.max(step.host.start)
                }
                // The first step may have waited behind work from before the recording.
                (None, _) => {
                    let first = profile.activities.partition_point(|other| other.start_ns < work.start);
                    let launch_ns = self.launches.at_ns.get(first).copied().flatten().unwrap_or(0);
                    let lead_ns = launch_ns.min(work.start).saturating_sub(step.host.start);
                    own_ns.max((end_ns - work.start).saturating_add(lead_ns)).min(end_ns - step.host.start)
                }
            };
            step.time = end_ns.saturating_sub(length_ns)..end_ns;
        }

        let is_timed = profile.has(Measure::Gpu);
        let has_work = |step: &StepRepeat| match is_timed {
            true => profile.entries[step.entry].timed().is_some(),
            false => step.work.is_some(),
        };
        let passing = |test: &dyn Fn(&StepRepeat) -> bool| -> Vec<usize> {
            (0..self.list.len()).filter(|&step| test(&self.list[step])).collect()
        };
        let choices =
            [passing(&|step| has_work(step) && !step.lacks_records), passing(&has_work), passing(&|_| true)];
        self.measured = choices.into_iter().find(|steps| !steps.is_empty()).unwrap_or_default();

        let mut lengths: Vec<_> =
            self.measured.iter().map(|&step| (self.list[step].length_ns(), step)).collect();
        lengths.sort_unstable();
        if let [_, .., (second_ns, _), (longest_ns, longest)] = lengths[..]
            && longest_ns / ODD_FACTOR > second_ns
        {
            self.odd = Some(longest);
        }
    }

    /// The measured steps, without the odd one.
    pub(crate) fn typical(&self) -> impl Iterator<Item = usize> + Clone {
        self.measured.iter().copied().filter(|&step| Some(step) != self.odd)
    }

    pub(crate) fn entry(&self, step: usize) -> &'a Entry {
        &self.tree.profile.entries[self.list[step].entry]
    }

    /// The name under which reports list the entry at `index`.
    pub(crate) fn row_name(&self, index: usize) -> &'a str {
        self.kind.row_name(self.tree.profile.entries[index].name())
    }

    /// The number that the program or its profiler gave to the step, in its name or in a field.
    pub(crate) fn number(&self, step: usize) -> Option<i64> {
        let entry = self.entry(step);
        match [NUMBER_FIELD, "step", "iteration"].into_iter().find_map(|name| entry.field(name)) {
            Some(&Value::Int(number)) => Some(number),
            _ => self.kind.names.number(entry.name()),
        }
    }

    pub(crate) fn of_entry(&self, entry: usize) -> Option<usize> {
        self.of_entry[entry].map(|step| step as usize)
    }

    /// The step of the entry that launched the activity, or else the step that was open at its launch.
    pub(crate) fn of_activity(&self, activity: usize) -> Option<usize> {
        let of_launcher = self.tree.launcher(activity).and_then(|entry| self.of_entry(entry));
        of_launcher.or_else(|| self.open_at(self.launches.at_ns[activity]?))
    }

    /// The step that began last at or before this time.
    pub(crate) fn latest_at(&self, at_ns: u64) -> Option<usize> {
        self.list.partition_point(|step| step.host.start <= at_ns).checked_sub(1)
    }

    pub(crate) fn open_at(&self, at_ns: u64) -> Option<usize> {
        self.latest_at(at_ns).filter(|&step| at_ns < self.list[step].host.end)
    }
}
