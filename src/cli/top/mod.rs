//! `tracing-cuda top`: a live view of a running process. Every figure is the change between two readings of sums
//! that the process keeps anyway.
//!
//! `source` takes the readings, `view` is their change, `rows` arranges it, `table` gives it columns, `screen` draws
//! it and takes keys, and `command` runs them all.

mod command;
mod figures;
mod memory;
mod page;
mod rows;
mod screen;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod view;

pub(super) use self::command::{TopArgs, run};
