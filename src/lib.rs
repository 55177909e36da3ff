//! GPU times for `tracing` spans.
#![warn(missing_docs)]
#![deny(unsafe_code)]

#[cfg(feature = "buffers")]
pub mod buffers;
mod builder;
mod clock;
#[allow(unsafe_code)]
mod cuda;
#[cfg(feature = "cupti")]
#[allow(unsafe_code)]
pub mod cupti;
mod error;
mod handle;
mod layer;
mod link;
#[allow(unsafe_code)]
pub mod nvtx;
pub mod profile;
mod recording;
mod settings;
pub mod setup;
mod sink;
mod status;
mod text;
pub mod throughput;
#[cfg(feature = "otel-spans")]
mod traces;
mod worker;

pub use builder::{Builder, builder};
pub use cuda::{
    BindGuard, Device, DeviceProperties, DeviceSpec, Event, EventOptions, IpcHandle, Priority, Stream,
};
pub use error::{Error, ErrorKind, Result};
pub use handle::Handle;
pub use layer::CudaLayer;
pub use link::Schedule;
pub use profile::{Entry, Profile, Untimed, Value};
pub use recording::Recording;
pub use settings::Budget;
#[cfg(feature = "metrics")]
pub use sink::duration_buckets;
pub use sink::{Batch, Calls, Sample, Sink};
pub use status::Status;
pub use worker::{EntryStatus, Incident, IncidentKind, StreamStatus};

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
    doc_pages!(
        configuration,
        dashboards,
        candle,
        cli,
        formats,
        guides,
        hangs,
        kernels,
        metrics,
        numbers,
        nsight,
        pytorch,
        reports,
        streams,
        testing,
        throughput,
        traces,
    );
}
