//! 100 million entries from 8 threads, with threads and streams coming and going.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use sim::Gpu;
use tracing::trace_span;
use tracing_cuda::{Batch, Budget, Calls, Stream, builder};

use crate::peers::Peer;

const ENTRIES: u64 = 100_000_000;
const THREADS: u64 = 8;
const GENERATIONS: u64 = 50;
const STREAMS_PER_THREAD: u64 = 10;
const STEP: u64 = 50;

pub fn run(gpu: &Gpu) {
    soak(gpu, "default mode", Budget::default(), ENTRIES);
    soak(gpu, "timing everything", Budget::UNLIMITED, ENTRIES / 10);
}

fn soak(gpu: &Gpu, name: &'static str, budget: Budget, entries: u64) {
    // Calls, samples and untimed entries, as a sink is told of them.
    let told = Arc::new([0, 0, 0].map(AtomicU64::new));
    let for_sink = Arc::clone(&told);
    let sink = move |batch: &Batch| {
        for_sink[0].fetch_add(batch.calls().iter().map(Calls::count).sum(), Relaxed);
        for_sink[1].fetch_add(batch.samples().len() as u64, Relaxed);
        for_sink[2].fetch_add(batch.untimed().map(|(_, count)| count).sum(), Relaxed);
    };
    let peer = Peer::ours(name, builder().budget(budget).flight_recorder(8, 8).sink(sink));
    let (step, inner) = peer.run(|| (trace_span!("step"), trace_span!("inner")));
    let thread = || {
        for _ in 0..STREAMS_PER_THREAD {
            let stream = gpu.stream();
            let _bound = Stream::from(&stream).bind();
            for _ in 0..entries / (GENERATIONS * THREADS * STREAMS_PER_THREAD * STEP) {
                let _step = step.enter();
                gpu.spin(&stream, Duration::from_micros(1));
                (1..STEP).for_each(|_| inner.in_scope(|| ()));
            }
        }
    };
    let (start, mut resident) = (Instant::now(), Vec::new());
    for _ in 0..GENERATIONS {
        std::thread::scope(|scope| (0..THREADS).for_each(|_| drop(scope.spawn(|| peer.run(thread)))));
        resident.push(mebibytes("VmRSS:"));
    }
    peer.flush();

    let [calls, timed, untimed] = told.each_ref().map(|count| count.load(Relaxed));
    println!("Soak, {name}: {calls} entries = {timed} timed + {untimed} untimed, in {:.0?}", start.elapsed());
    assert_eq!((calls, timed + untimed), (entries, entries));
    let fifths: Vec<_> = resident.chunks(resident.len() / 5).filter_map(|part| part.iter().max()).collect();
    println!("  MiB resident in each fifth: {fifths:?}; the process's peak: {}", mebibytes("VmHWM:"));
}

fn mebibytes(key: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("this is Linux");
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
    kibibytes.map(|kibibytes: u64| kibibytes / 1024).expect("the kernel reports it")
}
