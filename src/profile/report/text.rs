//! Profiles and reports as tables.

use std::fmt;

use super::footer::TableDetail;
use super::{GroupBy, Report, Row, Times};
use crate::profile::text::escape::Printable;
use crate::profile::text::format::{MISSING, format_ns, micros, scaled};
use crate::profile::text::table::{Layout, TableLine, TableTimes, tail};
use crate::profile::{Measure, Profile};

const MAX_PATH_WIDTH: usize = 80;
/// Rows deeper than this give their depth as a number.
const MAX_INDENT: usize = 20;

/// PyTorch's table by span name, then what its times mean and what is missing from them.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report(GroupBy::Name).write(f, TableDetail::PyTorch)
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, TableDetail::Full)
    }
}

/// A column that PyTorch lacks: its title, and a row's cell given the main measure.
type Extra = (&'static str, fn(&Row, Measure) -> Option<String>);

impl Report<'_> {
    fn write(&self, f: &mut fmt::Formatter<'_>, detail: TableDetail) -> fmt::Result {
        let extras = self.extras(detail);
        let defaults = Layout::default();
        let is_path =
            matches!(self.by, GroupBy::Path | GroupBy::Instance | GroupBy::Field(_) | GroupBy::Fields(_));
        let layout = Layout {
            row_limit: self.limit.unwrap_or(defaults.row_limit),
            max_name_width: if is_path { MAX_PATH_WIDTH + 4 } else { defaults.max_name_width },
            names_left_aligned: is_path,
            cuda: self.measure != Measure::Host,
            cuda_memory: self.profile.memory.is_some(),
            flops: true,
            extra_titles: extras.iter().map(|(title, _)| *title).collect(),
            ..defaults
        };
        layout.write(f, self.order.iter().map(|&row| self.line(&self.rows[row], &extras, detail)))?;
        if self.rows.len() > layout.row_limit {
            writeln!(f, "Showing {} of {} rows; the totals cover all.", layout.row_limit, self.rows.len())?;
        }
        self.write_footer(f, detail)
    }

    fn extras(&self, detail: TableDetail) -> Vec<Extra> {
        let any = |test: fn(&Row) -> bool| self.rows.iter().any(test);
        let mut extras: Vec<Extra> = Vec::new();
        if any(|row| row.times(Measure::Gpu).is_some_and(|times| times.count < row.calls)) {
            extras.push(("# Timed", |row, _| {
                (!row.is_kernel()).then(|| row.times(Measure::Gpu).map_or(0, Times::count).to_string())
            }));
        }
        if self.measure == Measure::Gpu && self.profile.has(Measure::Kernel) {
            extras.push(("Self kernel", |row, _| Some(format_ns(row.times(Measure::Kernel)?.self_ns))));
            extras.push(("Kernel total", |row, _| Some(format_ns(row.times(Measure::Kernel)?.total_ns))));
            extras.push(("Idle %", |row, _| Some(format!("{:.2}%", row.idle_share()? * 100.0))));
        }
        if detail == TableDetail::PyTorch {
            return extras;
        }
        let [p50, p99, max] = match self.measure {
            Measure::Host => ["CPU p50", "CPU p99", "CPU max"],
            Measure::Gpu | Measure::Kernel => ["CUDA p50", "CUDA p99", "CUDA max"],
        };
        extras.push((p50, |row, measure| Some(format_ns(row.times(measure)?.p50_ns))));
        extras.push((p99, |row, measure| Some(format_ns(row.times(measure)?.p99_ns))));
        extras.push((max, |row, measure| Some(format_ns(row.times(measure)?.max_ns))));
        if any(|row| row.flops_per_second().is_some()) {
            extras.push(("FLOP/s", |row, _| row.flops_per_second().map(scaled)));
        }
        if any(|row| row.bytes_per_second().is_some()) {
            extras.push(("Bytes/s", |row, _| row.bytes_per_second().map(scaled)));
        }
        extras
    }

    fn line<'a>(&self, row: &'a Row, extras: &[Extra], detail: TableDetail) -> TableLine<'a> {
        let in_micros = |times: &Times| TableTimes {
            own: micros(times.self_ns),
            total: micros(times.total_ns),
            mean: micros(times.mean_ns),
        };
        // As in PyTorch, a kernel's row has its own time in the CUDA columns.
        let measure = if row.is_kernel() { Measure::Kernel } else { self.measure };
        let cell = |(_, cell): &Extra| cell(row, measure).unwrap_or_else(|| MISSING.to_owned());
        TableLine {
            name: self.label(row).into(),
            calls: row.calls,
            cpu: row.times(Measure::Host).map(in_micros).unwrap_or_default(),
            cuda: row.times(measure).filter(|_| measure != Measure::Host).map(in_micros),
            in_cuda_total: match self.measure {
                Measure::Gpu => !row.is_kernel(),
                _ => row.activity.is_some_and(|kind| kind.is_work()),
            },
            memory: [0, 0, row.memory().unwrap_or(0), row.self_memory().unwrap_or(0)],
            near_noise_floor: detail == TableDetail::Full && row.near_noise_floor(),
            shapes: Printable(row.shapes().unwrap_or_default()).to_string().into(),
            has_shapes: row.shapes().is_some(),
            flops: row.flops().unwrap_or(0.0),
            stack: &row.group.stack,
            extra: extras.iter().map(cell).collect(),
            ..TableLine::default()
        }
    }

    fn label(&self, row: &Row) -> String {
        let name = Printable(row.name());
        match self.by {
            GroupBy::Path if row.depth > MAX_INDENT => {
                format!("{}[{}] {name}", "  ".repeat(MAX_INDENT), row.depth)
            }
            GroupBy::Path => format!("{}{name}", "  ".repeat(row.depth)),
            // A kernel's name is long and tells most at its start; a path tells most at its end.
            GroupBy::Instance if !row.is_kernel() => tail(&Printable(row.path()).to_string(), MAX_PATH_WIDTH),
            _ => Printable(row.path()).to_string(),
        }
    }
}
