//! PyTorch's profiler table: the one renderer behind events, averages and profiles.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::sync::Arc;

use super::format::{MISSING, format_memory, format_time, format_time_share, scale};
use super::grid::{Grid, GridColumn, width};

const CELL_WIDTH: usize = 12;
const MAX_SHAPES_WIDTH: usize = 80;
const MAX_FRAMES: usize = 5;

/// What the table shows of one row.
#[derive(Default)]
pub(crate) struct TableLine<'a> {
    pub(crate) name: Cow<'a, str>,
    pub(crate) calls: u64,
    pub(crate) cpu: TableTimes,
    /// `None` if nothing in the row was timed.
    pub(crate) cuda: Option<TableTimes>,
    /// An operator's self time repeats that of its kernels' rows, so only one of them is summed.
    pub(crate) in_cuda_total: bool,
    pub(crate) near_noise_floor: bool,
    pub(crate) is_async: bool,
    pub(crate) has_parent: bool,
    /// CPU, self CPU, CUDA, self CUDA.
    pub(crate) memory: [i64; 4],
    pub(crate) node_id: Option<i64>,
    pub(crate) shapes: Cow<'a, str>,
    pub(crate) has_shapes: bool,
    pub(crate) flops: f64,
    pub(crate) stack: &'a [Arc<str>],
    /// A cell for each of [`Layout::extra_titles`].
    pub(crate) extra: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct TableTimes {
    pub(crate) own: f64,
    pub(crate) total: f64,
    pub(crate) mean: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct Layout<'a> {
    pub(crate) header: Option<&'a str>,
    pub(crate) row_limit: usize,
    pub(crate) top_level_only: bool,
    pub(crate) max_name_width: usize,
    pub(crate) names_left_aligned: bool,
    pub(crate) max_source_width: usize,
    /// Shows the CUDA columns even if all their times are zero.
    pub(crate) cuda: bool,
    pub(crate) memory: bool,
    /// Shows the CUDA memory columns, even without the CPU's.
    pub(crate) cuda_memory: bool,
    pub(crate) flops: bool,
    /// Columns that PyTorch lacks. They follow the number of calls.
    pub(crate) extra_titles: Vec<&'static str>,
}

impl Default for Layout<'_> {
    fn default() -> Self {
        Self {
            header: None,
            row_limit: 100,
            top_level_only: false,
            max_name_width: 55,
            names_left_aligned: false,
            max_source_width: 75,
            cuda: false,
            memory: false,
            cuda_memory: false,
            flops: false,
            extra_titles: Vec::new(),
        }
    }
}

