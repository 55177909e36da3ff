//! What the throughput benchmark costs and how right it is, each beside the loops that people write by hand.

#[path = "../examples/support/gpu.rs"]
mod gpu;

use std::convert::Infallible;
use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use tracing_cuda::Stream;
use tracing_cuda::throughput::{Options, ThroughputBenchmark};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
/// A name, and a run that gives a figure.
type Variant<'a> = (&'a str, &'a dyn Fn() -> Result<f64>);

fn main() -> Result<()> {
    let device = gpu::Gpu::open()?;
    println!("{device}");
    overhead()?;
    accuracy(&device)
}

/// Prints each variant's median, and gives them.
fn medians<const N: usize>(title: &str, repeats: usize, variants: [Variant; N]) -> Result<[f64; N]> {
    println!("\n{title}, as the median of {repeats} interleaved runs");
    let mut figures = [(); N].map(|()| Vec::new());
    for _ in 0..repeats {
        for ((_, run), figures) in variants.iter().zip(&mut figures) {
            figures.push(run()?);
        }
    }
    let medians = figures.map(|mut figures| *figures.select_nth_unstable_by(repeats / 2, f64::total_cmp).1);
    for ((name, _), median) in variants.iter().zip(medians) {
        println!("  {name:<58}{median:>10.1}");
    }
    Ok(medians)
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

fn overhead() -> Result<()> {
    // A run is shorter than a time slice, so that other processes disturb few of them.
    const CALLS: usize = 10_000;
    let module = |input: &u64| Ok::<_, Infallible>(input + 1);
    let inputs = [1, 2, 3, 4];
    let call = |index: usize| _ = black_box(module(black_box(&inputs[index % inputs.len()])));
    let per_call = |start: Instant| Ok(start.elapsed().as_secs_f64() * 1e9 / CALLS as f64);
    let mut bench = ThroughputBenchmark::new(module);
    for input in inputs {
        bench.add_input(input);
    }

    let [bare, by_hand, harness] = medians(
        "Nanoseconds for each call of an empty module",
        201,
        [
            ("A bare loop", &|| {
                let start = Instant::now();
                (0..CALLS).for_each(call);
                per_call(start)
            }),
            ("A loop that draws an input and keeps each call's time", &|| {
                let (mut times, mut random) = (Vec::with_capacity(CALLS), fastrand::Rng::with_seed(0));
                let start = Instant::now();
                for _ in 0..CALLS {
                    let (index, began) = (random.usize(..inputs.len()), Instant::now());
                    call(index);
                    times.push(began.elapsed());
                }
                black_box(&times);
                per_call(start)
            }),
            ("ThroughputBenchmark", &|| {
                Ok(1e9 / bench.benchmark(Options::default().num_iters(CALLS as u64))?.iters_per_second())
            }),
        ],
    )?;
    let added = harness - bare;
    let ratio = added / (by_hand - bare);
    println!(
        "It adds {added:.1} ns, {ratio:.2}x what the timing loop adds. At most 100 ns: {}",
        verdict(added <= 100.0)
    );
    Ok(())
}

fn accuracy(device: &gpu::Gpu) -> Result<()> {
    const CALLS: u32 = 100;
    let stream = device.context().new_stream()?;
    let _bound = Stream::from(&stream).bind();
    let launch = |(): &()| device.spin(&stream, Duration::from_millis(1));
    let rate = |waits_each_time: bool| {
        let start = Instant::now();
        for _ in 0..CALLS {
            launch(&())?;
            waits_each_time.then(|| stream.synchronize()).transpose()?;
        }
        let rate = f64::from(CALLS) / start.elapsed().as_secs_f64();
        stream.synchronize()?;
        Ok(rate)
    };

    let [_, waiting, harness] = medians(
        "Iterations a second of a 1 ms kernel on one stream",
        9,
        [
            ("A clock that stops at the last launch, as PyTorch's does", &|| rate(false)),
            ("A loop that waits after each launch", &|| rate(true)),
            ("ThroughputBenchmark", &|| {
                let options = Options::default().num_iters(CALLS.into());
                Ok(ThroughputBenchmark::new(launch).add_input(()).benchmark(options)?.iters_per_second())
            }),
        ],
    )?;
    let [off, waiting] = [harness, waiting].map(|rate| (rate - 1000.0).abs() / 10.0);
    println!(
        "It is {off:.2}% from 1,000, and the waiting loop {waiting:.2}%. Within 2%: {}",
        verdict(off <= 2.0)
    );
    Ok(())
}
