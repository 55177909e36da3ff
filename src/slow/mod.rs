//! Finds the steps that took far longer than usual, and says where their extra time went.
//!
//! A [`StepJudge`] compares each measured step with earlier steps of the same call path, labels and amount of work.
//! The [`SlowStepSink`] explains the slow ones, and keeps the worst of each hour in a [`SlowLog`]. All times come from
//! the steps themselves, so nothing here reads a clock.

mod explain;
mod json;
mod judge;
mod log;
mod report;
#[cfg(test)]
mod tests;
mod usual;

pub(crate) use judge::StepJudge;
pub(crate) use log::{KEPT_FOR_NS, SlowLog, SlowStepSink};
pub use report::SlowSteps;
