//! Under a budget, every entry is counted and what is timed scales up to the truth.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tracing::{Span, info_span};
use tracing_cuda::{Batch, Budget, Builder, Calls, Sample, Sink, SpanTime, Stream, Untimed};

use crate::rig::*;

const STEPS: u32 = 10_000;

fn with_budget(share: f64) -> Builder {
    tracing_cuda::builder().budget(Budget::new(share).unwrap())
}

/// Runs steps in bursts behind a gate, so that the stream is never idle inside one and the truth is known.
fn run(rig: &Rig, step: impl Fn(u32)) {
    for burst in 0..STEPS / 10 {
        rig.gated(|| (burst * 10..burst * 10 + 10).for_each(&step));
        rig.stream.synchronize().unwrap();
    }
}

/// A kernel that takes `time` of the stream, with the gap that measured costs put before it.
fn work(rig: &Rig, time: Duration) {
    rig.spin(time - Duration::from_nanos(1400));
}

/// What a sink is told of all spans together.
#[derive(Default)]
struct Sums {
    time: Duration,
    work: f64,
}

impl Sums {
    fn with_sink() -> (Arc<Mutex<Self>>, impl Sink) {
        let sums = Arc::<Mutex<Self>>::default();
        (Arc::clone(&sums), move |batch: &Batch| {
            let mut sums = sums.lock().unwrap();
            sums.time += batch.times().iter().map(SpanTime::time).sum::<Duration>();
            sums.work += batch.calls().iter().filter_map(Calls::work).sum::<f64>();
        })
    }
}

#[track_caller]
fn assert_within(actual: Duration, expected: Duration, share: f64) {
    assert!(actual.abs_diff(expected) <= expected.mul_f64(share), "{actual:?} is not near {expected:?}");
}

#[test]
fn a_short_program_is_timed_in_full() {
    let rig = Rig::new();
    (0..20).for_each(|_| {
        info_span!("step").in_scope(|| (0..49).for_each(|_| info_span!("inner").in_scope(|| ())))
    });
    let seen = rig.flushed();
    assert_eq!(seen.samples.len(), 1000);
    assert!(seen.samples.iter().all(|s| s.typical_time() == s.entry().gpu_time()));
}

#[test]
fn after_the_allowance_the_cost_stays_within_the_budget_over_all_threads() {
    let rig = Rig::new();
    rig.sim.set_measured_costs(true);
    let (gpu, step, inner) = (&rig.gpu, info_span!("step"), info_span!("inner"));
    let run_for = |time| {
        rig.on_threads(4, |_| {
            let (_bound, start) = (Stream::from(gpu.stream()).bind(), Instant::now());
            while start.elapsed() < time {
                step.in_scope(|| (0..10).for_each(|_| inner.in_scope(|| ())));
            }
        });
    };
    while rig.untimed(Untimed::SampledOut) == 0 {
        run_for(ms(100));
    }
    let (before, start) = (rig.handle.status(), Instant::now());
    run_for(ms(2000));
    let (after, budget) = (rig.handle.status(), start.elapsed() / 100);
    let cost = after.overhead() - before.overhead();
    assert!(cost <= budget && cost >= budget / 10, "{cost:?} of {budget:?}");
    assert_eq!(rig.flushed().calls, after.entered());
    rig.assert_balanced(after.entered());
}

#[test]
fn times_are_true_when_two_kinds_of_step_alternate() {
    let rig = Rig::new();
    rig.sim.set_measured_costs(true);
    let [step, short, long] = [info_span!("step"), info_span!("short"), info_span!("long")];
    run(&rig, |n| {
        let (span, time) = if n % 2 == 0 { (&short, us(20)) } else { (&long, us(60)) };
        step.in_scope(|| (0..4).for_each(|_| span.in_scope(|| work(&rig, time))));
    });
    let seen = rig.flushed();
    assert!(seen.samples.len() < 25_000, "it did not sample");
    assert_within(seen.total_time(), us(160) * STEPS, 0.05);
    assert_within(seen.times["long"], us(120) * STEPS, 0.05);
    assert_within(seen.times["short"], us(40) * STEPS, 0.05);
    assert_eq!(seen.calls, u64::from(5 * STEPS));
}

#[test]
fn it_needs_no_span_around_the_model() {
    let rig = Rig::new();
    rig.sim.set_measured_costs(true);
    let [embed, block, linear] = [info_span!("embed"), info_span!("block"), info_span!("linear")];
    run(&rig, |_| {
        embed.in_scope(|| work(&rig, us(40)));
        (0..2).for_each(|_| block.in_scope(|| linear.in_scope(|| work(&rig, us(60)))));
    });
    let seen = rig.flushed();
    assert!(seen.samples.len() < 25_000, "it did not sample");
    assert_within(seen.times["embed"], us(40) * STEPS, 0.05);
    assert_within(seen.times["linear"], us(120) * STEPS, 0.05);
}

