//! NVTX ranges and marks for Nsight Systems and other tools.
//!
//! The layer annotates spans and events by itself, as [`Options`] says. The calls here are for ranges that are
//! not spans, and mirror `torch.cuda.nvtx`.
//!
//! ```
//! use tracing_cuda::nvtx;
//!
//! for step in 0..3 {
//!     let _range = nvtx::range!("step {step}");
//!     nvtx::mark("batch ready");
//! }
//! ```
//!
//! With no tool attached a call does nothing, and its message is not formatted. Text is cut after 1,024 bytes,
//! and a NUL is written as `\0`.

mod annotator;
mod calls;
#[cfg(feature = "nvtx-domains")]
mod domain;
mod fields;
mod label;
mod options;
mod stack;
mod tool;

pub(crate) use annotator::Annotator;
pub use calls::{Range, mark, range, range_pop, range_push};
pub use options::NvtxOptions as Options;

#[doc(inline)]
pub use crate::__nvtx_range as range;
