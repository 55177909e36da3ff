//! Reads profiles from files. Whatever a reader leaves out, it reports in the profile's notes.
//!
//! `reader` is the public face. The bytes come from `source`, which unpacks them. A format's reader, `chrome` or
//! `nsight`, collects slices. `resolve` nests them and ties each kernel to its launch, and `check` leaves out the
//! records that cannot be true. `foreign` names the formats that we cannot read.

mod check;
mod chrome;
pub(crate) mod foreign;
mod json;
#[cfg(feature = "cli")]
mod nsight;
mod reader;
mod resolve;

mod source;

pub use reader::Reader;