#[test]
fn a_span_around_sampled_steps_does_not_count_their_time_again() {
    let rig = Rig::with(tracing_cuda::builder().steps(["decode"]));
    rig.sim.set_measured_costs(true);
    let (request, decode) = (info_span!("request"), info_span!("decode"));
    run(&rig, |_| request.in_scope(|| decode.in_scope(|| work(&rig, us(100)))));
    let seen = rig.flushed();
    assert!(seen.samples.len() < 14_000, "it did not sample");
    assert_within(seen.times["decode"], us(100) * STEPS, 0.05);
    assert_within(seen.total_time(), us(100) * STEPS, 0.1);
}

#[test]
fn a_step_that_detailed_timing_slowed_stays_out_of_the_distribution() {
    let rig = Rig::new();
    rig.sim.set_measured_costs(true);
    let (step, inner) = (info_span!("step"), info_span!("inner"));
    let mut late = Vec::new();
    // How soon there are enough samples depends on what an event costs in this build.
    eventually(|| {
        run(&rig, |_| step.in_scope(|| (0..20).for_each(|_| inner.in_scope(|| work(&rig, us(5) / 2)))));
        // The events that are free at start-up time the first steps in full, and those are given as read.
        let is_late =
            |step: &Sample| step.entry().is_step() && step.typical_time() != step.entry().gpu_time();
        late.extend(rig.flushed().samples.drain(..).filter(is_late));
        late.len() > 200
    });
    assert!(late.iter().any(|step| step.entry().gpu_time().unwrap() > us(55)), "no step was slowed");

    let typical: Vec<_> = late.iter().filter_map(|step| step.typical_time()).collect();
    assert!(typical.len() > 100 && typical.iter().all(|&time| time < us(53)), "{:?}", typical.iter().max());
}

#[test]
fn events_with_nothing_between_them_take_no_time_from_their_step() {
    let rig = Rig::with(tracing_cuda::builder().share_events(false));
    rig.sim.set_measured_costs(true);
    let (step, empty) = (info_span!("step"), info_span!("empty"));
    let mut typical = Vec::new();
    eventually(|| {
        for _ in 0..20 {
            rig.gated(|| {
                let _step = step.enter();
                work(&rig, ms(20));
                (0..20).for_each(|_| empty.in_scope(|| ()));
            });
            rig.stream.synchronize().unwrap();
        }
        // The events that are free at start-up time the first steps in full, and those are given as read.
        let is_late = |sample: &Sample| sample.typical_time() != sample.entry().gpu_time();
        let is_slowed = |sample: &Sample| sample.entry().gpu_time() > Some(us(20_004)) && is_late(sample);
        typical
            .extend(rig.flushed().samples.drain(..).filter(is_slowed).filter_map(|step| step.typical_time()));
        typical.len() > 5
    });
    typical.into_iter().for_each(|time| assert_within(time, ms(20), 0.0001));
}

#[test]
fn steps_of_50_us_from_8_threads_have_exact_calls_and_work_and_keep_the_budget() {
    let (sums, for_sink) = Sums::with_sink();
    let rig = Rig::with(tracing_cuda::builder().work_field("tokens").sink(for_sink));
    rig.sim.set_measured_costs(true);
    let (gpu, start, steps) = (&rig.gpu, Instant::now(), AtomicU32::new(0));
    rig.on_threads(8, |_| {
        let stream = gpu.stream();
        let _bound = Stream::from(&stream).bind();
        // Spending may run a second ahead of the budget, so the budget says nothing of a shorter run.
        while start.elapsed() < ms(3000) {
            steps.fetch_add(100, Relaxed);
            let gate = sim::Gate::close(&stream);
            for _ in 0..100 {
                let _step = info_span!("step", tokens = 3).entered();
                info_span!("inner").in_scope(|| gpu.spin(&stream, us(50) - Duration::from_nanos(1400)));
            }
            gate.open();
            stream.synchronize().unwrap();
        }
    });
    let (status, elapsed, steps) = (rig.handle.status(), start.elapsed(), steps.into_inner());
    assert_eq!(rig.flushed().calls, u64::from(2 * steps));
    let sums = sums.lock().unwrap();
    assert_eq!(sums.work, f64::from(3 * steps));
    assert_within(sums.time, us(50) * steps, 0.05);
    let free = status.overhead().mul_f64(4096.0 / status.events() as f64);
    assert!(status.overhead() <= free + elapsed / 100, "in {elapsed:?}: {status}");
}

