//! Gives rows their columns, and fits those to a width. A figure that is not known shows as `-`, never as zero.

use ratatui::layout::Alignment;
use ratatui::style::{Color, Modifier, Style};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};
use unicode_width::UnicodeWidthStr;

use super::figures::{bar, bytes, count, duration, percent};
use super::page::SpanSeries;
use super::rows::{ShownRows, SortKey, SpanRow};
use super::view::{FAINT, PLAIN, View};
use crate::profile::text::escape::printable;
use crate::profile::text::short::cut;

const UNKNOWN: &str = "-";
const GAP: usize = 1;
/// Wide enough for any figure, so that the columns stay in place from one second to the next.
const FIGURE_WIDTH: usize = 7;
const MIN_NAME_WIDTH: usize = 8;
/// Columns are left out to give names this much room.
const WANTED_NAME_WIDTH: usize = 28;
/// The columns that a narrow screen leaves out, first to last. The bar has no heading.
const DISPENSABLE: [&str; 10] =
    ["", "PEAK", "PER UNIT", "P50", "KERNEL/S", "KEPT", "P99", "VERDICT", "MEAN", "CALLS/S"];
const BOLD: Style = Style::new().add_modifier(Modifier::BOLD);

struct TopColumn {
    heading: &'static str,
    is_sorted: bool,
    alignment: Alignment,
    cells: Vec<String>,
    width: usize,
}

impl TopColumn {
    fn heading(&self) -> String {
        match (self.is_sorted, self.alignment) {
            (false, _) => self.heading.to_owned(),
            (true, Alignment::Left) => format!("{}▾", self.heading),
            (true, _) => format!("▾{}", self.heading),
        }
    }
}

fn columns(view: &View, shown: &ShownRows<'_>, sort: SortKey) -> Vec<TopColumn> {
    let sorted_heading = match sort {
        SortKey::Total | SortKey::SelfTime if !shown.is_tree => "GPU%",
        SortKey::Total => "TOTAL",
        SortKey::SelfTime => "SELF",
        SortKey::Calls => "CALLS/S",
        SortKey::P99 => "P99",
        SortKey::Name => "SPAN",
    };
    let mut columns = Vec::new();
    let mut add = |heading: &'static str, alignment, cell: &dyn Fn(&SpanRow<'_>) -> Option<String>| {
        let text = |row: &SpanRow<'_>| cell(row).unwrap_or(if row.is_group { "" } else { UNKNOWN }.into());
        let cells = Vec::from_iter(shown.rows.iter().map(text));
        let width =
            cells.iter().map(|cell| cell.width()).fold(FIGURE_WIDTH.max(heading.len() + 1), usize::max);
        columns.push(TopColumn { heading, is_sorted: heading == sorted_heading, alignment, cells, width });
    };
    let (left, right) = (Alignment::Left, Alignment::Right);
    let share = |time: Option<f64>| Some(time? / shown.time?);
    let has_folds = shown.rows.iter().any(|row| row.has_children);

    add("SPAN", left, &|row| Some(name(row, has_folds)));
    add(if shown.is_tree { "TOTAL" } else { "GPU%" }, right, &|row| share(row.total_time).map(percent));
    if shown.is_tree {
        add("SELF", right, &|row| share(row.self_time).map(percent));
    }
    add("", left, &|row| Some(format!(" {}", bar(share(row.total_time).unwrap_or(0.0)))));
    add("CALLS/S", right, &|row| (!row.is_group).then(|| count(row.calls / view.seconds)));
    if shown.is_tree {
        add("MEAN", right, &|row| time_per(row, row.calls));
    }
    add("P50", right, &|row| row.series?.quantile(0.5).map(duration));
    add("P99", right, &|row| row.series?.quantile(0.99).map(duration));
    if shown.rows.iter().any(|row| row.work > 0.0) {
        add("PER UNIT", right, &|row| time_per(row, row.work));
    }
    if shown.rows.iter().any(|row| row.kernel_time.is_some_and(|time| time > 0.0)) {
        add("KERNEL/S", right, &|row| Some(duration(row.kernel_time? / view.seconds)));
    }
    if shown.is_tree && view.memory.values().any(|path| path.kept_bytes != 0 || path.peak_bytes != 0) {
        add("KEPT", right, &|row| Some(bytes(view.memory.get(&row.key.join("/"))?.kept_bytes)));
        add("PEAK", right, &|row| Some(bytes(view.memory.get(&row.key.join("/"))?.peak_bytes)));
    }
    add("VERDICT", right, &|row| {
        Some(row.series.and_then(verdict).map(|it| format!(" {it}")).unwrap_or_default())
    });
    columns
}

/// The table, no wider than `width` unless that is too narrow for a name and its shares.
pub fn table(view: &View, shown: &ShownRows<'_>, sort: SortKey, width: usize) -> Table<'static> {
    let mut columns = columns(view, shown, sort);
    let room = |columns: &[TopColumn]| {
        width.saturating_sub(columns[1..].iter().map(|column| column.width + GAP).sum())
    };
    for heading in DISPENSABLE {
        if room(&columns) < columns[0].width.min(WANTED_NAME_WIDTH) {
            columns.retain(|column| column.heading != heading || column.is_sorted);
        }
    }
    columns[0].width = columns[0].width.min(room(&columns).max(MIN_NAME_WIDTH));

    let row = |(index, row): (usize, &SpanRow<'_>)| {
        let cells = columns.iter().map(|column| {
            let text = &column.cells[index];
            let style = match column.heading {
                "" => Style::new().fg(Color::Cyan),
                _ if text == UNKNOWN => FAINT,
                _ => PLAIN,
            };
            Line::styled(cut(text, column.width), style).alignment(column.alignment)
        });
        Row::new(cells).style(if row.is_group { BOLD } else { PLAIN })
    };
    let headings = columns.iter().map(|column| Line::from(column.heading()).alignment(column.alignment));
    Table::new(shown.rows.iter().enumerate().map(row), columns.iter().map(|column| column.width as u16))
        .header(Row::new(headings).style(BOLD.add_modifier(Modifier::UNDERLINED)))
        .column_spacing(GAP as u16)
        .row_highlight_style(Style::new().add_modifier(Modifier::REVERSED))
}

fn name(row: &SpanRow<'_>, has_folds: bool) -> String {
    let Some((name, around)) = row.key.split_last() else { return String::new() };
    let mark = match (row.has_children, row.is_folded) {
        (true, true) => "▸ ",
        (true, false) => "▾ ",
        (false, _) if has_folds => "  ",
        (false, _) => "",
    };
    format!("{}{mark}{}", "  ".repeat(around.len()), printable(name))
}

fn time_per(row: &SpanRow<'_>, amount: f64) -> Option<String> {
    if amount > 0.0 { Some(duration(row.total_time? / amount)) } else { None }
}

/// What most steps showed, with their share if the others disagree.
fn verdict(span: &SpanSeries) -> Option<String> {
    let (label, &most) = span.verdicts.iter().filter(|(_, n)| **n > 0.0).max_by(|a, b| a.1.total_cmp(b.1))?;
    let name = match label.as_str() {
        "gpu_bound" => "GPU-bound".into(),
        "host_bound" => "host-bound".into(),
        other => printable(&other.replace('_', " ")),
    };
    let share = most / span.verdicts.values().sum::<f64>();
    Some(if share < 0.9 { format!("{name} {:.0}%", 100.0 * share) } else { name })
}
