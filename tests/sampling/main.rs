//! The real planner and estimator on made-up programs and a made-up clock, beside the truth.

mod accuracy;
mod loads;
#[allow(dead_code, unused_imports, reason = "the worker uses a few more methods")]
#[path = "../../src/sampling/mod.rs"]
mod sampling;
mod world;
