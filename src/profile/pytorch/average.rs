//! Events summed by key.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::event::shapes_text;
use super::list::Columns;
use super::{DeviceType, EventList, EventRef, FunctionEvent, Totals, format_time};
use crate::error::{Error, Result};

/// What, besides the name, node and device type, sets the rows of [`EventList::key_averages`] apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyOptions {
    input_shapes: bool,
    stack_frames: usize,
}

impl KeyOptions {
    /// Whether events with different shapes get different rows.
    #[must_use]
    pub fn group_by_input_shapes(self, on: bool) -> Self {
        Self { input_shapes: on, ..self }
    }

    /// How many of the innermost frames have to agree.
    #[must_use]
    pub fn group_by_stack_n(self, frames: usize) -> Self {
        Self { stack_frames: frames, ..self }
    }
}

/// The sum of events that have one key. All else comes from the first of them. Its `Debug` text is PyTorch's.
#[derive(Clone, PartialEq)]
pub struct FunctionEventAvg {
    pub(super) first: FunctionEvent,
    parent: Option<u64>,
    children: Vec<u64>,
    options: KeyOptions,
    totals: Totals,
}

impl FunctionEventAvg {
    fn empty(first: EventRef<'_>, options: KeyOptions) -> Self {
        Self {
            first: first.event().clone(),
            parent: first.cpu_parent().map(|parent| parent.id()),
            children: first.cpu_children().map(|child| child.id()).collect(),
            options,
            totals: Totals::default(),
        }
    }

    /// Adds an [`EventRef`] or another average. It fails if the keys differ.
    pub fn add(&mut self, other: impl Into<Self>) -> Result<()> {
        let other = other.into();
        if self.key() != other.key() {
            return Err(Error::invalid_input(format!(
                "cannot add {:?} to the average of {:?}",
                other.key(),
                self.key()
            )));
        }
        self.totals += other.totals;
        Ok(())
    }

    /// The events' name.
    pub fn key(&self) -> &str {
        self.first.name()
    }

    /// The sums.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// The first event, whose node, device type, scope and flags stand for all.
    pub fn first(&self) -> &FunctionEvent {
        &self.first
    }

    /// The id of the first event's parent.
    pub fn cpu_parent(&self) -> Option<u64> {
        self.parent
    }

    /// The ids of the first event's children.
    pub fn cpu_children(&self) -> &[u64] {
        &self.children
    }

    /// The shapes, if the events have any and were grouped by them.
    pub fn input_shapes(&self) -> Option<&[Vec<i64>]> {
        self.first.input_shapes().filter(|_| self.options.input_shapes)
    }

    /// The shapes as a table shows them: `[[2, 3], []]`, `None`, or nothing if events were not grouped by them.
    pub fn input_shapes_text(&self) -> Cow<'static, str> {
        if self.options.input_shapes { shapes_text(self.input_shapes()) } else { "".into() }
    }

    /// The frames that the events were grouped by.
    pub fn stack(&self) -> &[Arc<str>] {
        first_frames(&self.first, self.options)
    }
}

fn first_frames(event: &FunctionEvent, options: KeyOptions) -> &[Arc<str>] {
    &event.frames()[..event.frames().len().min(options.stack_frames)]
}

impl From<EventRef<'_>> for FunctionEventAvg {
    fn from(event: EventRef<'_>) -> Self {
        let everything = KeyOptions { input_shapes: true, stack_frames: usize::MAX };
        Self { totals: event.totals(), ..Self::empty(event, everything) }
    }
}

impl fmt::Debug for FunctionEventAvg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "<FunctionEventAvg key={} self_cpu_time={} cpu_time={}  self_cuda_time={} cuda_time={} \
             input_shapes={} cpu_memory_usage={} cuda_memory_usage={}>",
            self.key(),
            format_time(self.totals.self_cpu_time_total),
            format_time(self.totals.cpu_time()),
            format_time(self.totals.self_cuda_time_total),
            format_time(self.totals.cuda_time()),
            self.input_shapes_text(),
            self.totals.cpu_memory_usage,
            self.totals.cuda_memory_usage,
        )
    }
}

/// The rows of [`EventList::key_averages`], in the order first seen. It prints as its default table.
#[derive(Clone, Debug)]
pub struct Averages {
    rows: Vec<FunctionEventAvg>,
    pub(super) columns: Columns,
}

impl Deref for Averages {
    type Target = [FunctionEventAvg];

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl Averages {
    /// The sum of all rows, under the key `Total`.
    pub fn total_average(&self) -> FunctionEventAvg {
        total(self.iter().map(FunctionEventAvg::totals))
    }
}

impl EventList {
    /// Sums the events by key. It fails before [`build_tree`](Self::build_tree), when self times would be wrong.
    pub fn key_averages(&self, options: KeyOptions) -> Result<Averages> {
        if !self.has_tree {
            return Err(Error::invalid_input("key_averages needs the events' tree: call build_tree first"));
        }
        let (mut rows, mut known) = (Vec::new(), foldhash::HashMap::default());
        for member in self.iter() {
            let event = member.event();
            let kind = (event.node_id(), event.device_type() == DeviceType::Cpu, event.is_legacy());
            let shapes = event.input_shapes().filter(|_| options.input_shapes);
            let row = *known
                .entry((event.name(), kind, shapes, first_frames(event, options)))
                .or_insert_with(|| {
                    rows.push(FunctionEventAvg::empty(member, options));
                    rows.len() - 1
                });
            rows[row].totals += member.totals();
        }
        Ok(Averages { rows, columns: self.columns })
    }

    /// The sum of all events, under the key `Total`.
    pub fn total_average(&self) -> FunctionEventAvg {
        total(self.iter().map(|event| event.totals()))
    }
}

fn total(members: impl Iterator<Item = Totals>) -> FunctionEventAvg {
    let mut totals = Totals::default();
    for member in members {
        totals += member;
    }
    let first = FunctionEvent::new(0, "Total", 0, 0.0, 0.0);
    FunctionEventAvg { first, parent: None, children: Vec::new(), options: KeyOptions::default(), totals }
}
