//! Turns the change between two readings into lines of text. A figure that is not known shows as `-`, never as zero.

use unicode_width::UnicodeWidthStr;

use super::page::{Page, Span};
use crate::profile::text::escape::printable;
use crate::profile::text::short::cut;

const BAR_WIDTH: usize = 10;
const MIN_WIDTH_FOR_BARS: usize = 90;
const MIN_NAME_WIDTH: usize = 8;
const UNKNOWN: &str = "-";
/// The reasons for which entries go untimed when all is well.
const NORMAL_REASONS: [&str; 3] = ["sampled_out", "unbound", "capturing"];
/// Work that has been unfinished for this many seconds is pointed out before the layer calls it a stall.
const OLD_WORK: f64 = 5.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Plain,
    Title,
    Heading,
    Warning,
    Alarm,
    Faint,
}

pub struct Line {
    pub text: String,
    pub style: Style,
}

impl Line {
    pub fn new(style: Style, text: impl Into<String>) -> Self {
        Self { text: text.into(), style }
    }
}

/// What happened over the last `seconds`.
pub struct View {
    pub added: Page,
    pub seconds: f64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Order {
    #[default]
    Share,
    Calls,
    P99,
    Name,
}

impl Order {
    pub const ALL: [Self; 4] = [Self::Name, Self::Share, Self::Calls, Self::P99];

    fn heading(self) -> &'static str {
        match self {
            Self::Share => "GPU%",
            Self::Calls => "CALLS/S",
            Self::P99 => "P99",
            Self::Name => "SPAN",
        }
    }

    fn key(self, span: &Span) -> f64 {
        match self {
            Self::Share => span.time.or(span.kernel_time).unwrap_or(-1.0),
            Self::Calls => span.calls,
            Self::P99 => span.quantile(0.99).unwrap_or(-1.0),
            Self::Name => 0.0,
        }
    }
}

impl View {
    fn total(&self, of: impl Fn(&Span) -> Option<f64>) -> Option<f64> {
        self.added.spans.values().filter_map(of).reduce(|a, b| a + b).filter(|&total| total > 0.0)
    }

    fn is_idle(&self) -> bool {
        self.total(|span| span.time).or(self.total(|span| span.kernel_time)).is_none()
    }

    /// Whether the process's status has something to add.
    pub fn needs_status(&self) -> bool {
        self.is_idle() || self.added.incidents.values().any(|&count| count > 0.0)
    }

    /// The totals, and what is wrong.
    pub fn header(&self) -> Vec<Line> {
        let page = &self.added;
        let of_wall_clock = |time: f64| percent(time / self.seconds);
        let parts = [
            self.total(|span| span.time).map(|time| format!("GPU time {}", of_wall_clock(time))),
            self.total(|span| span.kernel_time).map(|time| format!("kernels {}", of_wall_clock(time))),
            self.total(|span| Some(span.work)).map(|work| format!("work {}/s", count(work / self.seconds))),
            page.split_error.map(|error| format!("split error {}", percent(error))),
            Some(format!("overhead {:.2}%", 100.0 * page.overhead / self.seconds)),
        ];
        let mut lines =
            vec![Line::new(Style::Plain, Vec::from_iter(parts.into_iter().flatten()).join("   "))];
        for kind in &page.problems {
            let known = crate::Problem::ALL.iter().find(|problem| problem.label() == kind);
            let text = known.map_or_else(|| format!("Problem: {}", printable(kind)), ToString::to_string);
            lines.push(Line::new(Style::Alarm, text));
        }
        for (kind, &total) in page.incidents.iter().filter(|(_, total)| **total > 0.0) {
            let plural = if total > 1.0 { "s" } else { "" };
            let text = format!("Incident: {total} {}{plural} since the process started", printable(kind));
            lines.push(Line::new(Style::Alarm, text));
        }
        if page.pending_age >= OLD_WORK {
            let (age, pending) = (page.pending_age, page.pending);
            let text = format!("The oldest unfinished work is {age:.0} s old; {pending} entries are pending");
            lines.push(Line::new(Style::Warning, text));
        }
        for (reason, &total) in &page.untimed {
            if total > 0.0 && (self.is_idle() || !NORMAL_REASONS.contains(&reason.as_str())) {
                let text =
                    format!("Not timed: {} entries/s, {}", count(total / self.seconds), printable(reason));
                lines.push(Line::new(Style::Warning, text));
            }
        }
        if self.is_idle() {
            lines.push(Line::new(Style::Warning, "No span got GPU time in this period"));
        }
        lines
    }

