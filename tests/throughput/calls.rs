//! Which calls are made, where and on what.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sim::{Driver, Sim, Subprocess};
use tracing_cuda::Stream;
use tracing_cuda::throughput::{CallingThread, Module, Options, ThroughputBenchmark, with_state};

use crate::{MS, always, assert_has, options, run};

#[test]
fn the_defaults_are_pytorchs_and_so_is_the_text() {
    let sim = Sim::start();
    let calls = AtomicU64::new(0);
    let stats = run(always(|| _ = calls.fetch_add(1, SeqCst)), Options::default()).unwrap();
    assert_eq!((calls.into_inner(), stats.num_iters(), stats.num_calling_threads()), (110, 100, 1));
    assert_eq!((stats.rounds(), stats.noise_percent(), stats.is_steady()), (1, None, false));
    assert_eq!((stats.gpu_latency(), stats.work_per_second(), stats.profile()), (None, None, None));
    assert_eq!(stats.to_string().lines().nth(1), Some("Total number of iterations: 100"));
    assert_eq!(stats.to_string().split('\n').count(), 4);
    assert_has(stats.report(), &format!("{stats}\nNoise: unknown after 1 round\n"));
    assert_eq!(sim.calls().total(), sim.calls().of("cuCtxGetCurrent"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn each_thread_warms_up_and_all_share_exactly_the_iterations(
        threads in 1..9usize, warm_up in 0..5u64, iters in 1..200u64,
    ) {
        let _sim = Sim::start();
        let order = Mutex::new(Vec::new());
        let module = with_state(
            |_| Ok::<_, Infallible>(0),
            |own_calls, (): &()| {
                *own_calls += 1;
                order.lock().unwrap().push(*own_calls > warm_up);
                Ok(())
            },
        );
        let stats = run(module, options(threads, warm_up, iters)).unwrap();
        let expected = [vec![false; threads * warm_up as usize], vec![true; iters as usize]].concat();
        prop_assert_eq!(order.into_inner().unwrap(), expected);
        prop_assert_eq!(stats.host_latency().unwrap().count(), iters);
    }
}

#[test]
fn a_module_has_a_state_on_each_thread_and_run_once_gives_its_output() {
    struct Scale(Mutex<Vec<usize>>);
    impl Module<(u32, u32)> for Scale {
        type State = (Rc<Cell<u32>>, thread::ThreadId);
        type Output = u32;
        type Error = Infallible;

        fn setup(&self, thread: &mut CallingThread) -> Result<Self::State, Infallible> {
            self.0.lock().unwrap().push(thread.index());
            Ok((Rc::default(), thread::current().id()))
        }

        fn forward(&self, (sum, home): &mut Self::State, (a, b): &(u32, u32)) -> Result<u32, Infallible> {
            assert_eq!(*home, thread::current().id());
            sum.set(sum.get() + a * b);
            Ok(sum.get())
        }
    }
    let _sim = Sim::start();
    let scale = Scale(Mutex::default());
    let borrowed = with_state(|thread| scale.setup(thread), |state, input| scale.forward(state, input));
    ThroughputBenchmark::new(borrowed).add_input((1, 1)).benchmark(options(3, 1, 30)).unwrap();
    scale.0.lock().unwrap().sort();
    assert_eq!(*scale.0.lock().unwrap(), [0, 1, 2]);

    let bench = ThroughputBenchmark::new(scale);
    assert_eq!([(6, 7), (2, 2)].map(|input| bench.run_once(&input).unwrap()), [42, 4]);
}

fn draws(options: Options) -> [u64; 4] {
    let counts = [(); 4].map(|()| AtomicU64::new(0));
    let mut bench =
        ThroughputBenchmark::new(|&input: &usize| Ok::<_, Infallible>(counts[input].fetch_add(1, SeqCst)));
    (0..4).for_each(|input| _ = bench.add_input(input));
    bench.benchmark(options).unwrap();
    counts.each_ref().map(|count| count.load(SeqCst))
}

#[test]
fn inputs_are_drawn_uniformly_and_the_seed_alone_decides_which() {
    let _sim = Sim::start();
    let drawn = draws(options(1, 0, 40_000).seed(1));
    assert!(drawn.iter().all(|count| (9_600..10_400).contains(count)), "{drawn:?}");
    assert_eq!(draws(options(3, 0, 40_000).seed(1)), drawn);
    assert_ne!(draws(options(1, 0, 40_000).seed(2)), drawn);
}

#[test]
fn work_is_that_of_the_inputs_that_were_drawn() {
    let _sim = Sim::start();
    let tokens = AtomicU64::new(0);
    let mut bench =
        ThroughputBenchmark::new(|&length: &u64| Ok::<_, Infallible>(tokens.fetch_add(length, SeqCst)));
    bench.add_input(1).add_input(1000).work("tokens\u{1b}", |&length| length as f64);
    let stats = bench.benchmark(options(2, 0, 31)).unwrap();
    let work = stats.work_per_second().unwrap() * stats.total_time_seconds();
    assert_eq!(work.round() as u64, tokens.load(SeqCst));
    assert_has(stats.report(), " tokens\\u{1b}\n");
}

#[test]
fn the_clock_leaves_out_the_warm_up_and_latency_counts_the_threads() {
    let _sim = Sim::start();
    let warm_at = Mutex::new(Instant::now());
    let module = with_state(
        |_| Ok::<_, Infallible>(true),
        |is_first, (): &()| {
            thread::sleep(if *is_first { 100 * MS } else { 2 * MS });
            if std::mem::take(is_first) {
                *warm_at.lock().unwrap() = Instant::now();
            }
            Ok(())
        },
    );
    let stats = run(module, options(2, 1, 20)).unwrap();
    let (total, since_warm) = (stats.total_time_seconds(), warm_at.lock().unwrap().elapsed());
    assert!((0.02..since_warm.as_secs_f64()).contains(&total), "{stats}");
    assert!(stats.latency_avg_ms() >= 2.0, "{stats}");
}

#[test]
fn host_quantiles_show_a_slow_tail() {
    let _sim = Sim::start();
    let calls = AtomicU64::new(0);
    let module = always(|| {
        thread::sleep(if calls.fetch_add(1, SeqCst).is_multiple_of(50) { 30 * MS } else { Duration::ZERO })
    });
    let host = run(module, options(1, 0, 100)).unwrap().host_latency().unwrap();
    assert!([host.min(), host.p50(), host.p90(), 29 * MS, host.p99(), host.max()].is_sorted(), "{host:?}");
    assert!(host.mean() >= 30 * MS / 50);
}

#[test]
fn rounds_repeat_until_steady_or_out_of_time_and_say_which() {
    let _sim = Sim::start();
    let calls = AtomicU64::new(0);
    let module = || always(|| thread::sleep(MS * (1 + calls.fetch_add(1, SeqCst) as u32 % 2)));
    let steady = run(module(), options(1, 1, 4).until_steady(100.0, Duration::MAX)).unwrap();
    assert!(steady.is_steady() && steady.rounds() >= 8 && steady.noise_percent().unwrap() <= 100.0);
    let timed = 4 * steady.rounds() as u64;
    assert_eq!((steady.host_latency().unwrap().count(), calls.load(SeqCst)), (timed, timed + 1));
    assert_has(steady.report(), &format!("%, for the median of {} rounds", steady.rounds()));

    let unsteady = run(module(), options(1, 0, 1).until_steady(0.0, 50 * MS)).unwrap();
    assert!(!unsteady.is_steady() && unsteady.rounds() <= 50);
    assert_has(unsteady.report(), "Not steady within 0%");
}

#[test]
fn with_no_driver_a_bound_stream_gives_host_times() {
    Subprocess::new().driver(Driver::Missing).run(|| {
        let _bound = Stream::per_thread().bind();
        let stats = run(always(|| ()), options(2, 1, 10).profile(true)).unwrap();
        assert_eq!((stats.host_latency().unwrap().count(), stats.gpu_latency()), (10, None));
        assert_has(stats.report(), "no CUDA driver");
    });
}

#[test]
fn nothing_is_drawn_when_there_is_no_terminal() {
    let Some(outcome) =
        Subprocess::new().output(|| drop(run(always(|| thread::sleep(3 * MS)), Options::default())))
    else {
        return;
    };
    assert_eq!((outcome.status.code(), outcome.stdout.as_str(), outcome.stderr.as_str()), (Some(0), "", ""));
}
