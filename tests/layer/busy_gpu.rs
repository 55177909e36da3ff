//! The loads that users have, at the default settings: each span's exported sum beside the truth.
//!
//! The loads take real time, since the budget does. So they all run at once, each with a layer and a stream of its own,
//! and each test judges one of them.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use sim::{Gate, Gpu, Sim};
use tracing::{Span, info_span};
use tracing_cuda::{Batch, Builder, Status, Stream};

use crate::rig::*;

const WARM_UP: Duration = Duration::from_secs(8);
const RUN: Duration = Duration::from_secs(38);

/// Seconds, calls or work, by span.
type Sums = BTreeMap<String, f64>;

fn add(sums: &mut Sums, name: &str, amount: f64) {
    *sums.entry(name.to_owned()).or_default() += amount;
}

/// What the kernels took, and what a sink was told, in one stretch of a run.
#[derive(Debug, Default)]
struct Stretch {
    truth: Sums,
    times: Sums,
    true_work: f64,
    work: f64,
    /// The times that would go in histograms.
    typical: BTreeMap<String, Vec<Duration>>,
}

/// A program on a stream of its own.
struct Load {
    gpu: Gpu,
    stream: Arc<CudaStream>,
    layer: Installed,
    stretch: Arc<Mutex<Stretch>>,
    started_at: Instant,
}

struct Outcome {
    /// Each 10 s after the first 8.
    stretches: Vec<Stretch>,
    status: Status,
}

impl Load {
    /// Runs `step` over and over. A stretch ends after a whole step, once the GPU has caught up, so its truth is exact.
    fn run(gpu: &Gpu, (builder, mut step): (Builder, Step)) -> Outcome {
        let stretch = Arc::<Mutex<Stretch>>::default();
        let for_sink = Arc::clone(&stretch);
        let sink = move |batch: &Batch| {
            let stretch = &mut *for_sink.lock().unwrap();
            for time in batch.times() {
                add(&mut stretch.times, time.name(), time.time().as_secs_f64());
            }
            stretch.work += batch.calls().iter().filter_map(|calls| calls.work()).sum::<f64>();
            for sample in batch.samples() {
                let name = sample.entry().name();
                stretch.typical.entry(name.to_owned()).or_default().extend(sample.typical_time());
            }
        };
        let (stream, layer) = (gpu.stream(), Installed::new(builder.sink(sink)));
        let _bound = Stream::from(&stream).bind();
        let load = Self { gpu: gpu.clone(), stream, layer, stretch, started_at: Instant::now() };
        let mut stretches = Vec::new();
        for end in (WARM_UP.as_secs()..=RUN.as_secs()).step_by(10) {
            while load.started_at.elapsed().as_secs() < end {
                step(&load);
            }
            load.stream.synchronize().unwrap();
            *load.layer.flushed() = Seen::default();
            stretches.push(std::mem::take(&mut *load.stretch.lock().unwrap()));
        }
        Outcome { stretches: stretches.split_off(1), status: load.layer.handle.status() }
    }

    /// An entry of `span` with one kernel.
    fn kernel(&self, span: &Span, time: Duration) {
        span.in_scope(|| self.gpu.spin(&self.stream, time));
        add(&mut self.stretch.lock().unwrap().truth, span.metadata().unwrap().name(), time.as_secs_f64());
    }

    /// Holds the stream back while `launch` runs, so that a host that loses its core leaves no gap on the GPU. Then
    /// waits for the GPU, as a readback does.
    fn launch_and_wait(&self, launch: impl FnOnce()) {
        let gate = Gate::close(&self.stream);
        launch();
        gate.open();
        self.stream.synchronize().unwrap();
    }

    /// Blocks of `linear` and `attn`, and then a `head`.
    fn model(&self, blocks: usize, linear: Duration, attn: Duration) {
        let spans = [info_span!("block"), info_span!("linear"), info_span!("attn"), info_span!("head")];
        for _ in 0..blocks {
            let _block = spans[0].enter();
            (0..4).for_each(|_| self.kernel(&spans[1], linear));
            self.kernel(&spans[2], attn);
        }
        self.kernel(&spans[3], linear * blocks as u32);
    }

    fn add_work(&self, tokens: u32) {
        self.stretch.lock().unwrap().true_work += f64::from(tokens);
    }
}

/// 423 spans and 118 ms of kernels. `linear` takes `factor` times as long.
fn prefill(load: &Load, factor: u32) {
    load.launch_and_wait(|| info_span!("prefill").in_scope(|| load.model(70, us(250) * factor, us(436))));
}

