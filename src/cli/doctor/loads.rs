//! The loads. Each one runs a made-up model through a layer with the default settings, and knows the true times.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tracing::{Span, info_span};
use tracing_subscriber::prelude::*;

use super::check::{CheckName, LoadResult, TruthAndReading};
use super::queue::BusyQueue;
use super::survey::timed_event;
use crate::cuda::TestDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Batch, Device, lock};
use crate::profile::{GroupBy, Measure, Profile};
use crate::{Handle, builder, cupti};

/// The spans of one layer of the model.
const SPANS: [&str; 2] = ["attention", "mlp"];
/// The usual length of each span's kernel. They are long enough that the gaps between kernels are about 1%.
const KERNELS: SpanTimes = [Duration::from_micros(300), Duration::from_micros(900)];
const LAYERS: u32 = 12;
/// The parent process ends a load that hangs, so this only has to be long.
const PATIENCE: Duration = Duration::from_secs(3600);

/// A time for each of [`SPANS`].
type SpanTimes = [Duration; 2];

struct LoadRunner {
    device: TestDevice,
    handle: Handle,
    /// The time that the metrics have for each span.
    live_times: Arc<Mutex<BTreeMap<String, Duration>>>,
    /// What the layer's events had cost when the judged part of the load began.
    overhead_before: Cell<Duration>,
}

pub(super) fn run(check: CheckName, device: Device) -> Result<LoadResult> {
    let live_times = Arc::<Mutex<BTreeMap<String, Duration>>>::default();
    let sums = Arc::clone(&live_times);
    let sink = move |batch: &Batch| {
        for span in batch.times() {
            *lock(&sums).entry(span.name().to_owned()).or_default() += span.time();
        }
    };
    let (layer, handle) = builder().sink(sink).build();
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let runner = LoadRunner {
        device: TestDevice::open(device)?,
        handle,
        live_times,
        overhead_before: Cell::default(),
    };
    let _bound = runner.device.stream().bind();

    let mut result = match check {
        CheckName::Events => Err(Error::invalid_input("the events are checked by the survey")),
        CheckName::Steady => runner.steady(),
        CheckName::Varying => runner.varying(),
        CheckName::HostBound => runner.host_bound(),
        CheckName::Recording => runner.recording(),
        CheckName::Kernels => runner.kernels(),
        CheckName::Graph => runner.graph(),
        CheckName::Memory => runner.memory(),
    }?;
    result.notes.extend_from_slice(runner.handle.status().problems());
    Ok(result)
}

impl LoadRunner {
    /// Steps of 120 ms, as in a prefill.
    fn steady(&self) -> Result<LoadResult> {
        self.keep_gpu_busy(16, 100, |_| KERNELS, || self.live_times())
    }

    /// Attention follows a length that changes with each step, and every kernel is up to 10% off its usual time.
    fn varying(&self) -> Result<LoadResult> {
        let mut random = fastrand::Rng::with_seed(1);
        let lengths: Vec<_> = (0..180).map(|_| 1.5 + 2.5 * random.f64()).collect();
        let mut kernels = |step: usize| {
            [KERNELS[0].mul_f64(lengths[step]), KERNELS[1]]
                .map(|usual| usual.mul_f64(0.9 + 0.2 * random.f64()))
        };
        // The layer splits a step by what it has learnt from earlier ones, so the first second is not judged.
        self.keep_gpu_busy(60, LAYERS, &mut kernels, || self.live_times())?;
        lock(&self.live_times).clear();
        self.overhead_before.set(self.handle.status().overhead());
        self.keep_gpu_busy(lengths.len(), LAYERS, kernels, || self.live_times())
    }

    fn recording(&self) -> Result<LoadResult> {
        let recording = self.handle.record();
        self.keep_gpu_busy(
            10,
            LAYERS,
            |_| KERNELS,
            || Ok(totals(&recording.finish_within(PATIENCE), Measure::Gpu)),
        )
    }

