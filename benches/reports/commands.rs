//! What the command does, from the file to the text: beside `table`, at ten times the size, and beside peers.

use std::env;
use std::hint::black_box;
use std::path::Path;
use std::process::Command;

use tracing_cuda::profile::{Diff, GroupBy, Profile, Ranks};

use crate::cost::Cost;
use crate::traces;

pub fn run(command: &str, path: &str) -> Cost {
    let load = || Profile::load(path).unwrap();
    let (text, cost) = Cost::of(|| match command {
        "table" => load().report(GroupBy::Name).to_string(),
        "summary" => load().summary().to_string(),
        "diff" => Diff::new(&load(), &load(), GroupBy::Name, None).unwrap().to_string(),
        "merge" => Ranks::new(vec![load(), load()]).to_string(),
        _ => unreachable!(),
    });
    black_box(text);
    cost
}

const COMMANDS: [&str; 4] = ["table", "summary", "diff", "merge"];
const RUNS: usize = 7;

/// All jobs take turns and each keeps its fastest run, so that other load on the machine touches them alike.
pub fn compare(bytes: usize) {
    let folder = tempfile::tempdir().unwrap();
    let files = ["small.json", "large.json"].map(|name| folder.path().join(name));
    let [small, large] = files.each_ref().map(|file| file.to_str().unwrap());
    for kind in ["a torch.profiler trace", "a recording"] {
        for (path, bytes) in [(small, bytes / 10), (large, bytes)] {
            if kind == "a recording" {
                Cost::of_child(&["save", &(bytes / traces::TIMED_ENTRY_BYTES).to_string(), "timed", path], 1);
            } else {
                traces::write_torch(path.as_ref(), bytes);
            }
        }
        let mut costs = COMMANDS.map(|_| [Vec::new(), Vec::new()]);
        let mut other_seconds = f64::INFINITY;
        for _ in 0..RUNS {
            for (command, costs) in COMMANDS.into_iter().zip(&mut costs) {
                for (path, costs) in [small, large].into_iter().zip(costs) {
                    costs.push(Cost::of_child(&["run", command, path], 1));
                }
            }
            if let Some(other) = env::var_os("OTHER_RELEASE") {
                other_seconds =
                    other_seconds.min(Cost::of_program(Command::new(other).args(["table", large])).seconds);
            }
        }

        let fastest =
            |runs: Vec<Cost>| runs.into_iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap();
        let costs = costs.map(|sizes| sizes.map(fastest));
        let table_seconds = costs[0][1].seconds;
        println!("On {kind} of {} MB", files[1].metadata().unwrap().len() / 1_000_000);
        for (command, [small, large]) in COMMANDS.into_iter().zip(&costs) {
            println!(
                "{command:>9}: {:.2} s, {:.0} MiB; {:.2} times table; {:.1} times the time and {:.1} times the \
                 memory of a tenth",
                large.seconds,
                large.mebibytes(),
                large.seconds / table_seconds,
                large.seconds / small.seconds,
                large.peak_bytes / small.peak_bytes,
            );
        }
        if other_seconds.is_finite() {
            println!(
                "    table takes {:.2} times as long as in the other release",
                table_seconds / other_seconds
            );
        }
    }
}

/// Prints both sides' times and figures for a trace from torch.profiler.
pub fn compare_with_hta(trace: &Path) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(trace, folder.path().join(trace.file_name().unwrap())).unwrap();
    let mut python = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
    let peer = Cost::of_command(python.args(["-c", include_str!("hta.py")]).arg(folder.path()), 3);
    let own = Cost::of_child(&["run", "summary", trace.to_str().unwrap()], 5);

    let summary = serde_json::to_value(Profile::load(trace).unwrap().summary()).unwrap();
    let [time, compute, idle] =
        ["time_ns", "compute_ns", "idle_ns"].map(|key| summary["devices"][0][key].as_f64().unwrap() / 1e3);
    println!("{}", trace.display());
    println!("      HTA: {:.3} s, {:.0} MiB; {}", peer.seconds, peer.mebibytes(), peer.digest);
    println!(
        "  summary: {:.3} s, {:.0} MiB; time {time:.0}, compute {compute:.0}, idle {idle:.0} us; {:.0} times faster",
        own.seconds,
        own.mebibytes(),
        peer.seconds / own.seconds
    );
}