fn never_waits(spans: usize) -> impl FnMut(&Load) {
    move |load| {
        let (_step, halves) = (info_span!("step").entered(), [info_span!("early"), info_span!("late")]);
        (0..spans / 2).for_each(|_| load.kernel(&halves[0], us(200)));
        (0..spans / 2).for_each(|_| load.kernel(&halves[1], us(600)));
    }
}

fn rare_long_step(one_in: u32) -> impl FnMut(&Load) {
    let mut steps = 0;
    move |load| {
        steps += 1;
        let (tokens, linear, attn) =
            if steps % one_in == 0 { (512, ms(10), ms(135)) } else { (1, us(300), us(350)) };
        load.launch_and_wait(|| info_span!("step", tokens).in_scope(|| load.model(2, linear, attn)));
        load.add_work(tokens);
    }
}

fn requests() -> impl FnMut(&Load) {
    let mut random = fastrand::Rng::with_seed(5);
    move |load| {
        let (_request, tokens) = (info_span!("request").entered(), random.u32(50..2000));
        let (linear, attn) = (us(2) * tokens, us(10) * tokens);
        load.launch_and_wait(|| info_span!("prefill", tokens).in_scope(|| load.model(30, linear, attn)));
        load.add_work(tokens);
        for _ in 0..random.u32(1..=60) {
            load.launch_and_wait(|| {
                info_span!("decode", tokens = 1).in_scope(|| load.model(30, us(300), us(100)))
            });
            load.add_work(1);
        }
    }
}

/// One `linear` in about 200 is in another kind of step, and is 45 times as long.
fn shared_name() -> impl FnMut(&Load) {
    let mut steps = 0;
    move |load| {
        steps += 1;
        let linear = info_span!("linear");
        load.launch_and_wait(|| match steps % 3 {
            0 => info_span!("prefill").in_scope(|| load.kernel(&linear, us(5600))),
            _ => info_span!("decode").in_scope(|| (0..100).for_each(|_| load.kernel(&linear, us(125)))),
        });
    }
}

/// A server's loop, which waits for requests between its batches.
fn server() -> impl FnMut(&Load) {
    let mut serving = None;
    move |load| {
        serving.get_or_insert_with(|| info_span!("serve").entered());
        (0..20).for_each(|_| {
            load.launch_and_wait(|| info_span!("batch").in_scope(|| load.model(2, us(200), us(500))))
        });
        std::thread::sleep(ms(300));
    }
}

type Step = Box<dyn FnMut(&Load)>;

/// The settings and the step of the load with this name.
fn load(name: &str) -> (Builder, Step) {
    let words: Vec<_> = name.split(' ').collect();
    let step: Step = match words[..] {
        ["prefill"] => Box::new(|load| prefill(load, 1)),
        // Neighbours share events, so the queue has room to time most of the smaller tree, but under half of this one.
        ["deep", "prefill"] => Box::new(|load| {
            // Behind a gate, this many kernels would fill the driver's queue and block the host for good.
            info_span!("prefill").in_scope(|| load.model(150, us(250), us(436)));
            load.stream.synchronize().unwrap();
        }),
        ["slower"] => Box::new(|load| prefill(load, if load.started_at.elapsed() < WARM_UP { 1 } else { 2 })),
        ["never", "waits", spans] => Box::new(never_waits(spans.parse().unwrap())),
        ["rare", one_in, ..] => Box::new(rare_long_step(one_in.parse().unwrap())),
        ["requests", ..] => Box::new(requests()),
        ["shared", "name"] => Box::new(shared_name()),
        ["server"] => Box::new(server()),
        _ => panic!("no load is named {name}"),
    };
    let builder = match words[..] {
        [.., "work"] | ["requests"] => tracing_cuda::builder().work_field("tokens"),
        [.., "named"] => tracing_cuda::builder().work_field("tokens").steps(["prefill", "decode"]),
        _ => tracing_cuda::builder(),
    };
    (builder, step)
}

const NEVER_WAITS: [&str; 4] = ["never waits 12", "never waits 100", "never waits 400", "never waits 2000"];
const RARE: [&str; 4] = ["rare 40 work", "rare 200 work", "rare 40", "rare 200"];
const REQUESTS: [&str; 2] = ["requests", "requests named"];

