//! What a span costs under an NVTX tool, against NVIDIA's own `tracing` layer.
//!
//! It runs under the tool that started it, such as `nsys`, or else under one whose calls return at once.

use std::process::{Command, ExitCode};
use std::time::Instant;

use tracing::{Dispatch, Span, dispatcher, info_span};
use tracing_cuda::nvtx::Options;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry;

const TOOL: &str = "NVTX_INJECTION64_PATH";
const ROUNDS: usize = 201;
const SPANS: usize = 500;

fn main() -> std::io::Result<ExitCode> {
    let Some(tool) = std::env::var_os(TOOL) else {
        let status = Command::new(std::env::current_exe()?).env(TOOL, nvtx_tool::path()).status()?;
        return Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    };
    assert!(tracing_cuda::nvtx::range("check").depth().is_some(), "{} did not load", tool.display());

    let ours = |options| Dispatch::new(registry().with(tracing_cuda::builder().nvtx(options).build().0));
    let subscribers = [
        ("nvtx 2.0 NvtxLayer", Dispatch::new(registry().with(nvtx2::tracing::NvtxLayer::default()))),
        ("tracing-cuda", ours(Options::default())),
        ("tracing-cuda, domain", ours(Options::default().domain("bench"))),
        ("bare registry", Dispatch::new(registry())),
    ];
    let mut rounds = subscribers.each_ref().map(|_| (Vec::new(), Vec::new()));
    for _ in 0..ROUNDS {
        for ((_, subscriber), (entries, lives)) in subscribers.iter().zip(&mut rounds) {
            dispatcher::with_default(subscriber, || {
                entries.push(enter_and_exit());
                lives.push(whole_life());
            });
        }
    }

    let medians = rounds.map(|(entries, lives)| (median(entries), median(lives)));
    let (peer_entry, peer_life) = medians[0];
    println!("tool: {}\nmedian ns a span, and as a share of NVIDIA's layer\n", tool.display());
    println!("{:22}{:>16}{:>28}", "", "enter, exit", "create, enter, exit, close");
    for ((name, _), (entry, life)) in subscribers.iter().zip(medians) {
        println!("{name:22}{entry:9.0}{:7.2}{life:21.0}{:7.2}", entry / peer_entry, life / peer_life);
    }
    Ok(ExitCode::SUCCESS)
}

/// Each span is entered once, because NVIDIA's layer gives no range to a later entry.
fn enter_and_exit() -> f64 {
    let spans: Vec<Span> = (0..SPANS).map(|_| info_span!("attention")).collect();
    nanoseconds_each(|index| spans[index].in_scope(|| ()))
}

fn whole_life() -> f64 {
    nanoseconds_each(|_| info_span!("attention").in_scope(|| ()))
}

fn nanoseconds_each(span: impl FnMut(usize)) -> f64 {
    let start = Instant::now();
    (0..SPANS).for_each(span);
    start.elapsed().as_nanos() as f64 / SPANS as f64
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
