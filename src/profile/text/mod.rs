//! Text for people to read: numbers, names, paragraphs and tables. The reports and the command share it.

pub(crate) mod escape;
pub(crate) mod format;
pub(crate) mod grid;
pub(crate) mod short;
pub(crate) mod table;