static OUTCOMES: LazyLock<BTreeMap<&str, Outcome>> = LazyLock::new(|| {
    let sim = Sim::start();
    let gpu = &sim.gpu(0);
    let names =
        [&["prefill", "deep prefill", "slower", "shared name", "server"][..], &NEVER_WAITS, &RARE, &REQUESTS]
            .concat();
    std::thread::scope(|scope| {
        let run = |name| (name, scope.spawn(move || Load::run(gpu, load(name))));
        let running: Vec<_> = names.into_iter().map(run).collect();
        running.into_iter().map(|(name, load)| (name, load.join().unwrap())).collect()
    })
});

fn merged(sums: impl Iterator<Item = Sums>) -> Sums {
    let mut all = Sums::new();
    for (name, amount) in sums.flatten() {
        add(&mut all, &name, amount);
    }
    all
}

/// Judges every span with 5% of the time or more.
#[track_caller]
fn assert_within(name: &str, actual: &Sums, truth: &Sums, share: f64) {
    let total: f64 = truth.values().sum();
    let judged = || truth.iter().filter(|(_, time)| **time >= total / 20.0);
    let errors = judged().map(|(span, time)| (actual.get(span).unwrap_or(&0.0) / time - 1.0).abs());
    let worst = errors.reduce(f64::max).expect("some span has time");
    println!("{name}: worst error {:.2}%", 100.0 * worst);
    assert!(worst <= share, "{name}: {actual:?} for {truth:?}\n{}", OUTCOMES[name].status);
}

#[track_caller]
fn assert_each_stretch_within(name: &str, share: f64) {
    for stretch in &OUTCOMES[name].stretches {
        assert_within(name, &stretch.times, &stretch.truth, share);
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "the budget buys a debug build a tenth of the samples")]
fn a_prefill_whose_tree_does_not_fit_the_queue_is_within_5_percent() {
    for name in ["prefill", "deep prefill"] {
        assert_each_stretch_within(name, 0.05);
        assert!(OUTCOMES[name].status.split_error() < 0.05, "{}", OUTCOMES[name].status);
    }
    let Outcome { status, .. } = &OUTCOMES["deep prefill"];
    assert!(status.timed() < status.entered() / 2, "{status}");
}

#[test]
#[cfg_attr(debug_assertions, ignore = "the budget buys a debug build a tenth of the samples")]
fn a_loop_that_never_waits_is_within_5_percent_with_no_time_on_the_step() {
    for name in NEVER_WAITS {
        assert_each_stretch_within(name, 0.05);
        for Stretch { times, .. } in &OUTCOMES[name].stretches {
            assert!(times["step"] < 0.01 * times["late"], "{name}: {times:?}");
        }
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "the budget buys a debug build a tenth of the samples")]
fn a_rare_long_step_is_within_5_percent_in_30_seconds_and_10_with_no_work_field() {
    for name in RARE {
        let share = if name.ends_with("work") { 0.05 } else { 0.1 };
        let stretches = || OUTCOMES[name].stretches.iter();
        let (times, truth) = (stretches().map(|it| it.times.clone()), stretches().map(|it| it.truth.clone()));
        assert_within(name, &merged(times), &merged(truth), share);
        assert!(!name.ends_with("work") || stretches().all(|it| it.work == it.true_work), "{name}");
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "the budget buys a debug build a tenth of the samples")]
fn requests_have_exact_work_and_times_within_10_percent_whether_or_not_steps_are_named() {
    for name in REQUESTS {
        assert_each_stretch_within(name, 0.1);
        assert!(OUTCOMES[name].stretches.iter().all(|it| it.work == it.true_work), "{name}");
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "the budget buys a debug build a tenth of the samples")]
fn a_span_that_becomes_twice_as_long_is_within_5_percent_after_10_seconds() {
    for stretch in &OUTCOMES["slower"].stretches[1..] {
        assert_within("slower", &stretch.times, &stretch.truth, 0.05);
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "the budget buys a debug build a tenth of the samples")]
fn the_distribution_of_a_shared_name_is_that_of_all_its_calls() {
    let mut times: Vec<_> =
        OUTCOMES["shared name"].stretches.iter().flat_map(|it| &it.typical["linear"]).collect();
    times.sort();
    for percentile in [50, 99] {
        let time = *times[times.len() * percentile / 100];
        assert!((us(112)..=us(140)).contains(&time), "p{percentile} is {time:?}");
    }
    assert!(*times[times.len() - 1] > us(5000), "the rare calls are in it too");
}

#[test]
#[cfg_attr(debug_assertions, ignore = "the budget buys a debug build a tenth of the samples")]
fn a_server_loop_keeps_its_idle_time_to_itself() {
    assert_each_stretch_within("server", 0.05);
    assert!(OUTCOMES["server"].stretches.iter().all(|it| it.times["serve"] > 5.0));
}
