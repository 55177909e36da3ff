//! A layer with the simulated CUPTI, in a process of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use sim::{Gpu, Replay, Sim, Subprocess, Workload};
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::{GroupBy, Measure};
use tracing_cuda::{Builder, Handle, Profile};
use tracing_subscriber::prelude::*;

/// Longer than anything that should end takes, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

pub fn simulated() -> Options {
    Options::new().library(sim::library_path().unwrap())
}

pub fn install(builder: Builder) -> Handle {
    let (layer, handle) = builder.build();
    tracing_subscriber::registry().with(layer).init();
    handle
}

/// The global subscriber, and a stream that is not bound.
pub struct Rig {
    pub handle: Handle,
    pub stream: Arc<CudaStream>,
    pub gpu: Gpu,
    pub sim: Sim,
}

impl Rig {
    pub fn run(test: impl FnOnce(&Self)) {
        Subprocess::new().run(|| Self::new(tracing_cuda::builder()).check(test));
    }

    pub fn new(builder: Builder) -> Self {
        let sim = Sim::start();
        let gpu = sim.gpu(0);
        Self { handle: install(builder), stream: gpu.stream(), gpu, sim }
    }

    /// Runs `test`, and fails if it harmed the program or broke CUPTI's rules.
    pub fn check(&self, test: impl FnOnce(&Self)) {
        test(self);
        let cupti = self.sim.cupti();
        assert_eq!(
            (cupti.misuses, cupti.waits_on_launching_threads, self.sim.counters().ruined_captures),
            (0, 0, 0)
        );
    }

    pub fn spin(&self, micros: u64) {
        self.gpu.spin(&self.stream, us(micros));
    }

    pub fn record(&self, work: impl FnOnce()) -> Profile {
        self.record_with(simulated(), work)
    }

    pub fn record_with(&self, options: Options, work: impl FnOnce()) -> Profile {
        let recording = self.handle.record_kernels(options);
        work();
        recording.finish_within(PATIENCE)
    }
}

pub fn replay(workload: &Workload, replay: &mut Replay, steps: u32) {
    let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
    (0..steps).for_each(|_| replay.step(|site| spans[site].enter()));
}

/// The self kernel time of the row with this path.
#[track_caller]
pub fn own_time(profile: &Profile, path: &str) -> Duration {
    let report = profile.report(GroupBy::Path);
    let times = report.row(path).and_then(|row| row.times(Measure::Kernel));
    times.unwrap_or_else(|| panic!("no kernel time for {path} in\n{report}")).self_total()
}

pub fn calls(profile: &Profile, path: &str) -> u64 {
    profile.report(GroupBy::Path).row(path).map_or(0, |row| row.calls())
}

pub fn wait_until_off(rig: &Rig) {
    eventually(|| {
        rig.handle.flush(PATIENCE);
        cupti_status(&rig.handle).starts_with("off")
    });
}

pub fn saved(profile: &Profile) -> (Vec<serde_json::Value>, Profile) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.json");
    profile.export_chrome_trace(&path).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    (trace["traceEvents"].as_array().unwrap().clone(), Profile::load(&path).unwrap())
}

pub fn cupti_status(handle: &Handle) -> String {
    handle.status().to_string().lines().find_map(|line| line.strip_prefix("CUPTI: ")).unwrap().to_owned()
}

#[track_caller]
pub fn assert_says(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "`{expected}` is not in\n{text}");
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never came true");
        std::thread::sleep(us(1000));
    }
}
