//! One recorded step of a real model.

use std::collections::HashMap;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Op {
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
pub(super) struct Row {
    /// Host time since the row before.
    pub(super) gap: Duration,
    pub(super) op: Op,
    pub(super) gpu: Duration,
    pub(super) bytes: usize,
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
    pub(super) rows: Vec<Row>,
    spans: Vec<SpanSite>,
    pub(super) kernels: Vec<&'static str>,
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
            include_str!(concat!("../../../data/recordings/", $name, ".tsv")),
            include_str!(concat!("../../../data/recordings/", $name, ".totals.tsv")),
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
}