impl Layout<'_> {
    /// Goes through `lines` twice, because columns and totals come from all of them, shown or not.
    pub(crate) fn write<'a>(
        &self,
        out: &mut impl Write,
        lines: impl Iterator<Item = TableLine<'a>> + Clone,
    ) -> fmt::Result {
        let Some(overview) = Overview::of(lines.clone(), self) else { return Ok(()) };
        let grid = self.grid(&overview);
        if let Some(header) = self.header {
            grid.banner(out, header)?;
        }
        if self.top_level_only {
            grid.banner(out, "This report only display top-level ops statistics")?;
        }
        grid.head(out)?;
        for line in lines.filter(|line| !(self.top_level_only && line.has_parent)).take(self.row_limit) {
            let mut cells = self.cells(&line, &overview);
            let Some(source_width) = overview.source_width else {
                grid.row(out, &cells)?;
                continue;
            };
            let blank = vec![String::new(); cells.len()];
            let mut frames = line.stack.iter().take(MAX_FRAMES).map(|frame| tail(frame, source_width));
            cells.extend(frames.next());
            grid.row(out, &cells)?;
            for frame in frames {
                grid.row(out, &[blank.as_slice(), &[frame]].concat())?;
            }
            grid.row(out, &blank)?;
        }
        grid.rule(out)?;
        writeln!(out, "Self CPU time total: {}", format_time(overview.cpu_total))?;
        if overview.cuda {
            writeln!(out, "Self CUDA time total: {}", format_time(overview.cuda_total))?;
        }
        Ok(())
    }

    fn grid(&self, overview: &Overview) -> Grid {
        let column =
            |title: &str, width, left_aligned| GridColumn { title: title.to_owned(), width, left_aligned };
        let titles = [
            (true, &["Self CPU %", "Self CPU", "CPU total %", "CPU total", "CPU time avg"][..]),
            (overview.cuda, &["Self CUDA", "Self CUDA %", "CUDA total", "CUDA time avg"]),
            (self.memory, &["CPU Mem", "Self CPU Mem"]),
            (overview.cuda_memory, &["CUDA Mem", "Self CUDA Mem"]),
            (true, &["# of Calls"]),
            (true, &self.extra_titles),
            (overview.node_ids, &["Node ID"]),
        ];
        let titles = titles.into_iter().filter(|(shown, _)| *shown).flat_map(|(_, titles)| titles);
        let mut columns = vec![column("Name", overview.name_width, self.names_left_aligned)];
        columns.extend(titles.map(|title| column(title, CELL_WIDTH, false)));
        columns.extend(overview.shapes_width.map(|width| column("Input Shapes", width, false)));
        let flops = overview.flops_scale.map(|(_, prefix)| format!("Total {prefix}FLOPs"));
        columns.extend(flops.map(|title| column(&title, CELL_WIDTH, false)));
        columns.extend(overview.source_width.map(|width| column("Source Location", width, true)));
        Grid(columns)
    }

    /// All but the source location.
    fn cells(&self, line: &TableLine<'_>, overview: &Overview) -> Vec<String> {
        let kept = self.max_name_width - 3;
        let cpu = line.cpu;
        let mut cells = vec![
            if width(&line.name) < kept { line.name.to_string() } else { head(&line.name, kept) + "..." },
            format_time_share(cpu.own, overview.cpu_total),
            format_time(cpu.own),
            if line.is_async { "0".to_owned() } else { format_time_share(cpu.total, overview.cpu_total) },
            format_time(cpu.total),
            format_time(cpu.mean),
        ];
        if overview.cuda {
            cells.extend(line.cuda.map_or([MISSING; 4].map(String::from), |cuda| {
                let mark = if line.near_noise_floor { "~" } else { "" };
                [
                    format_time(cuda.own),
                    format_time_share(cuda.own, overview.cuda_total),
                    format_time(cuda.total),
                    format!("{mark}{}", format_time(cuda.mean)),
                ]
            }));
        }
        let memory =
            line.memory.chunks(2).zip([self.memory, overview.cuda_memory]).filter(|(_, shown)| *shown);
        cells.extend(memory.flat_map(|(pair, _)| pair).copied().map(format_memory));
        cells.push(line.calls.to_string());
        cells.extend_from_slice(&line.extra);
        cells.extend(overview.node_ids.then(|| line.node_id.unwrap_or(-1).to_string()));
        cells.extend(overview.shapes_width.map(|width| head(&line.shapes, width)));
        cells.extend(overview.flops_scale.map(|(factor, _)| match line.flops > 0.0 {
            true => format!("{:.3}", line.flops * factor),
            false => MISSING.to_owned(),
        }));
        cells
    }
}

/// The totals, and which columns there are.
#[derive(Default)]
struct Overview {
    cpu_total: f64,
    cuda_total: f64,
    cuda: bool,
    cuda_memory: bool,
    node_ids: bool,
    name_width: usize,
    shapes_width: Option<usize>,
    source_width: Option<usize>,
    flops_scale: Option<(f64, &'static str)>,
}

impl Overview {
    /// `None` without lines.
    fn of<'a>(lines: impl Iterator<Item = TableLine<'a>>, layout: &Layout<'_>) -> Option<Self> {
        let mut overview = Self { cuda: layout.cuda, cuda_memory: layout.cuda_memory, ..Self::default() };
        let (mut name, mut frame, mut shapes, mut has_shapes) = (None, None, 0, false);
        let mut least_flops = f64::INFINITY;
        for line in lines {
            let self_cuda = line.cuda.map_or(0.0, |cuda| cuda.own);
            overview.cpu_total += line.cpu.own;
            overview.cuda_total += if line.in_cuda_total { self_cuda } else { 0.0 };
            overview.cuda |= self_cuda > 0.0;
            overview.cuda_memory |= layout.memory && line.memory[3] > 0;
            overview.node_ids |= line.node_id.is_some();
            name = name.max(Some(width(&line.name)));
            frame = frame.max(line.stack.iter().map(|frame| width(frame)).max());
            shapes = shapes.max(width(&line.shapes));
            has_shapes |= line.has_shapes;
            if layout.flops && line.flops > 0.0 {
                least_flops = least_flops.min(line.flops);
            }
        }
        Some(Self {
            name_width: (name? + 4).min(layout.max_name_width),
            shapes_width: has_shapes.then_some((shapes + 4).min(MAX_SHAPES_WIDTH)),
            source_width: frame.map(|frame| (frame + 4).min(layout.max_source_width)),
            flops_scale: least_flops.is_finite().then(|| scale(least_flops)),
            ..overview
        })
    }
}

fn head(text: &str, width: usize) -> String {
    text.chars().take(width).collect()
}

/// The end of text that is too long, after an ellipsis if there is room for one.
pub(crate) fn tail(text: &str, max_width: usize) -> String {
    let excess = width(text).saturating_sub(max_width);
    let dots = if excess > 0 && max_width > 3 { "..." } else { "" };
    dots.chars().chain(text.chars().skip(excess + dots.len())).collect()
}
