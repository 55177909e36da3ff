//! Replays of three candle models.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sim::{Event, Gpu, Replay, Workload};
use tracing::Span;
use tracing_cuda::{Batch, Budget, Sample, Stream, builder};

use crate::median;
use crate::peers::Peer;

const ROUNDS: usize = 41;
const BLOCK: Duration = Duration::from_millis(200);

fn spans(workload: &Workload, peer: &Peer) -> Vec<Span> {
    peer.run(|| workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect())
}

fn median_step(replay: &mut Replay, spans: &[Span], time: Duration) -> f64 {
    let (start, mut steps) = (Instant::now(), Vec::with_capacity(4096));
    while start.elapsed() < time {
        let began = Instant::now();
        replay.step(|site| spans[site].enter());
        steps.push(began.elapsed().as_secs_f64());
    }
    median(steps)
}

pub fn overhead(gpu: &Gpu) {
    const DEFAULT: usize = 1;
    const EVERYTHING: usize = 2;
    let stream = gpu.per_thread();
    let _bound = Stream::per_thread().bind();
    println!(
        "Added to the median step, over the bare registry: the median of {ROUNDS} rounds, and its quartiles"
    );
    for workload in Workload::all() {
        let mut replay = workload.on(&stream);
        let peers = [
            Peer::bare(),
            Peer::ours("default mode", builder()),
            Peer::ours("timing everything", builder().budget(Budget::UNLIMITED)),
            Peer::pooled_pairs(&stream),
            Peer::synchronizing(&stream),
            Peer::chrome(),
        ];
        let spans = peers.each_ref().map(|peer| spans(&workload, peer));
        let mut block =
            |index: usize, time| peers[index].run(|| median_step(&mut replay, &spans[index], time));
        let status =
            |index: usize| (peers[index].flush(), peers[index].handle().expect("it is ours").status()).1;

        // The budget is a share of wall-clock time, so how much it times is taken from a run with no pauses, once
        // the starting allowance is spent.
        while status(DEFAULT).events() < 5000 {
            block(DEFAULT, BLOCK);
        }
        let (before, _, after) = (status(DEFAULT), block(DEFAULT, 25 * BLOCK), status(DEFAULT));
        let timed_share =
            (after.timed() - before.timed()) as f64 / (after.entered() - before.entered()) as f64;

        let rounds: Vec<[f64; 6]> =
            (0..ROUNDS).map(|_| std::array::from_fn(|index| block(index, BLOCK))).collect();
        let added = |index: usize| {
            let mut added: Vec<_> =
                rounds.iter().map(|round| 100.0 * (round[index] / round[0] - 1.0)).collect();
            added.sort_by(f64::total_cmp);
            [1, 2, 3].map(|quartile| added[quartile * ROUNDS / 4])
        };
        println!(
            "{}: {:.2} ms",
            workload.name(),
            1e3 * median(rounds.iter().map(|round| round[0]).collect())
        );
        for (index, peer) in peers.iter().enumerate().skip(1) {
            let [low, middle, high] = added(index);
            print!("  {:26}{middle:+7.2}%  ({low:+.2} to {high:+.2})", peer.name);
            match index {
                // A median leaves out the few steps that are timed in full.
                DEFAULT => {
                    let all = middle + timed_share * (added(EVERYTHING)[1] - middle).max(0.0);
                    println!("  {all:+.2}% with the {:.1}% of entries that it times", 100.0 * timed_share);
                }
                EVERYTHING => {
                    let status = status(index);
                    println!("  {:.2} events an entry", status.events() as f64 / status.timed() as f64);
                }
                _ => println!(),
            }
        }
    }
}

/// Sets the layer's scaled sum beside a pair of events of our own around every step.
pub fn scaling(gpu: &Gpu) {
    let stream = gpu.per_thread();
    let _bound = Stream::per_thread().bind();
    println!("gpu.span.time in default mode, summed over spans, against the same steps timed at their ends");
    for (workload, steps) in
        [(Workload::minilm(), 10_000), (Workload::llama(), 10_000), (Workload::bert(), 500)]
    {
        let scaled = Arc::new(Mutex::new(Duration::ZERO));
        let for_sink = Arc::clone(&scaled);
        let sink = move |batch: &Batch| {
            *for_sink.lock().unwrap() +=
                batch.samples().iter().map(Sample::scaled_self_time).sum::<Duration>();
        };
        let peer = Peer::ours("", builder().sink(sink));
        let (spans, mut replay) = (spans(&workload, &peer), workload.on(&stream));
        let mut step = |_| {
            let start = Event::recorded(&stream);
            replay.step(|site| spans[site].enter());
            let end = Event::recorded(&stream);
            end.synchronize().and_then(|()| end.millis_since(&start)).map(f64::from).expect("both finish")
                / 1e3
        };
        let truth: f64 = peer.run(|| (0..steps).map(&mut step).sum());
        peer.flush();
        let scaled = scaled.lock().unwrap().as_secs_f64();
        let error = 100.0 * (scaled / truth - 1.0);
        println!("  {:8}{steps:6} steps: {scaled:.2} s against {truth:.2} s, {error:+.2}%", workload.name());
    }
}
