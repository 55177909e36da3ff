//! Replays of three candle models.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sim::{Event, Gpu, Replay, Workload};
use tracing::Span;
use tracing_cuda::{Batch, Budget, Sample, Stream, Untimed, builder};

use crate::median;
use crate::peers::Peer;

const ROUNDS: usize = 7;
/// The budget is a share of wall-clock time, so peers take turns in blocks that are long beside its sampling.
const BLOCK: Duration = Duration::from_millis(1500);

fn spans(workload: &Workload, peer: &Peer) -> Vec<Span> {
    peer.run(|| workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect())
}

/// The mean, since a median would hide the few steps that are timed in full.
fn mean_step(replay: &mut Replay, spans: &[Span]) -> f64 {
    let (start, mut steps) = (Instant::now(), 0);
    while start.elapsed() < BLOCK {
        replay.step(|site| spans[site].enter());
        steps += 1;
    }
    start.elapsed().as_secs_f64() / f64::from(steps)
}

pub fn overhead(gpu: &Gpu) {
    let stream = gpu.per_thread();
    let _bound = Stream::per_thread().bind();
    println!("Added to a step, over the bare registry: the median of {ROUNDS} rounds, and their range");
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
        let mut block = |index: usize| peers[index].run(|| mean_step(&mut replay, &spans[index]));
        let status = |index: usize| peers[index].handle().expect("it is ours").status();
        // The starting allowance is spent first.
        while !status(1).untimed().any(|(reason, _)| reason == Untimed::SampledOut)
            && status(1).events() < 8192
        {
            block(1);
        }
        let rounds: Vec<[f64; 6]> = (0..ROUNDS).map(|_| std::array::from_fn(&mut block)).collect();

        println!(
            "{}: {:.2} ms",
            workload.name(),
            1e3 * median(rounds.iter().map(|round| round[0]).collect())
        );
        for (index, peer) in peers.iter().enumerate().skip(1) {
            let mut added: Vec<_> =
                rounds.iter().map(|round| 100.0 * (round[index] / round[0] - 1.0)).collect();
            added.sort_by(f64::total_cmp);
            print!(
                "  {:26}{:+7.2}%  ({:+.2} to {:+.2})",
                peer.name,
                added[ROUNDS / 2],
                added[0],
                added[ROUNDS - 1]
            );
            peer.flush();
            if let Some(status) = peer.handle().map(|handle| handle.status()) {
                let each = |count: u64| count as f64 / status.entered() as f64;
                print!(
                    "  {:.2} events an entry, {:.1}% timed",
                    each(status.events()),
                    100.0 * each(status.timed())
                );
            }
            println!();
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
