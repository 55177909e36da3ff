//! Modules that launch on the simulated GPU and do not wait.

use std::convert::Infallible;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sim::Sim;
use tracing::info_span;
use tracing_cuda::throughput::{Module, Options, ThroughputBenchmark, with_state};
use tracing_cuda::{Device, ErrorKind, Profile, Stream};
use tracing_subscriber::prelude::*;

use crate::{MS, always, assert_has, options, run};

/// Each thread launches `time` on a stream of its own.
fn own_streams(gpu: &sim::Gpu, time: Duration) -> impl Module<()> {
    with_state(
        move |thread| {
            let stream = gpu.context().new_stream()?;
            thread.bind(&stream);
            Ok(stream)
        },
        move |stream, (): &()| gpu.try_spin(stream, time),
    )
}

#[test]
fn the_clock_stops_when_the_gpu_has_finished() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let stream = gpu.stream();
    let _bound = Stream::from(&stream).bind();
    let stats = run(always(|| gpu.spin(&stream, 2 * MS)), options(1, 2, 100)).unwrap();

    assert!(stats.total_time_seconds() >= 0.2 && Stream::current().query().unwrap(), "{stats}");
    let latency = stats.gpu_latency().unwrap();
    assert_eq!((latency.count(), latency.min()), (100, 2 * MS));
    assert!(latency.p50() < 2 * MS * 1002 / 1000, "{latency:?}");
    assert!(stats.host_latency().unwrap().p50() < MS);
    assert_has(stats.report(), "idle gaps included, on Simulated GPU.");
    assert_eq!((sim.counters().live_events, sim.counters().contexts_created), (0, [1, 0]));
}

#[test]
fn it_waits_for_every_device_even_with_no_stream_bound() {
    let sim = Sim::start();
    let (slow, quick) = (sim.gpu(1), sim.gpu(0));
    let (slow_stream, quick_stream) = (slow.stream(), quick.stream());
    let module = always(|| {
        slow.spin(&slow_stream, 5 * MS);
        quick.spin(&quick_stream, MS / 100);
    });
    let stats = run(module, options(2, 1, 20)).unwrap();
    assert!(stats.total_time_seconds() >= 0.1, "{stats}");
    assert_eq!(stats.gpu_latency(), None);
    assert_has(stats.report(), "For GPU latency, bind the module's stream.");
}

#[test]
fn it_waits_for_a_context_that_is_not_the_primary_one() {
    let sim = Sim::start();
    let gpu = sim::Gpu::with_own_context(0);
    let stream = gpu.stream();
    assert!(
        run(always(|| gpu.spin(&stream, 5 * MS)), options(1, 0, 10)).unwrap().total_time_seconds() >= 0.05
    );
    assert_eq!(sim.counters().primary_retains, [0, 0]);
}

#[test]
fn the_warm_ups_work_is_over_before_the_first_timed_call() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let (stream, idle) = (gpu.stream(), Mutex::new(Vec::new()));
    let module = always(|| {
        idle.lock().unwrap().push(Stream::from(&stream).query().unwrap());
        gpu.spin(&stream, 30 * MS);
    });
    run(module, options(1, 2, 1)).unwrap();
    assert!(idle.into_inner().unwrap()[2]);
}

#[test]
fn the_wrong_stream_gives_no_gpu_latency_and_the_right_throughput() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let (used, _bound) = (gpu.stream(), Stream::from(gpu.stream()).bind());
    let stats = run(always(|| gpu.spin(&used, 50 * MS)), options(1, 0, 10)).unwrap();
    assert!(stats.total_time_seconds() >= 0.5 && stats.gpu_latency().is_none(), "{}", stats.report());
    assert_has(stats.report(), "another stream than the bound one");
}

#[test]
fn no_thread_takes_the_calls_of_another_threads_stream() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let calls = [(); 2].map(|()| AtomicU64::new(0));
    let inner = own_streams(&gpu, 50 * MS);
    let module = with_state(
        |thread| Ok((thread.index(), inner.setup(thread).map_err(Into::into)?)),
        |(thread, stream), input| {
            calls[*thread].fetch_add(1, SeqCst);
            inner.forward(stream, input).map(drop).map_err(Into::into)
        },
    );
    let stats = run(module, options(2, 0, 12)).unwrap();
    assert!(calls.iter().all(|calls| calls.load(SeqCst) >= 4), "{calls:?}");
    assert_eq!(stats.gpu_latency().unwrap().count(), 12);
    assert_eq!((sim.counters().streams_created, sim.counters().live_streams), (2, 0));
}

#[test]
fn threads_start_with_the_callers_context_and_bound_stream() {
    let sim = Sim::start();
    let gpu = sim.gpu(1);
    let _bound = Stream::per_thread().bind();
    let module = always(|| {
        assert_eq!((Device::current().unwrap(), Stream::current()), (Device::new(1), Stream::per_thread()));
        gpu.spin(&gpu.per_thread(), MS);
    });
    assert!(run(module, options(2, 1, 20)).unwrap().gpu_latency().unwrap().min() >= MS);
}

