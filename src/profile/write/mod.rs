//! Saves profiles: as a Chrome trace, which loads again with nothing lost, as a flame graph, or for pprof.

pub(super) mod chrome;
pub(super) mod file;
pub(super) mod flame;
mod output;
mod overlap;
#[cfg(any(feature = "serve", feature = "cli"))]
pub(super) mod pprof;
