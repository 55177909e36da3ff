//! The arithmetic of sampling. It has no CUDA, threads or clock: callers pass in the time and a seed.
//!
//! The time between two span boundaries is a *segment*, and belongs to the innermost open span. The time between two
//! events is an *interval*. A launching thread counts the segments of each call path in each interval, so the length of
//! every interval is known, and so is what it holds. An interval that holds one segment is a *sample*.
//!
//! The [`Planner`] chooses the boundaries that get an event. The [`Estimator`] splits each interval among its segments,
//! and makes the [`Plan`] that the planners follow. Its sums are right whichever boundaries were chosen: a good choice
//! only makes the split more exact.

mod allowance;
mod estimator;
mod history;
mod label_scales;
mod pauses;
mod plan;
mod planner;
mod planning;
mod split_error;
mod step_gaps;
mod stretch;

pub(crate) use allowance::{Allowance, RateLimiter};
pub(crate) use estimator::Estimator;
pub(crate) use plan::{Key, OUTSIDE, Plan};
pub(crate) use planner::{Boundary, CursorId, Decision, Planner, Purpose};
pub(crate) use planning::{PlanMaker, Spending};
pub(crate) use step_gaps::StepGaps;
pub(crate) use stretch::{LabelKeys, Pause, SlotRange, Stretch};
