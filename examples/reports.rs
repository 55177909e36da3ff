//! Prints the summary and two tables of a candle model that is replayed on the simulated driver, and saves a flame
//! graph and two profiles to try `tracing-cuda diff` on.
//!
//! ```sh
//! cargo run --release --features flamegraph --example reports -- [bert|minilm|llama] [FOLDER]
//! ```

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use sim::{Sim, Workload};
use tracing_cuda::Stream;
use tracing_cuda::profile::{GroupBy, Measure};
use tracing_subscriber::prelude::*;

const STEPS: usize = 10;

fn main() -> Result<(), Box<dyn Error>> {
    let model = env::args().nth(1).unwrap_or("bert".into());
    let folder = PathBuf::from(env::args_os().nth(2).unwrap_or("target/reports".into()));
    let workload = Workload::all().into_iter().find(|workload| workload.name() == model);
    let workload = workload.ok_or("the model has to be bert, minilm or llama")?;
    fs::create_dir_all(&folder)?;

    let sim = Sim::start();
    sim.set_measured_costs(true);
    let device = sim.gpu(0);
    let stream = device.per_thread();
    let mut replay = workload.on(&stream);

    let (layer, gpu) = tracing_cuda::builder().build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    let spans: Vec<_> = workload.spans().iter().map(|site| sim::recorded_span!(site.name)).collect();
    let _bound = Stream::from(&stream).bind();

    let mut record = |slow_site: Option<usize>| {
        let recording = gpu.record();
        for _ in 0..STEPS {
            replay.step(|site| {
                let entered = spans[site].enter();
                if Some(site) == slow_site {
                    device.spin(&stream, Duration::from_millis(5));
                }
                entered
            });
        }
        recording.finish()
    };
    let profile = record(None);
    // A regression for `diff` to find: the last `linear` of the model gains a kernel.
    let slower = record(workload.spans().iter().rposition(|site| site.name == "linear"));

    let title = format!("{STEPS} steps of {model} on the simulated driver");
    println!("{title}: no figure here was measured on a GPU.\n");
    println!("{}", profile.summary());
    println!("{profile}");
    println!("{}", profile.report(GroupBy::Path));
    println!("{}", profile.report(GroupBy::Instance).limit(4));

    profile.export_chrome_trace(folder.join("before.json"))?;
    slower.export_chrome_trace(folder.join("after.json"))?;
    let flame = folder.join("flame.svg");
    profile.export_flame_graph(&flame, Measure::Gpu)?;
    // The picture is shown on its own too, so it has to say that it is simulated.
    fs::write(&flame, fs::read_to_string(&flame)?.replace(&profile.process().to_string(), &title))?;
    println!("Wrote before.json, after.json and flame.svg to {}", folder.display());
    Ok(())
}