    /// The heading, then a row for each span. Names are cut so that rows fit in `width`, if they can.
    pub fn table(&self, order: Order, width: usize) -> Vec<Line> {
        let mut spans = Vec::from_iter(&self.added.spans);
        spans.sort_by(|(_, a), (_, b)| order.key(b).total_cmp(&order.key(a)));
        let (time, kernels) = (self.total(|span| span.time), self.total(|span| span.kernel_time));
        let work = self.total(|span| Some(span.work));
        // Where a runtime hides its stream, kernel time is all that is known.
        let own_time = |span: &Span| if time.is_some() { span.time } else { span.kernel_time };
        let share = |span: &Span| Some(own_time(span)? / time.or(kernels)?);

        let mut columns = Vec::new();
        let mut add = |heading: &str, is_left: bool, cell: &dyn Fn(&str, &Span) -> Option<String>| {
            let mark = if heading == order.heading() { "▾" } else { " " };
            let heading = if is_left { format!("{heading}{mark}") } else { format!("{mark}{heading}") };
            let cells = spans.iter().map(|(name, span)| cell(name, span).unwrap_or(UNKNOWN.into()));
            columns.push(Column::new([heading].into_iter().chain(cells).collect(), is_left));
        };
        add("SPAN", true, &|name, _| Some(printable(name)));
        add("GPU%", false, &|_, span| share(span).map(percent));
        if width >= MIN_WIDTH_FOR_BARS {
            add("", true, &|_, span| Some(bar(share(span).unwrap_or(0.0))));
        }
        add("CALLS/S", false, &|_, span| Some(count(span.calls / self.seconds)));
        add("P50", false, &|_, span| span.quantile(0.5).map(duration));
        add("P99", false, &|_, span| span.quantile(0.99).map(duration));
        if let Some(work) = work {
            add("PER UNIT", false, &|_, span| Some(duration(own_time(span)? / work)));
        }
        if kernels.is_some() {
            add("KERNEL/S", false, &|_, span| Some(duration(span.kernel_time? / self.seconds)));
        }
        add("VERDICT", true, &|_, span| Some(verdict(span).unwrap_or_default()));

        let others: usize = columns[1..].iter().map(|column| column.width + Column::GAP.len()).sum();
        columns[0].width = columns[0].width.min(width.saturating_sub(others).max(MIN_NAME_WIDTH));
        let row = |index: usize| {
            let cells = Vec::from_iter(columns.iter().map(|column| column.cell(index)));
            Line::new(
                if index == 0 { Style::Heading } else { Style::Plain },
                cells.join(Column::GAP).trim_end(),
            )
        };
        (0..=spans.len()).map(row).collect()
    }
}

struct Column {
    cells: Vec<String>,
    width: usize,
    is_left: bool,
}

impl Column {
    const GAP: &str = "  ";
    /// Wide enough for any figure, so that the columns stay in place from one second to the next.
    const FIGURE_WIDTH: usize = 6;

    fn new(cells: Vec<String>, is_left: bool) -> Self {
        Self {
            width: cells.iter().map(|cell| cell.width()).fold(Self::FIGURE_WIDTH, usize::max),
            cells,
            is_left,
        }
    }

    fn cell(&self, index: usize) -> String {
        let text = cut(&self.cells[index], self.width);
        let padding = " ".repeat(self.width.saturating_sub(text.width()));
        if self.is_left { text + &padding } else { padding + &text }
    }
}

/// What most steps showed, with their share if the others disagree.
fn verdict(span: &Span) -> Option<String> {
    let (label, &most) = span.verdicts.iter().filter(|(_, n)| **n > 0.0).max_by(|a, b| a.1.total_cmp(b.1))?;
    let name = match label.as_str() {
        "gpu_bound" => "GPU-bound".into(),
        "host_bound" => "host-bound".into(),
        other => printable(&other.replace('_', " ")),
    };
    let share = most / span.verdicts.values().sum::<f64>();
    Some(if share < 0.9 { format!("{name} {:.0}%", 100.0 * share) } else { name })
}

fn bar(share: f64) -> String {
    const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let eighths = (share.clamp(0.0, 1.0) * (8 * BAR_WIDTH) as f64).round() as usize;
    format!("{:BAR_WIDTH$}", "█".repeat(eighths / 8) + EIGHTHS[eighths % 8])
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn duration(seconds: f64) -> String {
    scaled(seconds * 1e9, &["ns", "us", "ms", "s"])
}

fn count(amount: f64) -> String {
    scaled(amount, &["", "k", "M", "G"])
}

/// Three digits, in the first of `units` that has room for them. Each unit is 1,000 times the one before.
fn scaled(mut amount: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while amount >= 999.5 && unit + 1 < units.len() {
        amount /= 1000.0;
        unit += 1;
    }
    let decimals = if amount > 0.0 { usize::from(amount < 99.95) + usize::from(amount < 9.995) } else { 0 };
    format!("{amount:.decimals$}{}", units[unit])
}
