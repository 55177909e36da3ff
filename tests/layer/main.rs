//! The layer through its public API, on the simulated driver.

mod busy_gpu;
mod capture;
mod hangs;
mod hot_path;
mod lifecycle;
#[cfg(feature = "opentelemetry")]
mod metrics;
#[path = "../reports/nesting.rs"]
mod nesting;
mod no_harm;
mod properties;
mod recordings;
mod rig;
mod safe_defaults;
mod sampling;
mod subscribers;
mod true_numbers;
