//! The sums of the default mode beside the truth, on loads that vary. The same loads run on paper, through the real planner
//! and estimator with a made-up clock, and through the whole layer on the simulated driver.
//!
//! The budget buys a debug build a tenth of the samples, so these tests need an optimised one: `.ci/optimised` runs them.

mod judge;
mod loads;
mod on_paper;
mod on_the_driver;
#[allow(dead_code, unused_imports, reason = "the worker uses a few more methods")]
#[path = "../../src/sampling/mod.rs"]
mod sampling;
mod world;

#[test]
#[cfg_attr(debug_assertions, ignore = "it needs an optimised build")]
fn on_the_simulated_driver_every_load_has_the_right_sums_and_an_honest_error() {
    let sim = sim::Sim::start();
    let mut failed = Vec::new();
    for (load, limits, seconds) in on_the_driver::run_all(&sim.gpu(0)) {
        // Each load prints its figures, whether or not an earlier one has failed.
        if std::panic::catch_unwind(|| judge::check(load, &seconds, limits)).is_err() {
            failed.push(load);
        }
    }
    assert_eq!(failed, [""; 0]);
}
