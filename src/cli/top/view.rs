//! The change between two readings, and the lines that stand above the table.

use ratatui::style::{Color, Modifier, Style};

use super::figures::{count, percent};
use super::memory::MemoryByPath;
use super::page::{ScrapedPage, SpanSeries};
use crate::export::prometheus_label;
use crate::model::Problem;
use crate::profile::summed::SummedTree;
use crate::profile::text::escape::printable;

/// The reasons for which entries go untimed when all is well.
const NORMAL_REASONS: [&str; 3] = ["sampled_out", "unbound", "capturing"];
/// Work that has been unfinished for this many seconds is pointed out before the layer calls it a stall.
const OLD_WORK: f64 = 5.0;

pub const PLAIN: Style = Style::new();
pub const FAINT: Style = Style::new().add_modifier(Modifier::DIM);
pub const WARNING: Style = Style::new().fg(Color::Yellow);
pub const ALARM: Style = Style::new().fg(Color::Red).add_modifier(Modifier::BOLD);

/// What happened over the last `seconds`.
pub struct View {
    pub page: ScrapedPage,
    /// `None` if the address serves only the page.
    pub tree: Option<SummedTree>,
    /// Empty if the address does not serve it, and in a grouped view, since memory has no labels.
    pub memory: MemoryByPath,
    /// The labels that the spans are grouped by.
    pub by: Vec<String>,
    pub seconds: f64,
}

impl View {
    fn total(&self, of: impl Fn(&SpanSeries) -> Option<f64>) -> Option<f64> {
        self.page.spans.values().filter_map(of).reduce(|a, b| a + b).filter(|&total| total > 0.0)
    }

    fn is_idle(&self) -> bool {
        self.total(|span| span.time).or(self.total(|span| span.kernel_time)).is_none()
    }

    /// Whether the process's status has something to add.
    pub fn needs_status(&self) -> bool {
        self.is_idle() || self.page.incidents.values().any(|&count| count > 0.0)
    }

    /// The totals, and what is wrong.
    pub fn header(&self) -> Vec<(Style, String)> {
        let page = &self.page;
        let of_wall_clock = |time: f64| percent(time / self.seconds);
        let parts = [
            self.total(|span| span.time).map(|time| format!("GPU time {}", of_wall_clock(time))),
            self.total(|span| span.kernel_time).map(|time| format!("kernels {}", of_wall_clock(time))),
            (page.unattributed > 0.0).then(|| format!("under no span {}", of_wall_clock(page.unattributed))),
            self.total(|span| Some(span.work)).map(|work| format!("work {}/s", count(work / self.seconds))),
            page.split_error.map(|error| format!("split error {}", percent(error))),
            Some(format!("overhead {:.2}%", 100.0 * page.overhead / self.seconds)),
        ];
        let mut lines = vec![(PLAIN, Vec::from_iter(parts.into_iter().flatten()).join("   "))];
        for kind in &page.problems {
            let known = Problem::ALL.iter().find(|problem| problem.label() == kind);
            let advice = known.map(|problem| format!(": {problem}")).unwrap_or_default();
            lines.push((ALARM, format!("Problem {}{advice}", printable(kind))));
        }
        for (kind, &total) in page.incidents.iter().filter(|(_, total)| **total > 0.0) {
            let plural = if total > 1.0 { "s" } else { "" };
            lines.push((
                ALARM,
                format!("Incident: {total} {}{plural} since the process started", printable(kind)),
            ));
        }
        if page.pending_age >= OLD_WORK {
            let (age, pending) = (page.pending_age, page.pending);
            lines.push((
                WARNING,
                format!("The oldest unfinished work is {age:.0} s old; {pending} entries are pending"),
            ));
        }
        for (reason, &total) in &page.untimed {
            if total > 0.0 && (self.is_idle() || !NORMAL_REASONS.contains(&reason.as_str())) {
                let rate = count(total / self.seconds);
                lines.push((WARNING, format!("Not timed: {rate} entries/s, {}", printable(reason))));
            }
        }
        if self.is_idle() {
            lines.push((WARNING, "No span got GPU time in this period".into()));
        } else {
            lines.extend(self.hints());
        }
        lines
    }

    fn hints(&self) -> Vec<(Style, String)> {
        let mut lines = Vec::new();
        for label in self.by.iter().filter(|label| !self.page.labels.contains(&prometheus_label(label))) {
            let label = printable(label);
            lines.push((
                WARNING,
                format!("No span has the label {label}: list it in TRACING_CUDA_ATTRIBUTES"),
            ));
        }
        let fields =
            Vec::from_iter(self.page.labels.iter().filter(|it| *it != "hw_id").map(|it| printable(it)));
        if self.by.is_empty() && !fields.is_empty() {
            lines.push((FAINT, format!("To group by labels, add --by {}", fields.join(","))));
        }
        if self.tree.is_none() {
            lines.push((FAINT, "This address serves no call tree, so spans are listed by name".into()));
        }
        lines
    }
}
