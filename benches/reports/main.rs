//! Reports beside PyTorch's, and the trace reader beside a bare JSON parser.
//!
//! ```sh
//! PROFILER_UTIL=path/to/torch/autograd/profiler_util.py cargo bench --bench reports [-- events|traces|commands]
//! cargo bench --bench reports -- hta TRACE...
//! ```
//!
//! Without `PROFILER_UTIL`, PyTorch is left out. `PYTHON` names the interpreter, and `TRACE_MB` the size of the
//! traces, 1000 by default. Times are CPU time, and each is taken in a process of its own for its peak memory.
//! `OTHER_RELEASE` names another build of the command to compare with. `hta` needs Holistic Trace Analysis.

mod commands;
mod events;
mod traces;

use std::env;
use std::hint::black_box;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};
use tracing_cuda::Profile;

#[derive(Serialize, Deserialize)]
struct Cost {
    seconds: f64,
    peak_bytes: f64,
    /// Of the table, to show that both sides did the same work.
    digest: String,
}

impl Cost {
    fn of<T>(work: impl FnOnce() -> T) -> (T, Self) {
        let before = Self::used_by(libc::RUSAGE_SELF);
        let result = work();
        let after = Self::used_by(libc::RUSAGE_SELF);
        (result, Self { seconds: after.seconds - before.seconds, ..after })
    }

    fn used_by(who: libc::c_int) -> Self {
        // SAFETY: zeros are a valid `rusage`, and the call writes only to it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(who, &mut usage);
            usage
        };
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        let peak_bytes = usage.ru_maxrss as f64 * if cfg!(target_os = "macos") { 1.0 } else { 1024.0 };
        Self { seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime), peak_bytes, digest: String::new() }
    }

    /// The median of `runs` runs.
    fn of_command(command: &mut Command, runs: usize) -> Self {
        let mut run = || {
            let output = command.stderr(Stdio::inherit()).output().unwrap();
            assert!(output.status.success(), "a measurement failed");
            serde_json::from_slice::<Self>(&output.stdout).unwrap()
        };
        let mut costs: Vec<_> = (0..runs).map(|_| run()).collect();
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        costs.remove(runs / 2)
    }

    fn of_child(args: &[&str], runs: usize) -> Self {
        Self::of_command(Command::new(env::current_exe().unwrap()).arg("child").args(args), runs)
    }

    fn mebibytes(&self) -> f64 {
        self.peak_bytes / f64::from(1 << 20)
    }
}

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
