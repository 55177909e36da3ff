//! GPU times for `tracing` spans: in a profile, as Prometheus or OpenTelemetry metrics, and as NVTX ranges in Nsight.
//!
//! ```
//! # let sim = sim::Sim::start();
//! # let stream = sim.gpu(0).stream();
//! use tracing_subscriber::prelude::*;
//!
//! let (layer, gpu) = tracing_cuda::builder().build(); // Before the model is built.
//! tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
//!
//! // `stream` is the cudarc stream that your program launches on.
//! // In candle, it is `device.as_cuda_device()?.cuda_stream()`.
//! let _bound = tracing_cuda::Stream::from(&stream).bind(); // On each thread that launches.
//!
//! let recording = gpu.record();
//! tracing::info_span!("decode").in_scope(|| { /* launch kernels */ });
//! let profile = recording.finish();
//! assert_eq!(profile.entries()[0].name(), "decode");
//! println!("{}", profile.summary());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The unit is an [`Entry`]: one enter-to-exit of a span on one thread. Its GPU time is the time that passed on the
//! thread's [bound](Stream::bind) stream between two events, idle gaps included. A worker thread reads the events, so
//! the program never waits for the GPU. A [`Recording`] times every entry. Otherwise the layer keeps to a [`Budget`]:
//! it counts every entry, measures each step, and samples how that time is split among spans.
//!
//! | To | Use |
//! | --- | --- |
//! | Export metrics, or hear of hangs and faults | [`Builder`], [`setup`] |
//! | Record, or learn why nothing is timed | [`Handle`], [`Status`] |
//! | Print, group, save and compare profiles | [`Profile`], [`profile`] |
//! | Call CUDA and NVTX as PyTorch does | [`Stream`], [`Event`], [`Device`], [`nvtx`] |
//! | Benchmark a model | [`throughput`] |
//!
//! The README lists the features, and the manual is in the package's `docs` folder.
#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(missing_docs)]
#![deny(unsafe_code)]

mod budget;
#[cfg(feature = "buffers")]
pub mod buffers;
mod builder;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod clock;
#[allow(unsafe_code)]
mod cuda;
#[cfg(feature = "cupti")]
#[allow(unsafe_code)]
pub mod cupti;
mod error;
mod export;
mod field_visitor;
mod handle;
#[cfg(feature = "cupti")]
mod kernels;
mod layer;
mod memory;
mod model;
#[allow(unsafe_code)]
pub mod nvtx;
pub mod profile;
mod recording;
mod running;
mod sampling;
mod settings;
pub mod setup;
mod shared;
mod slow;
mod status;
pub mod throughput;
#[cfg(feature = "otel-spans")]
mod traces;
mod worker;

use model::text;

pub use budget::Budget;
pub use builder::{Builder, builder};
pub use cuda::{BindGuard, DeviceProperties, DeviceSpec, Event, EventOptions, IpcHandle, Priority, Stream};
pub use error::{Error, ErrorKind, Result};
pub use export::duration_buckets;
pub use handle::Handle;
pub use layer::CudaLayer;
pub use model::{
    Batch, CallPath, Calls, Device, Entry, EntryStatus, Incident, IncidentKind, KernelTime, Node, Problem,
    Sample, Sink, SpanTime, Step, StepSpan, StreamStatus, Untimed, Value,
};
pub use model::{DeviceMemory, HolderKind, MemoryHolder, MemoryReport, MemoryTotals, SpanMemory};
pub use profile::Profile;
pub use recording::{RecordOptions, Recording};
pub use shared::Schedule;
pub use slow::SlowSteps;
pub use status::Status;

/// Compiles the manual's snippets as doctests.
macro_rules! doc_pages {
    ($($page:ident),* $(,)?) => {$(
        #[cfg(all(doctest, feature = "cli", feature = "cupti", feature = "otlp", feature = "otel-spans"))]
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        mod $page {}
    )*};
}

#[rustfmt::skip]
mod manual {
    #[cfg(doctest)]
    #[doc = include_str!("../README.md")]
    mod readme {}

    doc_pages!(
        compatibility,
        configuration,
        dashboards,
        candle,
        cli,
        formats,
        guides,
        hangs,
        kernels,
        memory,
        metrics,
        numbers,
        nsight,
        performance,
        pytorch,
        reports,
        serving,
        streams,
        testing,
        throughput,
        traces,
    );
}
