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
//! | Limit or read device memory, and slow or fail the calls that read it | [`Sim::set_memory_limit`], [`Sim::memory`], [`Sim::set_cost`], [`Sim::fail`] |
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
//!
//! # Other programs
//!
//! A program that does not use this crate finds the library as `libcuda.so.1` through `LD_LIBRARY_PATH`, as those in
//! `tests/clients` do. The first `cuInit` reads these variables:
//!
//! | Variable | Effect |
//! | --- | --- |
//! | `CUDA_SIM_COSTS=1` | Charges the [measured costs](Sim::set_measured_costs) |
//! | `CUDA_SIM_MEMORY_MIB=N` | Gives each device N MiB of memory |
//! | `CUDA_SIM_WAVE_NANOS=N` | A kernel that the driver does not know takes N ns for every 132 blocks of its grid |
//! | `CUDA_SIM_HEAD_START_NANOS=N` | The first work after each wait takes N ns longer. The host gets ahead meanwhile, so that a busy machine leaves no gaps on the stream |
//! | `CUDA_SIM_ELAPSED_PERCENT=N` | Makes the driver lie: `cuEventElapsedTime` gives N% of the true time |
//! | `CUDA_SIM_ACCOUNT=FILE` | Writes the driver's own account of what ran in each span |
//!
//! For the account, the program calls `cuda_sim_enter(name, length)` and `cuda_sim_exit()` around each span. When an
//! outermost span ends, the file gets one row of tab-separated values for each call path in it:
//!
//! | Column | Holds |
//! | --- | --- |
//! | `step` | A number that the rows of one outermost span share |
//! | `path` | Span names joined by `/`, or nothing for work between steps. A graph's work has the path in which it was captured, below that of its launch |
//! | `calls` | How often the path was entered |
//! | `kernels`, `copies`, `fills`, `gpu_ns` | The work that it queued, and how long that runs, without its children |
//! | `kept_bytes` | What it allocated from pools less what it freed, without its children |
//! | `peak_bytes` | The most that was in use in all pools while it was open |
//!
//! At exit, a last line that starts with `#` counts [misuses](Counters::misuses) and ruined captures.

#![warn(missing_docs)]

mod driver;
mod harness;

pub use cudarc::driver::sys::CUresult;
pub use driver::counters::{Calls, Counters, DeviceMemory};
pub use driver::cupti::{CuptiCounters, CuptiStaging};
pub use driver::device::DEVICES;
pub use driver::logs::Logged;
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
