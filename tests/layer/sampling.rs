//! Under a budget, every entry is counted and what is timed scales up to the truth.

use std::time::{Duration, Instant};

use tracing::{Span, info_span};
use tracing_cuda::{Budget, Builder, Sample, Stream, Untimed};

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

fn scaled(samples: &[Sample], name: Option<&str>) -> Duration {
    let wanted = samples.iter().filter(|sample| name.is_none_or(|name| sample.entry().name() == name));
    wanted.map(Sample::scaled_self_time).sum()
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
    assert!(seen.samples.iter().all(|s| s.weight() == 1.0 && s.typical_time() == s.entry().gpu_time()));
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
fn scaled_times_are_true_when_two_kinds_of_step_alternate() {
    let rig = Rig::with(with_budget(0.05));
    rig.sim.set_measured_costs(true);
    let [step, short, long] = [info_span!("step"), info_span!("short"), info_span!("long")];
    run(&rig, |n| {
        let (span, time) = if n % 2 == 0 { (&short, us(20)) } else { (&long, us(60)) };
        step.in_scope(|| (0..4).for_each(|_| span.in_scope(|| work(&rig, time))));
    });
    let seen = rig.flushed();
    assert!(seen.samples.len() < 25_000, "it did not sample");
    assert_within(scaled(&seen.samples, None), us(160) * STEPS, 0.05);
    assert_within(scaled(&seen.samples, Some("long")), us(120) * STEPS, 0.15);
    assert_within(scaled(&seen.samples, Some("short")), us(40) * STEPS, 0.3);
    assert_eq!(seen.calls, u64::from(5 * STEPS));
}

#[test]
fn it_needs_no_span_around_the_model() {
    let rig = Rig::with(with_budget(0.05));
    rig.sim.set_measured_costs(true);
    let [embed, block, linear] = [info_span!("embed"), info_span!("block"), info_span!("linear")];
    run(&rig, |_| {
        embed.in_scope(|| work(&rig, us(40)));
        (0..2).for_each(|_| block.in_scope(|| linear.in_scope(|| work(&rig, us(60)))));
    });
    let seen = rig.flushed();
    assert!(seen.samples.len() < 25_000, "it did not sample");
    assert_within(scaled(&seen.samples, Some("embed")), us(40) * STEPS, 0.1);
    assert_within(scaled(&seen.samples, Some("linear")), us(120) * STEPS, 0.1);
}

#[test]
fn a_span_around_sampled_steps_does_not_count_their_time_again() {
    let rig = Rig::with(with_budget(0.08).steps(["decode"]));
    rig.sim.set_measured_costs(true);
    let (request, decode) = (info_span!("request"), info_span!("decode"));
    run(&rig, |_| request.in_scope(|| decode.in_scope(|| work(&rig, us(100)))));
    let seen = rig.flushed();
    assert!(seen.samples.len() < 14_000, "it did not sample");
    assert_within(scaled(&seen.samples, Some("decode")), us(100) * STEPS, 0.05);
    // Counted again, it would be nearly double. What is left is the noise of a short run.
    assert_within(scaled(&seen.samples, None), us(100) * STEPS, 0.5);
}

#[test]
fn a_step_that_detailed_timing_slowed_stays_out_of_the_distribution() {
    let rig = Rig::with(with_budget(0.15));
    rig.sim.set_measured_costs(true);
    let (step, inner) = (info_span!("step"), info_span!("inner"));
    run(&rig, |_| step.in_scope(|| (0..10).for_each(|_| inner.in_scope(|| work(&rig, us(5))))));
    let seen = rig.flushed();
    let late: Vec<_> = seen.samples.iter().skip(5000).filter(|sample| sample.entry().is_step()).collect();
    assert!(late.iter().any(|step| step.entry().gpu_time().unwrap() > us(75)), "no step was slowed");

    let typical: Vec<_> = late.iter().filter_map(|step| step.typical_time()).collect();
    assert!(typical.len() > 100 && typical.iter().all(|&time| time < us(60)), "{:?}", typical.iter().max());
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
    let calls = rig.sim.my_calls().total();
    steps(100);
    assert!(rig.sim.my_calls().total() - calls < 10);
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
