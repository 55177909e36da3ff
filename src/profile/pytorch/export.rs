//! PyTorch's Chrome trace and folded stacks.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use serde_json::json;

use super::{Averages, EventList, StackMetric, Totals};

impl EventList {
    /// Writes a JSON array with a slice for each event that has a `trace_name`, and the start of an arrow for
    /// each of its kernels.
    pub fn export_chrome_trace(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        let (mut separator, mut arrows) = ("", 0u64);
        out.write_all(b"[")?;
        for event in &self.events {
            let Some(name) = event.trace_name() else { continue };
            let (range, thread) = (event.time_range(), event.thread());
            let (name, start, elapsed) = (json!(name), json!(range.start), json!(range.elapsed_us()));
            let shared = format!(r#""name": {name}, "ts": {start}, "pid": "CPU functions", "args": {{}}"#);
            let tid = match event.is_remote() {
                true => format!(r#"" node_id:{}, thread_id:{thread} ""#, event.node_id()),
                false => thread.to_string(),
            };
            write!(out, r#"{separator}{{{shared}, "ph": "X", "dur": {elapsed}, "tid": {tid}}}"#)?;
            separator = ",\n";
            for _ in event.kernels() {
                write!(
                    out,
                    r#"{separator}{{{shared}, "ph": "s", "tid": {thread}, "cat": "cpu_to_cuda", "id": {arrows}}}"#
                )?;
                arrows += 1;
            }
        }
        out.write_all(b"]")?;
        out.flush()
    }

    /// Writes a line for each event that has a stack and at least a microsecond of `metric`, as flame graph
    /// tools read them. Equal stacks are not merged.
    pub fn export_stacks(&self, out: impl Write, metric: StackMetric) -> io::Result<()> {
        write_stacks(out, self.iter().map(|event| (event.event().frames(), event.totals())), metric)
    }
}

impl Averages {
    /// Like [`EventList::export_stacks`], with a line for each row.
    pub fn export_stacks(&self, out: impl Write, metric: StackMetric) -> io::Result<()> {
        write_stacks(out, self.iter().map(|row| (row.stack(), row.totals())), metric)
    }
}

fn write_stacks<'a>(
    out: impl Write,
    rows: impl Iterator<Item = (&'a [Arc<str>], Totals)>,
    metric: StackMetric,
) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    for (stack, totals) in rows {
        let weight = metric.of(&totals).trunc();
        if !stack.is_empty() && weight > 0.0 {
            let frames: Vec<_> =
                stack.iter().rev().map(|frame| frame.replace([' ', ';', '\t', '\n'], "_")).collect();
            writeln!(out, "{} {weight}", frames.join(";"))?;
        }
    }
    out.flush()
}
