//! What each subscriber adds to replays of three candle models.

use std::time::{Duration, Instant};

use sim::{Gpu, Replay, Workload};
use tracing::Span;
use tracing_cuda::{Budget, Stream, builder};

use crate::mean;
use crate::peers::Peer;

const ROUNDS: usize = 30;
/// Long enough for several windows, and short enough that the machine's speed drifts little within a round.
const TURN: Duration = Duration::from_millis(200);

pub fn spans(workload: &Workload, peer: &Peer) -> Vec<Span> {
    peer.run(|| workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect())
}

pub fn mean_step(replay: &mut Replay, spans: &[Span]) -> f64 {
    let (start, mut steps) = (Instant::now(), 0);
    while start.elapsed() < TURN {
        replay.step(|site| spans[site].enter());
        steps += 1;
    }
    start.elapsed().as_secs_f64() / f64::from(steps)
}

pub fn overhead(gpu: &Gpu) {
    let stream = gpu.per_thread();
    let _bound = Stream::from(&stream).bind();
    println!(
        "Added to the mean step, over no subscriber: the mean of {ROUNDS} rounds, and its standard error"
    );
    for workload in Workload::all() {
        let mut replay = workload.on(&stream);
        let peers = [
            Peer::none(),
            Peer::bare(),
            Peer::ours("counting alone", builder().budget(Budget::new(1e-6).expect("a share"))),
            Peer::ours("default mode", builder()),
            Peer::ours("timing everything", builder().budget(Budget::UNLIMITED)),
            Peer::pooled_pairs(&stream),
            Peer::synchronizing(&stream),
        ];
        let spans = peers.each_ref().map(|peer| spans(&workload, peer));
        let mut round = |_| -> [f64; 7] {
            std::array::from_fn(|index| {
                let step = peers[index].run(|| mean_step(&mut replay, &spans[index]));
                peers[index].flush();
                step
            })
        };
        // These use up the events that are free at start-up.
        (0..4).map(&mut round).for_each(drop);
        let statuses = || peers.each_ref().map(|peer| peer.handle().map(|handle| handle.status()));
        let (before, rounds, after) = (statuses(), (0..ROUNDS).map(round).collect::<Vec<_>>(), statuses());

        println!(
            "{}: {:.2} ms",
            workload.name(),
            1e3 * mean(&rounds.iter().map(|it| it[0]).collect::<Vec<_>>())
        );
        for (index, peer) in peers.iter().enumerate().skip(1) {
            let added: Vec<_> = rounds.iter().map(|round| 100.0 * (round[index] / round[0] - 1.0)).collect();
            let squares: Vec<_> = added.iter().map(|one| (one - mean(&added)).powi(2)).collect();
            let error = (mean(&squares) / (ROUNDS - 1) as f64).sqrt();
            print!("  {:26}{:+7.2}% ± {error:.2}", peer.name, mean(&added));
            if let Some((before, after)) = before[index].as_ref().zip(after[index].as_ref()) {
                let events = (after.events() - before.events()) as f64;
                print!("  {:.3} events an entry", events / (after.entered() - before.entered()) as f64);
            }
            println!();
        }
    }
}
