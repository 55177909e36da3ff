//! A simulated CUDA driver, and a harness for tests and benchmarks that use it.
//!
//! The shared library stands in for `libcuda.so`. [`Sim::start`] loads it and begins a session; from then on
//! cudarc, and the code under test, call it as they would the real driver.
//!
//! ```
//! use std::time::Duration;
//! # use tracing_cuda_sim as sim;
//! use sim::{Event, Sim};
//!
//! let sim = Sim::start(); // First, so that it is dropped last.
//! let gpu = sim.gpu(0);
//! let stream = gpu.stream();
//!
//! // Work queued behind a gate runs back to back, so its times do not depend on the host's speed.
//! let gate = sim.gate(&stream);
//! let start = Event::recorded(&stream);
//! gpu.spin(&stream, Duration::from_millis(3));
//! let end = Event::recorded(&stream);
//! assert!(end.query().is_err());
//! gate.open();
//!
//! gpu.readback(&stream); // Waits for the stream.
//! assert_eq!(end.millis_since(&start), Ok(3.0));
//! assert_eq!(sim.my_calls().of("cuEventRecord"), 2);
//! assert_eq!(sim.my_calls().synchronising(), 1);
//! assert_eq!(sim.counters().ruined_captures, 0);
//! ```
//!
//! | To | Use |
//! | --- | --- |
//! | Stall, fault or slow the driver, move its clock, read its counters | [`Sim`] |
//! | Make streams, launch, read back, capture a graph; on a real GPU too | [`Gpu`], [`Event`] |
//! | Test exit, `fork`, a global subscriber, or a missing, stub or old driver | [`Subprocess`] |
//! | Run a test on a real GPU as well | [`on_each_driver`], [`on_each_gpu`] |
//! | Trace kernels through a simulated CUPTI | [`Sim::stage_cupti`] |
//! | Replay a step of a real model | [`Workload`], [`RecordedGraph`] |
//!
//! The harness panics on errors, except where a function returns a `Result`.
//!
//! - A process gets the driver that it looks for first: start a session before anything that touches CUDA.
//! - A stream holds 1,021 commands. Behind a gate the next one, like a readback, blocks until the gate opens.
//! - With no gate, a pair of events also measures the time for which the stream waited for the host.

#![warn(missing_docs)]

mod counters;
mod driver;
mod harness;

pub use counters::{Calls, Counters};
pub use cudarc::driver::sys::CUresult;
pub use driver::cupti::{CuptiCounters, CuptiStaging};
pub use harness::drivers::{on_each_driver, on_each_gpu};
pub use harness::event::Event;
pub use harness::gpu::{CaptureMode, Gpu};
pub use harness::graph::Graph;
pub use harness::library::{library_path, real_gpu_present};
pub use harness::recorded_graph::RecordedGraph;
pub use harness::replay::Replay;
pub use harness::session::{Gate, Sim, Undo, allow_misuse};
pub use harness::subprocess::{Driver, Outcome, Subprocess};
pub use harness::workload::{SpanSite, SpanTotals, Workload};

/// How many devices the simulated driver has.
pub const DEVICES: usize = 2;
