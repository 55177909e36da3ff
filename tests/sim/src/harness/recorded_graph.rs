//! Captures the recorded graph of a real model through real driver calls.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DriverError, result};

use super::gpu::{CaptureMode, Gpu, Kernel};
use super::graph::Graph;
use super::library;

const ROWS: &str = include_str!("../../../data/recordings/llama-graph.tsv");
const TOTALS: &str = include_str!("../../../data/recordings/llama-graph.totals.tsv");

#[derive(Clone, Copy)]
enum RecordedOp {
    Enter(&'static str),
    Exit,
    Kernel { kernel: Kernel, nanos: u64 },
    Copy { nanos: u64 },
    Alloc,
    Free,
}

/// One token of a small Llama as a graph, as recorded on an H100: 2,712 nodes and 422 entries. It must outlive the replays.
pub struct RecordedGraph {
    ops: Vec<RecordedOp>,
    gpu: Gpu,
    stream: Arc<CudaStream>,
    /// Both ends of every copy.
    scratch: CudaSlice<u8>,
}

fn table(text: &'static str) -> impl Iterator<Item = Vec<&'static str>> {
    text.lines().skip(1).map(|line| line.split('\t').collect())
}

fn number(text: &str) -> u64 {
    text.parse().expect("a number")
}

impl RecordedGraph {
    /// The name under which [`Self::totals`] lists what was captured outside any span.
    pub const OUTSIDE: &str = "(the replay)";

    /// Gets ready to capture on `stream`. Each kernel is `spin` under its recorded name.
    pub fn llama(gpu: &Gpu, stream: &Arc<CudaStream>) -> Self {
        gpu.context().bind_to_thread().expect("the context is alive");
        let mut names: Vec<_> = table(ROWS).filter(|row| row[0] == "kernel").map(|row| row[1]).collect();
        names.sort_unstable();
        names.dedup();
        let kernels = Kernel::spins(&names);
        let kernel = |name| kernels[names.binary_search(&name).expect("it is listed")];
        let ops = table(ROWS).map(|row| match row[0] {
            "enter" => RecordedOp::Enter(row[1]),
            "exit" => RecordedOp::Exit,
            "kernel" => RecordedOp::Kernel { kernel: kernel(row[1]), nanos: number(row[4]) },
            "copy" => RecordedOp::Copy { nanos: number(row[4]) },
            "alloc" => RecordedOp::Alloc,
            "free" => RecordedOp::Free,
            other => panic!("unknown operation {other}"),
        });
        let scratch = stream.alloc_zeros(8).expect("cuMemAlloc");
        Self { ops: ops.collect(), gpu: gpu.clone(), stream: Arc::clone(stream), scratch }
    }

    /// Each span's name, its entries, and the time of its own kernels in one replay.
    pub fn totals() -> impl Iterator<Item = (&'static str, u64, Duration)> {
        table(TOTALS).map(|row| (row[0], number(row[1]), Duration::from_nanos(number(row[3]))))
    }

    /// Captures the model `passes` times over into one graph. At each entry `enter` gets the span's name, and what it
    /// returns is dropped at the exit.
    pub fn capture<Guard>(&self, passes: usize, mut enter: impl FnMut(&'static str) -> Guard) -> Graph {
        let scratch = self.scratch.device_ptr(&self.stream).0;
        let (mut open, mut allocations) = (Vec::new(), Vec::new());
        let work = || {
            for &op in std::iter::repeat_n(&self.ops, passes).flatten() {
                match op {
                    RecordedOp::Enter(name) => open.push(enter(name)),
                    RecordedOp::Exit => drop(open.pop()),
                    _ => self.call_driver(op, scratch, &mut allocations).expect("the recorded call succeeds"),
                }
            }
        };
        self.gpu.capture(&self.stream, CaptureMode::Global, work).expect("nothing ruins the capture")
    }

    fn call_driver(
        &self,
        op: RecordedOp,
        scratch: u64,
        allocations: &mut Vec<u64>,
    ) -> Result<(), DriverError> {
        let stream = self.stream.cu_stream();
        // SAFETY: `scratch` has 8 bytes, and each free follows an allocation.
        unsafe {
            match op {
                RecordedOp::Kernel { kernel, nanos } => kernel.launch(&self.stream, nanos),
                RecordedOp::Copy { nanos } => {
                    if let Some(control) = library::loaded() {
                        (control.next_transfer_takes)(nanos);
                    }
                    result::memcpy_dtod_async(scratch + 4, scratch, 4, stream)
                }
                RecordedOp::Alloc => {
                    result::malloc_async(stream, 512).map(|address| allocations.push(address))
                }
                RecordedOp::Free => result::free_async(allocations.pop().expect("allocated"), stream),
                RecordedOp::Enter(_) | RecordedOp::Exit => unreachable!("spans make no driver call"),
            }
        }
    }
}
