//! Reports beside PyTorch's, and the trace reader beside a bare JSON parser.
//!
//! ```sh
//! PROFILER_UTIL=path/to/torch/autograd/profiler_util.py cargo bench --bench reports [-- events|traces|commands|gate]
//! NSYS=path/to/nsys cargo bench --features cli --bench reports -- nsight
//! cargo bench --bench reports -- hta TRACE...
//! ```
//!
//! Without `PROFILER_UTIL`, PyTorch is left out. `PYTHON` names the interpreter, and `TRACE_MB` the size of the
//! traces, 1000 by default, of which an export of Nsight Systems gets a fifth.
//! Times are CPU time, and each is taken in a process of its own for its peak memory.
//! `OTHER_RELEASE` names another build of the command to compare with. `hta` needs Holistic Trace Analysis.

mod commands;
mod cost;
mod events;
#[cfg(feature = "cli")]
mod nsight;
mod traces;
#[path = "../../tests/reports/traffic.rs"]
mod traffic;

use std::env;
use std::hint::black_box;
use std::process::Command;

use tracing_cuda::Profile;

use crate::cost::Cost;
use crate::traffic::Traffic;

fn main() {
    let args: Vec<_> = env::args().skip(1).collect();
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    match args[..] {
        ["child", ref job @ ..] => println!("{}", serde_json::to_string(&child(job)).unwrap()),
        // `cargo test --all-targets` runs this too, unoptimised.
        _ if !args.contains(&"--bench") => {}
        _ if args.contains(&"events") => compare_events(),
        _ if args.contains(&"traces") => compare_traces(),
        _ if args.contains(&"commands") => commands::compare(trace_bytes()),
        _ if args.contains(&"gate") => measure_gate(),
        #[cfg(feature = "cli")]
        _ if args.contains(&"nsight") => nsight::compare(trace_bytes() as u64 / 5),
        ["hta", ref traces @ ..] => {
            for trace in traces.iter().filter(|&&arg| arg != "--bench") {
                commands::compare_with_hta(trace.as_ref());
            }
        }
        _ => {
            compare_events();
            compare_traces();
            commands::compare(trace_bytes());
        }
    }
}

fn child(job: &[&str]) -> Cost {
    match *job {
        ["events", count] => events::run(count.parse().unwrap()),
        ["print", count] => {
            let profile = traces::recording(count.parse().unwrap(), true);
            Cost::of(|| black_box(profile.to_string())).1
        }
        ["save", count, kind, path] => {
            let profile = traces::recording(count.parse().unwrap(), kind == "timed");
            Cost::of(|| profile.export_chrome_trace(path).unwrap()).1
        }
        ["run", command, path] => commands::run(command, path),
        ["program", program, ref args @ ..] => Cost::of_program(Command::new(program).args(args)),
        ["load", path] => Cost::of(|| Profile::load(path).unwrap()).1,
        ["skip", path] => Cost::of(|| traces::skip(path)).1,
        _ => unreachable!(),
    }
}

fn compare_events() {
    println!("Tree, averages and table");
    for count in [100_000, 1_000_000, 10_000_000] {
        let own = Cost::of_child(&["events", &count.to_string()], 3);
        let each_ns = own.seconds * 1e9 / f64::from(count);
        println!(
            "{count:>10} events: {:.3} s, {each_ns:.0} ns each, {:.0} MiB",
            own.seconds,
            own.mebibytes()
        );
        let Some(util) = env::var_os("PROFILER_UTIL").filter(|_| count == 1_000_000) else { continue };
        let mut python = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
        python.args(["-c", include_str!("peer.py")]).arg(util).arg(count.to_string());
        let peer = Cost::of_command(python.arg(serde_json::to_string(&events::BLOCK).unwrap()), 1);
        assert_eq!(own.digest, peer.digest, "the tables differ");
        let (speed, memory) = (peer.seconds / own.seconds, peer.peak_bytes / own.peak_bytes);
        println!("{:>17}: {:.3} s, {:.0} MiB", "PyTorch", peer.seconds, peer.mebibytes());
        println!("{:>17}: {speed:.0} times faster, in 1/{memory:.1} of the memory", "the same table");
    }
    println!("A recording's table, with verdicts");
    for count in [100_000, 1_000_000, 10_000_000] {
        let own = Cost::of_child(&["print", &count.to_string()], 1);
        println!("{count:>10} entries: {:.3} s, {:.0} MiB", own.seconds, own.mebibytes());
    }
}

fn measure_gate() {
    println!("Failed checks at 10% in 1000 made-up pairs of runs: by step, and for each token");
    for traffic in
        [Traffic::Batches, Traffic::Prompts, Traffic::Drifting, Traffic::Wandering, Traffic::Stalls]
    {
        let [like, slower] = [1.0, 1.2].map(|factor| traffic.failures(1000, factor));
        println!("{:>9}: like runs {like:?}; 20% slower {slower:?}", format!("{traffic:?}"));
    }
}

fn trace_bytes() -> usize {
    env::var("TRACE_MB").map_or(1000, |size| size.parse::<usize>().unwrap()) * 1_000_000
}

fn compare_traces() {
    let bytes = trace_bytes();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.json");
    let path = file.to_str().unwrap();
    let megabytes = || std::fs::metadata(path).unwrap().len() as f64 / 1e6;
    let read = |what: &str| {
        let (own, floor, size) =
            (Cost::of_child(&["load", path], 3), Cost::of_child(&["skip", path], 3), megabytes());
        println!(
            "Reading {what}, {size:.0} MB: {:.0} MB/s in {:.0} MB; serde_json keeping nothing: {:.0} MB/s",
            size / own.seconds,
            own.peak_bytes / 1e6,
            size / floor.seconds,
        );
    };
    traces::write_torch(&file, bytes);
    read("a torch.profiler trace");
    for (kind, bytes_per_entry) in [("timed", traces::TIMED_ENTRY_BYTES), ("untimed", 220)] {
        let saved = Cost::of_child(&["save", &(bytes / bytes_per_entry).to_string(), kind, path], 1);
        println!("Saving {kind} entries: {:.0} MB/s", megabytes() / saved.seconds);
        read(&format!("{kind} entries"));
    }
}
