//! Finding the step, checking the records, and the one verdict, on other inputs than those in `tests/data/cases`.

use serde_json::Value;
use tracing_cuda::Profile;

use crate::torch_like::{BACKWARD, MAIN, Trace};

fn summary(profile: &Profile) -> Value {
    serde_json::to_value(profile.summary()).unwrap()
}

/// Six steps of 1 ms. `fill` is given each one's number and start.
fn steps(fill: impl Fn(&mut Trace, u64, u64)) -> Profile {
    let mut trace = Trace::default();
    for (step, at) in (0..6).map(|step| (step, 5000 + step * 1000)) {
        trace.step(at..at + 1000);
        fill(&mut trace, step, at);
    }
    trace.profile()
}

#[test]
fn the_step_is_the_outermost_span_that_repeats_and_holds_the_work() {
    let mut trace = Trace::default();
    trace.range("main", MAIN, 0..100_000);
    trace.range("load", MAIN, 1..50_000);
    trace.launch("aten::copy_", MAIN, 10, "Memcpy HtoD", 20..40_000);
    for (n, at) in (0..4).map(|n| (n, 50_000 + n * 1000)) {
        trace.range(&format!("iteration {n}, lr 0.{n}5"), MAIN, at..at + 1000);
        trace.range("heartbeat", 9, at..at + 1000);
        for at in [at + 10, at + 300] {
            trace.range("layer", MAIN, at..at + 20);
            trace.launch("aten::mm", MAIN, at + 1, "gemm", at + 10..at + 200);
        }
        trace.launch("autograd::engine", BACKWARD, at + 500, "gemm", at + 510..at + 1000);
    }
    let steps = &summary(&trace.profile())["steps"];
    assert_eq!((&steps["name"], &steps["count"]), (&"iteration *, lr *".into(), &4.into()));
    assert_eq!(steps["mean_ns"], 1_000_000);
}

#[test]
fn phases_with_no_span_around_them_make_a_step_together() {
    let mut trace = Trace::default();
    for at in (0..5).map(|step| step * 3000) {
        for (name, at, time) in [("forward", at, 900), ("backward", at + 1000, 1900)] {
            trace.range(name, MAIN, at..at + 100);
            trace.launch("aten::mm", MAIN, at + 1, "gemm", at + 10..at + 10 + time);
        }
    }
    let steps = &summary(&trace.profile())["steps"];
    assert_eq!((&steps["is_phase"], &steps["mean_ns"]), (&true.into(), &3_000_000.into()));
}

#[test]
fn the_table_and_the_summary_give_one_verdict_at_any_load() {
    for (busy, verdict) in
        [(300, "host-bound"), (550, "partly host-bound"), (650, "GPU-bound"), (950, "GPU-bound")]
    {
        let profile =
            steps(|trace, _, at| _ = trace.launch("aten::mm", MAIN, at, "gemm", at + 10..at + 10 + busy));
        let (table, text) = (profile.to_string(), profile.summary().to_string());
        assert!(table.contains(&format!("Verdict: {verdict}.")), "{table}");
        assert!(text.contains(&format!("Verdict: {verdict};")) && !text.contains("would not help"), "{text}");
    }
}

#[test]
fn a_missing_record_takes_away_only_a_verdict_that_depends_on_it() {
    let with_lost_at = |offset| {
        steps(move |trace, _, at| {
            trace.launch("aten::mm", MAIN, at, "gemm", at + 10..at + 100);
            trace.call("aten::mm", "cudaLaunchKernel", at + offset..at + offset + 4);
        })
    };
    assert_eq!(summary(&with_lost_at(20))["verdict"], "cannot tell");
    assert_eq!(summary(&with_lost_at(900))["verdict"], "host-bound");
    assert!(with_lost_at(900).caveats()[0].contains("no kernel record for 6 launch calls"));
}

#[test]
fn launches_into_a_graph_that_is_being_captured_are_not_missing() {
    let profile = steps(|trace, _, at| {
        trace.launch("aten::mm", MAIN, at, "gemm", at + 10..at + 100);
        for (call, at) in ["cudaStreamBeginCapture", "cudaLaunchKernel", "cudaStreamEndCapture"]
            .into_iter()
            .zip([20, 30, 40].map(|us| at + us))
        {
            trace.call("capture", call, at..at + 4);
        }
    });
    assert_eq!(profile.caveats(), [""; 0]);
}

#[test]
fn a_last_record_that_outlasts_a_wait_for_the_device_is_left_out() {
    let profile = steps(|trace, step, at| {
        trace.launch("aten::mm", MAIN, at, "gemm", at + 10..at + if step == 5 { 90_000 } else { 990 });
        trace.call("sync", "cudaDeviceSynchronize", at + 20..at + 995);
    });
    assert_eq!(summary(&profile)["busy_ns"], 5 * 980_000);
    assert!(profile.caveats()[0].ends_with("left out: 1, of 89.990ms in all."), "{profile}");
}

#[test]
fn a_zero_from_which_the_writer_subtracted_its_base_is_left_out() {
    let profile = steps(|trace, step, at| {
        let kernel = trace.launch("aten::mm", MAIN, at, "gemm", at + 10..at + 990);
        if step == 2 {
            kernel["ts"] = (-1_700_000_000_000_000_i64).into();
        }
    });
    assert_eq!((&summary(&profile)["steps"]["mean_ns"], profile.caveats().len()), (&1_000_000.into(), 1));
    assert!(profile.caveats()[0].contains("time of zero are left out: 1"));
}

#[test]
fn overlap_that_is_usual_on_a_track_is_believed() {
    let profile = steps(|trace, _, at| {
        trace.launch("nccl:all_reduce", MAIN, at, "ncclDevKernel_AllReduce", at + 10..at + 990);
        for at in (1..8).map(|n| at + n * 100) {
            trace.launch("aten::mm", MAIN, at, "gemm", at + 10..at + 90);
        }
    });
    assert_eq!((profile.caveats().len(), &summary(&profile)["busy_ns"]), (0, &(6 * 980_000).into()));
}