#[test]
fn short_calls_are_sampled_with_a_bounded_number_of_events() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let stats = run(own_streams(&gpu, MS / 100), options(1, 50, 20_000)).unwrap();
    let latency = stats.gpu_latency().unwrap();
    assert!((50..10_000).contains(&latency.count()) && latency.min() >= MS / 100, "{latency:?}");
    assert!(sim.counters().events_created <= 128);
}

#[test]
fn a_fault_that_shows_only_after_the_last_launch_is_an_error() {
    for binds in [true, false] {
        let sim = Sim::start();
        let gpu = sim.gpu(0);
        let stream = gpu.stream();
        let _bound = binds.then(|| Stream::from(&stream).bind());
        let module = always(|| {
            gpu.spin(&stream, 20 * MS);
            gpu.fail_assert(&stream);
        });
        let error = run(module, options(1, 0, 1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Driver(710), "{error}");
        assert_has(error, "CUDA_ERROR_ASSERT");
    }
}

#[test]
fn a_context_that_the_program_has_destroyed_does_not_matter() {
    let sim = Sim::start();
    drop(sim.gpu(0));
    // The context stays current, and only a failed call can tell that it is gone. No second call may use it.
    sim.allow_misuse();
    assert_eq!(run(always(|| ()), Options::default().num_calling_threads(3)).unwrap().num_iters(), 100);
    assert_eq!((sim.counters().contexts_created, sim.counters().misuses), ([1, 0], 1));
}

fn count(profile: &Profile, name: &str) -> usize {
    profile.entries().iter().filter(|entry| entry.name() == name && entry.gpu_time() >= Some(MS)).count()
}

#[test]
fn the_trace_has_the_timed_phase_of_the_calling_threads_even_with_no_subscriber() {
    let sim = Sim::start();
    let (gpu, folder) = (sim.gpu(0), tempfile::tempdir().unwrap());
    let _bound = Stream::per_thread().bind();
    let path = folder.path().join("trace.json");
    let module = always(|| info_span!("layer").in_scope(|| gpu.spin(&gpu.per_thread(), 5 * MS)));
    let stats = run(module, options(2, 3, 20).profiler_output_path(&path)).unwrap();

    let saved = Profile::load(path).unwrap();
    assert_eq!((count(&saved, "iteration"), count(&saved, "layer"), saved.entries().len()), (20, 20, 40));
    assert_has(stats.report(), &stats.profile().unwrap().to_string());
    assert_has(stats.report(), "Spans were recorded");
}

#[test]
fn the_programs_own_layer_is_found_so_that_stored_spans_are_seen() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let _subscriber =
        tracing_subscriber::registry().with(tracing_cuda::builder().build().0.boxed()).set_default();
    let (stream, stored) = (gpu.stream(), info_span!("attention"));
    let _bound = Stream::from(&stream).bind();
    let stats =
        run(always(|| stored.in_scope(|| gpu.spin(&stream, MS))), options(1, 3, 7).profile(true)).unwrap();
    assert_eq!(["iteration", "attention"].map(|name| count(stats.profile().unwrap(), name)), [7, 7]);
}

#[test]
fn a_profile_that_cannot_be_made_is_refused_before_any_call() {
    let _sim = Sim::start();
    let folder = tempfile::tempdir().unwrap();
    let mut bench = ThroughputBenchmark::new(|(): &()| -> Result<(), Infallible> { unreachable!() });
    let nowhere = Options::default().profiler_output_path(folder.path().join("missing/trace.json"));
    assert_eq!(bench.add_input(()).benchmark(nowhere).unwrap_err().kind(), ErrorKind::Io);

    let _subscriber = tracing_subscriber::registry().set_default();
    assert_has(bench.benchmark(Options::default().profile(true)).unwrap_err(), "needs this crate's layer");
    assert!(run(always(|| ()), Options::default().profiler_output_path("")).unwrap().profile().is_none());
}

#[test]
fn a_sweep_has_a_run_and_a_row_for_each_count() {
    let sim = Sim::start();
    let gpu = sim.gpu(0);
    let mut bench = ThroughputBenchmark::new(own_streams(&gpu, MS));
    let sweep = bench.add_input(()).work("tokens", |()| 8.0).sweep([1, 4, 2], options(9, 1, 24)).unwrap();
    assert_eq!(sweep.runs().iter().map(|run| run.num_calling_threads()).collect::<Vec<_>>(), [1, 4, 2]);

    let text = sweep.to_string();
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[1][..5], ["Threads", "Iterations/s", "Speed-up", "tokens/s", "Host"]);
    assert_eq!(rows[3][..3], ["1", &format!("{:.2}", sweep.runs()[0].iters_per_second()), "1.00x"]);
    assert_eq!([rows[4][0], rows[5][0]], ["4", "2"]);
}
