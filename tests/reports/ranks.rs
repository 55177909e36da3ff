use std::fs::File;

use serde_json::json;
use tracing_cuda::Profile;
use tracing_cuda::profile::Ranks;

use crate::made_up::{profile, profile_with, span};

/// Ten steps that load for `load` microseconds and then wait for the others. All ranks have the same pid.
fn rank(rank: u32, load: u64, clock_ahead: u64) -> Profile {
    rank_of_steps(10, rank, load, clock_ahead)
}

fn rank_of_steps(steps: u64, rank: u32, load: u64, clock_ahead: u64) -> Profile {
    let mut spans = Vec::new();
    for at in (0..steps).map(|step| clock_ahead + step * 2000) {
        let step = spans.len() + 1;
        spans.push(span("train", at, at + 1000));
        spans.push(span("load", at, at + load).inside(step));
        spans.push(span("all_reduce", at + load, at + 1000).inside(step));
    }
    profile_with(&spans, json!({ "process": { "pid": 1, "program": "train", "rank": rank } }))
}

#[test]
fn the_straggler_is_the_rank_that_the_others_wait_for_however_few_steps_it_recorded() {
    let ranks = Ranks::new(vec![rank_of_steps(3, 2, 900, 0), rank(0, 300, 0), rank(1, 310, 0)]);
    assert_eq!(ranks.straggler().unwrap().process().rank(), Some(2));
    let line =
        "Straggler: train (rank 2, pid 1). It spent 600.000us a step more than the others in load itself.\n";
    assert!(ranks.to_string().contains(line), "{ranks}");
}

#[test]
fn even_ranks_and_a_clock_that_is_off_make_no_straggler() {
    let mut ranks = Ranks::new(vec![rank(0, 300, 0), rank(1, 303, 50_000)]);
    assert!(ranks.straggler().is_none());
    ranks.align_steps().unwrap();
    let [first, second] = [0, 1].map(|rank| ranks.profiles()[rank].entries()[0].host_start());
    assert_eq!(first, second);
    assert!(ranks.to_string().contains("Moved 50.000ms later"), "{ranks}");
}

#[test]
fn unrelated_profiles_say_so() {
    let mut ranks = Ranks::new(vec![rank(0, 300, 0), profile(&[span("serve", 0, 1)])]);
    assert!(ranks.to_string().starts_with("The profiles share no step"));
    assert!(ranks.align_steps().is_err());
}

#[test]
fn a_merged_timeline_keeps_processes_with_one_pid_apart() {
    let folder = tempfile::tempdir().unwrap();
    let (path, ranks) = (folder.path().join("job.json"), Ranks::new(vec![rank(1, 900, 7), rank(0, 300, 0)]));
    ranks.export_chrome_trace(&path).unwrap();
    assert_eq!(Profile::read_all(File::open(&path).unwrap(), "job").unwrap(), ranks.profiles());
    assert!(Profile::load(&path).unwrap_err().to_string().ends_with("holds 2 merged profiles, not one"));
}
