//! The loads of `tests/gpu/check-gpu` that take too long for `tracing-cuda doctor`, or need another tool. A kernel runs
//! for a known time, so each load knows the truth on a real GPU too, and fails if the layer's figure is over 5% off.
//!
//! | Argument | Checks |
//! | --- | --- |
//! | `windows`, `graph-windows` | Sampled `gpu.span.kernel_time`, for launches and for replays of a graph |
//! | `beside-replay` | That 100 recordings of kernels harm no thread that replays a graph meanwhile |
//! | `bert --trace FILE [--kernels]` | Nothing: as the candle example does, it records ten steps for `compare-nsight` |

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use sim::{CaptureMode, Gpu, Sim, Workload};
use tracing::info_span;
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::{GroupBy, Measure};
use tracing_cuda::{Batch, Builder, Handle, Stream, builder, nvtx};
use tracing_subscriber::prelude::*;

const USAGE: &str = "give windows, graph-windows, beside-replay or bert --trace FILE";
const PATIENCE: Duration = Duration::from_secs(30);
const LIMIT: f64 = 0.05;
/// The kernels of one layer of the made-up model. They are long enough that the gaps between them are about 1%.
const ATTENTION: Duration = Duration::from_micros(140);
const MLP: Duration = Duration::from_micros(420);
const DECODE_LAYERS: u32 = 12;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;
/// By span, as a sink is told.
type Sums = Arc<Mutex<BTreeMap<String, Duration>>>;

struct Rig {
    stream: Arc<CudaStream>,
    gpu: Gpu,
    cupti: Options,
}

fn main() -> Result {
    let mut cupti = Options::new();
    let sim = (!sim::real_gpu_present()).then(Sim::start);
    if let Some(sim) = &sim {
        println!("No GPU found: running on the simulated driver, so GPU times are simulated.\n");
        sim.set_measured_costs(true);
        cupti = cupti.library(sim::library_path().ok_or("the simulated driver was not built")?);
    }
    let gpu = Gpu::open(0);
    let rig = Rig { stream: gpu.stream(), gpu, cupti };
    let _bound = Stream::from(&rig.stream).bind();

    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match *Vec::from_iter(arguments.iter().map(String::as_str)) {
        ["windows"] => rig.kernel_time(|| || rig.launch(&rig.stream, DECODE_LAYERS)),
        ["graph-windows"] => rig.kernel_time(|| {
            let graph = rig.capture(&rig.stream, DECODE_LAYERS);
            move || graph.replay()
        }),
        ["beside-replay"] => rig.record_beside_replay(),
        ["bert", "--trace", file] => rig.record_bert(file, Handle::record),
        ["bert", "--trace", file, "--kernels"] => {
            rig.record_bert(file, |handle| handle.record_kernels(rig.cupti.clone()))
        }
        _ => Err(USAGE.into()),
    }
}

impl Rig {
    fn launch(&self, stream: &CudaStream, layers: u32) {
        for _ in 0..layers {
            info_span!("attention").in_scope(|| self.gpu.spin(stream, ATTENTION));
            info_span!("mlp").in_scope(|| self.gpu.spin(stream, MLP));
        }
    }

    fn capture(&self, stream: &Arc<CudaStream>, layers: u32) -> sim::Graph {
        let graph = self.gpu.capture(stream, CaptureMode::ThreadLocal, || self.launch(stream, layers));
        graph.expect("nothing ruins the capture")
    }

    /// Runs whole steps for some seconds, waits for their sums, and says how many there were.
    fn run(&self, handle: &Handle, seconds: u64, step: impl Fn()) -> Result<u32> {
        let (start, mut steps) = (Instant::now(), 0);
        while start.elapsed().as_secs() < seconds {
            info_span!("step").in_scope(&step);
            steps += 1;
        }
        self.stream.synchronize()?;
        if handle.flush(PATIENCE) { Ok(steps) } else { Err("the layer did not flush".into()) }
    }

