use serde_json::{Value, json};
use tracing_cuda::Profile;
use unicode_width::UnicodeWidthStr;

use crate::made_up::{profile, profile_with, span};
use crate::torch_like::{BACKWARD, MAIN, Trace};

fn data(profile: &Profile) -> Value {
    let mut text = Vec::new();
    profile.summary().write_json(&mut text).unwrap();
    serde_json::from_slice(&text).unwrap()
}

fn findings(profile: &Profile) -> Vec<Value> {
    data(profile)["findings"].as_array().unwrap().iter().map(|finding| finding["kind"].clone()).collect()
}

/// The text on one line.
fn words(profile: &Profile) -> String {
    profile.summary().to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Ten steps of 10 ms, each of which `fill` is given the start of.
fn steps(fill: impl Fn(&mut Trace, u64)) -> Profile {
    let mut trace = Trace::default();
    for at in (0..10).map(|step| step * 10_000) {
        trace.step(at..at + 10_000);
        fill(&mut trace, at);
    }
    trace.profile()
}

#[test]
fn the_h100_llama_is_idle_for_three_quarters_of_a_step_and_mostly_in_attn() {
    let profile = crate::h100("llama-kernels");
    let (data, text) = (data(&profile), words(&profile));
    assert!(text.contains("host-bound; the GPU is idle for 78% of a step"), "{text}");
    assert_eq!((&data["idle"][0]["name"], &data["busy_ns"]), (&json!("attn"), &json!(8_590_611)));
    assert_eq!(findings(&profile), ["host-bound"]);
    assert!(text.contains("CUDA graph") && text.contains("inflates its idle time"), "{text}");
    assert!(profile.summary().to_string().lines().count() <= 40);
}

#[test]
fn the_h100_bert_is_gpu_bound_in_linear_and_events_alone_give_no_idle_time() {
    let profile = crate::h100("bert");
    let data = data(&profile);
    assert_eq!((&data["verdict"], &data["spans"][0]["name"]), (&json!("GPU-bound"), &json!("linear")));
    assert!(
        data["busy_ns"].is_null() && data["devices"][0]["idle_ns"].is_null() && findings(&profile).is_empty()
    );
    assert!(words(&profile).contains("cannot be told apart"));
}

#[test]
fn each_instant_of_each_device_counts_once() {
    let mut trace = Trace::default();
    trace.launch("aten::mm", MAIN, 0, "gemm<NamedBarrier>", 100..400);
    trace.launch("aten::mm", MAIN, 10, "gemm<NamedBarrier>", 200..500);
    trace.launch("nccl:all_reduce", MAIN, 20, "ncclDevKernel_AllReduce", 450..700);
    trace.launch("aten::copy_", MAIN, 30, "Memcpy DtoD (Device -> Device)", 650..720);
    trace.launch("aten::relu", MAIN, 40, "relu", 1000..1100);
    trace.launch("aten::relu", MAIN, 50, "relu", 1050..1250)["pid"] = 1.into();
    let data = data(&trace.profile());
    let parts = ["time", "compute", "communication", "hidden_communication", "copies", "idle"];
    let micros = |device: usize| {
        parts.map(|part| data["devices"][device][format!("{part}_ns")].as_u64().unwrap() / 1000)
    };
    assert_eq!((micros(0), micros(1)), ([1000, 500, 200, 50, 20, 280], [200, 200, 0, 0, 0, 0]));
    assert_eq!(data["busy_ns"], 870_000);
}

#[test]
fn a_busy_gpu_with_a_readback_at_the_end_of_each_step_has_no_finding() {
    let profile = steps(|trace, at| {
        trace.launch("aten::mm", MAIN, at, "gemm", at + 20..at + 9980);
        trace.call("aten::item", "cudaStreamSynchronize", at + 100..at + 9990);
    });
    assert_eq!((data(&profile)["verdict"].clone(), findings(&profile)), (json!("GPU-bound"), vec![]));
}

#[test]
fn a_gap_is_put_where_the_host_was_even_if_another_thread_ends_it() {
    let profile = steps(|trace, at| {
        trace.range("load", MAIN, at..at + 7000);
        trace.launch("MmBackward0", BACKWARD, at + 7000, "gemm", at + 7010..at + 10_000);
    });
    let data = data(&profile);
    assert_eq!((&data["idle"][0]["name"], &data["idle"][0]["ns"]), (&json!("load"), &json!(63_000_000)));
    assert_eq!(data["gaps"][0], json!({ "ns": 7_010_000, "at_ns": 2_990_000, "host_in": "load" }));
    assert!(words(&profile).contains("of it in `load`. Most of the wait is in gaps of over 1 ms"));
}

#[test]
fn gaps_before_work_that_was_launched_in_time_are_not_blamed_on_the_host() {
    let profile = steps(|trace, at| {
        for n in 0..10 {
            trace.launch(
                "aten::mm",
                MAIN,
                at / 100 + n * 10,
                "gemm",
                at + 2000 + n * 1000..at + 2100 + n * 1000,
            );
        }
    });
    assert_eq!((data(&profile)["verdict"].clone(), findings(&profile)), (json!("cannot tell"), vec![]));
}

#[test]
fn a_gpu_that_waits_for_another_after_the_launch_is_not_waiting_for_the_host() {
    // The second stage of a pipeline. The host launches its work early in each step.
    let profile =
        steps(|trace, at| _ = trace.launch("aten::mm", MAIN, at + 100, "gemm", at + 7000..at + 10_000));
    assert_eq!((data(&profile)["verdict"].clone(), findings(&profile)), (json!("cannot tell"), vec![]));
    assert_eq!(data(&profile)["idle"][0]["ns"], 9 * 6_889_000, "{}", profile.summary());
}

#[test]
fn collectives_are_the_verdict_unless_more_time_is_idle_for_no_known_reason() {
    let job = |collective_starts: u64| {
        steps(|trace, at| {
            trace.launch("aten::mm", MAIN, at, "gemm", at + 20..at + 1000);
            let collective = at + collective_starts..at + 10_000;
            trace.launch("nccl:all_reduce", MAIN, at + 100, "ncclDevKernel_AllReduce", collective);
        })
    };
    for (profile, verdict) in [(job(1000), "communication-bound"), (job(7000), "cannot tell")] {
        assert_eq!(data(&profile)["verdict"], verdict);
        assert_eq!(findings(&profile), ["communication"]);
    }
}

#[test]
fn one_step_that_mostly_loads_before_its_only_kernel_is_not_called_gpu_bound() {
    let mut trace = Trace::default();
    trace.step(0..10_000);
    trace.range("load", MAIN, 0..9000);
    trace.launch("aten::mm", MAIN, 9000, "gemm", 9010..10_000);
    let text = words(&trace.profile());
    assert!(
        text.contains("cannot tell; the host spent 9.001ms, mostly in `load`, before or after"),
        "{text}"
    );
}

#[test]
fn a_server_that_waits_for_requests_is_not_host_bound() {
    let mut trace = Trace::default();
    for at in (0..10).map(|step| step * 100_000) {
        trace.range("request", MAIN, at..at + 5000);
        trace.launch("aten::mm", MAIN, at, "gemm", at + 10..at + 5000);
    }
    let profile = trace.profile();
    assert_eq!(data(&profile)["verdict"], "GPU-bound");
    assert_eq!(findings(&profile), ["idle between steps"]);
}

#[test]
fn a_wait_that_drains_the_gpu_is_named_with_its_operator_and_call() {
    let profile = steps(|trace, at| {
        trace.launch("aten::mm", MAIN, at, "gemm", at + 10..at + 5000);
        trace.range("log_loss", MAIN, at + 50..at + 5900);
        trace.call("aten::item", "cudaStreamSynchronize", at + 100..at + 5010);
        trace.launch("aten::mm", MAIN, at + 5990, "gemm", at + 6000..at + 10_010);
    });
    let expected = "`aten::item` in `log_loss` blocked for 49.100ms in 10 calls of `cudaStreamSynchronize`, which left \
                    the GPU idle for 10.000ms (10%)";
    assert!(words(&profile).contains(expected), "{}", profile.summary());
}

#[test]
fn copies_are_a_finding_only_if_they_are_pageable() {
    let with = |copy: &'static str| {
        steps(move |trace, at| {
            trace.launch("aten::copy_", MAIN, at, copy, at + 10..at + 2010)["args"]["bytes"] =
                8_000_000.into();
            trace.launch("aten::mm", MAIN, at + 100, "gemm", at + 2010..at + 10_000);
        })
    };
    let text = words(&with("Memcpy HtoD (Pageable -> Device)"));
    assert!(
        text.contains("took 20.000ms (20% of the busy time) in 10 calls, for 80.0 MB at 4.0 GB/s"),
        "{text}"
    );
    assert!(findings(&with("Memcpy HtoD (Pinned -> Device)")).is_empty());
}

