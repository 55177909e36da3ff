//! A list of events, and an event seen in its place in it.

use std::fmt;
use std::ops::Deref;
use std::sync::OnceLock;

use super::event::shapes_text;
use super::forest::Forest;
use super::{DeviceType, FunctionEvent, Totals, format_time};

/// Events, in any order. It prints as its default table.
#[derive(Clone, Debug, Default)]
pub struct EventList {
    pub(super) events: Vec<FunctionEvent>,
    pub(super) columns: Columns,
    pub(super) forest: Forest,
    pub(super) has_tree: bool,
    /// The one value that depends on all descendants. It is cleared by every change.
    pub(super) cuda_totals: OnceLock<Vec<f64>>,
}

/// The columns that a table has only on request.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Columns {
    pub(super) memory: bool,
    pub(super) flops: bool,
}

impl EventList {
    /// A list with no tree yet.
    pub fn new(events: Vec<FunctionEvent>) -> Self {
        Self { events, ..Self::default() }
    }

    /// Whether tables have the memory columns.
    #[must_use]
    pub fn profile_memory(mut self, on: bool) -> Self {
        self.columns.memory = on;
        self
    }

    /// Whether tables have the FLOPs column.
    #[must_use]
    pub fn with_flops(mut self, on: bool) -> Self {
        self.columns.flops = on;
        self
    }

    /// Adds an event at the end. Once the tree is built, it has no parent until one is set.
    pub fn push(&mut self, event: FunctionEvent) {
        self.cuda_totals.take();
        self.events.push(event);
    }

    /// How many events there are.
    pub fn len(&self) -> usize {
        self.events.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// The event at a position.
    pub fn get(&self, position: usize) -> Option<EventRef<'_>> {
        (position < self.len()).then_some(EventRef { list: self, position })
    }

    /// The events, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = EventRef<'_>> + Clone {
        (0..self.len()).map(|position| EventRef { list: self, position })
    }

    /// The sum of all self CPU times, in microseconds.
    pub fn self_cpu_time_total(&self) -> f64 {
        sum(self.iter().map(|event| event.totals().self_cpu_time_total))
    }

    fn cuda_totals(&self) -> &[f64] {
        self.cuda_totals.get_or_init(|| {
            let mut totals = vec![0.0; self.len()];
            for position in self.forest.bottom_up(self.len()) {
                let event = &self.events[position];
                let kernels = sum(event.kernels.iter().map(|kernel| kernel.duration));
                totals[position] = match event.device_type() {
                    _ if event.is_async() => 0.0,
                    DeviceType::Cuda => event.time_range().elapsed_us(),
                    DeviceType::Cpu if event.is_legacy() => kernels,
                    DeviceType::Cpu => {
                        kernels + sum(self.forest.children(position).map(|child| totals[child]))
                    }
                };
            }
            totals
        })
    }
}

impl FromIterator<FunctionEvent> for EventList {
    fn from_iter<I: IntoIterator<Item = FunctionEvent>>(events: I) -> Self {
        Self::new(events.into_iter().collect())
    }
}

/// `Iterator::sum` starts from -0.0, which would show in a table.
pub(super) fn sum(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, |sum, value| sum + value)
}

/// An event in a list. It has all that a [`FunctionEvent`] has, and its `Debug` text is PyTorch's.
#[derive(Clone, Copy)]
pub struct EventRef<'a> {
    list: &'a EventList,
    position: usize,
}

impl<'a> EventRef<'a> {
    /// The event itself, for as long as the list is borrowed.
    pub fn event(&self) -> &'a FunctionEvent {
        &self.list.events[self.position]
    }

    /// The event that called this one.
    pub fn cpu_parent(&self) -> Option<Self> {
        self.list.forest.parent(self.position).map(|position| Self { position, ..*self })
    }

    /// The events that this one called.
    pub fn cpu_children(&self) -> impl Iterator<Item = Self> + use<'a> {
        let list = self.list;
        list.forest.children(self.position).map(move |position| Self { list, position })
    }

    /// Its times and memory, with and without its children's.
    pub fn totals(&self) -> Totals {
        let cuda_totals = self.list.cuda_totals();
        let (mut cpu, mut cuda, mut cpu_memory, mut cuda_memory) = (0.0, 0.0, 0i64, 0i64);
        for child in self.cpu_children() {
            cpu += child.time_range().elapsed_us();
            cuda += cuda_totals[child.position];
            cpu_memory = cpu_memory.saturating_add(child.cpu_memory_usage());
            cuda_memory = cuda_memory.saturating_add(child.cuda_memory_usage());
        }
        let on_cpu = self.device_type() == DeviceType::Cpu;
        let mut totals = Totals {
            count: 1,
            flops: self.flops(),
            cpu_time_total: if on_cpu { self.time_range().elapsed_us() } else { 0.0 },
            cuda_time_total: cuda_totals[self.position],
            cpu_memory_usage: self.cpu_memory_usage(),
            cuda_memory_usage: self.cuda_memory_usage(),
            ..Totals::default()
        };
        if !self.is_async() {
            totals.self_cuda_time_total = totals.cuda_time_total - cuda;
        }
        if on_cpu && !self.is_async() {
            totals.self_cpu_time_total = totals.cpu_time_total - cpu;
            totals.self_cpu_memory_usage = totals.cpu_memory_usage.saturating_sub(cpu_memory);
            totals.self_cuda_memory_usage = totals.cuda_memory_usage.saturating_sub(cuda_memory);
        }
        totals
    }
}

impl Deref for EventRef<'_> {
    type Target = FunctionEvent;

    fn deref(&self) -> &FunctionEvent {
        self.event()
    }
}

impl fmt::Debug for EventRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let python = |flag| if flag { "True" } else { "False" };
        let (totals, name) = (self.totals(), self.name());
        write!(
            f,
            "<FunctionEvent id={} name={name} device_type=DeviceType.{} node_id={} cpu_time={} start_us={} \
             end_us={} cpu_children=[{}] cuda_time={} name={name} thread={} input_shapes={} cpu_memory_usage={} \
             cuda_memory_usage={} is_async={} is_remote={} seq_nr={} is_legacy={}>",
            self.id(),
            if self.device_type() == DeviceType::Cpu { "CPU" } else { "CUDA" },
            self.node_id(),
            format_time(totals.cpu_time()),
            self.time_range().start,
            self.time_range().end,
            self.cpu_children().map(|child| child.id().to_string()).collect::<Vec<_>>().join(", "),
            format_time(totals.cuda_time()),
            self.thread(),
            shapes_text(self.input_shapes()),
            totals.cpu_memory_usage,
            totals.cuda_memory_usage,
            python(self.is_async()),
            python(self.is_remote()),
            self.sequence_nr(),
            python(self.is_legacy()),
        )
    }
}
