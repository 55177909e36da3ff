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
    if let Some((load, limits, seconds)) = on_the_driver::run_chosen() {
        return judge::check(load, &seconds, limits);
    }
    let test = std::thread::current();
    let arguments = [test.name().unwrap(), "--exact", "--include-ignored", "--nocapture", "--quiet"];
    assert_eq!(on_the_driver::run_all(&arguments), [""; 0]);
}
