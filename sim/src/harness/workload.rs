//! Replays one recorded step of a real model through real driver calls.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DriverError, result};

use super::gpu::{Kernel, nanos};
use super::library;
use crate::driver::costs;

/// How much longer than its usual cost a driver call may take and still count as part of the recorded gap.
const SLACK: u64 = 400;

#[derive(Clone, Copy, PartialEq)]
enum Op {
    Enter { span: usize },
    Exit,
    Kernel { name: usize },
    ToDevice,
    ToHost,
    OnDevice,
    Fill,
    Alloc { slot: usize },
    Free { slot: usize },
}

#[derive(Clone, Copy)]
struct Row {
    /// Host time since the row before.
    gap: Duration,
    op: Op,
    gpu: Duration,
    bytes: usize,
}

/// One place in a step where a span is entered, like one stored span of one module of the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SpanSite {
    /// The span's name.
    pub name: &'static str,
    /// The index of the site around it.
    pub parent: Option<usize>,
}

/// What the recording gives for all of a step's entries with one name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SpanTotals {
    /// The spans' name.
    pub name: &'static str,
    /// How often they are entered.
    pub entries: u64,
    /// Their own kernels, copies and fills.
    pub launches: u64,
    /// How long those ran.
    pub self_kernel_time: Duration,
    /// The same, with their children's.
    pub kernel_time: Duration,
}

/// One step of a candle model, as recorded on an H100.
///
/// ```
/// # use tracing_cuda_sim::{Sim, Workload};
/// # use tracing_cuda_sim as sim;
/// let sim = Sim::start();
/// let workload = Workload::minilm();
/// let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
/// let mut replay = workload.on(&sim.gpu(0).per_thread());
/// replay.step(|site| spans[site].enter());
/// assert_eq!(sim.counters().gpu_work, workload.kernel_time());
/// ```
#[derive(Clone)]
pub struct Workload {
    name: &'static str,
    step_time: Duration,
    rows: Vec<Row>,
    spans: Vec<SpanSite>,
    kernels: Vec<&'static str>,
    totals: Vec<SpanTotals>,
}

/// A `tracing` span at TRACE level for one of the names in the recordings. The calling crate needs `tracing`.
#[macro_export]
macro_rules! recorded_span {
    ($name:expr) => {
        $crate::recorded_span!($name; "attn" "attn-rot" "block" "embeddings" "encoder" "hidden-act" "inter" "layer"
            "layer-norm" "linear" "mlp" "model" "out" "rms-norm" "self-attn" "self-out" "softmax" "step")
    };
    ($name:expr; $($known:literal)*) => {
        match $name {
            $($known => ::tracing::trace_span!($known),)*
            other => panic!("no recording has a span named {other}"),
        }
    };
}

macro_rules! recording {
    ($name:literal, $step_micros:literal) => {
        Workload::parse(
            $name,
            Duration::from_micros($step_micros),
            include_str!(concat!("../../../tests/data/recordings/", $name, ".tsv")),
            include_str!(concat!("../../../tests/data/recordings/", $name, ".totals.tsv")),
        )
    };
}

fn table(text: &'static str) -> impl Iterator<Item = [&'static str; 5]> {
    text.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>().try_into().expect("five columns"))
}

fn number(text: &str) -> u64 {
    text.parse().expect("a number")
}

impl Workload {
    /// A small BERT: 101 entries and 329 launches in 2.49 ms, host-bound.
    pub fn minilm() -> Self {
        recording!("minilm", 2_490)
    }

    /// One token of a small Llama: 423 entries and 1,057 launches in 9.22 ms, host-bound.
    pub fn llama() -> Self {
        recording!("llama", 9_220)
    }

    /// A large batch through BERT: 197 entries and 576 launches in 79.2 ms, GPU-bound.
    pub fn bert() -> Self {
        recording!("bert", 79_200)
    }

    /// All three.
    pub fn all() -> [Self; 3] {
        [Self::minilm(), Self::llama(), Self::bert()]
    }

    fn parse(name: &'static str, step_time: Duration, rows: &'static str, totals: &'static str) -> Self {
        let totals = table(totals).map(|[name, entries, launches, own, all]| SpanTotals {
            name,
            entries: number(entries),
            launches: number(launches),
            self_kernel_time: Duration::from_nanos(number(own)),
            kernel_time: Duration::from_nanos(number(all)),
        });
        let mut this =
            Self { name, step_time, rows: vec![], spans: vec![], kernels: vec![], totals: totals.collect() };
        let mut open = Vec::new();
        // The recording has no addresses, so a free goes with the latest allocation of its size.
        let mut allocated = HashMap::<_, Vec<usize>>::new();
        let mut previous = 0;
        for (index, [host, op, name, gpu, bytes]) in table(rows).enumerate() {
            let op = match (op, name) {
                ("enter", _) => {
                    this.spans.push(SpanSite { name, parent: open.last().copied() });
                    open.push(this.spans.len() - 1);
                    Op::Enter { span: this.spans.len() - 1 }
                }
                ("exit", _) => open.pop().map(|_| Op::Exit).expect("an open span"),
                ("kernel", _) => Op::Kernel { name: this.kernel_index(name) },
                ("copy", "HtoD") => Op::ToDevice,
                ("copy", "DtoH") => Op::ToHost,
                ("copy", "DtoD") => Op::OnDevice,
                ("fill", _) => Op::Fill,
                ("alloc", _) => {
                    allocated.entry(bytes).or_default().push(index);
                    Op::Alloc { slot: index }
                }
                ("free", _) => {
                    Op::Free { slot: allocated.entry(bytes).or_default().pop().expect("allocated") }
                }
                _ => panic!("unknown operation {op} {name}"),
            };
            // The gap after a readback is the wait for the GPU, which the replay does for itself.
            let waited = this.rows.last().is_some_and(|row| row.op == Op::ToHost);
            let gap = Duration::from_nanos(if waited { 0 } else { number(host).saturating_sub(previous) });
            previous = previous.max(number(host));
            this.rows.push(Row {
                gap,
                op,
                gpu: Duration::from_nanos(number(gpu)),
                bytes: number(bytes) as usize,
            });
        }
        this
    }

