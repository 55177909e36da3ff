//! Saving, loading and comparing.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use sim::Sim;
use tracing_cuda::throughput::{Change, ExecutionStats, ThroughputBenchmark};
use tracing_cuda::{ErrorKind, Result, Stream};

use crate::{MS, assert_has, options};

/// A file of version 1, whose rounds took these times. Later releases must go on reading it.
fn saved(iters: u64, rounds_us: &[u64]) -> Value {
    json!({
        "format": "tracing-cuda throughput", "version": 1,
        "latency_avg_ms": rounds_us[rounds_us.len() / 2] as f64 / 1e3 / iters as f64,
        "num_iters": iters, "num_calling_threads": 1,
        "rounds_ns": rounds_us.iter().map(|us| us * 1000).collect::<Vec<_>>(),
        "is_steady": false, "work_per_iter": 0, "devices": [], "notes": [],
    })
}

fn load(content: impl ToString) -> Result<ExecutionStats> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content.to_string()).unwrap();
    ExecutionStats::load(file)
}

fn with(mut saved: Value, key: &str, value: Value) -> Value {
    saved[key] = value;
    saved
}

#[test]
fn a_result_loads_as_it_was_saved_plain_or_compressed() {
    let sim = Sim::start();
    let (gpu, folder) = (sim.gpu(0), tempfile::tempdir().unwrap());
    let _bound = Stream::legacy().bind();
    let mut bench = ThroughputBenchmark::new(|time: &Duration| gpu.try_spin(&gpu.legacy(), *time));
    bench.add_input(MS).work("\"tokens\"\n", |_| 0.1);
    let stats = bench.benchmark(options(2, 1, 4).seed(u64::MAX).until_steady(100.0, 500 * MS)).unwrap();

    for name in ["result.json", "result.json.gz"] {
        stats.save(folder.path().join(name)).unwrap();
        assert_eq!(ExecutionStats::load(folder.path().join(name)).unwrap(), stats);
    }
    let json: Value = serde_json::from_slice(&fs::read(folder.path().join("result.json")).unwrap()).unwrap();
    assert_eq!((&json["version"], &json["iters_per_second"]), (&json!(1), &json!(stats.iters_per_second())));
    assert_eq!(stats.save(folder.path().join("missing/result.json")).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn a_file_that_is_no_result_is_refused_with_the_cause() {
    let good = || saved(10, &[1000]);
    let files = [
        (String::new(), "EOF"),
        ("{}".into(), "missing field `format`"),
        (" ".repeat(2 << 20), "over 1 MiB"),
        (with(good(), "format", json!("other")).to_string(), "its format"),
        (json!({"format": "tracing-cuda throughput", "version": 2}).to_string(), "has version 2"),
        (with(good(), "num_iters", json!(0)).to_string(), "at least 1"),
        (with(good(), "latency_avg_ms", json!(-1)).to_string(), "finite"),
        (with(good(), "rounds_ns", json!([0, 0, 0, 0, 0])).to_string(), "above 0"),
    ];
    for (content, cause) in files {
        let error = load(content).unwrap_err();
        assert_has(&error, cause);
        assert_eq!(error.kind(), ErrorKind::InvalidData);
    }
    assert_has(ExecutionStats::load("no-such-result.json").unwrap_err(), "cannot read no-such-result.json");
    assert_eq!(load(format!("\u{feff}{}", good())).unwrap().num_iters(), 10);
}

#[test]
fn noise_is_how_far_the_median_may_be_off() {
    let noise = |rounds_us| load(saved(10, rounds_us)).unwrap().noise_percent();
    assert_eq!(noise(&[990, 995, 1000, 1005, 1030]), Some(3.0));
    assert_eq!(noise(&[990, 995, 1000, 1005]), None);
    // Among enough rounds, one that was disturbed does not count.
    assert_eq!(noise(&[[1000; 20].as_slice(), &[9000]].concat()), Some(0.0));
}

#[test]
fn a_comparison_tells_change_from_noise() {
    let baseline = load(saved(100, &[995, 998, 1000, 1002, 1005])).unwrap();
    let cases: [(u64, &[u64], Change, &str); 7] = [
        (100, &[1005, 1008, 1010, 1012, 1015], Change::Same, "same: "),
        (200, &[1990, 1996, 2000, 2004, 2010], Change::Same, "(1.00x), with noise of 2.0%"),
        (100, &[495, 498, 500, 502, 505], Change::Faster, "against 100000.00 (2.00x)"),
        (100, &[1045, 1048, 1050, 1052, 1055], Change::Slower, "slower: "),
        (100, &[700, 900, 1100, 1300, 1500], Change::TooNoisy, "too noisy to say: "),
        (100, &[2000, 2500, 3000, 3500, 4000], Change::Slower, "(0.33x)"),
        (100, &[5000], Change::TooNoisy, "known only after 5 rounds"),
    ];
    for (iters, rounds_us, change, text) in cases {
        let comparison = load(saved(iters, rounds_us)).unwrap().compare(&baseline);
        assert_eq!(comparison.change(), change, "{comparison}");
        assert_has(comparison, text);
    }
}

#[test]
fn calls_of_a_few_nanoseconds_compare_too() {
    let [before, after] = [1000, 1100].map(|us| load(saved(500_000, &[us; 5])).unwrap());
    assert_eq!(after.compare(&before).change(), Change::Slower);
    assert!((before.compare(&after).speedup() - 1.1).abs() < 1e-6);
}

#[test]
fn a_comparison_says_when_threads_or_devices_differ() {
    let on = |device| with(saved(10, &[1000; 5]), "devices", json!([device]));
    let (before, after) =
        (load(on("H100")).unwrap(), load(with(on("A\n1"), "num_calling_threads", json!(2))).unwrap());
    assert_has(after.compare(&before), "\nThe calling threads differ: 1 in the baseline, 2 now.");
    assert_has(after.compare(&before), "\nThe devices differ: H100 in the baseline, A\\n1 now.");
    assert_eq!(before.compare(&before).to_string().lines().count(), 1);
}