    /// Queues steps far ahead of the GPU. `kernels` gives one layer's kernels for a step, and `read` the layer's sums.
    fn keep_gpu_busy(
        &self,
        steps: usize,
        layers: u32,
        mut kernels: impl FnMut(usize) -> SpanTimes,
        read: impl FnOnce() -> Result<SpanTimes>,
    ) -> Result<LoadResult> {
        let mut queue = BusyQueue::start(&self.device)?;
        let mut truth = SpanTimes::default();
        for step in 0..steps {
            let _step = info_span!("step").entered();
            for _ in 0..layers {
                for (index, time) in kernels(step).into_iter().enumerate() {
                    span(index).in_scope(|| queue.launch(time))?;
                    truth[index] += time;
                }
            }
        }
        let was_host_late = queue.was_host_late();
        self.device.stream().synchronize()?;
        Ok(LoadResult { was_host_late, ..self.compare_elapsed(truth.iter().sum(), truth, read()?) })
    }

    /// The host works in each span for four times as long as its kernel runs, so a span's time on the stream is its time on the host.
    fn host_bound(&self) -> Result<LoadResult> {
        const STEPS: u32 = 140;
        /// The share of its time that the host may lose to other threads, before the load counts as another one.
        const LOST_SHARE: f64 = 0.03;
        let mut truth = SpanTimes::default();
        let began = Instant::now();
        for _ in 0..STEPS {
            let _step = info_span!("step").entered();
            for (index, time) in (0..LAYERS).flat_map(|_| KERNELS.into_iter().enumerate()) {
                let _span = span(index).entered();
                let entered = Instant::now();
                self.device.spin(time / 4)?;
                while entered.elapsed() < time {
                    std::hint::spin_loop();
                }
                truth[index] += entered.elapsed();
            }
            self.device.stream().synchronize()?;
        }
        let planned = KERNELS.iter().sum::<Duration>() * LAYERS * STEPS;
        let was_host_late = began.elapsed() > planned.mul_f64(1.0 + LOST_SHARE);
        Ok(LoadResult { was_host_late, ..self.compare_elapsed(planned, truth, self.live_times()?) })
    }

