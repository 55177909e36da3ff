//! The driver's own account of what ran in each of a program's spans, against which the layer's figures are checked.
//!
//! The program says which span is open through `cuda_sim_enter` and `cuda_sim_exit`, so the account owes nothing to
//! the layer. The crate's documentation describes the file.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::sync::Arc;

use super::counters::Counters;
use super::table::Handle;

const HEADER: &str = "step\tpath\tcalls\tkernels\tcopies\tfills\tgpu_ns\tkept_bytes\tpeak_bytes\n";

/// Span names joined by `/`. It is empty outside any span.
pub type SpanPath = Arc<str>;

/// What a path did in one step. Only the peak includes the path's children.
#[derive(Default)]
pub struct Tally {
    calls: u64,
    pub kernels: u64,
    pub copies: u64,
    pub fills: u64,
    pub gpu_nanos: u64,
    kept_bytes: i64,
    peak_bytes: u64,
}

/// One thread's outermost span, while it is open.
#[derive(Default)]
struct OpenStep {
    stack: Vec<SpanPath>,
    tallies: BTreeMap<SpanPath, Tally>,
}

pub struct Account {
    file: File,
    /// By thread.
    open: HashMap<u64, OpenStep>,
    steps_written: u64,
    /// The bytes in use in the pools of all devices.
    pool_used: u64,
}

impl Account {
    pub fn new(file: File) -> Self {
        let mut account = Self { file, open: HashMap::new(), steps_written: 0, pool_used: 0 };
        account.write(HEADER);
        account
    }

    pub fn path(&self, thread: Handle) -> SpanPath {
        self.open.get(&thread.0).and_then(|step| step.stack.last()).cloned().unwrap_or_default()
    }

    pub fn enter(&mut self, thread: Handle, name: &str) {
        if self.path(thread).is_empty() {
            // What the thread did since its last step gets a row with an empty path.
            self.end_step(thread.0);
        }
        let path = join(&self.path(thread), name);
        self.open.entry(thread.0).or_default().stack.push(path);
        let pool_used = self.pool_used;
        let tally = self.tally(thread, "");
        tally.calls += 1;
        tally.peak_bytes = tally.peak_bytes.max(pool_used);
    }

    pub fn exit(&mut self, thread: Handle) {
        let stack = &mut self.open.entry(thread.0).or_default().stack;
        stack.pop();
        if stack.is_empty() {
            self.end_step(thread.0);
        }
    }

    /// The tally of the thread's open span. For a graph's node, `captured_in` is the path in which it was captured,
    /// and is put below that span.
    pub fn tally(&mut self, thread: Handle, captured_in: &str) -> &mut Tally {
        let path = join(&self.path(thread), captured_in);
        self.open.entry(thread.0).or_default().tallies.entry(path).or_default()
    }

    /// Notes an allocation from a pool or, if `bytes` is negative, a free.
    pub fn allocated(&mut self, thread: Handle, bytes: i64) {
        self.pool_used = self.pool_used.saturating_add_signed(bytes);
        self.tally(thread, "").kept_bytes += bytes;
        for step in self.open.values_mut() {
            for path in &step.stack {
                let tally = step.tallies.entry(Arc::clone(path)).or_default();
                tally.peak_bytes = tally.peak_bytes.max(self.pool_used);
            }
        }
    }

    /// Writes what is still open, and a last line with the harm that the program did.
    pub fn finish(mut self, counters: &Counters) {
        for thread in self.open.keys().copied().collect::<Vec<_>>() {
            self.end_step(thread);
        }
        let Counters { misuses, ruined_captures, .. } = counters;
        self.write(&format!("# misuses={misuses} ruined_captures={ruined_captures}\n"));
    }

    fn end_step(&mut self, thread: u64) {
        let Some(step) = self.open.remove(&thread) else { return };
        let mut rows = String::new();
        for (path, Tally { calls, kernels, copies, fills, gpu_nanos, kept_bytes, peak_bytes }) in step.tallies
        {
            let step = self.steps_written;
            let work = format!("{kernels}\t{copies}\t{fills}\t{gpu_nanos}");
            let _ = writeln!(rows, "{step}\t{path}\t{calls}\t{work}\t{kept_bytes}\t{peak_bytes}");
        }
        self.steps_written += 1;
        self.write(&rows);
    }

    fn write(&mut self, text: &str) {
        self.file.write_all(text.as_bytes()).expect("the file of CUDA_SIM_ACCOUNT can be written");
    }
}

fn join(parent: &SpanPath, child: &str) -> SpanPath {
    match (&**parent, child) {
        (_, "") => Arc::clone(parent),
        ("", _) => child.into(),
        _ => format!("{parent}/{child}").into(),
    }
}
