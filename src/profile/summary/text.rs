//! A summary as text. No line is wider than 100 columns, whatever the names.

use std::fmt::{self, Formatter};

use unicode_width::UnicodeWidthStr;

use super::data::{Summary, TopRow};
use crate::profile::text::escape::Printable;
use crate::profile::text::format::{format_ns, share};
use crate::profile::text::short::{cut, distinct, plain_kernel, quoted, wrap};

const WIDTH: usize = 100;
const NAME_WIDTH: usize = 68;
const DEVICE_WIDTH: usize = 32;
const MAX_DEVICES: usize = 8;
/// Less idle time than this share is not worth listing.
const LISTED_IDLE_SHARE: f64 = 0.03;

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let title = match self.steps.as_ref().filter(|steps| steps.count > 1) {
            Some(steps) => {
                let (process, name, each) =
                    (cut(&self.process, WIDTH / 2), quoted(&steps.name), format_ns(steps.mean_ns));
                match steps.is_phase {
                    true => {
                        format!(
                            "{process}: {} repeats, {each} each, from one {name} to the next",
                            steps.count
                        )
                    }
                    false => format!("{process}: {} steps of {name}, {each} each", steps.count),
                }
            }
            None => cut(&self.process, WIDTH),
        };
        wrap(f, "", &title, WIDTH)?;
        wrap(f, "", &format!("Verdict: {}; {}.", self.verdict, self.reason), WIDTH)?;
        if let Some(memory) = &self.memory {
            wrap(f, "", &memory.to_string(), WIDTH)?;
        }
        self.write_devices(f)?;

        let time = if self.span_time == "gpu" { "GPU" } else { self.span_time };
        write_top(f, [&format!("Spans, by self {time} time"), "Calls"], &self.spans, str::to_owned)?;
        write_top(f, ["Kernels, copies and fills", "Calls"], &self.kernels, plain_kernel)?;
        self.write_idle(f)?;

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
    fn write_idle(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let main = self.devices.iter().find(|device| Some(device.index) == self.main_device);
        let idle_ns: u64 = self.idle.iter().map(|place| place.ns).sum();
        if main.is_none_or(|main| share(idle_ns, main.time_ns) < LISTED_IDLE_SHARE) {
            return Ok(());
        }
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
        Ok(())
    }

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
    rows: &[TopRow],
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
