//! Kernels, copies and memory from CUPTI, through the real decoder and the simulated library.
//!
//! CUPTI belongs to the process, so each test has one of its own.

mod availability;
mod graphs;
mod helper_threads;
mod host;
mod joining;
mod lifecycle;
#[cfg(feature = "opentelemetry")]
mod metric;
mod nvidia_rules;
mod on_a_gpu;
mod options;
mod recordings;
mod reports;
mod rig;
mod sampled;
#[cfg(feature = "serve")]
mod serving;
mod tree;
mod watching;
