use tracing_cuda::Profile;
use tracing_cuda::profile::{Change, Diff, GroupBy, Measure};

use crate::made_up::{profile, span};

/// `steps` steps, each of these spans: a name, its GPU time, and by how many percent that varies either way.
fn run(seed: u64, steps: u64, parts: &[(&str, u64, u64)]) -> Profile {
    let (mut random, mut spans) = (fastrand::Rng::with_seed(seed), Vec::new());
    for at in (0..steps).map(|step| step * 100_000) {
        let (step, mut gpu) = (spans.len(), at);
        spans.push(span("step", at, at + 50));
        for (&(name, time, percent), host) in parts.iter().zip(at..) {
            let time = time * random.u64(1000 - percent * 10..=1000 + percent * 10) / 1000;
            spans.push(span(name, host, host + 1).inside(step + 1).gpu(gpu, gpu + time, time));
            gpu += time;
        }
        spans[step] = spans[step].clone().gpu(at, gpu, 0);
    }
    profile(&spans)
}

fn diff(before: &Profile, after: &Profile) -> Diff {
    Diff::new(before, after, GroupBy::Name, None).unwrap()
}

fn change(diff: &Diff, name: &str) -> Change {
    diff.rows().iter().find(|row| row.name() == name).unwrap().change()
}

#[test]
fn a_change_is_told_from_noise() {
    let before =
        run(1, 30, &[("mlp", 1000, 3), ("norm", 500, 3), ("io", 100, 80), ("rope", 400, 3), ("old", 50, 0)]);
    let after =
        run(2, 30, &[("mlp", 1300, 3), ("norm", 500, 3), ("io", 110, 80), ("rope", 200, 3), ("new", 50, 0)]);
    let diff = diff(&before, &after);
    let changes = ["mlp", "norm", "io", "rope", "old", "new"].map(|name| change(&diff, name));
    assert_eq!(
        changes,
        [Change::Slower, Change::Same, Change::TooNoisy, Change::Faster, Change::Removed, Change::Added]
    );
    assert_eq!(diff.rows()[0].name(), "mlp");
    let failing =
        |percent| diff.slower_than(percent).unwrap().iter().map(|row| row.name()).collect::<Vec<_>>();
    assert_eq!((failing(20.0), failing(40.0)), (vec!["mlp"], vec![]));
    assert!(diff.slower_than(f64::NAN).is_err());
}

#[test]
fn reruns_of_one_program_are_hardly_ever_called_slower() {
    let parts = [("a", 1000, 30), ("b", 1000, 10), ("c", 20, 50)];
    let runs: Vec<_> = (0..100).map(|seed| run(seed, 5 + seed % 20, &parts)).collect();
    let rows = runs.windows(2).flat_map(|pair| diff(&pair[0], &pair[1]).rows().to_vec());
    assert!(rows.filter(|row| row.change() == Change::Slower).count() <= 1);
}

#[test]
fn more_calls_in_a_step_are_slower_and_more_steps_are_not() {
    let (once, twice) = (run(1, 10, &[("a", 100, 0)]), run(1, 10, &[("a", 100, 0), ("a", 100, 0)]));
    assert_eq!(diff(&once, &twice).rows()[0].percent(), Some(100.0));
    assert_eq!(change(&diff(&once, &run(1, 40, &[("a", 100, 0)])), "a"), Change::Same);
}

#[test]
fn a_check_that_could_judge_nothing_fails() {
    let diff = diff(&run(1, 2, &[("a", 100, 0), ("b", 900, 0)]), &run(1, 2, &[("a", 900, 0), ("b", 100, 0)]));
    assert_eq!(change(&diff, "a"), Change::TooFewSamples);
    assert!(diff.slower_than(5.0).unwrap_err().to_string().starts_with("nothing could be compared"));
}

#[test]
fn missing_gpu_times_are_never_taken_for_faster() {
    let (timed, untimed) = (run(1, 9, &[]), profile(&[span("step", 0, 50)]));
    let text = diff(&timed, &untimed).to_string();
    assert!(
        text.contains("medians of host time") && text.contains("Only the first profile has times from a GPU"),
        "{text}"
    );
    let error = Diff::new(&timed, &untimed, GroupBy::Name, Some(Measure::Gpu)).unwrap_err();
    assert_eq!(error.to_string(), "the second profile has no GPU time to compare");
}
