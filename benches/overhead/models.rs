//! What each subscriber adds to replays of three candle models.

use std::time::{Duration, Instant};

use sim::{Gpu, Replay, Workload};
use tracing::{Span, trace_span};
use tracing_cuda::{Budget, Stream, builder};

use crate::mean;
use crate::peers::Peer;
use crate::speed_table::SpeedTable;

const ROUNDS: usize = 30;
/// Long enough for many steps, and short enough that the machine's speed drifts little within a round.
const TURN: Duration = Duration::from_millis(200);

pub fn spans(workload: &Workload, peer: &Peer) -> Vec<Span> {
    peer.run(|| workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect())
}

/// How a program makes its spans.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Stored,
    /// A new span with four fields for each entry.
    Fresh,
    /// Stored spans inside a new one with three labels, of which one has 200 values.
    Labelled,
}

/// A span with four fields that nobody reads. Each `site` has a callsite of its own, up to 16.
pub fn fresh_span(site: usize) -> Span {
    macro_rules! by_site {
        ($($index:literal)*) => {
            match site % 16 {
                $($index => trace_span!(stringify!($index), site, rows = 128, scale = 0.5, dtype = "bf16"),)*
                _ => unreachable!(),
            }
        };
    }
    by_site!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
}

pub fn mean_step(replay: &mut Replay, spans: &[Span], style: Style) -> f64 {
    // As in the model, spans of one name have one callsite.
    let mut names: Vec<_> =
        spans.iter().map(|span| span.metadata().map(|metadata| metadata.name())).collect();
    let each_name = names.clone();
    names.sort_unstable();
    names.dedup();
    let callsites: Vec<_> =
        each_name.iter().map(|name| names.partition_point(|other| other < name)).collect();
    let (start, mut steps) = (Instant::now(), 0);
    while start.elapsed() < TURN {
        let tenant = fastrand::u32(..200);
        let _request = (style == Style::Labelled)
            .then(|| trace_span!("request", model = "small", phase = "decode", tenant).entered());
        match style {
            Style::Fresh => replay.step(|site| fresh_span(callsites[site]).entered()),
            _ => replay.step(|site| spans[site].enter()),
        }
        steps += 1;
    }
    start.elapsed().as_secs_f64() / f64::from(steps)
}

pub fn overhead(gpu: &Gpu, targets: &mut SpeedTable) {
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
            Peer::ours("default, 200 tenants", builder().attributes(["model", "phase", "tenant"])),
            Peer::bare(),
            Peer::ours("default, fresh spans", builder()),
        ];
        let style = |index| match index {
            7 => Style::Labelled,
            8.. => Style::Fresh,
            _ => Style::Stored,
        };
        // Fresh spans are compared with the bare registry's cost for them.
        let base = |index| if index == 9 { 8 } else { 0 };
        let spans = peers.each_ref().map(|peer| spans(&workload, peer));
        let mut round = |_| -> [f64; 10] {
            std::array::from_fn(|index| {
                let step = peers[index].run(|| mean_step(&mut replay, &spans[index], style(index)));
                peers[index].flush();
                step
            })
        };
        // These use up what is free at start-up: events, and each callsite's first spans, which keep their fields.
        peers[9].run(|| (0..16 * 4096).for_each(|site| drop(fresh_span(site))));
        (0..4).map(&mut round).for_each(drop);
        let statuses = || peers.each_ref().map(|peer| peer.handle().map(|handle| handle.status()));
        let (before, rounds, after) = (statuses(), (0..ROUNDS).map(round).collect::<Vec<_>>(), statuses());

        println!(
            "{}: {:.2} ms",
            workload.name(),
            1e3 * mean(&rounds.iter().map(|it| it[0]).collect::<Vec<_>>())
        );
        let added = |index: usize| -> Vec<_> {
            rounds.iter().map(|round| 100.0 * (round[index] / round[base(index)] - 1.0)).collect()
        };
        let [default, everything, pairs, fresh] = [3, 4, 5, 9].map(|index| mean(&added(index)));
        let name = workload.name();
        targets.add_percent(format!("Default mode on {name}"), default, 1.0);
        targets.add_percent(
            format!("Default mode on {name} with fresh spans, over the registry"),
            fresh,
            1.0,
        );
        targets.add_ratio(format!("Timing every span of {name}, to pooled pairs"), everything / pairs, 1.0);
        for (index, peer) in peers.iter().enumerate().filter(|&(index, _)| index != 0 && index != 8) {
            let added = added(index);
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
