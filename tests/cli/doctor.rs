//! `tracing-cuda doctor`, on the simulated driver.

use std::process::Command;

use serde_json::Value;

/// Runs `doctor` with the simulated driver as both libcuda and libcupti. Gives its exit code, standard output and
/// standard error.
fn doctor(args: &str, variables: &[(&str, &str)]) -> (i32, String, String) {
    let folder = tempfile::Builder::new().prefix("a-users-name").tempdir().unwrap();
    for name in ["libcuda.so", "libcupti.so.13"] {
        std::os::unix::fs::symlink(sim::library_path().unwrap(), folder.path().join(name)).unwrap();
    }
    let output = Command::new(env!("CARGO_BIN_EXE_tracing-cuda"))
        .arg("doctor")
        .args(args.split_whitespace())
        .env("LD_LIBRARY_PATH", folder.path())
        .env("CUPTI_LIBRARY_PATH", folder.path())
        .env("CUDA_SIM_COSTS", "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), out, error)
}

/// The words of a check's line in the table.
fn line<'a>(text: &'a str, check: &str) -> Vec<&'a str> {
    let mut lines = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    lines.find(|words| words.first() == Some(&check)).unwrap_or_else(|| panic!("no {check} in {text}"))
}

#[test]
fn a_sound_driver_passes_and_the_json_names_no_folder() {
    let (code, json, error) = doctor("--format json", &[]);
    assert_eq!(code, 0, "{json}{error}");
    let report: Value = serde_json::from_str(&json).unwrap();
    assert_eq!((&report["version"], &report["cuda_version"]), (&1.into(), &"13.0".into()));
    assert_eq!(report["devices"][1]["name"], "Simulated GPU");
    assert_eq!(report["is_gpu_busy"], false);
    assert!(report["event_ns"].as_u64().unwrap() >= 1000, "{json}");
    assert!(report["pool_read_ns"].as_u64().unwrap() > 0, "{json}");

    let checks = report["checks"].as_array().unwrap();
    let names: Vec<_> = checks.iter().map(|check| check["name"].as_str().unwrap()).collect();
    assert_eq!(
        names,
        ["events", "steady", "varying", "host-bound", "recording", "kernels", "graph", "memory"]
    );
    for check in checks {
        let is_excused = check["outcome"] == "unsure" && check["was_host_late"] == true;
        assert!(check["outcome"] == "passed" || is_excused, "{check:#}");
    }
    assert!(json.contains("(libcupti.so.13, API version") && !json.contains("a-users-name"), "{json}");
}

#[test]
fn a_driver_whose_events_lie_fails_and_the_user_is_told_what_to_do() {
    let (code, text, _) = doctor("steady recording kernels", &[("CUDA_SIM_ELAPSED_PERCENT", "25")]);
    assert_eq!(code, 1, "{text}");
    for check in ["events", "steady", "recording"] {
        assert_eq!(line(&text, check)[1], "FAILED", "{text}");
    }
    assert_eq!(line(&text, "events")[3], "300.000ms");
    // CUPTI has a clock of its own.
    assert_eq!(line(&text, "kernels")[1], "passed", "{text}");
    assert!(text.contains("events: Trust no GPU time") && text.contains("1 passed, 3 failed"), "{text}");
}

#[test]
fn a_missing_libcupti_skips_only_the_checks_that_need_it() {
    let (code, text, _) = doctor("graph", &[("CUPTI_LIBRARY_PATH", "/nowhere/libcupti.so")]);
    assert_eq!((code, line(&text, "events")[1], line(&text, "graph")[1]), (0, "passed", "skipped"), "{text}");
    assert!(text.contains("graph: CUPTI is not available: cannot use /nowhere/libcupti.so"), "{text}");
}

#[test]
fn a_gpu_that_hangs_or_is_not_there_exits_with_2_and_the_cause() {
    let (code, _, error) = doctor("--timeout 1", &[("CUDA_SIM_HEAD_START_NANOS", "4000000000")]);
    assert!(code == 2 && error.contains("did not end within 1 s"), "{error}");
    let (code, _, error) = doctor("--device 2", &[]);
    assert!(code == 2 && error.contains("there is no cuda:2"), "{error}");
    if !std::path::Path::new("/proc/driver/nvidia").exists() {
        let (code, _, error) = doctor("", &[("LD_LIBRARY_PATH", "")]);
        assert!(code == 2 && error.contains("libcuda"), "{error}");
    }
}
