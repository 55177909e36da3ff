//! What following memory adds to the default mode, whether a read of the pool is cheap or dear.

use std::time::{Duration, Instant};

use sim::{Gpu, Sim, Workload};
use tracing_cuda::{Stream, builder};

use crate::mean;
use crate::models::{Style, mean_step, spans};
use crate::peers::Peer;

const ROUNDS: usize = 30;
const POOL_READ: &str = "cuMemPoolGetAttribute";
const READ_COSTS: [Duration; 2] = [Duration::from_nanos(150), Duration::from_micros(5)];

pub fn run(gpu: &Gpu, sim: Option<&Sim>) {
    let stream = gpu.per_thread();
    let _bound = Stream::from(&stream).bind();
    println!(
        "The default mode, memory included, over no subscriber: the mean of {ROUNDS} rounds, and its standard error"
    );
    // A real driver has one cost, which is not ours to choose.
    let costs = if sim.is_some() { READ_COSTS.map(Some).to_vec() } else { vec![None] };
    for workload in Workload::all() {
        let mut replay = workload.on(&stream);
        for &cost in &costs {
            sim.zip(cost).inspect(|(sim, cost)| sim.set_cost(POOL_READ, *cost));
            let (none, ours) = (Peer::none(), Peer::ours("default mode", builder()));
            // With only one subscriber in the process, a callsite that is first reached outside it stays disabled.
            let (our_spans, no_spans) = (spans(&workload, &ours), spans(&workload, &none));
            assert!(!our_spans.iter().any(tracing::Span::is_disabled));
            let mut round = |_| {
                let plain = none.run(|| mean_step(&mut replay, &no_spans, Style::Stored));
                let followed = ours.run(|| mean_step(&mut replay, &our_spans, Style::Stored));
                ours.flush();
                100.0 * (followed / plain - 1.0)
            };
            // These use up what is free at start-up.
            (0..10).map(&mut round).for_each(drop);
            let reads = || sim.map_or(0, |sim| sim.my_calls().of(POOL_READ));
            let (start, reads_before) = (Instant::now(), reads());
            let added: Vec<_> = (0..ROUNDS).map(round).collect();
            let squares: Vec<_> = added.iter().map(|one| (one - mean(&added)).powi(2)).collect();
            let error = (mean(&squares) / (ROUNDS - 1) as f64).sqrt();
            print!("  {:14}{:+7.2}% ± {error:.2}", workload.name(), mean(&added));
            if let Some(cost) = cost {
                let share =
                    (reads() - reads_before) as f64 * cost.as_secs_f64() / start.elapsed().as_secs_f64();
                print!("  with reads of {cost:?}, which took {:.3}% of the time", 100.0 * share);
            }
            println!();
        }
    }
}
