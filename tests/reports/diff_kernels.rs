//! Comparisons of kernels, of totals, and for a unit of work.

use tracing_cuda::Profile;
use tracing_cuda::profile::{Change, Diff, GroupBy};

use crate::made_up::{profile, span};
use crate::torch_like::{BACKWARD, MAIN, Trace};

/// `kernels` gives each step's kernels: a name, the thread that launches it, and its time.
fn run(steps: u64, mut kernels: impl FnMut(u64) -> Vec<(&'static str, u64, u64)>) -> Profile {
    let mut trace = Trace::default();
    for step in 0..steps {
        let (at, mut gpu) = (step * 100_000, step * 100_000 + 500);
        trace.step(at..at + 90_000);
        for ((name, thread, time), host) in kernels(step).into_iter().zip((at..).step_by(10)) {
            trace.launch(&format!("aten::{name}"), thread, host, name, gpu..gpu + time);
            gpu += time;
        }
    }
    trace.profile()
}

fn diff(before: &Profile, after: &Profile) -> Diff {
    Diff::new(before, after, GroupBy::Name, None).unwrap()
}

fn failing(diff: &Diff, percent: f64) -> Vec<&str> {
    diff.slower_than(percent).unwrap().iter().map(|row| row.name()).collect()
}

#[test]
fn a_step_holds_what_other_threads_launched_during_it() {
    let with = |backward| run(6, |_| vec![("fwd", MAIN, 1000), ("bwd", BACKWARD, backward)]);
    let diff = diff(&with(2000), &with(2600));
    let step = diff.rows().iter().find(|row| row.name() == "ProfilerStep*").unwrap();
    assert_eq!((step.change(), step.percent()), (Change::Slower, Some(20.0)));
    // The kernel is 30% slower, but that is nothing in a step of 90 ms.
    assert_eq!((diff.rows()[0].name(), diff.rows()[0].percent()), ("aten::bwd", Some(30.0)));
    assert_eq!((failing(&diff, 15.0), failing(&diff, 25.0)), (vec!["(all kernel time)"], vec![]));
}

#[test]
fn a_total_past_the_threshold_fails_whatever_hides_it_from_the_rows() {
    let before = run(20, |_| vec![("a", MAIN, 1000), ("b", MAIN, 1000)]);
    let renamed = run(20, |_| vec![("a", MAIN, 1000), ("c", MAIN, 1500)]);
    let one_slow_step =
        run(20, |step| vec![("a", MAIN, 1000), ("b", MAIN, if step == 7 { 11_000 } else { 1000 })]);
    let too_few_steps = run(2, |_| vec![("a", MAIN, 1000), ("b", MAIN, 1500)]);
    for after in [renamed, one_slow_step, too_few_steps] {
        let diff = diff(&before, &after);
        assert_eq!(diff.totals()[0].percent(), Some(25.0), "{diff}");
        assert!(failing(&diff, 20.0).contains(&"(all kernel time)"), "{diff}");
    }
}

#[test]
fn reruns_of_any_length_pass_though_their_short_kernels_drift() {
    let rerun = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let short = random.u64(10..15);
        run(random.u64(5..30), |_| {
            vec![
                ("a", MAIN, random.u64(4750..5250)),
                ("b", BACKWARD, random.u64(1900..2100)),
                ("c", MAIN, short),
            ]
        })
    };
    let runs: Vec<_> = (0..40).map(rerun).collect();
    for pair in runs.windows(2) {
        let diff = diff(&pair[0], &pair[1]);
        assert!(failing(&diff, 5.0).is_empty(), "{diff}");
    }
}

#[test]
fn without_steps_a_kernel_of_many_sizes_is_compared_call_by_call() {
    let with = |factor: u64| {
        let mut trace = Trace::default();
        for n in 0..20 {
            let at = n * 100_000;
            trace.launch("aten::norm", MAIN, at, "norm", at + 10..at + 10 + (10 << (n / 2)) * factor);
        }
        trace.profile()
    };
    let diff = diff(&with(1), &with(3));
    assert_eq!(failing(&diff, 150.0), ["aten::norm", "norm", "(all kernel time)"]);
    assert!(diff.to_string().contains("that of each whole run"), "{diff}");
}

/// A warm-up, and then steps of this many tokens that take this long for each.
fn batches(steps: u64, tokens: u64, each: u64) -> Profile {
    let mut spans = vec![span("warm_up", 0, 10).gpu(0, 900_000, 900_000)];
    for at in (1..=steps).map(|step| step * 1_000_000) {
        let time = tokens * each;
        spans.push(span("decode", at, at + 10).gpu(at, at + time, time).field("tokens", tokens));
    }
    profile(&spans)
}

#[test]
fn runs_of_other_lengths_and_batch_sizes_compare_for_a_unit_of_work() {
    let per = |after: &Profile, unit| Diff::per(&batches(6, 8, 200), after, GroupBy::Name, None, unit);
    assert!(failing(&per(&batches(20, 32, 200), "tokens").unwrap(), 1.0).is_empty());
    assert!(failing(&per(&batches(2, 8, 200), "decode").unwrap(), 1.0).is_empty());
    let slower = per(&batches(20, 4, 250), "tokens").unwrap();
    assert_eq!(failing(&slower, 20.0), ["decode", "(all GPU time)", "(step length)"]);
    assert_eq!(slower.totals()[0].after().unwrap().as_micros(), 250);
    assert!(per(&batches(6, 8, 200), "images").unwrap_err().to_string().contains("\"images\""));
}

#[test]
fn a_unit_that_takes_under_a_microsecond_still_shows_a_change() {
    let diff = Diff::per(&batches(6, 1000, 2), &batches(6, 2000, 3), GroupBy::Name, None, "tokens").unwrap();
    assert_eq!(failing(&diff, 40.0)[0], "decode");
    assert!(diff.to_string().contains("1000 tokens"), "{diff}");
}
