//! What got slower between two profiles.
//!
//! `samples` collects each profile's times, `median` and `mean` say how well those are known, `row` judges one line of
//! the table, and `compare` puts the rows together under those from `lengths`.
//! `gate` has the rule by which a check fails.

mod compare;
mod gate;
mod lengths;
mod mean;
pub(crate) mod median;
mod noise;
mod row;
pub(crate) mod samples;
mod text;

pub use compare::Diff;
pub use row::{Change, DiffRow};
