//! What kernel tracing adds to a step, beside event timing, and how fast records are joined.
//!
//! It runs on a real GPU if there is one, and otherwise on the simulated driver.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use sim::{CaptureMode, Gpu, Sim, Workload};
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::Measure;
use tracing_cuda::{Handle, Recording, Stream};
use tracing_subscriber::prelude::*;

const ROUNDS: usize = 7;

struct Bench {
    handle: Handle,
    options: Options,
    gpu: Gpu,
    stream: Arc<CudaStream>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Off,
    Events,
    /// A recording on a thread that has bound no stream.
    Kernels,
    Both,
    WithMemory,
}

fn main() {
    let sim = (!sim::real_gpu_present()).then(Sim::start);
    let mut options = Options::new();
    match &sim {
        Some(sim) => {
            println!("On the simulated driver, which charges CUPTI's cost as it was measured on an H100.");
            sim.set_measured_costs(true);
            options = options.library(sim::library_path().expect("it is loaded"));
        }
        None => println!("On a real GPU."),
    }
    let (layer, handle) = tracing_cuda::builder().build();
    tracing_subscriber::registry().with(layer).init();
    let gpu = Gpu::open(0);
    let bench = Bench { handle, options, stream: gpu.per_thread(), gpu };

    println!(
        "\nAdded to the median step  {:>9} {:>9} {:>9} {:>9} {:>9}",
        "step", "events", "kernels", "both", "+ memory"
    );
    for workload in Workload::all() {
        let [off, others @ ..] = bench.median_steps(&workload);
        let added = others.map(|time| format!(" {:>+8.1}%", (time.div_duration_f64(off) - 1.0) * 100.0));
        println!("{:<25} {off:>9.2?}{}", workload.name(), added.concat());
    }

    sim.iter().for_each(|sim| sim.set_measured_costs(false));
    let [plain, traced] =
        [Mode::Off, Mode::Kernels].map(|mode| median((0..ROUNDS).map(|_| bench.launch(mode))));
    println!("\nA launch takes {plain:.2?}, and {traced:.2?} when traced.");
    let per_record = median((0..ROUNDS).map(|_| bench.join()));
    let rate = 1e-6 / per_record.as_secs_f64();
    let times = plain.div_duration_f64(per_record);
    println!(
        "From buffers to a profile: {rate:.1} million records a second, {times:.1} times that launch rate."
    );
}

fn median(times: impl Iterator<Item = Duration>) -> Duration {
    let mut times: Vec<_> = times.collect();
    times.sort();
    times[times.len() / 2]
}

impl Bench {
    fn start(&self, mode: Mode) -> Option<Recording> {
        // CUPTI must be gone, or it would slow the modes that do not use it.
        while self.handle.status().to_string().contains("CUPTI: detaching") {
            self.handle.flush(Duration::from_secs(1));
        }
        self.handle.set_enabled(mode != Mode::Off);
        match mode {
            Mode::Off => None,
            Mode::Events => Some(self.handle.record()),
            _ => Some(self.handle.record_kernels(self.options.clone().memory(mode == Mode::WithMemory))),
        }
    }

    fn finish(mode: Mode, recording: Option<Recording>) {
        if let Some(profile) = recording.map(Recording::finish).filter(|_| mode != Mode::Events) {
            assert!(profile.has(Measure::Kernel), "{profile}");
        }
    }

    /// The modes take turns, so that a change in the machine's load hits all alike.
    fn median_steps(&self, workload: &Workload) -> [Duration; 5] {
        let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
        let mut replay = workload.on(&self.stream);
        let steps = (Duration::from_millis(150).div_duration_f64(workload.step_time()) as usize).max(3);
        let mut modes = [Mode::Off, Mode::Events, Mode::Kernels, Mode::Both, Mode::WithMemory]
            .map(|mode| (mode, Vec::new()));
        for _ in 0..ROUNDS {
            for (mode, times) in &mut modes {
                let _bound = (*mode != Mode::Kernels).then(|| Stream::per_thread().bind());
                let recording = self.start(*mode);
                times.extend((0..steps).map(|_| {
                    let start = Instant::now();
                    replay.step(|site| spans[site].enter());
                    start.elapsed()
                }));
                Self::finish(*mode, recording);
            }
        }
        modes.map(|(_, times)| median(times.into_iter()))
    }

    fn launch(&self, mode: Mode) -> Duration {
        const LAUNCHES: u32 = 50_000;
        let recording = self.start(mode);
        let start = Instant::now();
        tracing::info_span!("launch").in_scope(|| (0..LAUNCHES).for_each(|_| self.spin()));
        let each = start.elapsed() / LAUNCHES;
        Self::finish(mode, recording);
        each
    }

    /// Graphs give records much faster than launches can. The time includes CUPTI's making of them.
    fn join(&self) -> Duration {
        const NODES: u32 = 1_000;
        const REPLAYS: u32 = 200;
        let nodes = || (0..NODES).for_each(|_| self.spin());
        let graph = self.gpu.capture(&self.stream, CaptureMode::ThreadLocal, nodes).expect("it is captured");
        let recording = self.start(Mode::Kernels);
        let start = Instant::now();
        (0..REPLAYS).for_each(|_| tracing::info_span!("replay").in_scope(|| graph.replay()));
        let profile = recording.expect("the mode records").finish();
        let each = start.elapsed() / (NODES * REPLAYS);
        assert!(profile.to_string().contains(&format!("{0} of {0}", NODES * REPLAYS)), "{profile}");
        each
    }

    fn spin(&self) {
        self.gpu.spin(&self.stream, Duration::ZERO);
    }
}
