//! GPU memory by span, through the public API, on the simulated driver.

mod failures;
mod pool;
mod recordings;
#[allow(dead_code, reason = "the layer's own tests use the rest")]
#[path = "../layer/rig.rs"]
mod rig;
mod spans;
