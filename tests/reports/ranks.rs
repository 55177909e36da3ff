use std::fs::File;

use serde_json::json;
use tracing_cuda::Profile;
use tracing_cuda::profile::Ranks;

use crate::made_up::{profile, profile_with, span};
use crate::torch_like::{BACKWARD, MAIN, Trace};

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

/// Eight steps in which the last rank is `delay` late, on the host before its forward pass or on the GPU in its
/// backward pass. The others wait in a collective that another thread runs.
fn job(ranks: u32, backend: &str, in_backward: bool, delay: u64) -> Ranks {
    let rank = |rank| {
        let mut trace = Trace::of_rank(rank);
        let own_delay = if rank == ranks - 1 { delay } else { 0 };
        let (load, backward) = if in_backward { (100, 4000 + own_delay) } else { (100 + own_delay, 4000) };
        for at in (0..8).map(|step| u64::from(rank) * 777 + step * (5000 + delay)) {
            let (ready, end) = (at + load + 20 + backward, at + 4900 + delay);
            trace.step(at..at + 5000 + delay);
            trace.range("load", MAIN, at..at + load);
            trace.launch("MmBackward0", BACKWARD, at + load, "gemm", at + load + 20..ready);
            if backend == "gloo" {
                trace.range("gloo:all_reduce", 3, ready..end);
            } else {
                trace.launch(
                    "nccl:all_reduce",
                    BACKWARD,
                    at + load + 10,
                    "ncclDevKernel_AllReduce",
                    ready..end,
                );
            }
        }
        trace.profile()
    };
    Ranks::new((0..ranks).map(rank).collect())
}

#[test]
fn with_nccl_or_gloo_the_late_rank_its_cause_and_the_wait_are_named() {
    for (ranks, backend) in [(2, "nccl"), (8, "nccl"), (2, "gloo"), (3, "gloo")] {
        for (in_backward, cause) in [(false, "load itself"), (true, "the kernel gemm")] {
            let job = job(ranks, backend, in_backward, 3000);
            let expected = format!(
                "Straggler: process (rank {}, pid 50). It spent 3.000ms a step more than the others in {cause}.\n\
                 The others waited 3.000ms a step for it, which is 38% of a step.\n",
                ranks - 1
            );
            assert!(job.to_string().contains(&expected), "{job}");
            assert!(job.summary().unwrap().to_string().contains("1. Straggler."));
        }
        assert!(job(ranks, backend, true, 20).straggler().is_none());
    }
}

/// Rank 1 takes `delay` longer over its first gradients, inside `slow`. Each rank reduces those while it computes
/// the second ones, for 2 ms.
fn overlapping_job(steps: u64, delay: u64, slow: &str) -> Ranks {
    let rank = |rank: u32| {
        let mut trace = Trace::of_rank(rank);
        let own_delay = u64::from(rank) * delay;
        for at in (0..steps).map(|step| step * (5000 + delay)) {
            let (ready, end) = (at + 1100 + own_delay, at + 4900 + delay);
            trace.step(at..at + 5000 + delay);
            trace.range(slow, BACKWARD, at + 1..at + 2 + own_delay);
            trace.launch("MmBackward0", BACKWARD, ready - 1020, "gemm", ready - 1000..ready);
            trace.launch("nccl:all_reduce", BACKWARD, ready - 1010, "reduce_kernel", ready..ready + 5);
            trace.launch("nccl:all_reduce", BACKWARD, ready - 1000, "ncclDevKernel_AllReduce", ready..end);
            trace.launch("MmBackward0", BACKWARD, ready - 990, "gemm", ready..ready + 2000);
        }
        trace.profile()
    };
    Ranks::new(vec![rank(0), rank(1)])
}

#[test]
fn time_in_a_collective_beside_compute_is_no_wait_and_a_slow_hook_is_named_on_its_own_thread() {
    let job = overlapping_job(6, 3000, "SlowHook").to_string();
    assert!(job.contains("in SlowHook itself.\nThe others waited 3.000ms a step"), "{job}");
    let row = job.lines().find(|line| line.contains("rank 0")).unwrap();
    assert!(row.contains("8.000ms      4.800ms   3.200ms"), "{job}");
}

#[test]
fn a_small_delay_needs_several_steps_to_be_told_from_chance() {
    let has_straggler = |steps, delay| overlapping_job(steps, delay, "hook").straggler().is_some();
    assert_eq!([has_straggler(2, 300), has_straggler(3, 300), has_straggler(1, 3000)], [false, true, true]);
}
