//! A profile's entries summed into rows. A time that is not known stays missing, and is never shown as zero.

mod data;
mod footer;
pub(crate) mod group;
mod kernels;
mod row;
mod sum;
mod text;
mod view;

pub use group::GroupBy;
pub use row::{Row, Times};
pub(crate) use sum::percentile;
pub use view::{Order, Report};
