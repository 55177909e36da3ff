//! Finds the values in JSON text without decoding them, and without holding the whole text in memory.

pub(super) mod bare_quotes;
pub(super) mod input;
pub(super) mod skim;