    /// `prepare` runs under the layer, and gives what launches one step.
    fn kernel_time<Launch: Fn()>(&self, prepare: impl FnOnce() -> Launch) -> Result {
        let sums = Sums::default();
        let for_sink = Arc::clone(&sums);
        let handle =
            install(builder().kernels(self.cupti.clone().sampled(true)).sink(move |batch: &Batch| {
                for time in batch.kernel_times() {
                    add(&for_sink, time.name(), time.time());
                }
            }))?;
        let launch = prepare();
        let steps = self.run(&handle, 20, || {
            launch();
            self.gpu.readback(&self.stream);
        })?;
        judge(&handle, &sums, steps * DECODE_LAYERS)
    }

    /// Finalizing CUPTI after a replay that it did not record loses the context, so one thread replays rarely.
    fn record_beside_replay(&self) -> Result {
        let pauses = [0, 0, 300].map(Duration::from_millis);
        let (handle, is_done) = (install(builder())?, AtomicBool::new(false));
        let all_captured = Barrier::new(pauses.len() + 1);
        let replay = |pause| {
            let stream = self.gpu.stream();
            let _bound = Stream::from(&stream).bind();
            let graph = self.capture(&stream, 4);
            all_captured.wait();
            while !is_done.load(Relaxed) {
                info_span!("replay").in_scope(|| graph.replay());
                stream.synchronize().expect("the graph still runs");
                std::thread::sleep(pause);
            }
        };
        let record = || {
            for round in 1..=100 {
                let recording = handle.record_kernels(self.cupti.clone());
                info_span!("probe").in_scope(|| self.gpu.try_spin(&self.stream, MLP))?;
                let profile = recording.finish_within(PATIENCE);
                let report = profile.report(GroupBy::Name);
                let time = report.row("probe").and_then(|row| Some(row.times(Measure::Kernel)?.total()));
                if time.is_none_or(|time| time.abs_diff(MLP) > MLP.mul_f64(LIMIT)) {
                    return Err(format!("recording {round} has {time:?} for {MLP:?}:\n{profile}").into());
                }
                // The next recording must find CUPTI switched off, with replays since.
                while !handle.status().to_string().contains("CUPTI: off") {
                    handle.flush(PATIENCE);
                }
                std::thread::sleep(Duration::from_millis(20));
            }
            println!("100 recordings were right\n{}", handle.status());
            Ok(())
        };
        std::thread::scope(|scope| {
            for pause in pauses {
                scope.spawn(move || replay(pause));
            }
            all_captured.wait();
            let outcome = record();
            is_done.store(true, Relaxed);
            outcome
        })
    }

    fn record_bert(&self, file: &str, record: impl FnOnce(&Handle) -> tracing_cuda::Recording) -> Result {
        let (handle, workload) = (install(builder())?, Workload::bert());
        let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
        let mut replay = workload.on(&self.stream);
        let mut run = |steps| {
            for _ in 0..steps {
                replay.step(|site| spans[site].enter());
            }
        };
        run(2);
        let (recording, range) = (record(&handle), nvtx::range("recorded"));
        run(10);
        drop(range);
        Ok(recording.finish().export_chrome_trace(file)?)
    }
}

fn install(builder: Builder) -> Result<Handle> {
    let (layer, handle) = builder.build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    Ok(handle)
}

fn add(sums: &Sums, span: &str, time: Duration) {
    *sums.lock().unwrap().entry(span.to_owned()).or_default() += time;
}

/// Prints each sum beside the truth, after `layers` layers in all.
fn judge(handle: &Handle, sums: &Sums, layers: u32) -> Result {
    println!("{}\n", handle.status());
    let mut are_right = true;
    for (span, truth) in [("attention", ATTENTION * layers), ("mlp", MLP * layers)] {
        let sum = sums.lock().unwrap().get(span).copied().unwrap_or_default();
        let error = sum.div_duration_f64(truth) - 1.0;
        println!("{span:10}{sum:10.3?} for {truth:.3?}: {:+.1}%", 100.0 * error);
        are_right &= error.abs() <= LIMIT;
    }
    if are_right { Ok(()) } else { Err("a sum is over 5% off".into()) }
}