#[test]
fn a_parent_with_many_untimed_children_keeps_its_own_time() {
    let rig = Rig::new();
    let [step, encoder, linear] = [info_span!("step"), info_span!("encoder"), info_span!("linear")];
    let run = || {
        let (_gate, _step, _encoder) = (rig.sim.gate(&rig.stream), step.enter(), encoder.enter());
        rig.spin(us(1000));
        (0..150).for_each(|_| linear.in_scope(|| rig.spin(us(20))));
        rig.sim.skip(ms(4));
    };
    // Skipping runs the GPU ten times as fast, which would stretch the time before the worker knows these spans.
    run();
    drop(rig.flushed());
    (1..499).for_each(|_| run());
    rig.record(run);
    let seen = rig.flushed();
    assert!(seen.samples.len() < 40_000, "it did not sample");
    for (name, calls, each) in [("encoder", 500, us(1000)), ("linear", 75_000, us(20))] {
        assert_within(seen.times[name], each * calls, 0.05);
        let samples: Vec<_> = seen.samples.iter().filter(|sample| sample.entry().name() == name).collect();
        let own: Duration = samples.iter().map(|sample| sample.entry().self_gpu_time().unwrap()).sum();
        assert_within(own / samples.len() as u32, each, 0.05);
    }
}

#[test]
fn after_a_busy_start_a_named_step_every_second_and_a_half_is_always_timed() {
    let rig = Rig::with(tracing_cuda::builder().steps(["decode"]));
    let step =
        |n: i32| info_span!("request").in_scope(|| info_span!("decode", n).in_scope(|| rig.spin(us(20))));
    (0..50_000).for_each(|_| step(0));
    for n in 1..=3 {
        std::thread::sleep(ms(1500));
        step(n);
    }
    let numbers =
        |seen: &Seen| seen.samples.iter().filter_map(|it| it.entry().field("n")?.as_f64()).sum::<f64>();
    assert_eq!(numbers(&rig.flushed()), 6.0);
}

#[test]
fn a_span_that_stays_entered_reports_as_it_goes() {
    let (sums, for_sink) = Sums::with_sink();
    let rig = Rig::with(tracing_cuda::builder().sink(for_sink));
    let (_serve, batch, start) = (info_span!("serve").entered(), info_span!("batch"), Instant::now());
    eventually(|| {
        batch.in_scope(|| rig.spin(us(200)));
        sums.lock().unwrap().time > ms(1000)
    });
    assert!(sums.lock().unwrap().time <= start.elapsed());
    assert!(rig.seen().samples.iter().all(|sample| !sample.entry().is_step()));
}

#[test]
fn named_steps_are_steps_wherever_they_are() {
    let rig = Rig::with(tracing_cuda::builder().steps(["decode"]));
    let profile = rig.record(|| {
        let _request = info_span!("request").entered();
        (0..2).for_each(|_| info_span!("decode").in_scope(|| info_span!("block").in_scope(|| ())));
    });
    let steps: Vec<_> = profile.entries().iter().filter(|e| e.is_step()).map(|e| e.name()).collect();
    assert_eq!(steps, ["decode", "decode"]);
}

#[test]
fn a_recording_times_everything_and_sampling_resumes_after_it() {
    let rig = Rig::with(with_budget(1e-9));
    let span: Span = info_span!("step");
    let steps = |count| (0..count).for_each(|_| span.in_scope(|| ()));
    while rig.untimed(Untimed::SampledOut) == 0 {
        steps(100);
    }
    let profile = rig.record(|| steps(1000));
    assert_eq!(profile.entries().iter().filter(|entry| entry.gpu_time().is_some()).count(), 1000);
    let calls = || (rig.sim.my_calls().total(), rig.sim.my_calls().of("cuStreamIsCapturing"));
    let (all_before, asked_before) = calls();
    steps(100);
    let (all, asked) = calls();
    // To find graph captures, the feature `cupti` asks the stream once at each outermost entry.
    let for_graphs = if cfg!(feature = "cupti") { (asked - asked_before).min(100) } else { 0 };
    assert!(all - all_before - for_graphs < 10);
}

#[test]
fn budgets_parse_as_shares_or_percentages_and_bad_ones_say_what_is_allowed() {
    for text in ["1%", " 1 % ", "0.01"] {
        assert_eq!(text.parse::<Budget>().unwrap(), Budget::default());
    }
    for text in ["0", "-1%", "101%", "2", "NaN", "", "some"] {
        let error = text.parse::<Budget>().unwrap_err().to_string();
        assert!(error.contains(&format!("{text:?}")) && error.contains("such as 1% or 0.01"), "{error}");
    }
}
