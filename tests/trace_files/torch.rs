use std::time::Duration;

use serde_json::Value;
use tracing_cuda::Profile;
use tracing_cuda::profile::{GroupBy, Measure, Row};

use crate::{TORCH_TRACE, read, saved};

/// PyTorch gives the first kernel to `aten::copy_` and again to its own "Activity Buffer Request" inside that,
/// so the GPU totals of these count 3.392 us twice.
const COUNTED_TWICE: [&str; 6] =
    ["step", "aten::linear", "aten::matmul", "aten::reshape", "aten::clone", "aten::copy_"];

#[test]
fn every_row_matches_pytorchs_own_totals() {
    let totals: Vec<Value> =
        serde_json::from_str(include_str!("../data/traces/encoder-layer.totals.json")).unwrap();
    let profile = Profile::load(TORCH_TRACE).unwrap();
    let report = profile.report(GroupBy::Name);
    assert_eq!(report.rows().len(), totals.len());
    for theirs in totals.iter().filter(|row| row["name"] != "Activity Buffer Request") {
        let (name, on_gpu) = (theirs["name"].as_str().unwrap(), theirs["device"] == "CUDA");
        let ours = report.rows().find(|row| row.name() == name && row.is_kernel() == on_gpu).unwrap();
        let ns = |key: &str| Duration::from_nanos((theirs[key].as_f64().unwrap() * 1e3).round() as u64);
        let times = |measure| {
            ours.times(measure).map(|times| (times.self_total(), times.total())).unwrap_or_default()
        };
        let twice = Duration::from_nanos(if COUNTED_TWICE.contains(&name) && !on_gpu { 3392 } else { 0 });
        assert_eq!(ours.calls(), theirs["calls"], "{name}");
        assert_eq!(times(Measure::Host), (ns("self_cpu_us"), ns("cpu_us")), "{name}");
        // In the file, each of the two annotations on the GPU is a nanosecond wider at both ends.
        let wider = Duration::from_nanos(if name == "step" && on_gpu { 4 } else { 0 });
        assert_eq!(
            times(Measure::Kernel),
            (ns("self_gpu_us") + wider, ns("gpu_us") + wider - twice),
            "{name}"
        );
    }
}

#[test]
fn the_table_and_the_flame_graph_count_each_kernel_once() {
    let profile = Profile::load(TORCH_TRACE).unwrap();
    assert!(
        profile.to_string().contains("Self CUDA time total: 565.920us\nThe CUDA columns are kernel time")
    );
    let mut folded = Vec::new();
    profile.write_folded_stacks(&mut folded, Measure::Kernel).unwrap();
    let folded = String::from_utf8(folded).unwrap();
    assert_eq!(
        folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>(),
        565_920
    );
    assert!(folded.starts_with("step;aten::linear;aten::addmm;sm80_xmma_gemm"), "{folded}");
}

#[test]
fn shapes_and_the_process_come_along_and_survive_saving() {
    let profile = Profile::load(TORCH_TRACE).unwrap();
    assert_eq!(profile.process().to_string(), "python3 (pid 833)");
    let shapes = Some("[[128, 8, 512], [1536, 512], [1536]]");
    assert!(
        profile
            .report(GroupBy::Shapes)
            .rows()
            .any(|row| row.name() == "aten::linear" && row.shapes() == shapes)
    );
    assert_eq!(read(saved(&profile)).unwrap(), profile);
}

#[test]
fn older_spellings_numbered_steps_and_duplicates_read_as_in_pytorch() {
    let profile = read(
        r#"{"distributedInfo": {"rank": "3"}, "traceEvents": [
        {"ph":"X","cat":"Operator","name":"ProfilerStep#1","pid":9,"tid":"9","ts":0,"dur":50,"args":{"External id":1}},
        {"ph":"X","cat":"Operator","name":"ProfilerStep#2","pid":9,"tid":"9","ts":50,"dur":50,"args":{"External id":2}},
        {"ph":"X","cat":"python_function","name":"train.py(3): f","pid":9,"tid":"9","ts":51,"dur":40},
        {"ph":"X","cat":"Operator","name":"aten::add","pid":9,"tid":"9","ts":60,"dur":20,"args":{"External id":3}},
        {"ph":"X","cat":"Operator","name":"aten::add","pid":9,"tid":"9","ts":61,"dur":10,"args":{"External id":4}},
        {"ph":"X","cat":"Runtime","name":"cudaGraphLaunch","pid":9,"tid":"9","ts":9,"dur":1,"args":{"correlation":7}},
        {"ph":"X","cat":"Kernel","name":"add","pid":0,"tid":"stream 7","ts":70,"dur":5,"args":{"external id":4.0}},
        {"ph":"X","cat":"Memcpy","name":"HtoD","pid":0,"tid":"stream 7","ts":20,"dur":2,"args":{"correlation":7}}]}"#,
    )
    .unwrap();
    let report = profile.report(GroupBy::Path);
    let kernel_micros = |row: &Row| row.times(Measure::Kernel).unwrap().total().as_micros();
    assert_eq!(
        report.rows().map(|row| (row.path(), row.calls(), kernel_micros(row))).collect::<Vec<_>>(),
        [
            ("ProfilerStep*", 2, 7),
            ("ProfilerStep*/aten::add", 1, 5),
            ("ProfilerStep*/aten::add/add", 1, 5),
            ("ProfilerStep*/cudaGraphLaunch", 1, 2),
            ("ProfilerStep*/cudaGraphLaunch/HtoD", 1, 2),
        ]
    );
    assert_eq!(profile.process().rank(), Some(3));
}
