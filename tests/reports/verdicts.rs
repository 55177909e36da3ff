use tracing_cuda::profile::Verdict;

use crate::made_up::{Span, profile, span};

/// A step of 50 spans. The host spends `host` microseconds in each, and the GPU leaves the nth at `gpu_end(n)`.
fn step(host: u64, gpu_end: impl Fn(u64) -> u64) -> Vec<Span> {
    let mut spans = vec![span("step", 0, 50 * host).gpu(gpu_end(0), gpu_end(50), 0)];
    let child = |n| span("op", n * host, (n + 1) * host).inside(1).gpu(gpu_end(n), gpu_end(n + 1), 1);
    spans.extend((0..50).map(child));
    spans
}

fn verdicts(spans: &[Span]) -> Vec<Verdict> {
    profile(spans).verdicts().map(|(_, verdict)| verdict).collect()
}

#[test]
fn a_gpu_that_keeps_up_with_the_host_makes_a_step_host_bound() {
    let spans = step(20, |n| n * 20 + if n % 3 == 0 { 12 } else { 4 });
    assert_eq!(verdicts(&spans), [Verdict::HostBound]);
    let footer = "Step step: host-bound (the GPU was waiting for the host) in 1 of 1.";
    assert!(profile(&spans).to_string().contains(footer));
}

#[test]
fn a_stream_on_which_no_event_waits_for_a_kernel_gets_no_verdict_but_a_warning() {
    let spans = step(20, |n| n * 20 + 8);
    assert_eq!(verdicts(&spans), [Verdict::CannotTell]);
    assert!(profile(&spans).summary().to_string().contains("check the bind"));
}

#[test]
fn a_gpu_that_falls_behind_makes_a_step_gpu_bound() {
    assert_eq!(verdicts(&step(20, |n| n * 400)), [Verdict::GpuBound]);
}

#[test]
fn long_spans_that_end_without_lag_show_nothing() {
    assert_eq!(verdicts(&step(2000, |n| n * 2000 + 3)), [Verdict::CannotTell]);
}

#[test]
fn an_untimed_step_and_an_even_mix_cannot_be_told() {
    assert_eq!(verdicts(&[span("step", 0, 100)]), [Verdict::CannotTell]);
    let mix = step(20, |n| if n < 50 { n * 20 } else { 2000 });
    assert_eq!(verdicts(&mix), [Verdict::CannotTell]);
}

#[test]
fn a_step_inside_a_step_has_its_own_verdict() {
    let mut spans = step(20, |n| n * 20);
    spans[0] = span("step", 0, 1010).gpu(0, 9000, 0);
    spans[1] = spans[1].clone().step();
    assert_eq!(verdicts(&spans), [Verdict::GpuBound, Verdict::HostBound]);
}