    fn flush(&self) -> Result<()> {
        if self.handle.flush(PATIENCE) {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::TimedOut, "the layer did not deliver its results"))
        }
    }

    fn live_times(&self) -> Result<SpanTimes> {
        self.flush()?;
        Ok(SPANS.map(|span| lock(&self.live_times).get(span).copied().unwrap_or_default()))
    }

    /// What the layer says that it has cost, as a share of `time`.
    fn overhead_share(&self, time: Duration) -> Option<f64> {
        Some((self.handle.status().overhead() - self.overhead_before.get()).div_duration_f64(time))
    }

    fn compare_elapsed(&self, planned: Duration, truth: SpanTimes, reading: SpanTimes) -> LoadResult {
        LoadResult {
            figures: compare(truth, reading),
            overhead: self.overhead_share(truth.iter().sum()),
            planned_ns: Some(planned.as_nanos() as u64),
            ..LoadResult::default()
        }
    }

    fn launch_layers(&self) -> Result<()> {
        let mut kernels = (0..LAYERS).flat_map(|_| KERNELS.into_iter().enumerate());
        kernels.try_for_each(|(index, time)| span(index).in_scope(|| self.device.spin(time)))
    }

    fn kernels(&self) -> Result<LoadResult> {
        self.record_kernels(|| self.launch_layers())
    }

    fn graph(&self) -> Result<LoadResult> {
        let graph = info_span!("capture").in_scope(|| self.device.capture(|| self.launch_layers()))?;
        let result = self.record_kernels(|| graph.replay())?;
        // Switching CUPTI off at the wrong moment breaks the next replay of a graph.
        for _ in 0..20 {
            graph.replay()?;
            self.device.stream().synchronize()?;
        }
        Ok(result)
    }

    /// Compares each span's kernel time with the truth, and the steps' length with their length before the recording.
    fn record_kernels(&self, launch_step: impl Fn() -> Result<()>) -> Result<LoadResult> {
        const STEPS: u32 = 8;
        let (before, was_late_before) = self.time_steps(STEPS, &launch_step)?;
        let recording = self.handle.record_kernels(cupti::Options::new());
        // On a busy machine, CUPTI can take longer to attach than the start of a recording waits.
        while self.cupti_state().starts_with("attaching") {
            std::thread::sleep(Duration::from_millis(10));
        }
        let state = self.cupti_state();
        let notes = vec![format!("CUPTI is {state}")];
        if state.starts_with("not available") {
            return Ok(LoadResult { notes, ..LoadResult::default() });
        }
        let (during, was_late_during) = self.time_steps(STEPS, &launch_step)?;
        let reading = totals(&recording.finish_within(PATIENCE), Measure::Kernel);
        // A late host leaves gaps between kernels, which spoils the steps' length but not the kernels' own time.
        let overhead = if was_late_before || was_late_during { None } else { Some(during / before - 1.0) };
        let figures = compare(KERNELS.map(|time| time * LAYERS * STEPS), reading);
        Ok(LoadResult { figures, overhead, notes, ..LoadResult::default() })
    }

    /// The milliseconds that the steps take on the GPU, and whether the host fell behind.
    fn time_steps(&self, steps: u32, launch_step: impl Fn() -> Result<()>) -> Result<(f64, bool)> {
        let queue = BusyQueue::start(&self.device)?;
        let start = timed_event(&self.device)?;
        (0..steps).try_for_each(|_| info_span!("step").in_scope(&launch_step))?;
        let end = timed_event(&self.device)?;
        let was_host_late = queue.was_host_late();
        end.synchronize()?;
        Ok((start.elapsed_time(&end)?.into(), was_host_late))
    }

    /// Loads weights, and then runs steps in which one span grows a cache and another has a large temporary.
    fn memory(&self) -> Result<LoadResult> {
        const STEPS: usize = 40;
        const WEIGHTS: usize = 8 << 20;
        const CACHE_PAGE: usize = 256 << 10;
        const TEMPORARY: usize = 4 << 20;
        if let Err(error) = self.device.read_pool() {
            let notes = vec![format!("The device's memory pool cannot be read: {error}")];
            return Ok(LoadResult { notes, ..LoadResult::default() });
        }
        let mut kept = vec![info_span!("weights").in_scope(|| self.device.allocate(WEIGHTS))?];
        for _ in 0..STEPS {
            let _step = info_span!("step").entered();
            self.launch_layers()?;
            kept.push(info_span!("cache").in_scope(|| self.device.allocate(CACHE_PAGE))?);
            info_span!("temporary").in_scope(|| self.device.allocate(TEMPORARY).map(drop))?;
            self.device.stream().synchronize()?;
        }
        self.flush()?;
        let report = self.handle.memory();
        let span = |name: &str| report.spans.iter().find(|span| span.name == name);
        let kept_by = |name| span(name).map_or(0, |span| span.self_kept_bytes.max(0) as u64);
        let temporary = span("temporary").map_or(0, |span| span.temporary_bytes);
        let figures = vec![
            TruthAndReading::bytes("weights", WEIGHTS, kept_by("weights")),
            TruthAndReading::bytes("temporary", TEMPORARY, temporary),
            TruthAndReading::bytes("cache", CACHE_PAGE * STEPS, kept_by("cache")),
        ];
        let overhead = self.overhead_share(KERNELS.iter().sum::<Duration>() * LAYERS * STEPS as u32);
        Ok(LoadResult {
            figures,
            overhead,
            notes: Vec::from_iter(report.off_reason),
            ..LoadResult::default()
        })
    }

    fn cupti_state(&self) -> String {
        let status = self.handle.status().to_string();
        status.lines().find_map(|line| line.strip_prefix("CUPTI: ")).unwrap_or_default().to_owned()
    }
}

fn span(index: usize) -> Span {
    if index == 0 { info_span!(SPANS[0]) } else { info_span!(SPANS[1]) }
}

fn totals(profile: &Profile, measure: Measure) -> SpanTimes {
    let report = profile.report(GroupBy::Name);
    SPANS.map(|span| {
        report.row(span).and_then(|row| row.times(measure)).map_or(Duration::ZERO, |times| times.total())
    })
}

fn compare(truth: SpanTimes, reading: SpanTimes) -> Vec<TruthAndReading> {
    (0..SPANS.len()).map(|index| TruthAndReading::times(SPANS[index], truth[index], reading[index])).collect()
}
