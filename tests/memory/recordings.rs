//! Memory in recordings and their reports, with no CUPTI.

use tracing::info_span;
use tracing_cuda::profile::{Diff, GroupBy};
use tracing_cuda::{Profile, RecordOptions, Schedule};

use crate::pool::*;
use crate::rig::*;

/// Twelve steps, each of which keeps 2 MiB in `attn` and has a temporary in `mlp`, beside 100 MiB of weights.
fn record(temporary: i64, options: RecordOptions) -> Profile {
    let rig = Rig::new();
    let (_weights, mut cache) = (allocate(&rig.stream, 100), Vec::new());
    let recording = rig.handle.record_with(options).unwrap();
    for _ in 0..12 {
        let _step = info_span!("decode").entered();
        info_span!("attn").in_scope(|| cache.push(allocate(&rig.stream, 2)));
        info_span!("mlp").in_scope(|| drop((allocate(&rig.stream, temporary), rig.spin(us(50)))));
    }
    recording.finish_within(PATIENCE)
}

#[test]
fn a_recording_has_memory_columns_a_counter_track_and_a_line_in_its_summary() {
    let profile = record(50, RecordOptions::new());
    assert_eq!(profile.peak_memory(), Some(174 << 20));
    let report = profile.report(GroupBy::Name);
    let bytes = |name| report.row(name).map(|row| (row.memory(), row.self_memory()));
    assert_eq!(bytes("decode"), Some((Some(24 * MIB), Some(0))));
    assert_eq!(bytes("attn"), Some((Some(24 * MIB), Some(24 * MIB))));
    let summary = profile.summary().to_string();
    assert!(summary.contains("went from 100.0 MiB to 124.0 MiB, with a peak of 174.0 MiB"), "{summary}");

    let mut file = Vec::new();
    profile.write_chrome_trace(&mut file).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&file).unwrap();
    let counters = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "C");
    assert_eq!(counters.map(|event| event["args"]["bytes"].as_u64().unwrap()).max(), Some(174 << 20));
    assert_eq!(Profile::read_all(&file[..], "saved").unwrap(), [profile]);
}

#[test]
fn a_schedule_has_only_the_memory_of_its_active_steps() {
    let profile = record(50, RecordOptions::new().schedule(Schedule::new(2, 2, 3)));
    assert_eq!(profile.report(GroupBy::Name).row("attn").unwrap().memory(), Some(6 * MIB));
    assert_eq!(profile.peak_memory(), Some(164 << 20));
}

#[test]
fn diff_shows_a_higher_peak() {
    let [before, after] = [50, 137].map(|temporary| record(temporary, RecordOptions::new()));
    let diff = Diff::new(&before, &after, GroupBy::Name, None).unwrap();
    assert_eq!(diff.peak_memory_percent(), Some(50.0));
    assert!(diff.to_string().contains("Peak memory: 174.0 MiB before, 261.0 MiB after (+50.0%)."), "{diff}");

    #[cfg(feature = "cli")]
    {
        let folder = tempfile::tempdir().unwrap();
        let files = ["before.json", "after.json"].map(|name| folder.path().join(name));
        before.export_chrome_trace(&files[0]).unwrap();
        after.export_chrome_trace(&files[1]).unwrap();
        let exit_code = |percent: &str| {
            let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tracing-cuda"));
            command
                .arg("diff")
                .args(&files)
                .args(["--fail-memory-above", percent])
                .output()
                .unwrap()
                .status
                .code()
        };
        assert_eq!([exit_code("10"), exit_code("60")], [Some(1), Some(0)]);
    }
}
