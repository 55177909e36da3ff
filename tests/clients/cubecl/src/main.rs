//! Runs unmodified CubeCL with one of the recipes of docs/compatibility.md, and fails unless each span gets the
//! kernel time that it launched: in a recording, and on the Prometheus page.
//!
//! usage: cubecl-client whole-step|exclusive|flush

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use cubecl::prelude::*;
use cubecl_cuda::{CudaDevice, CudaRuntime};
use cubecl_runtime::runtime::Runtime;
use tracing::info_span;
use tracing_cuda::Handle;
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::{GroupBy, Measure};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

const LAYERS: u32 = 20;
/// The simulated GPU runs this many blocks at a time, in `WAVE`, which the script `run` sets.
const BLOCKS_IN_A_WAVE: u32 = 132;
const WAVE: Duration = Duration::from_micros(500);
/// The spans of a layer, each with its launches and the waves of each. `attention` takes 90% of the time.
const SPANS: [(&str, u32, u32); 2] = [("attention", 3, 3), ("mlp", 1, 1)];
/// Long enough for more than one window of sampled kernel time.
const LIVE_RUN: Duration = Duration::from_secs(25);

#[derive(Clone, Copy, PartialEq)]
enum Recipe {
    /// The program is unchanged, and all kernel time goes to the step.
    WholeStep,
    /// The step runs on CubeCL's own thread.
    Exclusive,
    /// The program flushes before each span ends.
    Flush,
}

#[cube(launch)]
fn kernel(output: &mut [f32]) {
    if UNIT_POS == 0 {
        output[0] = 1.0;
    }
}

fn forward(client: &Client, recipe: Recipe) {
    let _step = info_span!("step").entered();
    let mut output = client.empty(4_096);
    for _ in 0..LAYERS {
        for ((_, launches, waves), span) in
            SPANS.into_iter().zip([info_span!("attention"), info_span!("mlp")])
        {
            let _span = span.entered();
            for _ in 0..launches {
                output = client.empty(4_096);
                // SAFETY: the buffer holds this many numbers.
                let argument = unsafe { BufferArg::from_raw_parts(output.clone(), 1_024) };
                let grid = CubeCount::Static(waves * BLOCKS_IN_A_WAVE, 1, 1);
                kernel::launch(client, grid, CubeDim::new_1d(32), argument);
            }
            if recipe == Recipe::Flush {
                client.flush().unwrap();
            }
        }
    }
    client.read_one(output).unwrap();
}

fn step(client: &Client, recipe: Recipe) {
    match recipe {
        Recipe::Exclusive => client.exclusive(|| forward(client, recipe)).unwrap(),
        Recipe::WholeStep | Recipe::Flush => forward(client, recipe),
    }
}

/// Prints each span's seconds, and says whether all are those of `steps` steps, to within `tolerance`. A span that
/// launched nothing may have a thousandth of all the time.
fn compare(what: &str, found: &BTreeMap<String, f64>, recipe: Recipe, steps: u32, tolerance: f64) -> bool {
    let [attention, mlp] =
        SPANS.map(|(_, launches, waves)| (WAVE * steps * LAYERS * launches * waves).as_secs_f64());
    let wanted = match recipe {
        Recipe::WholeStep => [("step", attention + mlp), ("attention", 0.0), ("mlp", 0.0)],
        Recipe::Exclusive | Recipe::Flush => [("step", 0.0), ("attention", attention), ("mlp", mlp)],
    };
    let mut are_all_right = true;
    for (span, wanted) in wanted {
        let found = found.get(span).copied().unwrap_or(0.0);
        let is_right = (found - wanted).abs() <= (tolerance * wanted).max((attention + mlp) / 1_000.0);
        let verdict = if is_right { "" } else { ": WRONG" };
        println!("  {what:10} {span:10} {found:8.3} s, and {wanted:8.3} s ran{verdict}");
        are_all_right &= is_right;
    }
    are_all_right
}

fn recorded_kernel_time(gpu: &Handle, options: Options, run: impl FnOnce()) -> BTreeMap<String, f64> {
    let recording = gpu.record_kernels(options);
    run();
    let profile = recording.finish();
    let mut seconds = BTreeMap::new();
    for row in profile.report(GroupBy::Name).rows() {
        let time = row.times(Measure::Kernel).map_or(Duration::ZERO, |times| times.self_total());
        seconds.insert(row.name().to_owned(), time.as_secs_f64());
    }
    seconds
}

fn live_kernel_time(gpu: &Handle) -> BTreeMap<String, f64> {
    gpu.flush(Duration::from_secs(5));
    let page = gpu.prometheus_text();
    let series =
        page.lines().filter_map(|line| line.strip_prefix("gpu_span_kernel_time_seconds_total{span_name=\""));
    let parse =
        |rest: &str| Some((rest.split('"').next()?.to_owned(), rest.rsplit(' ').next()?.parse().ok()?));
    series.map(|rest| parse(rest).expect("a name and a value")).collect()
}

fn main() -> ExitCode {
    let (recipe, options) = match std::env::args().nth(1).as_deref() {
        Some("whole-step") => (Recipe::WholeStep, Options::new().helper_threads(true)),
        Some("exclusive") => (Recipe::Exclusive, Options::new()),
        Some("flush") => (Recipe::Flush, Options::new().helper_threads(true).spans_wait(true)),
        _ => panic!("usage: cubecl-client whole-step|exclusive|flush"),
    };
    let (layer, gpu) = tracing_cuda::builder().prometheus().kernels(options.clone().sampled(true)).build();
    // CubeCL's own spans, from its feature `tracing`, would take the kernels from the program's.
    let layer = layer.with_filter(filter_fn(|span| span.target() == module_path!()));
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer)).unwrap();
    let client = CudaRuntime::client(&CudaDevice::default());

    let (start, mut steps) = (Instant::now(), 0);
    while start.elapsed() < LIVE_RUN {
        step(&client, recipe);
        steps += 1;
    }
    let live = live_kernel_time(&gpu);
    let recorded = recorded_kernel_time(&gpu, options, || (0..5).for_each(|_| step(&client, recipe)));
    let is_recording_right = compare("recording", &recorded, recipe, 5, 0.005);
    let are_metrics_right = compare("metrics", &live, recipe, steps, 0.05);
    if is_recording_right && are_metrics_right { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
