//! What the layer costs, beside its peers in the same run. It uses a GPU if there is one.
//!
//! `cargo bench --bench overhead [-- PART...]`

mod entries;
mod memory;
mod models;
mod peers;
mod soak;
mod speed_table;
mod sums;
mod worker;

// The loads that vary are those of the accuracy tests.
#[allow(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/accuracy/judge.rs"]
mod judge;
#[path = "../../tests/accuracy/loads.rs"]
mod loads;
#[path = "../../tests/accuracy/on_the_driver.rs"]
mod on_the_driver;
#[path = "../../tests/accuracy/world.rs"]
mod world;

use std::time::Duration;

use sim::{Gpu, Sim};

/// The soak comes first, so that the memory it reports is its own.
const PARTS: [&str; 9] = ["soak", "entries", "fresh", "timed", "worker", "models", "memory", "loads", "sums"];

fn main() {
    if let Some((load, limits, seconds)) = on_the_driver::run_chosen() {
        return sums::print_load(load, limits, &seconds);
    }
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();

    if let Some(unknown) = wanted.iter().find(|name| !PARTS.contains(&name.as_str())) {
        return eprintln!("overhead: no part is named {unknown:?}; there are {}", PARTS.join(", "));
    }
    let sim = (!sim::real_gpu_present()).then(Sim::start);
    sim.iter().for_each(|sim| sim.set_measured_costs(true));
    let gpu = Gpu::open(0);
    match sim {
        Some(_) => println!("SIMULATED driver, charging the costs that were measured on an H100 and an H200"),
        None => println!("{}", gpu.context().name().expect("the device has a name")),
    }
    let (mut targets, mut are_sums_right) = (speed_table::SpeedTable::default(), true);
    for part in PARTS.into_iter().filter(|part| wanted.is_empty() || wanted.iter().any(|name| name == part)) {
        println!();
        match part {
            "soak" => soak::run(&gpu),
            "entries" => entries::untimed(&gpu, &mut targets),
            "fresh" => entries::fresh(&gpu, &mut targets),
            "loads" => sums::varying(),
            "timed" => entries::timed(&gpu, sim.as_ref(), &mut targets),
            "worker" => worker::run(&gpu),
            "memory" => memory::run(&gpu, sim.as_ref()),
            "models" => models::overhead(&gpu, &mut targets),
            _ => are_sums_right = sums::run(&gpu),
        }
    }
    targets.print();
    assert!(are_sums_right, "a sum is over 5% off");
}

/// A median would hide the few steps that have more samples.
fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The calling thread's time on a core, which does not grow when there are more threads than cores.
fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
