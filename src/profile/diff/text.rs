//! A comparison as a table, in plain text or in Markdown: the step, the totals, and the rows that changed.

use std::fmt;

use super::compare::Diff;
use super::row::{Change, DiffRow};
use crate::profile::measure::Measure;
use crate::profile::text::escape::printable;
use crate::profile::text::format::{MISSING, format_bytes, format_ns};
use crate::profile::text::grid::Grid;
use crate::profile::text::short::{distinct, plain_kernel, wrap};
use crate::profile::text::table::tail;

const WIDTH: usize = 100;
const NAME_WIDTH: usize = 38;
/// With this many spans and kernels, the table still fits on one screen.
const MAX_ROWS: usize = 15;
const TITLES: [&str; 7] = ["Name", "Verdict", "Before", "After", "Per", "Change", "Noise"];

/// The step, the totals, and the spans and kernels that changed most. With `{:#}`, every row, with its whole name.
impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lines, notes) = self.table(f.alternate());
        Grid::write_fitted(f, &TITLES, &lines)?;
        notes.iter().try_for_each(|note| wrap(f, "", note, WIDTH))
    }
}

impl Diff {
    /// The table in Markdown, for a pull request's comment. With `{:#}`, it has every row.
    pub fn markdown(&self) -> impl fmt::Display + '_ {
        MarkdownDiff(self)
    }

    /// The cells of each line, and the sentences under the table.
    fn table(&self, has_all: bool) -> (Vec<Vec<String>>, Vec<String>) {
        let changed = self.rows.iter().filter(|row| row.change() <= Change::Removed).count();
        let (listed, others) =
            self.rows.split_at(if has_all { self.rows.len() } else { changed.min(MAX_ROWS) });
        let name = |row: &DiffRow| match row.is_kernel() {
            true => format!("kernel {}", plain_kernel(row.name())),
            // A path tells most at its end.
            false if self.has_paths && !has_all => tail(row.name(), NAME_WIDTH),
            false => row.name().to_owned(),
        };
        let rows = || self.lengths.iter().chain(&self.totals).chain(&self.idle).chain(listed);
        let names = distinct(rows().map(name), if has_all { WIDTH } else { NAME_WIDTH });
        let lines = rows().zip(names).map(|(row, name)| self.cells(row, name)).collect();

        let middle = if self.unit.is_some() { "means" } else { "medians" };
        let mut notes = vec![match self.measures {
            [before, after] if before != after => {
                format!(
                    "Spans: {middle} of {before} before and {after} after, which differ: GPU time includes idle gaps."
                )
            }
            [Measure::Gpu, _] => format!("Spans: {middle} of GPU time, which includes idle gaps."),
            [measure, _] => format!("Spans: {middle} of {measure}."),
        }];
        if let Some(((before, after), percent)) = self.peak_bytes.zip(self.peak_memory_percent()) {
            let [before, after] = [before, after].map(|bytes| format_bytes(bytes as i64));
            notes.push(format!("Peak memory: {before} before, {after} after ({percent:+.1}%)."));
        }
        if !others.is_empty() {
            let same = others.iter().filter(|row| row.change() == Change::Same).count();
            let smaller = changed - listed.len();
            let parts = [
                (smaller, "other changes"),
                (same, "no change"),
                (others.len() - same - smaller, "too few or too noisy times"),
            ];
            let parts: Vec<_> = parts
                .iter()
                .filter(|(rows, _)| *rows > 0)
                .map(|(rows, why)| format!("{rows} with {why}"))
                .collect();
            notes.push(format!("Rows not listed: {}. --all lists them.", parts.join(", ")));
        }
        notes.extend(self.caveats.iter().map(|caveat| printable(caveat)));
        (lines, notes)
    }

    fn cells(&self, row: &DiffRow, name: String) -> Vec<String> {
        let time = |time: std::time::Duration| format_ns(time.as_nanos() as u64);
        let per = match row.is_per_step() {
            true => self.unit.as_deref().unwrap_or("step"),
            false if row.is_span_or_kernel() => "call",
            false => "run",
        };
        let cells = [
            Some(name),
            Some(row.change().to_string()),
            row.before().map(time),
            row.after().map(time),
            Some(per.to_owned()),
            row.percent().filter(|percent| percent.is_finite()).map(|percent| format!("{percent:+.1}%")),
            row.noise_ns().map(format_ns),
        ];
        cells.into_iter().map(|cell| cell.unwrap_or_else(|| MISSING.to_owned())).collect()
    }
}

struct MarkdownDiff<'a>(&'a Diff);

/// Users' text stands only in code, where Markdown makes no link, mention or tag of it.
impl fmt::Display for MarkdownDiff<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code =
            |text: &str| format!("`{}`", text.replace('`', "'").replace("\\|", "\\ |").replace('|', "\\|"));
        let (lines, notes) = self.0.table(f.alternate());
        writeln!(f, "| {} |\n| --- | --- | ---: | ---: | --- | ---: | ---: |", TITLES.join(" | "))?;
        for mut cells in lines {
            cells[0] = code(if cells[0].is_empty() { " " } else { &cells[0] });
            cells[4] = code(&cells[4]);
            if cells[1] == Change::Slower.to_string() {
                cells[1] = format!("**{}**", cells[1]);
            }
            writeln!(f, "| {} |", cells.join(" | "))?;
        }
        writeln!(f)?;
        notes.iter().try_for_each(|note| wrap(f, "    ", note, WIDTH))
    }
}
