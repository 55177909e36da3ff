//! Events and averages as PyTorch's table.

use std::fmt;

use super::event::shapes_text;
use super::list::Columns;
use super::{Averages, DeviceType, EventList, EventRef, FunctionEvent, FunctionEventAvg, SortBy, Totals};
use crate::profile::text::table::{Layout, TableLine, TableTimes};

/// A table and its options. It is made when it is printed.
///
/// Columns, widths and totals come from all rows, shown or not. Names are written as they are.
#[derive(Clone, Debug)]
#[must_use]
pub struct Table<'a> {
    rows: TableRows<'a>,
    sort_by: Option<SortBy>,
    layout: Layout<'a>,
}

#[derive(Clone, Copy, Debug)]
enum TableRows<'a> {
    Events(&'a EventList),
    Averages(&'a Averages),
}

impl<'a> Table<'a> {
    fn new(rows: TableRows<'a>, columns: Columns) -> Self {
        Self {
            rows,
            sort_by: None,
            layout: Layout { memory: columns.memory, flops: columns.flops, ..Layout::default() },
        }
    }

    /// Sorts the rows, the largest first and ties as listed. By default they are all as listed.
    pub fn sort_by(mut self, key: SortBy) -> Self {
        self.sort_by = Some(key);
        self
    }

    /// How many rows to print, or `None` for all; 100 by default.
    pub fn row_limit(mut self, rows: impl Into<Option<usize>>) -> Self {
        self.layout.row_limit = rows.into().unwrap_or(usize::MAX);
        self
    }

    /// The most characters of a source location; 75 by default.
    pub fn max_src_column_width(mut self, width: usize) -> Self {
        self.layout.max_source_width = width;
        self
    }

    /// A line above the table.
    pub fn header(mut self, header: &'a str) -> Self {
        self.layout.header = Some(header);
        self
    }

    /// Whether to leave out the rows that have a parent.
    pub fn top_level_events_only(mut self, on: bool) -> Self {
        self.layout.top_level_only = on;
        self
    }

    fn write<'b, R: Copy>(
        &self,
        f: &mut fmt::Formatter<'_>,
        rows: impl Iterator<Item = R> + Clone,
        totals: impl Fn(R) -> Totals,
        line: impl Fn(R) -> TableLine<'b> + Copy,
    ) -> fmt::Result {
        let Some(key) = self.sort_by else { return self.layout.write(f, rows.map(line)) };
        // Adding zero makes -0.0 tie with 0.0.
        let mut sorted: Vec<_> = rows.map(|row| (key.of(&totals(row)) + 0.0, row)).collect();
        sorted.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.layout.write(f, sorted.iter().map(|&(_, row)| line(row)))
    }
}

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rows {
            TableRows::Events(events) => self.write(f, events.iter(), |event| event.totals(), event_line),
            TableRows::Averages(rows) => self.write(f, rows.iter(), FunctionEventAvg::totals, average_line),
        }
    }
}

fn event_line(event: EventRef<'_>) -> TableLine<'_> {
    TableLine {
        has_parent: event.cpu_parent().is_some(),
        shapes: shapes_text(event.input_shapes()),
        has_shapes: event.input_shapes().is_some_and(|shapes| !shapes.is_empty()),
        stack: event.event().frames(),
        ..line(event.event(), event.totals())
    }
}

fn average_line(row: &FunctionEventAvg) -> TableLine<'_> {
    TableLine {
        has_parent: row.cpu_parent().is_some(),
        shapes: row.input_shapes_text(),
        has_shapes: row.input_shapes().is_some_and(|shapes| !shapes.is_empty()),
        stack: row.stack(),
        ..line(row.first(), row.totals())
    }
}

fn line(event: &FunctionEvent, totals: Totals) -> TableLine<'_> {
    TableLine {
        name: event.name().into(),
        calls: totals.count,
        cpu: TableTimes {
            own: totals.self_cpu_time_total,
            total: totals.cpu_time_total,
            mean: totals.cpu_time(),
        },
        cuda: Some(TableTimes {
            own: totals.self_cuda_time_total,
            total: totals.cuda_time_total,
            mean: totals.cuda_time(),
        }),
        in_cuda_total: event.device_type() == DeviceType::Cuda || event.is_legacy(),
        is_async: event.is_async(),
        memory: [
            totals.cpu_memory_usage,
            totals.self_cpu_memory_usage,
            totals.cuda_memory_usage,
            totals.self_cuda_memory_usage,
        ],
        node_id: Some(event.node_id()).filter(|&id| id != -1),
        flops: totals.flops as f64,
        ..TableLine::default()
    }
}

impl EventList {
    /// A table with a row for each event.
    pub fn table(&self) -> Table<'_> {
        Table::new(TableRows::Events(self), self.columns)
    }
}

impl Averages {
    /// A table with a row for each average.
    pub fn table(&self) -> Table<'_> {
        Table::new(TableRows::Averages(self), self.columns)
    }
}

impl fmt::Display for EventList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table().fmt(f)
    }
}

impl fmt::Display for Averages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table().fmt(f)
    }
}
