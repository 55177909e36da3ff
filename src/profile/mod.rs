//! Profiles and their reports. This is plain data: it knows neither CUDA nor `tracing`.

mod activity;
mod data;
pub(crate) mod diff;
mod intervals;
mod kernel_verdict;
pub(crate) mod measure;
mod names;
mod process;
pub mod pytorch;
mod ranks;
mod read;
mod report;
mod saved;
mod steps;
mod summary;
pub(crate) mod text;
mod verdict;
mod write;

#[cfg(feature = "cupti")]
pub(crate) use activity::FIRST_GRAPH_ENTRY_ID;
pub(crate) use activity::{Activity, ActivityKind, Wait};
pub(crate) use data::Coverage;
pub use data::Profile;
pub use diff::{Change, Diff, DiffRow};
pub use measure::Measure;
pub use process::Process;
pub use ranks::Ranks;
pub use read::Reader;
pub use report::{GroupBy, Order, Report, Row, Times};
pub use summary::Summary;
pub(crate) use write::file::write_whole;

pub use crate::model::{Entry, Untimed, Value, Verdict};
pub(crate) use crate::model::{EntryId, Fields, GpuTime, Lag, Site, Thread, Track, UntimedCounts};
