//! A layer on a simulated GPU, and the helpers that most tests need.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use sim::{Gpu, Sim};
use tracing::dispatcher::{self, DefaultGuard, Dispatch};
use tracing_cuda::{
    Batch, BindGuard, Builder, Entry, Handle, Incident, Problem, Profile, Sample, Step, Stream, Untimed,
};
use tracing_subscriber::prelude::*;

/// Longer than anything that should end takes, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

/// All that a sink has been given.
#[derive(Default)]
pub struct Seen {
    pub samples: Vec<Sample>,
    pub calls: u64,
    /// Self GPU time, by the name of the span.
    pub times: BTreeMap<String, Duration>,
    pub steps: Vec<Step>,
    pub problems: Vec<Problem>,
    pub unattributed: Duration,
    pub incidents: Vec<Incident>,
}

impl Seen {
    /// The time of all spans together.
    pub fn total_time(&self) -> Duration {
        self.times.values().sum()
    }
}

/// A layer that is this thread's subscriber.
pub struct Installed {
    pub handle: Handle,
    dispatch: Dispatch,
    seen: Arc<Mutex<Seen>>,
    _default: DefaultGuard,
}

impl Installed {
    pub fn new(builder: Builder) -> Self {
        let seen = Arc::<Mutex<Seen>>::default();
        let for_sink = Arc::clone(&seen);
        let sink = move |batch: &Batch| {
            let mut seen = for_sink.lock().unwrap();
            seen.samples.extend_from_slice(batch.samples());
            seen.calls += batch.calls().iter().map(|calls| calls.count()).sum::<u64>();
            for time in batch.times() {
                *seen.times.entry(time.name().to_owned()).or_default() += time.time();
            }
            seen.steps.extend_from_slice(batch.steps());
            seen.problems = batch.problems().to_vec();
            seen.unattributed += batch.unattributed_time();
            seen.incidents.extend_from_slice(batch.incidents());
        };
        let (layer, handle) = builder.sink(sink).build();
        let dispatch = Dispatch::new(tracing_subscriber::registry().with(layer));
        Self { handle, seen, _default: dispatcher::set_default(&dispatch), dispatch }
    }

    pub fn record(&self, work: impl FnOnce()) -> Profile {
        let recording = self.handle.record();
        work();
        recording.finish_within(PATIENCE)
    }

    /// What the sink has, once it has everything.
    pub fn flushed(&self) -> MutexGuard<'_, Seen> {
        assert!(self.handle.flush(PATIENCE), "{}", self.handle.status());
        self.seen()
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }

    pub fn untimed(&self, reason: Untimed) -> u64 {
        self.handle.status().untimed().find(|&(other, _)| other == reason).map_or(0, |(_, count)| count)
    }

    /// Checks that no entry has gone missing.
    #[track_caller]
    pub fn assert_balanced(&self, entered: u64) {
        let status = self.handle.status();
        let untimed: u64 = status.untimed().map(|(_, count)| count).sum();
        let accounted = status.timed() + untimed + status.pending() + status.open();
        assert_eq!((status.entered(), accounted), (entered, entered), "{status}");
    }

    /// A span that is never dropped keeps the layer alive. Its worker must not call the driver during later tests.
    pub fn silence_for_good(&self) {
        self.handle.set_enabled(false);
        drop(self.flushed());
    }

    /// Runs `work` on each of `count` new threads at once, with the same subscriber.
    pub fn on_threads(&self, count: usize, work: impl Fn(usize) + Sync) {
        let (dispatch, work) = (&self.dispatch, &work);
        std::thread::scope(|scope| {
            let spawn = |index| {
                let thread = std::thread::Builder::new().name(format!("launcher-{index}"));
                thread
                    .spawn_scoped(scope, move || dispatcher::with_default(dispatch, || work(index)))
                    .unwrap()
            };
            // Unlike the end of the scope, a join waits for the thread's locals to be destroyed.
            (0..count).map(spawn).collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
        });
    }
}

/// An installed layer, with a stream of device 0 bound to this thread.
pub struct Rig {
    pub layer: Installed,
    _bound: BindGuard,
    pub stream: Arc<CudaStream>,
    pub gpu: Gpu,
    pub sim: Sim,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(tracing_cuda::builder())
    }

    pub fn with(builder: Builder) -> Self {
        let sim = Sim::start();
        let gpu = sim.gpu(0);
        let stream = gpu.stream();
        Self { layer: Installed::new(builder), _bound: Stream::from(&stream).bind(), stream, gpu, sim }
    }

    pub fn spin(&self, time: Duration) {
        self.gpu.spin(&self.stream, time);
    }

    /// Runs empty spans until the events that are free at start-up are used up.
    pub fn pass_start_up(&self) {
        let span = tracing::info_span!("start_up");
        while self.untimed(Untimed::SampledOut) == 0 {
            (0..100).for_each(|_| span.in_scope(|| ()));
        }
        *self.flushed() = Seen::default();
    }

    /// Holds the stream back during `work`, so that its times do not depend on the host's speed.
    pub fn gated(&self, work: impl FnOnce()) {
        let _gate = self.sim.gate(&self.stream);
        work();
    }

    pub fn record_gated(&self, work: impl FnOnce()) -> Profile {
        self.record(|| self.gated(work))
    }
}

impl std::ops::Deref for Rig {
    type Target = Installed;

    fn deref(&self) -> &Installed {
        &self.layer
    }
}

pub fn named<'a>(profile: &'a Profile, name: &str) -> Vec<&'a Entry> {
    profile.entries().iter().filter(|entry| entry.name() == name).collect()
}

#[track_caller]
pub fn only<'a>(profile: &'a Profile, name: &str) -> &'a Entry {
    let entries = named(profile, name);
    assert_eq!(entries.len(), 1, "entries named {name} in\n{profile}");
    entries[0]
}

/// Such as `step/block/mlp`.
pub fn path(profile: &Profile, entry: &Entry) -> String {
    match profile.entries().iter().find(|other| Some(other.id()) == entry.parent_id()) {
        Some(parent) => format!("{}/{}", path(profile, parent), entry.name()),
        None => entry.name().to_owned(),
    }
}

pub fn paths(profile: &Profile) -> Vec<String> {
    profile.entries().iter().map(|entry| path(profile, entry)).collect()
}

/// Allows for `f32` rounding, and for the 0.01% by which the layer may steer the GPU's clock.
#[track_caller]
pub fn assert_time(actual: Option<Duration>, expected: Duration) {
    let is_near = |actual: Duration| actual.abs_diff(expected) <= expected / 5000 + Duration::from_nanos(20);
    assert!(actual.is_some_and(is_near), "{actual:?} is not {expected:?}");
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never came true");
        std::thread::sleep(ms(1));
    }
}
