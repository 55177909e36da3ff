//! What recording kernels adds to a step, and how fast records are joined.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use sim::{CaptureMode, Gpu, Workload};
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::Measure;
use tracing_cuda::{Handle, Recording, Stream};
use tracing_subscriber::prelude::*;

use crate::{Setup, median};

const ROUNDS: usize = 7;

pub struct Bench {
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

pub fn run(setup: &Setup, part: impl FnOnce(&Bench)) {
    let (layer, handle) = tracing_cuda::builder().build();
    let _installed = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let (gpu, options) = (setup.gpu.clone(), setup.options.clone());
    part(&Bench { handle, options, stream: gpu.per_thread(), gpu });
}

pub fn steps(bench: &Bench) {
    println!(
        "\nAdded to the median step  {:>9} {:>9} {:>9} {:>9} {:>9}",
        "step", "events", "kernels", "both", "+ memory"
    );
    for workload in Workload::all() {
        let [off, others @ ..] = bench.median_steps(&workload);
        let added = others.map(|time| format!(" {:>+8.1}%", (time.div_duration_f64(off) - 1.0) * 100.0));
        println!("{:<25} {off:>9.2?}{}", workload.name(), added.concat());
    }
}

/// After this CUPTI cannot be finalized, since it has seen a graph.
pub fn join(bench: &Bench) {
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
        tracing::info_span!("launch").in_scope(|| self.spin(LAUNCHES));
        let each = start.elapsed() / LAUNCHES;
        Self::finish(mode, recording);
        each
    }

    /// Graphs give records much faster than launches can. The time includes CUPTI's making of them.
    fn join(&self) -> Duration {
        const NODES: u32 = 1_000;
        const REPLAYS: u32 = 200;
        let nodes = || self.spin(NODES);
        let graph = self.gpu.capture(&self.stream, CaptureMode::ThreadLocal, nodes).expect("it is captured");
        let recording = self.start(Mode::Kernels);
        let start = Instant::now();
        for _ in 0..REPLAYS {
            tracing::info_span!("replay").in_scope(|| graph.replay());
        }
        let profile = recording.expect("the mode records").finish();
        let each = start.elapsed() / (NODES * REPLAYS);
        assert!(profile.to_string().contains(&format!("{0} of {0}", NODES * REPLAYS)), "{profile}");
        each
    }

    fn spin(&self, kernels: u32) {
        for _ in 0..kernels {
            self.gpu.spin(&self.stream, Duration::ZERO);
        }
    }
}