#[test]
fn missing_evidence_gives_no_verdict() {
    let kernels_only = br#"[{"ph":"X","cat":"kernel","name":"k","ts":0,"dur":1},
                            {"ph":"X","cat":"kernel","name":"k","ts":99,"dur":1}]"#;
    let kernels_only = Profile::read_all(&kernels_only[..], "t").unwrap().remove(0);
    for profile in [kernels_only, profile(&[span("a", 0, 9)]), profile(&[])] {
        assert_eq!((data(&profile)["verdict"].clone(), findings(&profile)), (json!("cannot tell"), vec![]));
    }
}

#[test]
fn any_names_fit_100_columns_stay_text_and_can_be_told_apart() {
    let long = "語\u{1b}[2J\n".repeat(300);
    let template =
        |functor| format!("void at::native::elementwise<{}{functor}>(int)", "c10::BFloat16, ".repeat(30));
    let torch = steps(|trace, at| {
        trace.range(&long, MAIN, at..at + 9000);
        trace.launch(&long, MAIN, at + 9000, &template("Add"), at + 9010..at + 9100);
        trace.launch(&long, MAIN, at + 9100, &template("Mul"), at + 9110..at + 9150);
    });
    let header = json!({ "process": { "program": long }, "notes": [long] });
    for profile in [&torch, &profile_with(&[span(&long, 0, 9).gpu(0, 9, 9), span(&long, 9, 19)], header)] {
        let text = profile.summary().to_string();
        assert!(text.lines().all(|line| line.width() <= 100 && !line.contains(char::is_control)), "{text}");
    }
    assert!(words(&torch).contains("…Add>") && words(&torch).contains("…Mul>"), "{}", torch.summary());
}
