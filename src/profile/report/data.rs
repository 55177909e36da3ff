//! A report's rows as CSV and JSON. Both have the same columns.

use std::io::{self, Write};

use serde::ser::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Report, Row, Times};
use crate::profile::Measure;
use crate::profile::text::escape::{Printable, spreadsheet_text};

/// Rises when a column changes its meaning or goes away.
const VERSION: u32 = 1;

type DataColumn = (String, Box<dyn Fn(&Row) -> Value>);

fn columns() -> Vec<DataColumn> {
    let column = |name: &str, cell: fn(&Row) -> Value| -> DataColumn { (name.to_owned(), Box::new(cell)) };
    let mut columns = vec![
        column("name", |row| row.name().into()),
        column("path", |row| row.path().into()),
        column("depth", |row| row.depth().into()),
        column("is_kernel", |row| row.is_kernel().into()),
        column("calls", |row| row.calls().into()),
    ];
    type Statistic = (&'static str, fn(&Times) -> u64);
    let statistics: [Statistic; 7] = [
        ("count", |times| times.count),
        ("self_ns", |times| times.self_ns),
        ("total_ns", |times| times.total_ns),
        ("mean_ns", |times| times.mean_ns),
        ("p50_ns", |times| times.p50_ns),
        ("p99_ns", |times| times.p99_ns),
        ("max_ns", |times| times.max_ns),
    ];
    for (measure, prefix) in Measure::ALL.into_iter().zip(["host", "gpu", "kernel"]) {
        for (name, pick) in statistics {
            columns
                .push((format!("{prefix}_{name}"), Box::new(move |row| row.times(measure).map(pick).into())));
        }
    }
    columns.extend([
        column("near_noise_floor", |row| row.near_noise_floor().into()),
        column("flops", |row| row.flops().into()),
        column("flops_per_second", |row| row.flops_per_second().into()),
        column("bytes", |row| row.bytes().into()),
        column("bytes_per_second", |row| row.bytes_per_second().into()),
        column("shapes", |row| row.shapes().into()),
        column("stack", |row| row.stack().next().map(|_| row.group.stack.join(";")).into()),
        column("idle_share", |row| row.idle_share().into()),
        column("memory_bytes", |row| row.memory().into()),
        column("self_memory_bytes", |row| row.self_memory().into()),
        column("busy_ns", |row| row.busy_ns.into()),
    ]);
    columns
}

impl Report<'_> {
    /// Writes a line of titles and one for each row. Times are nanoseconds, and what is not known is empty.
    ///
    /// Text that a spreadsheet would run as a formula gets a leading apostrophe, and control characters are escaped.
    ///
    /// Read the columns by name, as more may be added.
    ///
    /// | Column | Content |
    /// | --- | --- |
    /// | `name`, `path`, `depth` | The row, and its place when grouped by path or instance |
    /// | `is_kernel` | Whether the row is of something that ran on the GPU, and not of a span |
    /// | `calls` | Entries, timed or not |
    /// | `host_`, `gpu_` or `kernel_`, then `count` | Entries that have that time |
    /// | The same, then `self_ns`, `total_ns`, `mean_ns`, `p50_ns`, `p99_ns`, `max_ns` | Their [times](Times) |
    /// | `near_noise_floor` | Whether the mean GPU time is under 10 us |
    /// | `busy_ns`, `idle_share` | [`Row::busy_time`] and [`Row::idle_share`] |
    /// | `memory_bytes`, `self_memory_bytes` | Device memory allocated less that freed, if that was followed |
    /// | `flops`, `flops_per_second`, `bytes`, `bytes_per_second` | From the fields of those names |
    /// | `shapes`, `stack` | When grouped by them; frames are innermost first, joined by `;` |
    pub fn write_csv(&self, out: impl Write) -> io::Result<()> {
        let columns = columns();
        let mut out = csv::Writer::from_writer(out);
        let as_io = |error: csv::Error| match error.kind() {
            csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
            _ => io::Error::other(error),
        };
        out.write_record(columns.iter().map(|(name, _)| name)).map_err(as_io)?;
        for row in self.rows() {
            let cells = columns.iter().map(|(_, cell)| match cell(row) {
                Value::Null => String::new(),
                Value::String(text) => spreadsheet_text(&Printable(&text).to_string()).into_owned(),
                other => other.to_string(),
            });
            out.write_record(cells).map_err(as_io)?;
        }
        out.flush()
    }

    /// Writes `{"version", "caveats", "rows"}`. Times are nanoseconds, and what is not known is `null`.
    pub fn write_json(&self, out: impl Write) -> io::Result<()> {
        let columns = columns();
        let mut out = io::BufWriter::new(out);
        write!(out, r#"{{"version":{VERSION},"caveats":{},"rows":["#, json!(self.profile.caveats()))?;
        for (index, row) in self.rows().enumerate() {
            out.write_all(if index == 0 { b"\n" } else { b",\n" })?;
            serde_json::to_writer(&mut out, &RowAsJson(&columns, row))?;
        }
        out.write_all(b"\n]}\n")?;
        out.flush()
    }
}

struct RowAsJson<'a>(&'a [DataColumn], &'a Row);

impl Serialize for RowAsJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, cell)| (name, cell(self.1))))
    }
}
