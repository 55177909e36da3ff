//! Bad settings, and modules that fail.

use std::cell::RefCell;
use std::convert::Infallible;
use std::error::Error as _;
use std::num::ParseIntError;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use sim::Sim;
use tracing_cuda::ErrorKind;
use tracing_cuda::throughput::{ExecutionStats, Options, ThroughputBenchmark, with_state};

use crate::{MS, always, assert_has, options, run};

const ENDLESS: u64 = 1_000_000_000_000;

#[test]
fn bad_settings_are_refused_before_any_call() {
    let _sim = Sim::start();
    let mut bench = ThroughputBenchmark::new(always(|| unreachable!()));
    let no_inputs = bench.benchmark(Options::default()).map(drop);
    bench.add_input(());
    let refusals = [
        (no_inputs, "no inputs"),
        (bench.benchmark(options(0, 1, 1)).map(drop), "num_calling_threads must be from 1 to 1024, not 0"),
        (bench.benchmark(options(1025, 1, 1)).map(drop), "not 1025"),
        (bench.benchmark(options(1, 1, 0)).map(drop), "num_iters must be from 1"),
        (bench.benchmark(options(1, u64::MAX, 1)).map(drop), "num_warmup_iters"),
        (bench.benchmark(Options::default().until_steady(f64::NAN, MS)).map(drop), "percent, not NaN"),
        (bench.sweep([], Options::default()).map(drop), "thread counts"),
        (bench.sweep(1.., Options::default()).map(drop), "thread counts"),
        (bench.sweep([1, 0], Options::default()).map(drop), "not 0"),
        (bench.sweep([1], Options::default().profiler_output_path("a")).map(drop), "one path"),
        (bench.work("bytes", |()| -1.0).benchmark(Options::default()).map(drop), "work of input 0"),
        (ExecutionStats::new(1.0, 0, 1).map(drop), "at least 1"),
        (ExecutionStats::new(f32::NAN, 1, 1).map(drop), "finite"),
    ];
    for (result, cause) in refusals {
        let error = result.unwrap_err();
        assert_has(&error, cause);
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn an_error_says_where_it_happened_and_keeps_the_original() {
    let _sim = Sim::start();
    let calls = AtomicU64::new(0);
    let module = |(): &()| if calls.fetch_add(1, SeqCst) < 12 { "1" } else { "x" }.parse::<u8>();
    let error = run(module, Options::default()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "Caught ParseIntError in calling thread 0, at iteration 2, on input 0.\n\
         Original ParseIntError: invalid digit found in string"
    );
    assert_eq!(error.kind(), ErrorKind::Callback);
    assert_eq!(error.source().unwrap().downcast_ref::<ParseIntError>(), "x".parse::<u8>().err().as_ref());
    assert_eq!(calls.load(SeqCst), 13);

    assert_has(run(module, Options::default()).unwrap_err(), "thread 0, at warm-up iteration 0, on input 0.");
    assert_has(ThroughputBenchmark::new(module).run_once(&()).unwrap_err(), "ParseIntError in run_once.");
}

#[test]
fn a_panic_comes_back_as_an_error_with_its_message() {
    let _sim = Sim::start();
    let failure = |call: fn()| run(always(call), options(1, 0, 1)).unwrap_err().to_string();
    let place = "Caught panic in calling thread 0, at iteration 0, on input 0.\nOriginal panic:";
    assert_eq!(failure(|| panic!("plain")), format!("{place} plain"));
    assert_eq!(failure(|| panic!("{:?}", MS)), format!("{place} 1ms"));
    assert_eq!(failure(|| std::panic::panic_any(7)), format!("{place} a value that is not text"));
}

#[test]
fn a_failure_in_any_phase_stops_the_other_threads_and_leaves_none_behind() {
    thread_local!(static HELD: RefCell<Option<Arc<()>>> = const { RefCell::new(None) });
    let _sim = Sim::start();
    let phases =
        [(0, ENDLESS, "during setup"), (1, ENDLESS, "at warm-up iteration 0"), (3, 1, "at iteration")];
    for (fails_at, warm_up, place) in phases {
        let alive = Arc::new(());
        let step = |(thread, steps): &mut (usize, u64)| {
            *steps += 1;
            if *thread == 2 && *steps > fails_at { Err("out of memory") } else { Ok(()) }
        };
        let module = with_state(
            |thread| {
                HELD.set(Some(Arc::clone(&alive)));
                let mut state = (thread.index(), 0);
                step(&mut state).map(|()| state)
            },
            |state, (): &()| step(state),
        );
        let error = run(module, options(4, warm_up, ENDLESS)).unwrap_err();
        assert_has(&error, &format!("Caught Error in calling thread 2, {place}"));
        assert_eq!(error.source().unwrap().to_string(), "out of memory");
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

#[test]
fn a_panic_in_the_states_destructor_is_an_error_too() {
    struct Brittle;
    impl Drop for Brittle {
        fn drop(&mut self) {
            panic!("dropped");
        }
    }
    let _sim = Sim::start();
    let module = || with_state(|_| Ok::<_, Infallible>(Brittle), |_, (): &()| Ok(()));
    assert_has(
        run(module(), options(1, 1, 1)).unwrap_err(),
        "thread 0, as it ended.\nOriginal panic: dropped",
    );
    assert_has(ThroughputBenchmark::new(module()).run_once(&()).unwrap_err(), "panic in run_once");
}
