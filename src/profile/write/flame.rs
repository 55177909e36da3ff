//! Flame graphs: folded stacks, and SVG.

use std::io::{self, Write};

use crate::profile::text::escape::Printable;
use crate::profile::{GroupBy, Measure, Order, Profile, Row};

/// Whatever is under a stack this deep or this long becomes one frame, so that output stays linear.
const MAX_DEPTH: usize = 1024;
const MAX_STACK_BYTES: usize = 64 * 1024;

impl Profile {
    /// Writes a line for each call path with its self time in nanoseconds, as flame graph tools read them:
    /// `step;block;linear 81200`. With [`Measure::Kernel`] the kernels are the leaves.
    ///
    /// A `;` in a name becomes `_`, as do spaces that would make it read as a count or a comment. Whatever lies
    /// under 1,024 frames, or under 64 KiB of names, becomes one frame, `…`.
    pub fn write_folded_stacks(&self, out: impl Write, measure: Measure) -> io::Result<()> {
        let mut out = io::BufWriter::new(out);
        let report = self.report(GroupBy::Path).sort(Order::TotalTime(measure));
        // An entry's own kernel time is in the rows under it.
        let weight = |row: &Row| {
            let times = row.times(measure).filter(|_| row.is_kernel() == (measure == Measure::Kernel));
            times.map_or(0, |times| times.self_total().as_nanos())
        };
        let (mut stack, mut ends) = (String::new(), Vec::new());
        let mut rows = report.rows().peekable();
        while let Some(row) = rows.next() {
            ends.truncate(row.depth());
            stack.truncate(ends.last().copied().unwrap_or(0));
            stack.extend((row.depth() > 0).then_some(';'));
            let mut self_ns = weight(row);
            if row.depth() < MAX_DEPTH && stack.len() < MAX_STACK_BYTES {
                stack.push_str(&frame(row.name()));
            } else {
                stack.push('…');
                while let Some(other) = rows.next_if(|other| other.depth() >= row.depth()) {
                    self_ns += weight(other);
                }
            }
            ends.push(stack.len());
            if self_ns > 0 {
                writeln!(out, "{stack} {self_ns}")?;
            }
        }
        out.flush()
    }

    /// Saves a flame graph as SVG, in which a browser can zoom and search. `path` is treated as in
    /// [`Profile::export_chrome_trace`]. It fails if the profile has none of this kind of time.
    ///
    /// It needs the feature `flamegraph`, which brings in the crate `inferno` under the CDDL.
    #[cfg(feature = "flamegraph")]
    pub fn export_flame_graph(
        &self,
        path: impl AsRef<std::path::Path>,
        measure: Measure,
    ) -> crate::error::Result<()> {
        let mut folded = Vec::new();
        self.write_folded_stacks(&mut folded, measure)
            .map_err(|error| crate::error::Error::io("cannot fold stacks", error))?;
        let (subject, path) = (self.process.to_string(), self.process.expand_path(path));
        draw_flame_graph(&String::from_utf8_lossy(&folded), measure, &subject, &self.caveats(), &path)
    }
}

/// Saves folded stacks as SVG, in their own order. `subject` begins the title.
#[cfg(feature = "flamegraph")]
pub(crate) fn draw_flame_graph(
    folded: &str,
    measure: Measure,
    subject: &str,
    caveats: &[String],
    path: &std::path::Path,
) -> crate::error::Result<()> {
    use inferno::flamegraph::{self, Options, TextTruncateDirection};

    use crate::error::Error;

    let mut weights = folded.lines().map(|line| line.rsplit(' ').next()?.parse::<i64>().ok());
    match weights.try_fold(0i64, |sum, weight| sum.checked_add(weight?)) {
        Some(0) => return Err(Error::invalid_input(format!("the profile has no {measure} to draw"))),
        None => return Err(Error::invalid_input(format!("the profile's {measure} is too long to draw"))),
        Some(_) => {}
    }
    let mut options = Options::default();
    let gaps = if measure == Measure::Gpu { ", idle gaps included" } else { "" };
    options.title = format!("{subject}: {measure}{gaps}");
    options.subtitle = (!caveats.is_empty()).then(|| caveats.join(" "));
    options.count_name = "ns".to_owned();
    options.name_type = "Span:".to_owned();
    options.deterministic = true;
    options.text_truncate_direction = TextTruncateDirection::Right;
    // This mode keeps the order of the stacks, but reads it backwards.
    options.flame_chart = true;
    super::file::write_whole(path, |out| flamegraph::from_lines(&mut options, folded.lines().rev(), out))
}

/// A name that tools read as one frame, and not as several, a comment or a count.
pub(crate) fn frame(name: &str) -> String {
    let name = Printable(name).to_string().replace(';', "_");
    let last_word = name.rsplit(' ').next().unwrap_or_default();
    let misleads = name.starts_with('#')
        || name.trim() != name
        || last_word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    match name.as_str() {
        "" => "(unnamed)".to_owned(),
        _ if misleads => name.replace(char::is_whitespace, "_"),
        _ => name,
    }
}
