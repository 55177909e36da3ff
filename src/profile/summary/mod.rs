//! Why a run is slow, on one screen. It states nothing that the profile holds no evidence for.

mod build;
mod data;
mod findings;
mod idle;
mod memory;
mod text;
mod top;
mod waits;

pub use data::Summary;
