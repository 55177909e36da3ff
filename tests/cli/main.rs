//! The `tracing-cuda` command.
#![cfg(feature = "cli")]

mod cases;
mod doctor;
mod nsight;

use std::fs;
use std::process::{Command, Stdio};

use tempfile::TempDir;

const TORCH_TRACE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/traces/encoder-layer.trace.json.gz");
const COMMAND: &str = env!("CARGO_BIN_EXE_tracing-cuda");

/// A folder with `fast.json` and `slow.json`, of ranks 0 and 1, whose `mlp` differs by half.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (rank, (file, mlp)) in [("fast.json", 200), ("slow.json", 300)].into_iter().enumerate() {
        let slice = |name, at, time| format!(r#"{{"ph":"X","name":"{name}","ts":{at},"dur":{time}}}"#);
        let step = |n| [slice("step", n * 1000, mlp + 100), slice("mlp", n * 1000, mlp)];
        let events = (0..10).flat_map(step).collect::<Vec<_>>().join(",\n");
        let trace = format!(r#"{{"distributedInfo":{{"rank":{rank}}},"traceEvents":[{events}]}}"#);
        fs::write(folder.path().join(file), trace).unwrap();
    }
    folder
}

fn command(folder: &TempDir, args: &str) -> Command {
    let mut command = Command::new(COMMAND);
    command
        .current_dir(folder)
        .args(args.split(' ').map(|arg| if arg == "TORCH" { TORCH_TRACE } else { arg }));
    command
}

/// Standard output and standard error, after checking the exit code.
fn run(folder: &TempDir, args: &str, code: i32) -> (String, String) {
    let output = command(folder, args).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{args}: {out}{error}");
    (out, error)
}

#[test]
fn table_reads_a_torch_trace_as_text_csv_and_json() {
    let folder = folder();
    let (text, error) = run(&folder, "table TORCH", 0);
    assert!(text.contains("Self CUDA time total: 565.920us") && error.is_empty(), "{text}{error}");
    let (csv, _) = run(&folder, "table TORCH --by path --format csv -n 2", 0);
    assert!(csv.lines().count() == 3 && csv.contains("\naten::linear,step/aten::linear,1,false,8,"), "{csv}");
    let (json, _) = run(&folder, "table TORCH --sort calls --format json", 0);
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["rows"][0]["name"],
        "aten::as_strided"
    );
}

#[test]
fn summary_has_the_busy_time_as_json_and_names_the_straggler_of_several_files() {
    let folder = folder();
    let (json, _) = run(&folder, "summary TORCH --format json", 0);
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["busy_ns"], 565_920);
    let (text, _) = run(&folder, "summary fast.json slow.json", 0);
    assert!(text.starts_with("process (rank 1)") && text.contains("1. Straggler."), "{text}");
    assert_eq!(
        run(&folder, "summary slow.json fast.json --process 0", 0),
        run(&folder, "summary fast.json", 0)
    );
}

#[test]
fn flame_prints_stacks_from_standard_input_or_writes_an_svg() {
    let folder = folder();
    let input = fs::File::open(folder.path().join("fast.json")).unwrap();
    assert_eq!(
        command(&folder, "flame -").stdin(input).output().unwrap().stdout,
        b"step 1000000\nstep;mlp 2000000\n"
    );
    run(&folder, "flame TORCH -o flame.svg", 0);
    assert!(fs::read_to_string(folder.path().join("flame.svg")).unwrap().contains("all (565,920 ns"));
}

#[test]
fn diff_fails_only_past_the_threshold() {
    let folder = folder();
    let (text, _) = run(&folder, "diff fast.json slow.json", 0);
    assert!(
        text.lines()
            .any(|line| line.starts_with("mlp") && line.contains("slower") && line.contains("+50.0%"))
    );
    assert_eq!(
        run(&folder, "diff fast.json slow.json --fail-above 40%", 1).1,
        "Slower by more than 40%: 1 of 2 rows.\n"
    );
    run(&folder, "diff fast.json slow.json --fail-above 60", 0);
    run(&folder, "diff fast.json slow.json --per step --fail-above 40", 1);
    run(&folder, "diff slow.json fast.json --fail-above 0", 0);
}

#[test]
fn diff_leads_with_the_step_and_keeps_names_as_text_in_markdown() {
    let folder = folder();
    for file in ["fast.json", "slow.json"].map(|file| folder.path().join(file)) {
        fs::write(&file, fs::read_to_string(&file).unwrap().replace("mlp", "a|`b` @c")).unwrap();
    }
    let (text, _) = run(&folder, "diff fast.json slow.json --format markdown --fail-above 10", 1);
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(
        lines[2],
        "| `(step length)` | **slower** | 300.000us | 400.000us | `step` | +33.3% | 6.000us |"
    );
    assert!(lines[4].starts_with("| `a\\|'b' @c` | **slower** | 200.000us | 300.000us |"), "{text}");
}

#[test]
fn merge_names_the_straggler_and_its_output_loads_again() {
    let folder = folder();
    let (text, _) = run(&folder, "merge slow.json fast.json -o job.json.gz", 0);
    assert!(text.contains("Straggler: process (rank 1"), "{text}");
    assert_eq!(run(&folder, "merge job.json.gz", 0).0, text);
    assert!(run(&folder, "table job.json.gz", 2).1.contains("--process N:\n  0: process (rank 0"));
    assert_eq!(run(&folder, "table job.json.gz --process 1", 0), run(&folder, "table slow.json", 0));
}

#[test]
fn a_cut_file_warns_in_every_command() {
    let folder = folder();
    fs::write(folder.path().join("cut.json"), &fs::read(folder.path().join("fast.json")).unwrap()[..800])
        .unwrap();
    for args in
        ["table", "table --format csv", "table --format json", "flame", "diff fast.json", "merge fast.json"]
    {
        let (out, error) = run(&folder, &format!("{args} cut.json"), 0);
        assert!((out + &error).contains("Warning: cut.json is cut short"), "{args}");
    }
}

#[test]
fn mistakes_exit_with_2_name_the_cause_and_harm_no_input() {
    let folder = folder();
    let before = fs::read(folder.path().join("fast.json")).unwrap();
    for (args, cause) in [
        ("table missing.json", "cannot read missing.json"),
        ("summary TORCH --max-size 1.5KiB", "over the limit of 1536 bytes"),
        ("summary fast.json --max-size lots", "such as 40G"),
        ("diff fast.json slow.json --per tokens", "a span named \"tokens\""),
        ("table .", "cannot read ."),
        ("table fast.json --by colour", "use name, path"),
        ("table fast.json --by field=batch", "no span has the field \"batch\""),
        ("flame fast.json --time gpu", "the profile has no GPU time"),
        ("flame fast.json -o ./fast.json", "is also an input"),
        ("flame fast.json -o flame.PNG", "written as SVG"),
        ("merge fast.json slow.json -o -", "only for input"),
        ("merge slow.json fast.json -o fast.json", "is also an input"),
        ("diff fast.json slow.json --fail-above NaN", "use a number"),
        ("diff fast.json TORCH --fail-above 5", "nothing could be compared"),
        ("diff TORCH fast.json --fail-above 5", "no times from a GPU"),
    ] {
        let (_, error) = run(&folder, args, 2);
        assert!(error.contains(cause), "{args}: {error}");
    }
    assert_eq!(fs::read(folder.path().join("fast.json")).unwrap(), before);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let folder = folder();
    for format in ["text", "csv", "json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = command(&folder, &format!("table TORCH --format {format}"));
        let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}
