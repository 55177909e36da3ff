//! Chrome traces in JSON.
//!
//! `walk` gives each `event` to `restore` if this crate wrote it, and otherwise to `import`, which finds the GPU's
//! `tracks` and has `split` separate the ranks.

mod category;
mod event;
mod import;
mod restore;
mod split;
mod tracks;
mod walk;

pub(super) use walk::{read, read_error};