    fn kernel_index(&mut self, name: &'static str) -> usize {
        self.kernels.iter().position(|&known| known == name).unwrap_or_else(|| {
            self.kernels.push(name);
            self.kernels.len() - 1
        })
    }

    /// Multiplies all host gaps, GPU times and totals by `factor`. Driver calls cost what they did.
    #[must_use]
    pub fn scaled(mut self, factor: f64) -> Self {
        let rows = self.rows.iter_mut().flat_map(|row| [&mut row.gap, &mut row.gpu]);
        let totals =
            self.totals.iter_mut().flat_map(|span| [&mut span.self_kernel_time, &mut span.kernel_time]);
        rows.chain(totals).chain([&mut self.step_time]).for_each(|time| *time = time.mul_f64(factor));
        self
    }

    /// `minilm`, `llama` or `bert`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// How long the real step took with no subscriber.
    pub fn step_time(&self) -> Duration {
        self.step_time
    }

    /// The summed kernels, copies and fills of a step.
    pub fn kernel_time(&self) -> Duration {
        self.rows.iter().map(|row| row.gpu).sum()
    }

    /// Every entry of a step, in order. The first is `step` itself.
    pub fn spans(&self) -> &[SpanSite] {
        &self.spans
    }

    /// The recorded totals for each span name.
    pub fn totals(&self) -> &[SpanTotals] {
        &self.totals
    }

    /// Gets ready to replay on `stream`. Each kernel is `spin` under its recorded name.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Replay {
        stream.context().bind_to_thread().expect("the context is alive");
        let copies = self.rows.iter().filter(|row| !matches!(row.op, Op::Alloc { .. } | Op::Free { .. }));
        let largest = copies.map(|row| row.bytes).max().unwrap_or(0);
        Replay {
            rows: self.rows.clone(),
            kernels: Kernel::spins(&self.kernels),
            // SAFETY: the contents are only ever copied as bytes.
            device: unsafe { stream.alloc(2 * largest) }.expect("cuMemAlloc"),
            host: vec![0; largest],
            allocations: vec![0; self.rows.len()],
            stream: stream.clone(),
        }
    }
}

/// A [`Workload`] that is ready to run on a stream.
pub struct Replay {
    rows: Vec<Row>,
    kernels: Vec<Kernel>,
    stream: Arc<CudaStream>,
    /// Both ends of every copy.
    device: CudaSlice<u8>,
    host: Vec<u8>,
    /// By the row that made each.
    allocations: Vec<u64>,
}

impl Replay {
    /// Runs one step, which ends with a readback. At each entry `enter` gets an index into [`Workload::spans`], and
    /// what it returns is dropped at the exit.
    ///
    /// Recorded gaps are busy-waited. The time that spans take, and any that the driver takes beyond its usual
    /// cost, is added to the step.
    pub fn step<Guard>(&mut self, mut enter: impl FnMut(usize) -> Guard) {
        self.stream.context().bind_to_thread().expect("the context is alive");
        let scratch = self.device.device_ptr(&self.stream).0;
        let mut open = Vec::with_capacity(16);
        let mut due = Instant::now();
        for index in 0..self.rows.len() {
            let row = self.rows[index];
            due += row.gap;
            let began = std::iter::repeat_with(Instant::now).find(|&now| now >= due).expect("time passes");
            let usual_cost = match row.op {
                Op::Enter { span } => {
                    open.push(enter(span));
                    0
                }
                Op::Exit => {
                    open.pop();
                    0
                }
                _ => self.call_driver(row, scratch).expect("the recorded call succeeds") + SLACK,
            };
            due += began.elapsed().saturating_sub(Duration::from_nanos(usual_cost));
        }
    }

    /// Gives the call's usual cost.
    fn call_driver(&mut self, Row { op, gpu, bytes, .. }: Row, scratch: u64) -> Result<u64, DriverError> {
        let stream = self.stream.cu_stream();
        if let (Op::ToDevice | Op::ToHost | Op::OnDevice | Op::Fill, Some(control)) = (op, library::loaded())
        {
            (control.next_transfer_takes)(nanos(gpu));
        }
        // SAFETY: `host` holds the largest copy, and `scratch` twice that. `host` is pageable, so the driver is done
        // with it when a call returns. Each free follows its allocation.
        unsafe {
            match op {
                Op::Kernel { name } => {
                    self.kernels[name].launch(&self.stream, nanos(gpu)).map(|()| costs::KERNEL_LAUNCH)
                }
                Op::ToDevice => {
                    result::memcpy_htod_async(scratch, &self.host[..bytes], stream).map(|()| costs::COPY)
                }
                Op::ToHost => result::memcpy_dtoh_async(&mut self.host[..bytes], scratch, stream).map(|()| 0),
                Op::OnDevice => result::memcpy_dtod_async(scratch + bytes as u64, scratch, bytes, stream)
                    .map(|()| costs::COPY),
                Op::Fill => result::memset_d8_async(scratch, 0, bytes, stream).map(|()| costs::FILL),
                Op::Alloc { slot } => {
                    self.allocations[slot] = result::malloc_async(stream, bytes)?;
                    Ok(0)
                }
                Op::Free { slot } => result::free_async(self.allocations[slot], stream).map(|()| 0),
                Op::Enter { .. } | Op::Exit => unreachable!("spans make no driver call"),
            }
        }
    }
}
