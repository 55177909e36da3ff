//! The arithmetic of sampling. It has no CUDA, threads or clock: callers pass in the time and a seeded generator.
//!
//! The time between two span boundaries is a *segment*, and belongs to the innermost open span. Segments are counted
//! exactly. A *measured* entry, such as a step, has an event at each end, which gives its length. A *window* times
//! one *block* of consecutive segments inside it. The length is then split among spans by their counts times their
//! mean segments, so an error in one step cannot outlive that step.

mod budget;
mod estimator;
mod means;
mod sampler;
mod skipped;
#[cfg(test)]
mod tests;
mod thinning;

pub use budget::Budget;
pub(crate) use budget::Limiter;
pub(crate) use estimator::{Estimator, Pause, Piece, Segment};
pub(crate) use sampler::{BLOCK, Plan, Sampler, Window};
pub(crate) use skipped::Skipped;
pub(crate) use thinning::Thinning;

/// Names a call path. Keys are dense, so that they can index a table.
pub(crate) type Key = u32;

/// The row of a table indexed by [`Key`], which grows to hold it.
pub(crate) fn row<T: Default>(table: &mut Vec<T>, key: Key) -> &mut T {
    let index = key as usize;
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}
