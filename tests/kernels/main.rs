//! Kernels, copies and memory from CUPTI, through the real decoder and the simulated library.
//!
//! CUPTI belongs to the process, so each test has one of its own.

mod availability;
mod joining;
mod lifecycle;
#[cfg(feature = "opentelemetry")]
mod metric;
mod on_a_gpu;
mod recordings;
mod reports;
mod rig;
