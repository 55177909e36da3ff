//! What one enter and exit of a stored span costs the launching thread.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use sim::{Event, Gpu, Sim};
use tracing::trace_span;
use tracing_cuda::{Budget, Stream, Untimed, builder};

use crate::models::fresh_span;
use crate::peers::Peer;
use crate::speed_table::SpeedTable;
use crate::{mean, thread_cpu_time};

/// A step and the entries in it.
const STEP: usize = 100;

pub fn untimed(gpu: &Gpu, targets: &mut SpeedTable) {
    let starved = Budget::new(1e-6).expect("a share");
    let peers = [
        Peer::bare(),
        Peer::ours("switched off", builder().enabled(false)),
        Peer::ours("counted, not timed", builder().budget(starved)),
        Peer::chrome(),
    ];
    // Uses up the starting allowance.
    while !peers[2].handle().is_some_and(|h| h.status().untimed().any(|(why, _)| why == Untimed::SampledOut))
    {
        nanoseconds_each(gpu, &peers[2], 1);
    }
    println!("Enter and exit: ns of CPU time; after the first row, over the bare registry");
    println!("{:28}{:>10}{:>10}{:>10}{:>10}", "threads", 1, 2, 4, 8);
    let columns = [1, 2, 4, 8].map(|threads| {
        let round = |_| peers.each_ref().map(|peer| nanoseconds_each(gpu, peer, threads));
        (0..15).map(round).collect::<Vec<_>>()
    });
    for (row, peer) in peers.iter().enumerate() {
        let cost = |round: &[f64; 4]| if row == 0 { round[0] } else { round[row] - round[0] };
        let cells = columns
            .iter()
            .map(|rounds| format!("{:10.1}", mean(&rounds.iter().map(cost).collect::<Vec<_>>())));
        println!("{:28}{}", peer.name, cells.collect::<String>());
    }
    let [bare, counted] =
        [0, 2].map(|row| mean(&columns[0].iter().map(|round| round[row]).collect::<Vec<_>>()));
    targets.add_ratio("Added by a counted entry, to the bare registry's cost", counted / bare - 1.0, 1.0);
}

/// What making, entering and closing a span with four unread fields costs, beside the registry's own cost for that.
pub fn fresh(gpu: &Gpu, targets: &mut SpeedTable) {
    let _bound = Stream::from(gpu.stream()).bind();
    let starved = Budget::new(1e-6).expect("a share");
    let peers = [
        Peer::bare(),
        Peer::ours("switched off", builder().enabled(false)),
        Peer::ours("counted", builder().budget(starved)),
    ];
    let each = |peer: &Peer| {
        peer.run(|| {
            let (_step, start) = (trace_span!("step").entered(), thread_cpu_time());
            (0..20_000).for_each(|_| fresh_span(0).in_scope(|| ()));
            (thread_cpu_time() - start).as_nanos() as f64 / 20_000.0
        })
    };
    let rounds: Vec<_> = (0..41).map(|_| peers.each_ref().map(each)).skip(1).collect();
    let [bare, rest @ ..] =
        [0, 1, 2].map(|peer| mean(&rounds.iter().map(|round| round[peer]).collect::<Vec<_>>()));
    println!("A fresh span with four unread fields costs the bare registry {bare:.0} ns");
    for ((peer, ns), target) in peers[1..].iter().zip(rest).zip([0.1, 0.5]) {
        targets.add_ratio(
            format!("Added by a fresh span, {}, to the registry's cost", peer.name),
            ns / bare - 1.0,
            target,
        );
        println!("  added when {:14}{:6.0} ns, {:.2} times that", peer.name, ns - bare, ns / bare - 1.0);
    }
}

fn nanoseconds_each(gpu: &Gpu, peer: &Peer, threads: usize) -> f64 {
    // Shorter runs are mostly a new thread's cold caches. tracing-chrome is slow enough without that, and queues all it gets.
    let count = if peer.name == "tracing-chrome" { 300 } else { 5000 };
    let ready = Barrier::new(threads);
    let thread = || {
        let _bound = Stream::from(gpu.stream()).bind();
        let (step, inner) = (trace_span!("step"), trace_span!("inner"));
        let steps =
            |count| (0..count).for_each(|_| step.in_scope(|| (1..STEP).for_each(|_| inner.in_scope(|| ()))));
        steps(100);
        ready.wait();
        let start = thread_cpu_time();
        steps(count);
        (thread_cpu_time() - start).as_nanos() as f64 / (count * STEP) as f64
    };
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(|| peer.run(thread))).collect();
        mean(&running.into_iter().map(|thread| thread.join().expect("it does not panic")).collect::<Vec<_>>())
    })
}

/// Compares with a loop that makes the same driver calls: two records, each after asking about capture.
/// The simulated driver also says how long its calls took, which is left out of both.
pub fn timed(gpu: &Gpu, sim: Option<&Sim>, targets: &mut SpeedTable) {
    let in_driver = || sim.map(Sim::time_in_driver).unwrap_or_default();
    let stream = gpu.stream();
    let _bound = Stream::from(&stream).bind();
    let events: Vec<_> = (0..2 * STEP).map(|_| Event::new().expect("cuEventCreate")).collect();
    let mark = |event: &Event| {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and `status` is valid for writing.
        unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) };
        event.record(&stream).expect("cuEventRecord");
    };
    let time = |peer: &Peer, inside: &dyn Fn(&[Event])| {
        peer.run(|| {
            let (step, inner) = (trace_span!("step"), trace_span!("inner"));
            let (before, start) = (in_driver(), Instant::now());
            step.in_scope(|| {
                // The layer withholds the times of a stream on which nothing runs.
                gpu.spin(&stream, Duration::from_micros(100));
                inside(&events[..2]);
                events[2..].chunks(2).for_each(|pair| inner.in_scope(|| inside(pair)));
            });
            (start.elapsed() - (in_driver() - before)).as_nanos() as f64 / STEP as f64
        })
    };
    let (bare, ours) =
        (Peer::bare(), Peer::ours("", builder().budget(Budget::UNLIMITED).share_events(false)));
    let round = |_| {
        let direct = time(&bare, &|pair| pair.iter().for_each(mark));
        stream.synchronize().expect("cuStreamSynchronize");
        let layer = time(&ours, &|_| ());
        // A busy worker would compete for the driver's lock, and that wait is the driver's.
        ours.flush();
        (direct, layer)
    };
    let (direct, layer): (Vec<_>, Vec<_>) = (0..3001).map(round).unzip();
    let status = ours.handle().expect("it is ours").status();
    assert_eq!(status.timed(), status.entered(), "{status}");
    let (direct, layer) = (mean(&direct), mean(&layer));
    println!(
        "A timed entry with two events of its own: {:.0} ns over the bare registry and the same calls",
        layer - direct
    );
    let bare_ns = mean(&[(); 15].map(|()| nanoseconds_each(gpu, &bare, 1)));
    let start = Instant::now();
    (0..1_000_000).for_each(|_| _ = std::hint::black_box(Instant::now()));
    println!(
        "  of which its six readings of the clock take about {:.0} ns",
        6e3 * start.elapsed().as_secs_f64()
    );
    targets.add_ratio(
        "Added by a timed entry, to the bare registry's cost",
        (layer - direct) / bare_ns,
        15.0,
    );
}
