//! Reads profiles from files. Whatever a reader leaves out, it reports in the profile's notes.
//!
//! `reader` is the public face. The bytes come from `source`, which unpacks them. A format's reader, such as `chrome`,
//! collects slices, and `resolve` nests them and ties each kernel to its launch.

mod chrome;
mod json;
mod reader;
mod resolve;
mod role;
mod source;

pub use reader::Reader;
