//! What fails a check, and what must not. `cargo bench --bench reports -- gate` measures more pairs and loads.

use tracing_cuda::Profile;
use tracing_cuda::profile::{Change, Diff, GroupBy};

use crate::made_up::{profile, span};
use crate::torch_like::{MAIN, Trace};
use crate::traffic::Traffic;

fn diff(before: &Profile, after: &Profile) -> Diff {
    Diff::new(before, after, GroupBy::Name, None).unwrap()
}

fn failing(diff: &Diff) -> Vec<&str> {
    diff.slower_than(10.0).unwrap().iter().map(|row| row.name()).collect()
}

/// Steps in which the host works for `host(step)` and then waits for these kernels.
fn run(steps: u64, host: impl Fn(u64) -> u64, kernels: &[(&str, u64)]) -> Profile {
    let (mut trace, mut now) = (Trace::default(), 0);
    for step in 0..steps {
        let start = now;
        now += host(step);
        for &(name, time) in kernels {
            trace.launch("aten::op", MAIN, now, name, now + 5..now + 5 + time);
            now += 5 + time;
        }
        trace.step(start..now);
    }
    trace.profile()
}

#[test]
fn at_most_1_of_100_like_pairs_fails_and_95_of_100_regressions_do() {
    let (like, slower) = (Traffic::Prompts.failures(100, 1.0), Traffic::Prompts.failures(100, 1.2));
    assert!(
        like.iter().all(|&failed| failed <= 1) && slower.iter().all(|&failed| failed >= 95),
        "{like:?} {slower:?}"
    );
}

#[test]
fn a_load_that_varies_drifts_or_stalls_fails_no_check_by_itself() {
    for traffic in [Traffic::Batches, Traffic::Drifting, Traffic::Stalls] {
        assert_eq!(traffic.failures(20, 1.0), [0; 2], "{traffic:?}");
    }
    // Steps are truly longer in a run that is heavy throughout. Only their times for each token are alike.
    assert_eq!(Traffic::Wandering.failures(20, 1.0)[1], 0);
}

#[test]
fn a_regression_is_seen_through_a_drifting_load_if_a_field_explains_that() {
    assert_eq!(Traffic::Drifting.failures(10, 1.2), [10; 2]);
}

#[test]
fn a_longer_step_fails_though_its_kernels_are_faster_and_the_reverse_passes() {
    let quick = run(8, |_| 100, &[("gemm", 1200), ("fill", 4)]);
    let slow = run(8, |_| 1300, &[("gemm", 1150), ("fill", 2)]);
    let diff_to_slow = diff(&quick, &slow);
    assert_eq!(failing(&diff_to_slow), ["(step length)", "(median step)"]);
    assert_eq!(diff_to_slow.idle_time().unwrap().change(), Change::Slower);
    assert_eq!(failing(&diff(&slow, &quick)), [""; 0]);
}

#[test]
fn a_row_fails_only_if_its_growth_matters_to_the_step() {
    let with = |norm| run(8, |_| 10, &[("gemm", 2000 - norm), ("norm", norm)]);
    assert_eq!(
        (failing(&diff(&with(20), &with(60))), failing(&diff(&with(200), &with(300)))),
        (vec![], vec!["norm"])
    );
}

#[test]
fn one_stall_fails_nothing_and_is_reported() {
    let with = |stall| run(8, move |step| if step == 3 { stall } else { 100 }, &[("gemm", 1000)]);
    let diff = diff(&with(100), &with(50_000));
    assert!(failing(&diff).is_empty() && diff.to_string().contains("Step 4 took 51.005ms"), "{diff}");
}

#[test]
fn runs_that_replay_the_same_requests_are_compared_step_by_step() {
    let with = |percent: u64| run(8, move |step| (1000 << (step / 2)) * percent / 100, &[("gemm", 10)]);
    assert_eq!(failing(&diff(&with(100), &with(120)))[0], "(step length)");
}

#[test]
fn a_check_that_missing_records_or_too_few_steps_leave_open_is_refused() {
    let mut lossy = Trace::default();
    for at in (0..8).map(|step| step * 1105) {
        lossy.launch("aten::op", MAIN, at, "gemm", at + 5..at + 105);
        lossy.call("aten::op", "cudaLaunchKernel", at + 10..at + 14);
        lossy.step(at..at + 1105);
    }
    let whole = run(8, |_| 100, &[("gemm", 1000)]);
    assert!(
        diff(&whole, &lossy.profile())
            .slower_than(10.0)
            .unwrap_err()
            .to_string()
            .contains("no kernel record")
    );
    let [steady, unsteady] = [0, 900].map(|more| run(2, move |step| 100 + step * more, &[("gemm", 300); 3]));
    assert!(diff(&steady, &unsteady).slower_than(10.0).unwrap_err().to_string().contains("too few steps"));
}

#[test]
fn for_a_unit_of_work_no_row_is_larger_than_its_total() {
    let [before, after] = [1, 2].map(|seed| Traffic::Prompts.record(seed, 1.0));
    let diff = Diff::per(&before, &after, GroupBy::Name, None, "tokens").unwrap();
    let total = diff.totals()[0].before().unwrap();
    let parts = diff.rows().iter().filter(|row| row.name() != "step").map(|row| row.before().unwrap());
    assert!(parts.sum::<std::time::Duration>().abs_diff(total).as_nanos() <= 2, "{diff:#}");
}

#[test]
fn smaller_batches_that_are_no_chance_cost_more_for_each_token() {
    let with = |most: u64| {
        let step = |n: u64| {
            let (at, tokens) = (n * 10_000, 1 + n * 7 % most);
            span("decode", at, at + 1000 + 10 * tokens).field("tokens", tokens)
        };
        profile(&(0..200).map(step).collect::<Vec<_>>())
    };
    let diff = Diff::per(&with(32), &with(16), GroupBy::Name, None, "tokens").unwrap();
    assert_eq!(failing(&diff), ["decode", "(step length)"]);
}

#[test]
fn rows_can_be_grouped_by_several_fields() {
    let with = |large| {
        let step = |n: u64| {
            let (at, time) = (n * 1000, if n % 4 == 3 { large } else { 100 });
            span("decode", at, at + time).field("batch", n % 2).field("model", ["a", "b"][n as usize / 2 % 2])
        };
        profile(&(0..40).map(step).collect::<Vec<_>>())
    };
    let by = GroupBy::Fields(vec!["model".into(), "batch".into()]);
    let diff = Diff::new(&with(100), &with(130), by, None).unwrap();
    assert_eq!((diff.rows().len(), failing(&diff)), (4, vec!["decode{model=b,batch=1}"]));
}

#[test]
fn many_changes_fit_one_screen_with_the_largest_first() {
    let names: Vec<_> = (0..60).map(|n| format!("void kernel_{n}<{}>(int)", "float, ".repeat(30))).collect();
    let with = |factor: u64| {
        run(
            6,
            |_| 10,
            &names.iter().zip(10u64..).map(|(name, us)| (&**name, us * factor)).collect::<Vec<_>>(),
        )
    };
    let diff = diff(&with(1), &with(2));
    let text = diff.to_string();
    assert!(text.lines().count() <= 30 && text.lines().all(|line| line.chars().count() <= 100), "{text}");
    assert!(
        text.contains("kernel_59")
            && !text.contains("kernel_1<")
            && format!("{diff:#}").contains("kernel_1<")
    );
}
