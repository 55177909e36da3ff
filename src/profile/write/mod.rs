//! Saves profiles: as a Chrome trace, which loads again with nothing lost, or as a flame graph.

pub(super) mod chrome;
pub(super) mod file;
mod flame;
mod output;
mod overlap;
