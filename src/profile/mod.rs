//! Profiles and their reports. This is plain data: it knows neither CUDA nor `tracing`.

mod activity;
mod data;
pub(crate) mod diff;
mod intervals;
mod launches;
pub(crate) mod measure;
mod numbered;
mod pool;
mod pool_samples;
mod process;
pub mod pytorch;
mod ranks;
mod read;
mod report;
mod roles;
mod saved;
mod steps;
mod summary;
#[cfg(any(feature = "serve", feature = "cli"))]
pub(crate) mod summed;
pub(crate) mod text;
mod verdict;
mod write;

pub(crate) use activity::{Activity, ActivityKind, Wait};
pub(crate) use data::Coverage;
pub use data::Profile;
pub use diff::{Change, Diff, DiffRow};
pub use measure::Measure;
pub use process::Process;
pub use ranks::Ranks;
pub use read::Reader;
#[cfg(feature = "cli")]
pub(crate) use read::foreign::{NSYS_REPORT_MAGIC, SQLITE_MAGIC};
pub use report::{GroupBy, Order, Report, Row, Times};
#[cfg(feature = "cupti")]
pub(crate) use roles::FIRST_GRAPH_ENTRY_ID;
pub use summary::Summary;
pub(crate) use write::file::write_whole;
#[cfg(feature = "cli")]
pub(crate) use write::flame::{draw_flame_graph, frame};
#[cfg(any(feature = "serve", feature = "cli"))]
pub(crate) use write::pprof::Pprof;

pub use crate::model::{Entry, Untimed, Value, Verdict};
pub(crate) use crate::model::{EntryId, Fields, GpuTime, Lag, Site, Thread, Track, UntimedCounts};
