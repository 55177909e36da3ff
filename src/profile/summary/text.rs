//! A summary as text. No line is wider than 100 columns, whatever the names.

use std::fmt::{self, Formatter};

use unicode_width::UnicodeWidthStr;

use super::findings::quoted;
use super::top::Top;
use super::{Summary, share};
use crate::profile::text::escape::Printable;
use crate::profile::text::format::{count, format_ns};
use crate::profile::text::short::{cut, distinct, plain_kernel, wrap};

const WIDTH: usize = 100;
const NAME_WIDTH: usize = 68;
const DEVICE_WIDTH: usize = 32;
const MAX_DEVICES: usize = 8;

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let steps = self.steps.as_ref().filter(|steps| steps.count > 1).map(|steps| {
            format!(
                ": {} of {}, {} each",
                count(steps.count as u64, "step"),
                quoted(&steps.name),
                format_ns(steps.mean_ns)
            )
        });
        wrap(
            f,
            "",
            &format!(
                "{}{}",
                cut(&self.process, if steps.is_some() { WIDTH / 2 } else { WIDTH }),
                steps.unwrap_or_default()
            ),
            WIDTH,
        )?;
        wrap(f, "", &format!("Verdict: {}; {}.", self.verdict, self.reason), WIDTH)?;
        self.write_devices(f)?;

        let time = if self.span_time == "gpu" { "GPU" } else { self.span_time };
        write_top(f, [&format!("Spans, by self {time} time"), "Calls"], &self.spans, str::to_owned)?;
        write_top(f, ["Kernels, copies and fills", "Calls"], &self.kernels, plain_kernel)?;
        let device = self.main_device.filter(|_| self.devices.len() > 1).map(|index| format!(" {index}"));
        let title = format!("GPU{} idle, by where the host was", device.unwrap_or_default());
        write_top(f, [&title, "Gaps"], &self.idle, str::to_owned)?;
        if !self.gaps.is_empty() {
            writeln!(f)?;
            write_row(f, "Largest gaps, and where the host spent most of each", ["Time", "", "Starts at"])?;
        }
        for gap in &self.gaps {
            let name = cut(&Printable(&gap.host_in).to_string(), NAME_WIDTH);
            write_row(f, &format!("  {name}"), [&format_ns(gap.ns), "", &format_ns(gap.at_ns)])?;
        }

        if !self.findings.is_empty() {
            writeln!(f, "\nFindings")?;
        }
        for (number, finding) in (1..).zip(&self.findings) {
            let (initial, rest) = finding.kind.split_at(1);
            let text = format!("{}{rest}. {}", initial.to_uppercase(), finding.evidence);
            wrap(f, &format!("{number}. "), &text, WIDTH)?;
            wrap(f, "   Try: ", finding.advice, WIDTH)?;
        }
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        for note in &self.notes {
            wrap(f, "", note, WIDTH)?;
        }
        Ok(())
    }
}

impl Summary {
    fn write_devices(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const TITLES: [&str; 6] = ["Time", "Compute", "Copies", "Communication", "+ hidden", "Idle"];
        let write = |f: &mut Formatter<'_>, name: &str, cells: &[String]| {
            let mut line = padded(name, DEVICE_WIDTH);
            for (cell, width) in cells.iter().zip([12, 10, 9, 15, 10, 9]) {
                line += &format!("{cell:>width$}");
            }
            wrap(f, "", &line, WIDTH)
        };
        if !self.devices.is_empty() {
            writeln!(f)?;
            let titles = if self.busy_ns.is_some() { &TITLES[..] } else { &["In spans"] };
            write(f, "Device", &titles.iter().map(|&title| title.to_owned()).collect::<Vec<_>>())?;
        }
        for device in self.devices.iter().take(MAX_DEVICES) {
            let parts = device.split.into_iter().flat_map(|split| {
                [
                    split.compute_ns,
                    split.copies_ns,
                    split.communication_ns,
                    split.hidden_communication_ns,
                    split.idle_ns,
                ]
            });
            let mut cells = vec![format_ns(device.time_ns)];
            cells.extend(parts.map(|ns| percent(share(ns, device.time_ns))));
            write(
                f,
                &cut(&format!("  GPU {} {}", device.index, Printable(&device.name)), DEVICE_WIDTH),
                &cells,
            )?;
        }
        if self.devices.len() > MAX_DEVICES {
            writeln!(f, "  and {} more, which the JSON has", self.devices.len() - MAX_DEVICES)?;
        }
        Ok(())
    }
}

fn write_top(
    f: &mut Formatter<'_>,
    titles: [&str; 2],
    rows: &[Top],
    plain: fn(&str) -> String,
) -> fmt::Result {
    let [title, counted] = titles;
    if !rows.is_empty() {
        writeln!(f)?;
        write_row(f, title, ["Time", "Share", counted])?;
    }
    for (row, name) in rows.iter().zip(distinct(rows.iter().map(|row| plain(&row.name)), NAME_WIDTH)) {
        write_row(
            f,
            &format!("  {name}"),
            [&format_ns(row.ns), &percent(row.share), &row.count.to_string()],
        )?;
    }
    Ok(())
}

fn write_row(f: &mut Formatter<'_>, name: &str, [time, share, last]: [&str; 3]) -> fmt::Result {
    wrap(f, "", &format!("{} {time:>10} {share:>7} {last:>10}", padded(name, NAME_WIDTH + 2)), WIDTH)
}

fn padded(text: &str, width: usize) -> String {
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}
